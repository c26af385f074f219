"""Which adapters are active, and which train, after a resume."""

import peft
import pytest
import torch
import transformers
from loadstone_fsdp import load_state, save_state

import loadstone
from tests.fsdp.test_trainer import fit, trainer
from tests.fsdp.training import assert_same, sgd, train
from tests.models import outputs, randomised, tiny


def adapted(seed=0, **more):
    def config(*targets):
        return peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=list(targets), **more)

    model = peft.get_peft_model(tiny(num_hidden_layers=1), config("q_proj", "v_proj"))
    model.add_adapter("second", config("v_proj", "down_proj"))
    model.add_adapter("third", config("o_proj"))
    randomised(torch.nn.ParameterList(p for n, p in model.named_parameters() if "lora_" in n), seed)
    return model.eval()


def selection(model):
    trainable = [name for name, each in model.named_parameters() if each.requires_grad]
    return model.active_adapter, model.active_adapters, model.get_layer_status(), trainable


def stack_and_freeze(model):
    model.base_model.set_adapter(["default", "second"])
    model.set_requires_grad("default", False)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (stack_and_freeze, {}),
        (lambda model: model.set_adapter("third"), {"modules_to_save": ["lm_head"]}),
        (lambda model: model.base_model.disable_adapter_layers(), {}),
    ],
    ids=["stacked", "switched", "disabled"],
)
def test_load_state_restores_the_selection(tmp_path, change, options):
    change(model := adapted(**options))
    save_state(model, None, tmp_path)
    load_state(other := adapted(1, **options), None, tmp_path)
    assert selection(other) == selection(model) != selection(adapted(**options))
    assert torch.equal(outputs(other), outputs(model))


def test_a_weight_of_the_base_that_was_trained_and_then_frozen_is_kept(tmp_path):
    models = [adapted(), adapted()]
    norms = [model.base_model.model.model.norm.requires_grad_(True) for model in models]
    optimizers = [sgd(model) for model in models]
    train(models[0], optimizer=optimizers[0])
    norms[0].requires_grad_(False)
    save_state(models[0], optimizers[0], tmp_path)
    load_state(models[1], optimizers[1], tmp_path)
    assert torch.equal(norms[0].weight, norms[1].weight)
    assert not norms[1].weight.requires_grad


class FreezeDefault(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 1:
            model.set_requires_grad("default", False)


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_trainer_resumes_with_the_selection_that_it_saved(ranks, tmp_path, strategy):
    def stacked():
        model = adapted()
        model.base_model.set_adapter(["default", "second"])
        return model

    def run(build, **options):
        model = loadstone.distribute(build(), strategy)
        saving = {"save_strategy": "steps", "save_steps": 2, "callbacks": [FreezeDefault()]}
        return fit(trainer(model, tmp_path, 2, **saving), **options), selection(model)

    ranks(2).run(run, stacked)
    found = ranks(2).run(run, lambda: adapted(1), resume_from_checkpoint=tmp_path / "checkpoint-2")
    alone = trainer(stacked(), tmp_path / "alone", 1, transformers.Trainer, [FreezeDefault()])
    assert_same([each[0] for each in found], fit(alone))
    assert found[0][1] == selection(alone.model)
