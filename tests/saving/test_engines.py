"""Folders hold what vLLM and SGLang look for, and fail their validation where they would misread.

Both engines validate each group's ``weights`` and ``input_activations`` with compressed-tensors,
and nothing else of a group.
"""

import json
import re
import warnings

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from safetensors.torch import load_file

import loadstone
from loadstone import GroupedEncoding, Quantization
from tests.folders import encodings, forbid_rounding, tiny_moe
from tests.lowbit.encodings import ENCODINGS
from tests.models import reference, saved
from tests.quantized.expected import CHECKPOINTS, TOKENS
from tests.rounding import assert_close
from tests.saving.test_encodings import Stored, assert_transformers_agrees, quantization_config

WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
READERS = {"transformers", "vLLM", "SGLang"}
SERVERS = {"vLLM", "SGLang"}
ATTENTION = "model.layers.0.self_attn"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("experts"), "mixtral", num_experts_per_tok=4, **WIDE)


def convert(source, folder, **options):
    """The engines that are said to open the folder, having checked that of transformers."""
    with warnings.catch_warnings(action="ignore"):
        report = loadstone.convert(source, folder, **options)
    assert list(report.engines) == ["transformers", "vLLM", "SGLang", "llama.cpp", "Ollama"]
    assert not any(reason.endswith(".") for reason in report.engines.values() if reason)
    opening = {engine for engine, reason in report.engines.items() if reason is None}
    warning = next((text for text in report.warnings if "transformers cannot open" in text), None)
    assert (warning is None) == ("transformers" in opening)
    assert ("only Loadstone" in (warning or "")) == (not opening)
    assert_transformers_agrees(folder, loadstone.load(folder, device="cpu"), warning)
    if opening & SERVERS or not opening:
        assert passes_validation(folder) == bool(opening)
    return opening


def groups(folder):
    return list(quantization_config(folder)["config_groups"].values())


def passes_validation(folder):
    try:
        for group in groups(folder):
            QuantizationArgs.model_validate(group.get("weights"))
            QuantizationArgs.model_validate(group.get("input_activations", {}))
    except ValueError:
        return False
    return True


def weights_of(folder, module):
    """The arguments of the only group that targets a module by its name."""

    def matches(target):
        return re.match(target[3:], module) if target.startswith("re:") else target == module

    (group,) = (each for each in groups(folder) if any(map(matches, each["targets"])))
    return group["weights"]


def square_blocks(size):
    def repeat(fields):
        rows = len(fields["codes"])
        return {"scales": fields["scales"][::size].repeat_interleave(size, 0)[:rows]}

    return Stored(lambda _: GroupedEncoding.fp8(size, torch.float32), repeat)


def test_a_dense_folder_opens_wherever_folders_do(wide, tmp_path):
    engines = loadstone.convert(wide, tmp_path / "out").engines
    assert {engine for engine, reason in engines.items() if reason is None} == READERS
    assert ".gguf" in engines["llama.cpp"]
    assert ".gguf" in engines["Ollama"]


@pytest.mark.parametrize("scheme", ["int4", "int8", "asym_int4", "fp8", "mxfp4", "nvfp4"])
def test_each_scheme_opens_everywhere(wide, experts, tmp_path, scheme):
    assert convert(wide, tmp_path / "out", quantize=scheme) == READERS
    opening = SERVERS if scheme in ("asym_int4", "nvfp4") else READERS
    assert convert(experts, tmp_path / "experts", quantize=scheme) == opening
    version = json.loads((tmp_path / "out" / "loadstone.json").read_text())["format_version"]
    assert version == (1 if scheme in ("int4", "int8") else 2)


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK"])
def test_fp8_is_the_librarys_preset_and_reopens_without_a_note(wide, tmp_path, preset):
    options = {"quantize": "fp8"} if preset == "FP8_DYNAMIC" else {"plugins": [square_blocks(128)]}
    assert convert(wide, tmp_path / "out", **options) == READERS
    (group,), expected = groups(tmp_path / "out"), preset_name_to_scheme(preset, ["Linear"])
    for key in ("weights", "input_activations"):
        assert QuantizationArgs.model_validate(group[key]) == getattr(expected, key)
    report = loadstone.report(loadstone.load(tmp_path / "out", device="cpu"))
    assert not report.warnings
    assert not [note for note in report.notes if "activations" in note]


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("name", ["gptq-4", "gptq-4-asym", "awq-gemm", "awq-sym-experts"])
def test_awq_and_gptq_keep_their_values(tmp_path, monkeypatch, name):
    forbid_rounding(monkeypatch)
    engines = loadstone.convert(CHECKPOINTS / name, tmp_path / "out", dtype="fp32").engines
    assert (engines["transformers"], engines["vLLM"]) == (None, None)
    assert passes_validation(tmp_path / "out")
    unpacked = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = reference(tmp_path / "out", quantization_config=unpacked)
    source = loadstone.load(CHECKPOINTS / name, dequantize=True, dtype="fp32", device="cpu")
    with torch.no_grad():
        assert_close(theirs(TOKENS).logits, source(TOKENS).logits)


def test_mixed_schemes_target_the_fused_layers_too(wide, tmp_path):
    quantize = Quantization("int4", schemes={"k_proj": "int8"})
    assert convert(wide, tmp_path / "out", quantize=quantize) == READERS
    for module in ("q_proj", "k_proj", "v_proj", "qkv_proj"):
        assert weights_of(tmp_path / "out", f"{ATTENTION}.{module}")["num_bits"] == 8
    assert weights_of(tmp_path / "out", "model.layers.0.mlp.gate_up_proj")["num_bits"] == 4
    assert quantization_config(tmp_path / "out")["loadstone"]["format_version"] == 1


def test_experts_are_listed_under_the_names_that_sglang_seeks(tmp_path):
    source = saved(tmp_path / "source", "mixtral", **{**WIDE, "num_hidden_layers": 2})
    quantize = Quantization("int4", schemes={"k_proj": "int8"}, skip="layers.0")
    assert convert(source, tmp_path / "out", quantize=quantize) == SERVERS
    for projection in ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"):
        dense, low_bit = (f"model.layers.{n}.block_sparse_moe.experts.0.{projection}" for n in "01")
        assert dense in quantization_config(tmp_path / "out")["ignore"]
        assert weights_of(tmp_path / "out", low_bit)["num_bits"] == 4


def test_a_dense_stack_of_experts_is_ignored(tmp_path):
    tiny_moe("GptOss").save_pretrained(tmp_path / "source")
    loadstone.convert(tmp_path / "source", tmp_path / "out", quantize=Quantization(skip="experts"))
    ignore = quantization_config(tmp_path / "out")["ignore"]
    assert {f"model.layers.0.mlp.experts.0.{n}_proj" for n in ("gate", "up", "down")} <= {*ignore}


def test_a_low_bit_head_is_targeted_by_name(wide, tmp_path):
    plugin = Stored(ENCODINGS["asym_int4"], ends=("proj.weight", "lm_head.weight"))
    assert convert(wide, tmp_path / "out", plugins=[plugin]) == READERS
    assert groups(tmp_path / "out")[0]["targets"] == ["Linear", "lm_head"]


def test_fused_nvfp4_layers_share_their_global_scale(tmp_path):
    source = saved(tmp_path / "source", "bert")
    assert convert(source, tmp_path / "out", quantize="nvfp4") == READERS
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    query = next(name for name in tensors if name.endswith("query.weight_global_scale"))
    for other in ("key", "value"):
        assert tensors[query] == tensors[query.replace("query", other)]


@pytest.mark.parametrize(
    "plugin",
    [
        pytest.param(Stored(ENCODINGS["nf4"]), id="no format"),
        pytest.param(Stored(ENCODINGS["act_order"]), id="act-order"),
        pytest.param(Stored(ENCODINGS["int3"], ends=("embed_tokens.weight",)), id="embedding"),
        pytest.param(Stored(lambda _: GroupedEncoding.integer(3, 96)), id="a short group"),
    ],
)
def test_what_only_loadstone_reads_fails_validation(wide, tmp_path, plugin):
    assert not convert(wide, tmp_path / "out", plugins=[plugin])


@pytest.mark.parametrize("family", ["gpt2", "GraniteMoe"])
def test_transposed_weights_and_stacks_fail_validation(tmp_path, family):
    if family == "gpt2":
        saved(tmp_path / "source", family)
    else:
        tiny_moe(family).save_pretrained(tmp_path / "source")
    assert not convert(tmp_path / "source", tmp_path / "out", quantize="fp8")


def test_the_engines_read_a_packed_conv1d(tmp_path):
    source = saved(tmp_path / "source", "gpt2", n_embd=128, n_layer=1)
    assert convert(source, tmp_path / "out", quantize="int4") == SERVERS


def test_a_heads_zero_points_must_fill_whole_words(tmp_path):
    source = saved(tmp_path / "source", vocab_size=203, **WIDE)
    plugin = Stored(ENCODINGS["asym_int4"], ends=("lm_head.weight",))
    assert convert(source, tmp_path / "out", plugins=[plugin]) == {"transformers"}


@pytest.mark.parametrize("what", ["schemes", "global scales"])
def test_only_the_engines_refuse_fused_layers_that_differ(wide, tmp_path, what):
    widths = iter([3, 2, 2])
    plugin = Stored(ENCODINGS["nvfp4"])
    if what == "schemes":
        ends = ("q_proj.weight", "k_proj.weight", "v_proj.weight")
        plugin = Stored(lambda _: GroupedEncoding.integer(next(widths), 32), ends=ends)
    model = loadstone.load(wide, plugins=[plugin], device="cpu")
    loadstone.save(model, tmp_path / "saved")
    assert convert(tmp_path / "saved", tmp_path / "out") == {"transformers"}
    assert not passes_validation(tmp_path / "saved")
    assert not passes_validation(tmp_path / "out")
    assert encodings(loadstone.load(tmp_path / "out", device="cpu")) == encodings(model)


@pytest.mark.parametrize(
    ("options", "opening"),
    [
        ({"quantize": "int3"}, {"vLLM"}),
        ({"quantize": "asym_int8"}, {"vLLM"}),
        ({"quantize": Quantization("int4", skip="k_proj")}, set()),
        ({"quantize": Quantization("fp8", group_size=32)}, set()),
        ({"plugins": [square_blocks(32)]}, set()),
    ],
    ids=["int3", "asym_int8", "partly dense", "FP8 in groups", "FP8 in small blocks"],
)
def test_what_an_engine_lacks_is_reported(wide, tmp_path, options, opening):
    assert convert(wide, tmp_path / "out", **options) == {"transformers", *opening}


def test_sglang_cannot_tile_a_narrow_integer_layer(llama, tmp_path):
    assert convert(llama, tmp_path / "out", quantize="int4") == {"transformers", "vLLM"}
