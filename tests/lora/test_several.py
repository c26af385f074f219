"""Several adapters on one model: which are active, which train, and each of them only once."""

import os
import shutil

import peft
import pytest
import torch
import transformers

import loadstone
from loadstone import CheckpointError, Lora, OptionError
from tests.lora.cases import FILE
from tests.lora.test_base_model import new
from tests.lora.test_lora import assert_same, trained
from tests.models import TOKENS, reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def state(model):
    return model.active_adapters, {n for n, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("first", [None, "style"])
def test_the_same_are_active_and_train_after_a_save(llama, tmp_path, first):
    alone = trained(reference(llama), tmp_path / "a")
    model = loadstone.load(llama, lora=[Lora(tmp_path / "a", name=first), new()])
    model.add_adapter("spare", new(target_modules=["up_proj"]))
    out = tmp_path / "out"
    loadstone.save(model, out)
    for again in (loadstone.load(out), loadstone.load(llama, lora=out)):
        assert list(again.peft_config) == list(model.peft_config)
        assert state(again) == state(model)
        assert_same(again, model)
    assert_same(loadstone.load(out, merge_lora=True), model)
    shutil.rmtree(out / "adapter_1")
    with pytest.warns(loadstone.LoadstoneWarning, match="lacks the adapter 'adapter_1'"):
        loadstone.load(out)
    assert_same(loadstone.load(out / (first or "") / FILE), alone)


def test_one_adapter_goes_on_training_only_if_it_is_attached(llama, tmp_path):
    model = loadstone.load(llama, lora=new())
    loadstone.save(model, tmp_path / "out")
    assert state(loadstone.load(tmp_path / "out", merge_lora=False)) == state(model)
    assert not isinstance(loadstone.load(tmp_path / "out"), peft.PeftModel)
    assert not state(loadstone.load(llama, lora=tmp_path / "out", merge_lora=False))[1]


def test_a_stock_trainer_resumes_and_finds_the_best_with_all_of_them(llama, tmp_path):
    trained(reference(llama), tmp_path / "a")
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]

    def train(folder, resume=None, **settings):
        model = loadstone.load(llama, lora=[tmp_path / "a", new(task_type="CAUSAL_LM")], seed=0)
        settings |= {"max_steps": 4, "learning_rate": 1e-2, "save_steps": 2, "use_cpu": True}
        arguments = transformers.TrainingArguments(folder, label_names=["labels"], **settings)
        before = state(model)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        trainer.train(resume)
        assert state(model) == before
        return model.eval()

    whole, halfway = train(tmp_path / "whole"), tmp_path / "whole" / "checkpoint-2"
    resumed = train(tmp_path / "resumed", str(halfway))
    assert_same(resumed, whole)
    assert_same(loadstone.load(tmp_path / "resumed" / "checkpoint-4"), whole)
    resumed.set_adapter("default")
    assert resumed.active_adapters == ["default"]
    # The loss falls, so by this measure the earlier checkpoint is the best.
    measure = {"eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
    best = train(tmp_path / "best", load_best_model_at_end=True, **measure)
    assert_same(best, loadstone.load(halfway))


def test_one_adapter_under_many_spellings_is_applied_once(llama, tmp_path, monkeypatch):
    folder = tmp_path / "a"
    expected = trained(reference(llama), folder)
    monkeypatch.chdir(tmp_path)
    spellings = ["a", "./llama/../a/", folder / FILE, Lora(tmp_path, subfolder="a")]
    if os.name == "posix":
        (tmp_path / "link").symlink_to(folder)
        spellings.append("link")
    assert_same(loadstone.load(folder, lora=spellings), expected)
    assert_same(loadstone.load(folder, lora=Lora("a", weight=0)), reference(llama))
    with pytest.raises(OptionError, match="twice, with different options"):
        loadstone.plan(llama, lora=[Lora(folder, name="x"), Lora("a", name="y")])


def test_an_adapter_beneath_another_is_not_applied_again(llama, tmp_path):
    trained(reference(llama), tmp_path / "a")
    model = peft.get_peft_model(loadstone.load(tmp_path / "a"), new(use_dora=True))
    loadstone.save(model, tmp_path / "b")
    assert_same(loadstone.load(llama, lora=[tmp_path / "a", tmp_path / "b"]), model)
    assert_same(loadstone.load(tmp_path / "a", lora=tmp_path / "b"), model)


def test_attached_adapters_cannot_disagree_on_a_weight_of_the_base(llama, tmp_path):
    for seed in (1, 2):
        trained(reference(llama), tmp_path / str(seed), seed=seed)
        values = {"model.norm.weight": torch.full([64], float(seed))}
        torch.save(values, tmp_path / str(seed) / "non_lora_trainables.bin")
    with pytest.raises(CheckpointError, match="Two adapters replace model.norm.weight"):
        loadstone.load(llama, lora=[tmp_path / "1", tmp_path / "2"], merge_lora=False)
