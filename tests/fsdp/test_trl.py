"""TRL's trainers on two ranks, against TRL's classes with ``from_pretrained`` in one process."""

import math
import types

import loadstone_fsdp
import peft
import pytest
import torch
import trl
from loadstone_tp import TensorParallel

import loadstone
from loadstone import OptionError
from tests.fsdp import trl_runs
from tests.fsdp.trl_runs import build, curve, lora, run, run_stock
from tests.models import outputs, reference, saved
from tests.ranks.workers import Ranks

LN2 = torch.tensor(math.log(2)).item()


@pytest.fixture(scope="module")
def alone():
    """A process of its own, because accelerate keeps a global state and TRL sets the seed."""
    with Ranks(1, lambda *_: {}) as process:
        yield lambda *arguments, **options: process.run(*arguments, **options)[0]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def adapter(source, tmp_path_factory):
    return trl_runs.saved_adapter(source, tmp_path_factory.mktemp("adapter"))


def assert_same(results, expected):
    for result in results:
        torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "tuned", "quantize", "strategies"),
    [
        ("SFT", "full", None, ["fsdp", "tp"]),
        ("SFT", "peft_config", "int4", [None, "ddp"]),
        ("DPO", "full", None, [None, "ddp", "tp"]),
        ("DPO", "lora", "int4", ["fsdp", "tp"]),
        ("GRPO", "full", None, ["fsdp", "tp"]),
        ("GRPO", "peft_config", None, [None, "ddp"]),
    ],
)
def test_each_strategy_gives_the_losses_of_one_process(
    ranks, alone, source, adapter, tmp_path, kind, tuned, quantize, strategies
):
    setting = kind, source, tmp_path, adapter if tuned == "lora" else tuned
    expected = alone(run, *setting, quantize=quantize)
    if quantize is None:
        assert_same([expected], alone(run_stock, *setting))
    assert (expected[:, 1] > 0.1).all()
    for strategy in strategies:
        assert_same(ranks(2).run(run, *setting, strategy, quantize), expected)


@pytest.mark.parametrize(
    ("kind", "tuned", "first", "then"),
    [
        ("SFT", "peft_config", "tp", "fsdp"),
        ("DPO", "lora", "fsdp", "ddp"),
        ("GRPO", "full", "fsdp", "fsdp"),
    ],
)
def test_a_run_resumes_at_another_world_size(
    ranks, source, adapter, tmp_path, kind, tuned, first, then
):
    setting = kind, source, tmp_path, adapter if tuned == "lora" else tuned
    options = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}
    options |= {"learning_rate": 3e-3, "adam_epsilon": 1e-4}
    expected = ranks(2).run(run, *setting, first, **options)[0]
    resume = str(tmp_path / "checkpoint-2")
    assert_same(ranks(1).run(run, *setting, then, resume=resume, **options), expected)


def test_grpo_samples_on_every_rank(ranks, alone, source, tmp_path):
    """Greedy decoding gives all ranks the samples of one process, of lengths that differ."""
    setting = "GRPO", source, tmp_path, "peft_config"

    def by_place(completion_ids, **_):
        return [row % 2 * sum(ids) / 100 for row, ids in enumerate(completion_ids)]

    def lengths_differ(*arguments):
        given = {"rollout_func": None, "reward_funcs": by_place}
        ends = {"eos_token_id": list(range(2, 128, 3))}
        options = {"top_k": 1, "generation_kwargs": ends, "max_steps": 2, "given": given}
        return (run if arguments else run_stock)(*setting, *arguments, **options)

    expected = alone(lengths_differ)
    for strategy in ("fsdp", "tp"):
        assert_same(ranks(2).run(lengths_differ, strategy), expected)


def test_the_reference_is_the_policy_as_it_was_loaded(ranks, alone, source, adapter, tmp_path):
    """A model that TRL loaded by name would lack the merged adapter. The reference also moves."""
    options = {"sync_ref_model": True, "ref_model_sync_steps": 2}

    def merged():
        return peft.PeftModel.from_pretrained(reference(source), adapter).merge_and_unload()

    def stock():
        model, given = merged().requires_grad_(True), {"ref_model": merged()}
        return curve(build("DPO", model, tmp_path, module=trl, given=given, **options))

    def own_class():
        class Trainer(trl.DPOTrainer, loadstone_fsdp.Trainer):
            pass

        model = loadstone.load(source, strategy="fsdp", lora=adapter)
        module = types.SimpleNamespace(DPOTrainer=Trainer)
        return curve(build("DPO", model, tmp_path, 2, module, **options))

    assert_same(ranks(2).run(own_class), alone(stock))


def test_a_low_bit_run_starts_at_its_reference(ranks, alone, source, tmp_path):
    trl_runs.dataset("DPO").save_to_disk(tmp_path / "data")

    def start(kind, strategy=None, with_reference=False, **options):
        def load():
            return loadstone.load(source, strategy=strategy, quantize="int4", dtype="bfloat16")

        given = {"peft_config": lora(), **({"ref_model": load()} if with_reference else {})}
        if kind == "DPO":
            given["train_dataset"] = trl_runs.datasets.load_from_disk(tmp_path / "data")
        trainer = build(kind, load(), tmp_path, given=given, max_steps=1, **options)
        trainer.train()
        assert {p.dtype for p in trainer.model.parameters() if p.requires_grad} == {torch.float32}
        return trainer.state.log_history[0]["loss" if kind == "DPO" else "kl"]

    assert alone(start, "DPO", with_reference=True) == LN2
    assert alone(start, "DPO", bf16=None) == LN2
    assert alone(start, "GRPO", bf16=None) == 0
    assert ranks(2).run(start, "DPO", "fsdp", precompute_ref_log_probs=True) == [LN2, LN2]
    assert ranks(2).run(start, "GRPO", "fsdp", bf16=None) == [0, 0]


@pytest.mark.parametrize("strategy", [None, "fsdp", "tp"])
def test_what_is_saved_is_what_was_trained(ranks, source, tmp_path, strategy):
    def train():
        model = loadstone.load(source, strategy=strategy, quantize="int8")
        trainer = build("SFT", model, tmp_path, given={"peft_config": lora()}, max_steps=1)
        trainer.train()
        trainer.save_model()
        return outputs(trainer.model.eval())

    found = ranks(2).run(train)
    reopened = loadstone.load(source, quantize="int8", lora=tmp_path, merge_lora=False)
    assert not torch.allclose(found[0], outputs(loadstone.load(source, quantize="int8")), atol=1e-3)
    assert_same(found, outputs(reopened))


def test_what_cannot_work_is_refused_when_the_trainer_is_made(ranks, source, tmp_path):
    def check():
        model = loadstone.load(source, strategy=TensorParallel(split_head=True))
        with pytest.raises(OptionError, match="split_head"):
            build("SFT", model, tmp_path)
        model = loadstone.load(source, strategy="fsdp")
        with pytest.raises(OptionError, match="pissa.*lora="):
            build("DPO", model, tmp_path, given={"peft_config": lora(init_lora_weights="pissa")})
        with pytest.raises(OptionError, match="trainable_token_indices.*lora="):
            build("SFT", model, tmp_path, given={"peft_config": lora(trainable_token_indices=[9])})
        split = loadstone.load(source, strategy="tp")
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        with pytest.raises(OptionError, match="learned prompt.*lora="):
            build("SFT", split, tmp_path, given={"peft_config": prompt})
        with pytest.raises(TypeError, match="modules_to_save.*lora="):
            build("SFT", split, tmp_path, given={"peft_config": lora(modules_to_save=["lm_head"])})
        with pytest.raises(OptionError, match="With tools"):
            build("GRPO", model, tmp_path, given={"tools": [len]})
        for option in ("use_vllm", "cast_lm_head_to_fp32", "use_transformers_continuous_batching"):
            with pytest.raises(OptionError, match=option):
                build("GRPO", model, tmp_path, **{option: True})

    ranks(2).run(check)
