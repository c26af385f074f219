"""Adapters that are added after the strategy train as they do in one process."""

import peft
import pytest
import torch
import torch.distributed as dist
from loadstone_fsdp import FSDP, load_state, save_state
from loadstone_tp import TensorParallel

import loadstone
from loadstone import LoadstoneError, RankError
from tests.fsdp.training import assert_same, batch, train
from tests.models import reference, saved

ALONE = {"gate_proj": "colwise_gather_output", "down_proj": "rowwise_split_input"}
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def adapted(model, seed=0, **options):
    torch.manual_seed(seed)
    options = {
        "target_modules": "all-linear",
        "init_lora_weights": False,
        "lora_alpha": 1,
    } | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))


@pytest.mark.parametrize(
    ("size", "tp", "strategy"),
    [
        (2, 1, "ddp"),
        (2, 1, "fsdp"),
        (2, 2, "tp"),
        (3, 3, "tp"),
        (2, 2, TensorParallel(plan=ALONE)),
        (4, 2, [TensorParallel(size=2), FSDP()]),
    ],
    ids=["ddp", "fsdp", "tp", "uneven", "standalone", "tp+fsdp"],
)
def test_a_late_adapter_trains_and_saves(ranks, llama, tmp_path, size, tp, strategy):
    def run():
        # The optimizer is made before the first pass, and each rank has other initial values.
        model = adapted(loadstone.load(llama, strategy=strategy), seed=dist.get_rank())
        result = train(model, tp)
        loadstone.save(model, tmp_path / "adapter")
        return result

    expected = train(adapted(reference(llama)))
    assert_same(ranks(size).run(run), expected)
    reopened = peft.PeftModel.from_pretrained(reference(llama), tmp_path / "adapter")
    assert_same([reopened(**batch(99)).logits], expected["logits"])


def test_a_late_adapter_on_fused_transposed_weights_trains(ranks, tmp_path):
    source = saved(tmp_path / "source", "gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)

    def run():
        model = adapted(loadstone.load(source, strategy="tp"), init_lora_weights=True)
        loadstone.adopt_parameters(model)
        loadstone.save(model, tmp_path / "start")
        return train(model, 2)

    found = ranks(2).run(run)
    start = peft.PeftModel.from_pretrained(reference(source), tmp_path / "start", is_trainable=True)
    assert_same(found, train(start))


def test_a_late_adapter_resumes_before_its_first_forward_pass(ranks, llama, tmp_path):
    def start(model):
        model = adapted(model)
        return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], eps=1)

    def step(model, optimizer):
        model(**batch(0)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return model(**batch(99)).logits.detach()

    def resume():
        model, optimizer = start(loadstone.load(llama, strategy="tp"))
        load_state(model, optimizer, tmp_path)
        return step(model, optimizer)

    whole = start(reference(llama))
    step(*whole)
    save_state(*whole, tmp_path)
    assert_same(ranks(2).run(resume), step(*whole))


def test_a_direct_call_of_forward_runs_the_hooks(ranks, llama):
    """Older releases of peft call the model that they wrap in this way."""

    def run():
        return loadstone.load(llama, strategy="fsdp").forward(**batch(0)).logits.detach()

    assert_same(ranks(2).run(run), reference(llama)(**batch(0)).logits)


def test_copies_of_sharded_modules_train(ranks, llama):
    options = {"modules_to_save": ["embed_tokens", "lm_head"], "target_modules": ["v_proj"]}

    def run():
        model = adapted(loadstone.load(llama, strategy="fsdp"), **options)
        with pytest.raises(LoadstoneError, match="adopt_parameters"):
            model(**batch(0))
        loadstone.adopt_parameters(model)
        return train(model, 1)

    assert_same(ranks(2).run(run), train(adapted(reference(llama), **options)))


@pytest.mark.parametrize(("strategy", "tp"), [("fsdp", 1), ("tp", 2)])
def test_a_saved_adapter_is_loaded_beside_the_first(ranks, llama, tmp_path, strategy, tp):
    adapted(reference(llama)).save_pretrained(tmp_path / "adapter")

    def run(strategy, tp):
        model = loadstone.load(
            llama, strategy=strategy, lora=peft.LoraConfig(task_type="CAUSAL_LM")
        )
        model.load_adapter(tmp_path / "adapter", "second", is_trainable=True)
        model.set_adapter("second")
        return train(model, tp)

    assert_same(ranks(2).run(run, strategy, tp), train(adapted(reference(llama))))


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_prompt_that_is_given_to_load_trains_and_saves(ranks, llama, tmp_path, config):
    """This is the way out for a late prompt. Saving a sharded one waited for the other ranks."""

    def run(strategy):
        prompt = config(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = loadstone.load(llama, strategy=strategy, lora=prompt, seed=0)
        result = train(model, 1)
        loadstone.save(model, tmp_path / strategy)
        return result

    expected = ranks(2).run(run, "ddp")[0]
    assert_same(ranks(2).run(run, "fsdp"), expected)
    reopened = peft.PeftModel.from_pretrained(reference(llama), tmp_path / "fsdp")
    assert_same([reopened(**batch(99)).logits], expected["logits"])


def test_what_cannot_be_adopted_is_refused(ranks, llama, tmp_path):
    def run():
        own = dist.get_rank()
        model = adapted(loadstone.load(llama, strategy="ddp"), rank_pattern={"q_proj": own + 1})
        with pytest.raises(RankError, match="not all added the same.*q_proj"):
            model(**batch(0))
        model = adapted(
            loadstone.load(llama, strategy="tp"), lora_bias=True, init_lora_weights=True
        )
        with pytest.raises(LoadstoneError, match="has a bias.*lora="):
            model(**batch(0))
        model = loadstone.load(llama, strategy=["tp", "ddp"])
        model.model.layers[0].mlp.gain = torch.nn.Parameter(torch.ones(1))
        with pytest.raises(LoadstoneError, match="gain was added after tensor parallel"):
            model(**batch(0))
        model = adapted(loadstone.load(llama, strategy="tp"))
        model(**batch(0))
        with pytest.raises(LoadstoneError, match="loadstone.save"):
            model.save_pretrained(tmp_path / str(own))
        assert not list((tmp_path / str(own)).glob("adapter_*"))

    ranks(2).run(run)
