"""Ranks with different data take the steps that one process takes on the joined batch."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from loadstone_fsdp import DDP, FSDP, HSDP, GradScaler
from transformers.models.llama.modeling_llama import LlamaMLP

import loadstone
from tests.fsdp.training import Custom, assert_same, batch, sgd, sharded, train, units, whole
from tests.models import TOKENS, reference, saved

LAYERS = ["model.layers.0", "model.layers.1"]
NO_DROPOUT = {"dropout": 0.0}


def inside(*parts):
    return [f"{layer}.{part}" for layer in LAYERS for part in parts]


def trained(folder, strategy, tp=1, **options):
    model = loadstone.load(folder, strategy=strategy, **options)
    return train(model, tp), units(model), sharded(model)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("fsdp", LAYERS),
        ("hsdp", LAYERS),
        ("ddp", []),
        (FSDP(wrap=[LlamaMLP, "LlamaAttention"]), inside("self_attn", "mlp")),
        (FSDP(min_params=12_000), inside("self_attn", "mlp")),
        (FSDP(wrap=lambda name, module: name.endswith("1.mlp")), ["model.layers.1.mlp"]),
    ],
    ids=["blocks", "hsdp", "ddp", "classes", "size", "predicate"],
)
def test_each_policy_and_strategy_with_tied_weights(ranks, tmp_path, size, strategy, expected):
    folder = saved(tmp_path, tie_word_embeddings=True)
    results, found, _ = zip(*ranks(size).run(trained, folder, strategy), strict=True)
    assert found[0] == expected
    assert_same(results, train(reference(folder)))


@pytest.mark.parametrize(
    "strategy",
    [
        FSDP(cpu_offload=True, unsharded="norm"),
        FSDP(reshard_after_forward=False, prefetch=2),
        FSDP(activation_checkpointing=True, unsharded="self_attn"),
        FSDP(wrap=["Embedding", "Linear"]),
        HSDP(shard_size=1),
        DDP(activation_checkpointing=True),
    ],
    ids=["offload", "prefetch", "checkpointing", "across a tie", "no shards", "ddp checkpointing"],
)
def test_options_change_no_result(ranks, tmp_path, strategy):
    folder = saved(tmp_path, tie_word_embeddings=True)
    results, _, cut = zip(*ranks(3).run(trained, folder, strategy), strict=True)
    assert ("model.embed_tokens.weight" in cut[0]) == (strategy.name != "ddp")
    assert_same(results, train(reference(folder)))


def test_hsdp_on_two_by_two_ranks(ranks, llama):
    def run():
        model = loadstone.load(llama, strategy=HSDP(shard_size=2, unsharded="norm"))
        return model.lm_head.weight.to_local().detach().clone(), train(model, 1)

    rows, results = zip(*ranks(4).run(run), strict=True)
    assert torch.equal(torch.cat(rows), reference(llama).lm_head.weight.repeat(2, 1))
    assert_same(results, train(reference(llama)))


def test_a_mesh_of_some_ranks_trains_without_the_others(ranks, llama):
    def run():
        loadstone.init_distributed()
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("job", "data"))["data"]
        if dist.get_rank() < 2:
            return None
        model = loadstone.load(llama, strategy=FSDP(mesh=mesh))
        model(**batch(0, mesh.get_local_rank(), 2)).loss.backward()
        return whole(model.lm_head.weight.grad)

    expected = reference(llama)
    expected(**batch(0)).loss.backward()
    assert_same(ranks(4).run(run)[2:], expected.lm_head.weight.grad)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("unsharded", "freeze"),
    [("encoder_attn", ()), ("decoder", "decoder")],
    ids=["trains", "frozen"],
)
def test_bart_with_modules_left_whole(ranks, tmp_path, size, unsharded, freeze):
    folder = saved(tmp_path, "bart", **NO_DROPOUT)
    run = ranks(size).run(trained, folder, FSDP(unsharded=unsharded), freeze=freeze)
    results, _, cut = zip(*run, strict=True)
    assert "model.encoder.layers.0.fc1.weight" in cut[0]
    assert not any(f".{unsharded}." in name for name in cut[0])
    expected = reference(folder)
    expected.model.decoder.requires_grad_(not freeze)
    assert_same(results, train(expected))


GPT2 = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("size", "family", "quantize", "strategy"),
    [
        (2, "llama", "int4", "fsdp"),
        (3, "llama", "int4", FSDP(activation_checkpointing=True, unsharded="lora_A")),
        (3, "llama", "int8", FSDP(min_params=1000)),
        (2, "llama", None, "fsdp"),
        (3, "gpt2", "int4", "fsdp"),
        (3, "mixtral", "int4", "fsdp"),
    ],
)
def test_lora_and_qlora_equal_peft_on_the_same_weights(
    ranks, tmp_path, size, family, quantize, strategy
):
    folder = saved(tmp_path / "base", family, **(GPT2 if family == "gpt2" else {}))
    targets = {"gpt2": ["c_attn", "c_proj"], "mixtral": ["q_proj"]}.get(family, "all-linear")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False
    )
    dense, low_bit = reference(folder), loadstone.load(folder, quantize=quantize)
    for name, parameter in dense.named_parameters():
        module, _, attribute = name.rpartition(".")
        parameter.data = getattr(low_bit.get_submodule(module), attribute).detach() + 0
    expected = peft.get_peft_model(dense, config)
    expected.save_pretrained(tmp_path / "adapter")
    lora = loadstone.Lora(tmp_path / "adapter", trainable=True)

    def run():
        model = loadstone.load(folder, strategy=strategy, quantize=quantize, lora=lora)
        result = train(model, 1)
        loadstone.save(model, tmp_path / "tuned")
        return result, sharded(model)

    results, cut = zip(*ranks(size).run(run), strict=True)
    assert any(name.endswith("_packed") for name in cut[0]) == bool(quantize)
    assert_same(results, train(expected))
    ours = peft.load_peft_weights(str(tmp_path / "tuned"))
    assert_same([ours], peft.get_peft_model_state_dict(expected))


def test_parameters_of_two_dtypes_train_in_one_block(ranks, tmp_path):
    folder = saved(tmp_path, "t5", dropout_rate=0.0)

    def run():
        model = loadstone.load(folder, strategy="fsdp", dtype="float16")
        model.train()(**batch(0, dist.get_rank(), 2)).loss.backward()
        weight = model.encoder.block[0].layer[1].DenseReluDense.wo.weight
        return weight.to_local().shape, whole(weight.grad)

    shape, gradient = ranks(2).run(run)[0]
    expected = reference(folder)
    expected(**batch(0)).loss.backward()
    wanted = expected.encoder.block[0].layer[1].DenseReluDense.wo.weight.grad
    assert (shape, gradient.dtype) == ((32, 96), torch.float32)
    assert (gradient - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("kind", [FSDP, DDP])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_computes_in_half_and_keeps_float32(ranks, llama, kind, dtype):
    more = {"unsharded": "mlp"} if kind is FSDP else {}
    strategy = kind(param_dtype=dtype, reduce_dtype="fp32", buffer_dtype=dtype, **more)

    def run():
        model = loadstone.load(llama, strategy=strategy)
        outputs = model(**batch(0, dist.get_rank(), 2))
        outputs.loss.backward()
        assert outputs.logits.dtype == model.model.rotary_emb.inv_freq.dtype == dtype
        assert {each.dtype for each in model.parameters()} == {torch.float32}
        return {name: whole(each.grad) for name, each in model.named_parameters()}

    halves = [reference(llama).to(dtype) for _ in range(2)]
    for rank, half in enumerate(halves):
        half(**batch(0, rank, 2)).loss.backward()
    expected = {
        name: sum(half.get_parameter(name).grad.float() for half in halves) / 2
        for name, _ in halves[0].named_parameters()
    }
    assert_same(ranks(2).run(run), expected)


def test_an_overflow_on_one_rank_makes_all_skip_the_step(ranks, llama):
    def run():
        model = loadstone.load(llama, strategy=FSDP(param_dtype="fp16"))
        optimizer, scaler, moved = sgd(model), GradScaler(model, init_scale=64), []
        for step in range(2):
            before = whole(model.lm_head.weight)
            scaler.scale(model(**batch(step, dist.get_rank(), 2)).loss).backward()
            if step == 0 and dist.get_rank() == 1:
                model.model.norm.weight.grad.to_local()[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            moved.append(not torch.equal(before, whole(model.lm_head.weight)))
        return moved, scaler.get_scale()

    assert ranks(2).run(run) == [([False, True], 32)] * 2


@pytest.mark.parametrize("strategy", ["ddp", FSDP(unsharded="blocks.1")], ids=["ddp", "fsdp"])
def test_whole_parameters_that_only_one_rank_uses_are_averaged(ranks, strategy):
    def loss(model, rank, step):
        if rank == 1:
            model.blocks[1].forward = lambda hidden: hidden
        return model(**batch(step, rank, 2))[0]

    def run():
        model = loadstone.distribute(Custom(), strategy)
        with getattr(model, "no_sync", torch.enable_grad)():
            loss(model, dist.get_rank(), 0).backward()
        loss(model, dist.get_rank(), 1).backward()
        return {n: whole(p.grad) for n, p in model.named_parameters() if p.grad is not None}

    expected = Custom()
    for rank in range(2):
        (sum(loss(expected, rank, step) for step in range(2)) / 2).backward()
    gradients = {n: p.grad for n, p in expected.named_parameters() if p.grad is not None}
    assert_same(ranks(2).run(run), gradients)


def test_deferred_half_precision_gradients_add_up_and_can_be_zeroed(ranks):
    def run():
        layer = loadstone.distribute(torch.nn.Linear(1, 1), DDP(param_dtype="bf16"))

        def backward(value):
            layer(torch.tensor([value * (dist.get_rank() + 1.0)])).backward()

        with layer.no_sync():
            backward(1000)
            layer.zero_grad()
            for value in (256, 1, 1):  # In bfloat16, 256 + 1 is 256.
                backward(value)
        backward(6)
        backward(2)
        return layer.weight.grad.item()

    assert ranks(2).run(run) == [266 * 1.5] * 2


def test_ddp_averages_a_gradient_that_grows_after_its_bucket_was_sent(ranks):
    class Twice(torch.nn.Linear):
        def forward(self, inputs):
            inner = torch.utils.checkpoint.checkpoint(super().forward, inputs, use_reentrant=True)
            return torch.utils.checkpoint.checkpoint(super().forward, inner, use_reentrant=True)

    model, inputs = Twice(4, 4), torch.randn(2, 4, requires_grad=True)

    def run():
        own = loadstone.distribute(model, "ddp")
        own(inputs[dist.get_rank()]).square().mean().backward()
        return own.weight.grad

    expected = copy.deepcopy(model)
    expected(inputs).square().mean().backward()
    assert_same(ranks(2).run(run), expected.weight.grad)


def test_activation_checkpointing_runs_blocks_twice(ranks, llama):
    def calls(model, layer):
        seen = []
        layer.register_forward_pre_hook(lambda *_: seen.append(1))
        model.train()(**batch(0))[0].backward()
        return len(seen)

    def run():
        strategy = FSDP(activation_checkpointing=True)
        stock = loadstone.load(llama, strategy=strategy)
        custom = loadstone.distribute(Custom(), strategy)
        return calls(stock, stock.model.layers[0].mlp), calls(custom, custom.blocks[0].up)

    assert ranks(2).run(run) == [(2, 2)] * 2


@pytest.mark.parametrize(
    ("family", "strategy", "adapted"),
    [
        ("llama", FSDP(reshard_after_forward=False), False),
        ("llama", FSDP(prefetch=1), True),
        ("bart", FSDP(unsharded="encoder_attn"), False),
        ("bart", "fsdp", True),
    ],
)
def test_generate_and_inner_models_work_before_and_after_training(
    ranks, tmp_path, family, strategy, adapted
):
    folder = saved(tmp_path, family, **NO_DROPOUT)
    task = "CAUSAL_LM" if family == "llama" else "SEQ_2_SEQ_LM"
    lora = peft.LoraConfig(task_type=task, target_modules=["q_proj"]) if adapted else None

    def use(model, rank):
        tokens = model.generate(input_ids=TOKENS + rank, max_new_tokens=2 + rank, do_sample=False)
        inner = model.get_encoder() if family == "bart" else model.get_decoder()
        with torch.no_grad():
            return tokens, inner(inputs_embeds=model.get_input_embeddings()(TOKENS))[0]

    def run():
        model = loadstone.load(folder, strategy=strategy, lora=lora, seed=0)
        with torch.inference_mode():
            before, cut = use(model, dist.get_rank()), sharded(model)
        return before, train(model, 1), use(model, dist.get_rank()), cut == sharded(model) and cut

    expected = loadstone.load(folder, lora=lora, seed=0) if adapted else reference(folder)
    before = [use(expected, rank) for rank in range(2)]
    steps = train(expected)
    for rank, (*result, still_sharded) in enumerate(ranks(2).run(run)):
        assert still_sharded
        assert_same([result], [before[rank], steps, use(expected, rank)])
