"""Checkpoints whose tensors do not quite match the model."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import loadstone
from loadstone import CheckpointError, LoadstoneWarning, OptionError
from tests.models import (
    assert_identical,
    edit_json,
    edit_weights,
    randomised,
    reference,
    saved,
    tiny,
)

UP = "model.layers.1.mlp.up_proj.weight"


def renamed(change):
    return lambda tensors: {change(name): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("name", [UP, "lm_head.weight", "model.norm.weight"])
@pytest.mark.parametrize("architectures", [["LlamaForCausalLM"], None])
def test_an_absent_tensor_is_named_before_any_is_read(llama, reads, quantize, name, architectures):
    edit_weights(llama, lambda tensors: tensors.pop(name))
    edit_json(llama / "config.json", architectures=architectures)
    for kind in (None, transformers.AutoModelForCausalLM):
        with pytest.raises(CheckpointError, match=f"Missing: {name}"):
            loadstone.load(llama, quantize=quantize, mmap=False, model_class=kind)
    assert max(offset for _, offset, _ in reads) <= 8


@pytest.mark.parametrize("expert", [0, 2, 3])
def test_an_absent_expert_is_named(tmp_path, expert):
    name = f"model.layers.0.block_sparse_moe.experts.{expert}.w3.weight"
    edit_weights(saved(tmp_path, "mixtral"), lambda tensors: tensors.pop(name))
    with pytest.raises(CheckpointError, match=name):
        loadstone.load(tmp_path)


def test_a_wrong_shape_or_an_integer_weight_is_named(llama):
    edit_weights(llama, lambda t: t.update({UP: t[UP].T.contiguous()}))
    with pytest.raises(CheckpointError, match=rf"{UP} has shape \[64, 96\].*\[96, 64\]"):
        loadstone.plan(llama)
    edit_weights(llama, lambda t: t.update({UP: t[UP].T.contiguous().to(torch.int8)}))
    with pytest.raises(CheckpointError, match=f"{UP} is int8"):
        loadstone.plan(llama)


def test_allow_missing_initialises_only_what_is_absent(llama):
    expected = reference(llama)
    edit_weights(llama, lambda tensors: tensors.pop(UP))
    model = loadstone.load(llama, allow_missing="up_proj", mmap=False)
    assert model.get_parameter(UP).std().item() == pytest.approx(0.02, rel=0.1)
    assert loadstone.report(model)[UP].origin == "initialised"
    expected.get_parameter(UP).data.copy_(model.get_parameter(UP))
    assert_identical(model, expected)


def test_unused_tensors_get_one_warning_unless_harmless(llama):
    extra = ["extra.a", "extra.b", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    edit_weights(llama, lambda tensors: tensors.update({name: torch.ones(2) for name in extra}))
    with pytest.warns(LoadstoneWarning, match="extra.a, extra.b\\.") as caught:
        model = loadstone.load(llama)
    assert [warning.filename for warning in caught] == [__file__]
    assert loadstone.report(model).unused == ("extra.a", "extra.b")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.module._fsdp_wrapped_module.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp._orig_mod."),
        lambda name: name.replace("model.", "model.module."),
    ],
)
def test_wrapper_names_are_seen_through(llama, wrap):
    expected = reference(llama)
    edit_weights(llama, renamed(wrap))
    assert_identical(loadstone.load(llama), expected)


@pytest.mark.parametrize("twin", [f"module.{UP}", f"_orig_mod.{UP}", UP.removeprefix("model.")])
def test_two_names_for_one_parameter_are_refused(llama, twin):
    edit_weights(llama, lambda tensors: tensors.update({twin: tensors[UP] + 1}))
    with pytest.raises(CheckpointError, match="Keep only one") as error:
        loadstone.load(llama)
    assert twin in str(error.value)


def test_a_base_checkpoint_gets_a_new_head_and_the_reverse(tmp_path):
    base = tiny("bert", "BertModel")
    base.save_pretrained(tmp_path / "base")
    kind = transformers.AutoModelForSequenceClassification
    with pytest.warns(LoadstoneWarning, match="classifier.weight, classifier.bias.*afresh"):
        model = loadstone.load(tmp_path / "base", model_class=kind, config={"num_labels": 5})
    assert_identical(model.bert, base)
    assert model.classifier.weight.shape == (5, 64)
    assert model.classifier.weight.std().item() == pytest.approx(0.02, rel=0.2)

    model.save_pretrained(tmp_path / "head")
    with pytest.warns(LoadstoneWarning, match="does not use.*classifier"):
        assert_identical(loadstone.load(tmp_path / "head", model_class="AutoModel"), base)
    with pytest.raises(CheckpointError, match="classifier.weight has shape.*\n.*\n.*allow_missing"):
        loadstone.load(tmp_path / "head", config={"num_labels": 3})
    with pytest.warns(LoadstoneWarning, match="classifier.weight"):
        three = loadstone.load(
            tmp_path / "head", config={"num_labels": 3}, allow_missing="classifier"
        )
    assert three.classifier.weight.shape == (3, 64)


def test_only_what_the_task_class_adds_may_be_absent(tmp_path):
    kind = transformers.BertForSequenceClassification
    with pytest.warns(LoadstoneWarning) as caught:
        loadstone.load(saved(tmp_path / "mlm", "bert"), model_class=kind)
    assert "bert.pooler.dense.weight" in str(caught[0].message)

    tiny("bert", "BertModel").save_pretrained(tmp_path / "base")
    edit_weights(tmp_path / "base", lambda t: {n: v for n, v in t.items() if "pooler" not in n})
    with pytest.raises(CheckpointError, match="Missing: bert.pooler.dense.weight"):
        loadstone.load(tmp_path / "base", model_class=kind)


def test_gamma_is_renamed_only_under_layer_norm(tmp_path):
    class WithGamma(transformers.BertModel):
        def __init__(self, config):
            super().__init__(config)
            self.gamma = nn.Parameter(torch.ones(3))

    expected = randomised(WithGamma(tiny("bert").config))
    expected.save_pretrained(tmp_path)
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new_name, old_name in old.items():
        edit_weights(tmp_path, renamed(lambda n, a=new_name, b=old_name: n.replace(a, b)))
    assert_identical(loadstone.load(tmp_path, model_class=WithGamma), expected)


@pytest.mark.parametrize("names", [["head"], ["embedding"], ["head", "embedding"]])
def test_tied_weights_under_either_name_or_both_are_one_parameter(tmp_path, names):
    expected = reference(saved(tmp_path, tie_word_embeddings=True))
    keys = {"head": "lm_head.weight", "embedding": "model.embed_tokens.weight"}

    def store(tensors):
        weight = tensors.pop(keys["embedding"])
        tensors.update({keys[name]: weight.clone() for name in names})

    edit_weights(tmp_path, store)
    assert_identical(loadstone.load(tmp_path), expected)


def test_tied_weights_that_differ_are_both_kept_and_stay_untied(tmp_path):
    saved(tmp_path, tie_word_embeddings=True)
    head = reference(tmp_path).lm_head.weight.detach().clone()
    head[-1, -1] += 1
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": head}))
    with pytest.warns(LoadstoneWarning, match="lm_head.weight.*untied"):
        model = loadstone.load(tmp_path)
    model.tie_weights()
    assert torch.equal(model.lm_head.weight, head)
    assert_identical(model, reference(tmp_path))


class Custom(transformers.LlamaPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.dense = nn.Linear(4, 4)
        self.mix = nn.Parameter(torch.full((4,), 0.25))
        self.register_buffer("angles", torch.arange(8).float().sin(), persistent=False)
        self.register_buffer("ramp", torch.linspace(0, 1, 5), persistent=False)
        self.register_buffer("mask", torch.ones(3000, 3000, dtype=torch.bool).tril(), False)
        self.register_buffer("steps", torch.tensor(0))
        self.post_init()

    def _init_weights(self, module):
        if module is self:
            self.dense.weight.data.fill_(7)


def test_custom_buffers_are_computed_and_an_initialiser_cannot_overwrite(tmp_path):
    expected = randomised(Custom(tiny().config))
    expected.steps += 5
    expected.save_pretrained(tmp_path)
    assert_identical(loadstone.load(tmp_path, model_class=Custom), expected)
    fresh = loadstone.load(tmp_path, model_class=Custom, weights=False)
    assert (fresh.dense.weight == 7).all()
    assert (fresh.mix == 0.25).all()


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_cast_that_overflows_names_the_tensor(tmp_path, stored):
    edit_weights(saved(tmp_path, dtype=stored), lambda t: t[UP][3, 3].fill_(-float("inf")))
    assert loadstone.load(tmp_path, dtype="float16").get_parameter(UP)[3, 3] == -float("inf")
    edit_weights(tmp_path, lambda tensors: tensors[UP][5, 5].fill_(2**17))
    with pytest.raises(CheckpointError, match=f"{UP} holds 131072.*float16"):
        loadstone.load(tmp_path, dtype="float16")


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "LlamaForCausalLM"),
        ("llama", "LlamaModel"),
        ("llama", "LlamaForSequenceClassification"),
        ("bert", "BertForMaskedLM"),
        ("bert", "BertForQuestionAnswering"),
        ("t5", "T5ForConditionalGeneration"),
    ],
)
def test_with_no_architectures_the_tensors_decide(tmp_path, family, name):
    expected = tiny(family, name)
    expected.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", remove=["architectures"])
    assert_identical(loadstone.load(tmp_path), expected)


def test_classes_that_fit_equally_are_not_guessed(tmp_path):
    tiny("bert", "BertForSequenceClassification", num_labels=1).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", remove=["architectures"])
    with pytest.raises(
        OptionError, match="BertForMultipleChoice and BertForSequenceClassification"
    ):
        loadstone.load(tmp_path)


def test_a_plain_module_class_needs_no_config(tmp_path):
    expected = nn.Linear(3, 5)
    save_file(expected.state_dict(), tmp_path / "linear.safetensors")
    options = {"in_features": 3, "out_features": 5}
    assert_identical(
        loadstone.load(tmp_path, model_class=nn.Linear, model_kwargs=options), expected
    )


@pytest.mark.parametrize(
    ("family", "task", "head"),
    [("t5", "QuestionAnswering", "qa_outputs"), ("whisper", "AudioClassification", "classifier")],
)
def test_a_head_on_a_class_with_no_base_model_is_new_and_dense(tmp_path, family, task, head):
    with pytest.warns(LoadstoneWarning) as caught:
        plan = loadstone.report(
            loadstone.load(
                saved(tmp_path, family), model_class=f"AutoModelFor{task}", quantize="int4"
            )
        )
    assert f"{head}.weight" in str(caught[0].message)
    assert f"{head}.weight" in plan
    assert plan[f"{head}.weight"].dense_reason == "head"
