"""transformers' Trainer, and the subclass that checkpoints, against Trainer in one process."""

import os
import signal

import loadstone_fsdp
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from loadstone_fsdp import FSDP, HSDP

import loadstone
from loadstone import CheckpointError, LoadstoneError, OptionError
from tests.fsdp.training import assert_same, batch, whole
from tests.models import reference
from tests.ranks.workers import Ranks


def samples(count):
    """Some labels are masked, so that ranks have different numbers of tokens."""
    rows = torch.cat([batch(step)["input_ids"] for step in range(4)])[:count]
    return [{"input_ids": row, "labels": row.masked_fill(row < 30, -100)} for row in rows]


def trainer(model, folder, copies, kind=loadstone_fsdp.Trainer, callbacks=None, **options):
    settings = {
        "max_steps": 4,
        "per_device_train_batch_size": 6 // copies,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 3e-3,
        "adam_epsilon": 1e-5,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if kind is transformers.Trainer:
        settings["use_cpu"] = True
    arguments = transformers.TrainingArguments(str(folder), **settings | options)
    return kind(model, arguments, None, samples(36), samples(7), callbacks=callbacks)


def fit(trainer, **options):
    trainer.train(**options)
    steps = [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "loss" in log]
    return torch.tensor(steps), torch.tensor(trainer.predict(samples(7)).predictions)


def alone(model, folder):
    return fit(trainer(model, folder / "alone", 1, transformers.Trainer))


@pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "is_distributed_loading_by_transformers"),
    reason="this Trainer wraps every model",
)
@pytest.mark.parametrize(
    "strategy", [FSDP(unsharded="norm"), HSDP(shard_size=1), "ddp"], ids=["fsdp", "hsdp", "ddp"]
)
def test_the_stock_trainer_trains_and_saves_the_model(ranks, llama, tmp_path, strategy):
    def run():
        model = loadstone.load(llama, strategy=strategy)
        saving = {"save_strategy": "steps", "save_steps": 4, "save_only_model": True}
        return fit(trainer(model, tmp_path, 2, transformers.Trainer, **saving))

    expected = reference(llama)
    assert_same(ranks(2).run(run), alone(expected, tmp_path))
    assert_same([reference(tmp_path / "checkpoint-4").state_dict()], expected.state_dict())


class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("adapted", [False, True], ids=["dense", "lora"])
def test_a_run_that_is_killed_at_two_ranks_resumes_at_three(ranks, llama, tmp_path, adapted):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"]) if adapted else None

    def run(copies, callbacks=None, **options):
        model = loadstone.load(llama, strategy="fsdp", lora=config, seed=0)
        saving = {"save_strategy": "steps", "save_steps": 2}
        return fit(trainer(model, tmp_path, copies, callbacks=callbacks, **saving), **options)

    with Ranks(2) as doomed:
        assert doomed.run(run, 2, [Kill()], deaths=True) == [None, None]
    (tmp_path / "checkpoint-4" / "state").mkdir(parents=True)  # As a kill while saving leaves it.
    results = ranks(3).run(run, 3, resume_from_checkpoint=True)
    expected = alone(loadstone.load(llama, lora=config, seed=0), tmp_path)
    assert_same(results, expected)
    last = loadstone.load(tmp_path / "checkpoint-4")
    assert_same([last(batch(0)["input_ids"][:7]).logits], expected[1])


def test_the_best_model_is_loaded_at_the_end(ranks, llama, tmp_path):
    def run():
        model = loadstone.load(llama, strategy="fsdp")
        each_step = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1}
        worst = {"metric_for_best_model": "loss", "greater_is_better": True, "max_steps": 2}
        options = {"load_best_model_at_end": True, "save_only_model": True}
        # An earlier run's scheduler must not make this one's checkpoint look resumable.
        (tmp_path / "checkpoint-2").mkdir(exist_ok=True)
        (tmp_path / "checkpoint-2" / "scheduler.pt").touch()
        dist.barrier()
        done = trainer(model, tmp_path, 2, **each_step, **worst, **options)
        done.train()
        with pytest.raises(CheckpointError, match="no finished checkpoint with an optimizer"):
            done.train(resume_from_checkpoint=True)
        return done.state.best_global_step, whole(model.lm_head.weight)

    step, weight = ranks(2).run(run)[0]
    assert step == 1
    assert torch.equal(weight, reference(tmp_path / "checkpoint-1").lm_head.weight)


def test_float16_gets_loss_scaling(ranks, llama, tmp_path):
    def run():
        model = loadstone.load(llama, strategy=FSDP(param_dtype="fp16"))
        done = trainer(model, tmp_path, 2, max_steps=1)
        return fit(done)[0], done.accelerator.scaler.get_scale()

    steps, scale = ranks(2).run(run)[0]
    assert scale == 2**16
    torch.testing.assert_close(steps, alone(reference(llama), tmp_path)[0][:1], rtol=5e-3, atol=0)


def test_what_would_wrap_twice_or_not_be_averaged_is_refused(ranks, llama, tmp_path):
    def run():
        model = loadstone.load(llama, strategy="fsdp")
        with pytest.raises(OptionError, match="fsdp= would wrap this model a second time"):
            trainer(model, tmp_path, 2, fsdp=True)
        with pytest.raises(LoadstoneError, match="needs a model that was loaded with strategy="):
            trainer(loadstone.load(llama), tmp_path, 2)
        with pytest.raises(OptionError, match="1.weight was added after"):
            trainer(torch.nn.Sequential(model, torch.nn.Linear(2, 2)), tmp_path, 2)

    ranks(2).run(run)
