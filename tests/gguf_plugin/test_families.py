"""Families of models: files from llama.cpp's converter, fused attention and their settings."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from loadstone_gguf import names
from transformers import AutoTokenizer

import loadstone
from loadstone import CheckpointError
from tests.gguf_plugin.make_fixtures import FIXTURES, MODELS, PROMPT
from tests.gguf_plugin.test_models import assert_same
from tests.gguf_plugin.writing import FAMILIES, original, tensors_of, write

SLIDING, FULL = "sliding_attention", "full_attention"


def with_keys(folder, model, keys, **options):
    architecture = FAMILIES[type(model).__name__.removesuffix("ForCausalLM")][0]
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    return write(folder / "x.gguf", model, keys=keys, **options)


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_file_gives_the_logits_of_the_original_and_of_llama_cpp(name):
    model, expected = loadstone.load(FIXTURES / f"{name}.gguf"), np.load(FIXTURES / f"{name}.npz")
    assert type(model).__name__ == f"{MODELS[name][0]}ForCausalLM"
    with torch.no_grad():
        logits = model(torch.from_numpy(expected["inputs"])[None]).logits[0, -1].numpy()
    # llama.cpp looks GELU up in a table of float16.
    has_gelu = name.startswith(("gemma", "phi2"))
    for source, bound in (("original", 1e-5), ("llama_cpp", 1e-3 if has_gelu else 1e-4)):
        assert np.linalg.norm(logits - expected[source]) < bound * np.linalg.norm(logits), source


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_file_gives_the_tokens_of_llama_cpp(tmp_path, name):
    loadstone.convert(FIXTURES / f"{name}.gguf", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode(PROMPT) == np.load(FIXTURES / f"{name}.npz")["ids"].tolist()
    stops = loadstone.load(tmp_path).generation_config.eos_token_id
    assert tokenizer.convert_tokens_to_ids("<|end|>") in stops


@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_of_names_runs_backwards(family):
    model = original(family)
    table = names.FAMILIES[model.config.model_type].names
    inverse = {ours: theirs for theirs, ours in table.items()}
    assert len(inverse) == len(table)
    found = {names.translate(name, inverse) for name, _ in model.named_parameters()}
    stored = {name for name in tensors_of(model) if "_up_exps" not in name}
    assert found == {name.replace("_gate_exps", "_gate_up_exps") for name in stored}


def _fuse(model):
    tensors, changes = tensors_of(model), {}
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [name.replace("_q.", f"_{letter}.") for letter in "qkv"]
        changes[name.replace("_q.", "_qkv.")] = np.concatenate([tensors[each] for each in parts])
        changes |= dict.fromkeys(parts)
    return changes


@pytest.mark.parametrize(
    ("family", "settings"),
    [("Llama", {"attention_bias": True}), ("Qwen2Moe", {}), ("Gemma2", {}), ("Phi", {})],
)
def test_fused_attention_is_split(tmp_path, family, settings):
    model = original(family, **settings)
    assert_same(loadstone.load(write(tmp_path / "x.gguf", model, tensors=_fuse(model))), model)


def test_fused_attention_that_does_not_fit(tmp_path, tiny_llama):
    fused = _fuse(tiny_llama)
    cases = {
        "both blk.1.attn_qkv.weight and blk.1.attn_k": {"blk.1.attn_k.weight": (32, 64)},
        "blk.1.attn_qkv.weight has 127 rows": {"blk.1.attn_qkv.weight": (127, 64)},
        "the 96 rows of blk.0.attn_qkv.weight": {"blk.0.attn_qkv.weight": (96, 64)},
    }
    for message, shapes in cases.items():
        changes = fused | {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        with pytest.raises(CheckpointError, match=message):
            loadstone.plan(write(tmp_path / "x.gguf", tiny_llama, tensors=changes))


def test_separate_attention_is_joined_for_phi3(tmp_path):
    model, changes = original("Phi3"), {}
    for name, fused in tensors_of(model).items():
        if "qkv" in name:
            parts = zip("qkv", np.split(fused, [64, 96]), strict=True)
            changes |= {name: None, **{name.replace("qkv", n): part for n, part in parts}}
    assert_same(loadstone.load(write(tmp_path / "x.gguf", model, tensors=changes)), model)


PATTERN = "attention.sliding_window_pattern"
_NARROW = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "query_pre_attn_scalar": 2}
_DOUBLED = {"rope_type": "longrope", "short_factor": [2.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("Gemma2", {"layer_types": [FULL, SLIDING]}, {PATTERN: [False, True]}),
        ("Gemma3", {"layer_types": [SLIDING, SLIDING, FULL] * 2}, {PATTERN: 3}),
        ("Gemma3", {"layer_types": [FULL] * 6}, {"attention.sliding_window": None}),
        ("Gemma3", {"final_logit_softcapping": 0.5}, {"final_logit_softcapping": 0.5}),
        ("Gemma2", {**_NARROW, "num_hidden_layers": 46}, {}),
        ("Gemma3", {**_NARROW, "num_hidden_layers": 62}, {}),
        ("Phi", {"hidden_size": 176, "partial_rotary_factor": 0.69}, {}),
        ("Phi3", {"sliding_window": None}, {"attention.sliding_window": 0}),
        ("Phi3", {"rope_parameters": {**_DOUBLED, "factor": 1.0}}, {"rope.scaling.factor": 2.0}),
        ("Qwen2Moe", {"norm_topk_prob": True}, {"expert_weights_norm": True}),
        ("Mixtral", {}, {"expert_weights_scale": 1.0, "expert_gating_func": 1}),
        ("Qwen3", {}, {"pooling_type": 3, "attention.sliding_window": 0, "expert_count": 0}),
    ],
)
def test_a_setting_is_honoured(tmp_path, family, settings, keys):
    model = original(family, **settings)
    assert_same(loadstone.load(with_keys(tmp_path, model, keys)), model)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("Llama", "attention.scale", 0.5),
        ("Llama", "final_logit_softcapping", 30.0),
        ("Llama", "embedding_length", 128),
        ("Llama", "novel", [1, 2]),
        ("Mistral", "attention.sliding_window", -1),
        ("Mistral", PATTERN, 2),
        ("Mixtral", "expert_count", 8),
        ("Mixtral", "expert_weights_norm", False),
        ("Qwen2", "attention.sliding_window", 4),
        ("Qwen3Moe", "expert_gating_func", 2),
        ("Qwen3Moe", "expert_weights_scale", 2.5),
        ("Gemma", "rope.dimension_count", 16),
        ("Gemma2", "rope.freq_base_swa", 50.0),
        ("Gemma2", "attn_logit_softcapping", "50"),
        ("Gemma2", PATTERN, [True]),
        ("Gemma3", "attn_logit_softcapping", 50.0),
        ("Phi", "rope.dimension_count", 18),
        ("Phi3", "rope.scaling.type", "yarn"),
    ],
)
def test_a_setting_that_the_class_lacks_is_refused(tmp_path, family, key, value):
    with pytest.raises(CheckpointError, match=key):
        loadstone.plan(with_keys(tmp_path, original(family), {key: value}))


def test_gemma_3_does_not_default_to_float16(tmp_path):
    path = write(tmp_path / "x.gguf", original("Gemma3"), Type.F16)
    assert loadstone.plan(path).dtype == "bfloat16"
