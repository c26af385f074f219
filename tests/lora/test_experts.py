"""Adapters on experts: trained on low-bit stacks, and merged or attached in either saved form."""

import copy
import json
import pickle
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import loadstone
from loadstone import CheckpointError, Lora
from loadstone.testing.comparisons import with_weights_of
from tests.fsdp import training
from tests.lora.test_lora import FILE, assert_same, trained
from tests.models import TOKENS, edit_weights, randomised, reference, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
_SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
_SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"num_local_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 0}
_OTHER_FAMILIES = {"gpt_oss": {}, "llama4_text": {"intermediate_size_mlp": 96}}


def base_of(folder, family):
    if family not in _OTHER_FAMILIES:
        return saved(folder, family, num_hidden_layers=1)
    config = transformers.AutoConfig.for_model(family, **_SIZES, **_OTHER_FAMILIES[family])
    torch.manual_seed(0)
    randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder


def trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def moved(model):
    randomised(torch.nn.ParameterList(each for _, each in sorted(trainable(model).items())))
    return model


def gradients(model):
    model.train()(TOKENS, labels=TOKENS).loss.backward()
    return {name: each.grad for name, each in trainable(model).items()}


class DenseShapes(TorchDispatchMode):
    """The shapes of the ordinary tensors that operators return, forward and backward."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_floating_point():
            self.seen.add(tuple(sorted(result.shape[-2:])))
        return result


@pytest.mark.parametrize(
    ("family", "implementation", "targets"),
    [
        ("mixtral", "grouped_mm", {"target_modules": "all-linear", "r": 4}),
        ("mixtral", "batched_mm", {"target_modules": r".*\.(q_proj|w1|w2|w3)"}),
        ("qwen2_moe", "eager", {"target_modules": ["gate_proj", "up_proj"], "use_rslora": True}),
        ("gpt_oss", "grouped_mm", {"target_parameters": STACKS}),
        ("gpt_oss", "eager", {"target_parameters": STACKS[:1]}),
        ("llama4_text", None, {"target_parameters": STACKS}),
    ],
)
def test_qlora_on_experts_equals_lora_on_their_values(tmp_path, family, implementation, targets):
    base = base_of(tmp_path, family)
    options = {"experts_implementation": implementation} if implementation else {}
    low_bit = loadstone.load(base, quantize="nf4", model_kwargs=options)
    dense = with_weights_of(low_bit, reference(base, **options))
    stacks = {tuple(sorted(each.shape[1:])) for each in dense.parameters() if each.ndim == 3}

    def config():
        return peft.LoraConfig(**{"r": 3, "lora_alpha": 12} | targets)

    torch.manual_seed(0)
    theirs = moved(peft.get_peft_model(dense, config()))
    expected = gradients(theirs)
    assert any(".experts." in name for name in expected)
    wrapped = peft.get_peft_model(low_bit, config())
    attached = loadstone.load(base, quantize="nf4", model_kwargs=options, lora=config())
    attached.gradient_checkpointing_enable({"use_reentrant": False})
    for model in (wrapped, attached):
        assert trainable(model).keys() == expected.keys()
        model.load_state_dict(trainable(theirs), strict=False)
        with DenseShapes() as shapes:
            found = gradients(model)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        assert not stacks & shapes.seen
    for model in (copy.deepcopy(attached), pickle.loads(pickle.dumps(wrapped))):
        assert_same(model.eval(), theirs.eval())


def test_two_adapters_and_single_matrices_on_a_low_bit_base(tmp_path):
    base = base_of(tmp_path, "mixtral")
    low_bit = loadstone.load(base, quantize="nf4")
    models = []
    for model in (with_weights_of(low_bit, reference(base)), low_bit):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=[], target_parameters=[*STACKS, "q_proj.weight"])
        model = peft.get_peft_model(model, config)
        model.add_adapter("second", copy.deepcopy(config))
        model.base_model.set_adapter(["default", "second"])
        models.append(moved(model))
    torch.testing.assert_close(gradients(models[1]), gradients(models[0]), rtol=1e-4, atol=1e-5)
    assert_same(models[1].eval(), models[0].eval())


def test_qlora_on_experts_under_fsdp(ranks, tmp_path):
    base, folder = base_of(tmp_path / "base", "mixtral"), tmp_path / "adapter"
    trained(reference(base), folder, target_modules="all-linear")
    options = {"lora": Lora(folder, trainable=True), "quantize": "nf4"}

    def run():
        model = loadstone.load(base, strategy="fsdp", **options)
        result = training.train(model, tp=1)
        loadstone.save(model, tmp_path / "tuned")
        return result

    dense = with_weights_of(loadstone.load(base, quantize="nf4"), reference(base))
    expected = peft.PeftModel.from_pretrained(dense, folder, is_trainable=True)
    training.assert_same(ranks(2).run(run), training.train(expected))
    assert_same(loadstone.load(tmp_path / "tuned"), expected)
    assert_same(loadstone.load(tmp_path / "tuned", dequantize=True), expected)


def assert_merges_and_attaches(base, folder, expected):
    loadstone.convert(base, folder.parent / "converted", lora=folder)
    assert_same(reference(folder.parent / "converted"), expected)
    merged = loadstone.load(base, lora=folder)
    assert not isinstance(merged, peft.PeftModel)
    assert_same(merged, expected)
    attached = loadstone.load(base, lora=folder, merge_lora=False)
    assert_same(attached, expected)
    return attached


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_moe", {"target_modules": "all-linear", "use_rslora": True}),
        ("gpt_oss", {"target_parameters": STACKS, "rank_pattern": {"down_proj": 2}}),
        ("llama4_text", {"target_parameters": STACKS, "alpha_pattern": {"gate_up_proj": 5}}),
        ("llama", {"target_parameters": ["up_proj.weight"]}),
    ],
)
def test_an_adapter_on_parameters_merges(tmp_path, family, options):
    base, folder = base_of(tmp_path / "base", family), tmp_path / "adapter"
    assert_merges_and_attaches(base, folder, trained(reference(base), folder, **options))


def for_each_expert(base, folder, target_modules, **options):
    """Write an adapter as transformers 4 trained it. Returns its deltas added to the checkpoint."""
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "target_modules": target_modules}
    config |= options
    weights, factors = load_file(base / "model.safetensors"), {}

    def setting(kind, module, default):
        patterns = config.get(kind, {})
        return next((v for k, v in patterns.items() if module.endswith(f".{k}")), default)

    torch.manual_seed(1)
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        if re.fullmatch(target_modules, module):
            rank, alpha = setting("rank_pattern", module, 4), setting("alpha_pattern", module, 12)
            down, up = torch.randn(rank, weight.shape[1]) / 9, torch.randn(len(weight), rank) / 9
            key = f"base_model.model.{module}"
            factors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
            scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
            weights[name] = weight + scale * up @ down
    folder.mkdir()
    save_file(factors, folder / FILE)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    transformers.AutoConfig.from_pretrained(base).save_pretrained(folder.parent / "by hand")
    save_file(weights, folder.parent / "by hand" / "model.safetensors", {"format": "pt"})
    return reference(folder.parent / "by hand")


@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("mixtral", r".*\.(w[123]|gate|q_proj)", {"use_rslora": True, "lora_dropout": 0.1}),
        (
            "mixtral",
            r".*\.(w[123]|gate)",
            {"rank_pattern": {"w1": 2, "2.w2": 7, "gate": 3}, "alpha_pattern": {"1.w3": 5}},
        ),
        ("mixtral", r".*experts\.[02]\.w3", {}),
        ("qwen2_moe", r".*_proj", {"rank_pattern": {"down_proj": 2}, "use_rslora": True}),
    ],
    ids=["rslora", "patterns", "some experts", "shared expert"],
)
def test_a_delta_for_each_expert_keeps_its_scale(tmp_path, family, targets, options):
    base, folder = base_of(tmp_path / "base", family), tmp_path / "adapter"
    expected = for_each_expert(base, folder, targets, **options)
    loadstone.save(assert_merges_and_attaches(base, folder, expected), tmp_path / "again")
    assert_same(peft.PeftModel.from_pretrained(reference(base), tmp_path / "again"), expected)


@pytest.mark.parametrize(
    ("dropped", "message"),
    [("2.w1.lora_", r"lacks .*experts\.2\.w1"), ("2.w1.lora_B", r"for .*experts\.2\.w1\. .*need")],
)
def test_a_missing_expert_is_refused(tmp_path, dropped, message):
    base, folder = base_of(tmp_path / "base", "mixtral"), tmp_path / "adapter"
    for_each_expert(base, folder, r".*\.w[123]")
    edit_weights(folder, lambda all: {k: v for k, v in all.items() if dropped not in k}, FILE)
    with pytest.raises(CheckpointError, match=message):
        loadstone.plan(base, lora=folder)


def test_a_refresh_copies_or_merges_an_adapter_on_stacks(tmp_path):
    base, folder = base_of(tmp_path / "base", "mixtral"), tmp_path / "adapter"
    source = trained(reference(base), folder, target_modules="all-linear")
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    dense = with_weights_of(loadstone.load(base, quantize="nf4"), reference(base))
    expected = peft.PeftModel.from_pretrained(dense, folder)
    for given in (folder, source):
        model = loadstone.load(base, quantize="nf4", lora=copy.deepcopy(config))
        gradients(model)  # torch takes each stack out of its module and puts it back.
        assert_same(loadstone.load_into(model, given).eval(), expected)
    assert_same(loadstone.load_into(reference(base), source), source)
    assert_same(loadstone.load_into(reference(base), model), expected)
    actor = loadstone.load_into(loadstone.load(base, quantize="nf4"), source)
    assert_same(actor, loadstone.load(base, quantize="nf4", lora=folder))


def test_a_refresh_takes_a_delta_for_each_expert_only_at_the_same_scale(tmp_path):
    base, folder = base_of(tmp_path / "base", "mixtral"), tmp_path / "adapter"
    expected = for_each_expert(base, folder, r".*\.w[123]")

    def live(**options):
        options = {"r": 4, "lora_alpha": 12, "target_modules": ["w1", "w2", "w3"]} | options
        return peft.get_peft_model(reference(base), peft.LoraConfig(**options)).eval()

    assert_same(loadstone.load_into(live(), folder), expected)
    for options, message in [
        ({"lora_alpha": 8}, r"rank 4 and scale 3 for .*down_proj, .* rank 4 and scale 2"),
        ({"target_modules": ["w2"]}, r"rank 8 and scale 3 for .*gate_up_proj, .* no delta"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            loadstone.load_into(live(**options), folder)
