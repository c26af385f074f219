"""transformers' own Trainer puts back the best checkpoint and resumes, or refuses at the start."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import loadstone
from loadstone import CheckpointError, OptionError
from tests.fsdp import loops
from tests.fsdp.loops import fresh_accelerate, isolated
from tests.fsdp.test_trainer import fit, samples, trainer
from tests.fsdp.training import Custom, assert_same, batch
from tests.models import saved

needs_flag = pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "is_distributed_loading_by_transformers"),
    reason="this Trainer wraps every model",
)
EACH_STEP = {"save_strategy": "steps", "save_steps": 1}


def stock(model, folder, copies, **options):
    return trainer(model, folder, copies, transformers.Trainer, **options)


def make_files(folder, family):
    source = saved(folder / "base", family)
    return source, loops.with_adapter(source, folder / "adapter")


@pytest.mark.parametrize(
    ("family", "kind", "strategy"),
    [
        ("mixtral", "dense", None),
        ("llama", "qlora", None),
        pytest.param("mixtral", "dense", "fsdp", marks=needs_flag),
        pytest.param("llama", "qlora", "fsdp", marks=needs_flag),
        pytest.param("llama", "lora", "ddp", marks=needs_flag),
    ],
)
def test_it_ends_with_the_best_checkpoints_weights(ranks, tmp_path, family, kind, strategy):
    files, size, tokens = make_files(tmp_path, family), 2 if strategy else 1, batch(9)["input_ids"]

    @isolated
    def run(load, folder, copies, *options):
        model, logits = load(*files, kind, *options), {}

        class Record(transformers.TrainerCallback):
            def on_evaluate(self, args, state, control, metrics, **_):
                metrics["eval_age"] = state.global_step
                with torch.no_grad():
                    logits[state.global_step] = model(tokens).logits

        oldest = {"metric_for_best_model": "age", "greater_is_better": False, "max_steps": 2}
        best = {"load_best_model_at_end": True, "save_only_model": True, "eval_strategy": "steps"}
        made = stock(model, folder, copies, callbacks=[Record()], **EACH_STEP, **oldest, **best)
        curve, _ = fit(made)
        with torch.no_grad():
            return curve, logits[1], logits[2], model.eval()(tokens).logits

    expected = run(loops.load_reference, tmp_path / "reference", 1)[0]
    for curve, best, last, final in ranks(size).run(run, loops.load, tmp_path, size, strategy):
        assert_same([curve], expected)
        assert torch.equal(final, best)
        assert not torch.allclose(final, last, atol=1e-3)


@needs_flag
def test_it_saves_all_of_a_sharded_module_that_has_no_save_pretrained(ranks, tmp_path):
    @isolated
    def run():
        model = loadstone.distribute(Custom(), "fsdp")
        options = {"max_steps": 1, "gradient_accumulation_steps": 1, "save_only_model": True}
        stock(model, tmp_path, 2, **EACH_STEP, **options).train()
        return loadstone.full_state_dict(model)

    trained = ranks(2).run(run)[0]
    written = load_file(tmp_path / "checkpoint-1" / "model.safetensors")
    torch.testing.assert_close(written, trained, rtol=0, atol=0)
    Custom().load_state_dict(written)


@pytest.mark.parametrize(("family", "kind"), [("mixtral", "dense"), ("llama", "qlora")])
def test_it_resumes_a_model_without_a_strategy(tmp_path, family, kind):
    files = make_files(tmp_path, family)

    @isolated
    def run(copies, **options):
        model = loops.load(*files, kind)
        return fit(stock(model, tmp_path, copies, save_strategy="steps", save_steps=2), **options)

    whole = run(1)
    assert_same([run(1, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))], whole)


@needs_flag
def test_what_it_cannot_restore_is_refused_before_the_first_step(ranks, llama, tmp_path):
    with fresh_accelerate():
        stock(loadstone.load(llama), tmp_path, 1, max_steps=1, **EACH_STEP).train()

    @isolated
    def run():
        model = loadstone.load(llama, strategy="fsdp")
        with pytest.raises(ValueError, match="optimizer state cannot be checkpointed"):
            stock(model, tmp_path, 2, **EACH_STEP)
        with pytest.raises(CheckpointError, match="resume with loadstone_fsdp.Trainer"):
            stock(model, tmp_path, 2).train(resume_from_checkpoint=True)
        split = stock(loadstone.load(llama, strategy="tp"), tmp_path, 2)
        for call in (split.evaluate, split.train):
            with pytest.raises(OptionError, match="another batch. Use loadstone_fsdp.Trainer"):
                call()
        with pytest.raises(OptionError, match="only if that has a config"):
            stock(loadstone.distribute(Custom(), "fsdp"), tmp_path, 2).train()
        with fresh_accelerate(), pytest.raises(OptionError, match="use_cpu=True"):
            arguments = transformers.TrainingArguments(str(tmp_path), save_strategy="no")
            transformers.Trainer(model, arguments, train_dataset=samples(2)).train()
        return split.state.global_step

    assert ranks(2).run(run) == [0, 0]
