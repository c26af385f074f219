"""Tensor parallel within FSDP, on two by two ranks."""

import loadstone_fsdp
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from loadstone_fsdp import DDP, FSDP, HSDP
from loadstone_tp import TensorParallel

import loadstone
from tests.fsdp.test_state import begin, resume, unbroken
from tests.fsdp.test_trainer import alone, fit, trainer
from tests.fsdp.training import assert_same, batch, sharded, train
from tests.models import reference, saved

PAIRS = TensorParallel(size=2)


@pytest.fixture
def uneven(tmp_path):
    """Two ranks divide neither its heads nor its vocabulary, and both hold one key head."""
    sizes = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
    return saved(tmp_path / "uneven", vocab_size=131, tie_word_embeddings=True, **sizes)


@pytest.mark.parametrize(
    "data",
    ["fsdp", HSDP(shard_size=1, unsharded="self_attn", activation_checkpointing=True), "ddp"],
    ids=["fsdp", "hsdp", "ddp"],
)
def test_three_steps_equal_one_process(ranks, uneven, tmp_path, data):
    def run():
        model = loadstone.load(uneven, strategy=[PAIRS, data])
        result = train(model, 2)
        loadstone.save(model, tmp_path / "tuned")
        return result, model.model.layers[0].mlp.up_proj.weight.shape, bool(sharded(model))

    results, shapes, cut = zip(*ranks(4).run(run), strict=True)
    assert (shapes[0], cut[0]) == ((48, 72), data != "ddp")
    expected = train(reference(uneven))
    assert_same(results, expected)
    assert_same([reference(tmp_path / "tuned")(**batch(99)).logits], expected["logits"])


def test_a_repeated_head_gets_its_whole_gradient_when_ddp_casts(ranks, tmp_path):
    folder = saved(tmp_path, num_key_value_heads=1)

    def gradient(model):
        model(**batch(0)).loss.backward()
        return model.model.layers[0].self_attn.v_proj.weight.grad.float()

    def run():
        return gradient(loadstone.load(folder, strategy=[PAIRS, DDP(param_dtype="fp16")])) + 0

    expected = gradient(reference(folder))
    assert all((each - expected).norm() < 0.02 * expected.norm() for each in ranks(2).run(run))


def test_a_built_model_is_distributed_on_the_users_mesh(ranks, llama):
    def run():
        loadstone.init_distributed()
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        strategy = [TensorParallel(mesh=mesh), FSDP(mesh=mesh)]
        return train(loadstone.distribute(reference(llama), strategy), 2)

    assert_same(ranks(4).run(run), train(reference(llama)))


def test_qlora_equals_fsdp_alone(ranks, llama):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear")

    def run(strategy, tp):
        return train(
            loadstone.load(llama, strategy=strategy, quantize="int8", lora=config, seed=0), tp
        )

    assert_same(ranks(4).run(run, [PAIRS, "fsdp"], 2), ranks(2).run(run, "fsdp", 1)[0])


def test_a_state_resumes_at_another_tensor_parallel_size(ranks, uneven, tmp_path):
    state = tmp_path / "state"
    ranks(4).run(begin, lambda: loadstone.load(uneven, strategy=[PAIRS, "fsdp"]), state, 2)
    expected = unbroken(reference(uneven))
    for size in (2, 3):
        load = lambda: loadstone.load(uneven, strategy="tp")  # noqa: E731
        assert_same(ranks(size).run(resume, load, state, size), expected)


@pytest.mark.parametrize(
    ("size", "strategy"), [(2, "tp"), (4, [PAIRS, "fsdp"])], ids=["tp", "both"]
)
def test_trainer_gives_a_group_one_batch_and_counts_it_once(
    ranks, uneven, tmp_path, size, strategy
):
    def run():
        model = loadstone.load(uneven, strategy=strategy)
        with pytest.raises(loadstone.LoadstoneError, match="loadstone_fsdp.Trainer"):
            trainer(model, tmp_path, size // 2, transformers.Trainer).train()
        with pytest.raises(loadstone.OptionError, match="would multiply the loss"):
            trainer(model, tmp_path, size // 2, average_tokens_across_devices=False)
        return fit(trainer(model, tmp_path, size // 2, loadstone_fsdp.Trainer))

    assert_same(ranks(size).run(run), alone(reference(uneven), tmp_path))


def test_trainer_refuses_copies_that_nothing_averages(ranks, llama, tmp_path):
    def run():
        with pytest.raises(
            loadstone.OptionError, match="2 copies of this model, which would drift"
        ):
            trainer(loadstone.load(llama, strategy=PAIRS), tmp_path, 2)

    ranks(4).run(run)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("strategy", ["fsdp", TensorParallel(split_head=True)], ids=["fsdp", "tp"])
def test_an_adapter_carries_a_vocabulary_that_grew_on_ranks(ranks, llama, tmp_path, strategy):
    expected = reference(llama)
    size = expected.config.vocab_size + 3
    expected.resize_token_embeddings(size)
    tokens = torch.tensor([[3, size - 1, 7]])

    def run():
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"])
        model = loadstone.load(llama, strategy=strategy, vocab_size=size, lora=config)
        loadstone.save(model, tmp_path / "adapter")
        return model(tokens).logits.detach()

    for logits in (*ranks(2).run(run), loadstone.load(tmp_path / "adapter")(tokens).logits):
        torch.testing.assert_close(logits, expected(tokens).logits, atol=1e-3, rtol=0)
