"""Every encoding is saved exactly, and transformers opens a folder unless a warning says not."""

import dataclasses
import json
import warnings

import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, disable_quantization
from safetensors.torch import load_file

import loadstone
from loadstone import GroupedEncoding, LazyTensor, Quantization, Step, hookimpl
from tests.folders import assert_same_state, encodings, tiny_moe
from tests.lowbit.encodings import ENCODINGS, SCHEMES, random_fields, reference_values
from tests.models import edit_json, outputs, reference, saved
from tests.rounding import assert_close

UP = "model.layers.1.mlp.up_proj.weight"
FORMATS = {
    "pack-quantized": "int2 int3 asym_int4 asym_int8_row act_order asym_act_order",
    "float-quantized": "fp8_row fp8_block",
    "mxfp4-pack-quantized": "mxfp4",
    "nvfp4-pack-quantized": "nvfp4",
}


class Stored:
    """Presents a dense checkpoint's matrices as random low-bit ones, and keeps their values."""

    def __init__(self, make, change=None, ends=("proj.weight",)):
        self.make, self.change, self.ends, self.values = make, change, ends, {}

    @hookimpl
    def adapt_state_dict(self):
        return Step("random-fields", self.replace, stage="decode")

    def replace(self, tensors, context):
        result = dict(tensors)
        for seed, name in enumerate(name for name in tensors if name.endswith(self.ends)):
            shape = tensors[name].shape
            encoding = self.make(shape[1])
            fields = random_fields(encoding, *shape, seed)
            fields |= self.change(fields) if self.change else {}
            self.values[name] = reference_values(encoding, fields)
            result[name] = LazyTensor.from_encoded(encoding, fields, shape, torch.float32)
        return result


@pytest.fixture(autouse=True)
def allow_little_staging(monkeypatch):
    monkeypatch.setattr("loadstone.base.request.MIN_STAGING_BYTES", 1)


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def packings(model):
    held = ((name, getattr(module, "_held", {})) for name, module in model.named_modules())
    return {(name, key): each.packing for name, table in held for key, each in table.items()}


def round_trip(source, tmp_path, **options):
    """`save` and `convert` write the same folder. Returns it, reopened, and the warning."""
    model = loadstone.load(source, device="cpu", **options)
    with warnings.catch_warnings(action="ignore"):
        loadstone.save(model, tmp_path / "saved")
        # So little staging memory cuts every weight into several blocks.
        report = loadstone.convert(source, tmp_path / "out", staging_bytes=1 << 15, **options)
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "saved" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()
    again = loadstone.load(tmp_path / "out", device="cpu")
    assert encodings(again)
    assert packings(again) == packings(model)
    assert_same_state(again, model)
    return again, next((w for w in report.warnings if "transformers cannot open" in w), None)


def assert_transformers_agrees(folder, model, warning):
    if warning:
        assert "dequantize=True" in warning
        with pytest.raises(ValueError, match="only_loadstone_reads_this"):
            reference(folder)
        return
    theirs = reference(folder)
    outputs(theirs)  # The first call unpacks the weights.
    theirs.apply(disable_quantization)  # For FP8 it would round the activations, as engines do.
    logits = outputs(theirs)
    expected = loadstone.load(folder, device="cpu", dequantize=True)
    for name, encoding in encodings(model).items():
        weight = expected.get_parameter(name).data
        if encoding.startswith("nvfp4"):  # The library unpacks these to bfloat16.
            weight.copy_(weight.bfloat16())
        assert torch.equal(theirs.get_parameter(name), weight), name
    assert_close(logits, outputs(expected))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return saved(folder, hidden_size=128, intermediate_size=256, num_hidden_layers=1)


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_stored_encoding_comes_back(wide, tmp_path, name):
    plugin = Stored(ENCODINGS[name])
    model, warning = round_trip(wide, tmp_path, plugins=[plugin])
    for key, values in plugin.values.items():
        assert torch.equal(model.get_submodule(key.removesuffix(".weight")).weight, values)
    config = quantization_config(tmp_path / "out")
    expected = next((f for f, names in FORMATS.items() if name in names.split()), "loadstone")
    assert config["format"] == expected
    assert bool(warning) == (expected == "loadstone" or "act_order" in name)
    assert_transformers_agrees(tmp_path / "out", model, warning)
    manifest = json.loads((tmp_path / "out" / "loadstone.json").read_text())
    assert manifest["format_version"] == config["loadstone"]["format_version"] == 2
    if expected == "loadstone":  # vLLM validates only this part of a group.
        with pytest.raises(ValueError, match="only_loadstone_reads_this"):
            QuantizationArgs.model_validate(config["config_groups"]["group_0"]["weights"])


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        *((each, "fp32") for each in SCHEMES),
        *((each, "bf16") for each in ("fp8", "mxfp4", "nvfp4")),
        ("mxfp4", "fp16"),
    ],
)
def test_a_scheme_is_rounded_as_it_is_written(llama, tmp_path, scheme, dtype):
    model, warning = round_trip(llama, tmp_path, quantize=scheme, dtype=dtype)
    assert bool(warning) == (scheme == "nf4")
    assert_transformers_agrees(tmp_path / "out", model, warning)


@pytest.mark.parametrize(
    ("quantize", "opens"),
    [
        *((scheme, True) for scheme in ("int3", "fp8", "mxfp4")),
        *((scheme, False) for scheme in ("asym_int4", "nvfp4", "nf4")),
        (Quantization("fp8", group_size=32), False),
    ],
    ids=str,
)
def test_experts_are_stored_one_by_one(tmp_path, quantize, opens):
    source = saved(tmp_path / "source", "mixtral", num_experts_per_tok=4, num_hidden_layers=1)
    model, warning = round_trip(source, tmp_path, quantize=quantize)
    assert (warning is None) == opens
    assert_transformers_agrees(tmp_path / "out", model, warning)


@pytest.mark.parametrize("scheme", ["asym_int3", "fp8", "mxfp4", "nvfp4", "nf4"])
@pytest.mark.parametrize("family", ["gpt2", "GptOss"])
def test_transposed_weights_and_stacks_come_back(tmp_path, family, scheme):
    if family == "gpt2":
        saved(tmp_path / "source", family, n_inner=75)
    else:
        tiny_moe(family).save_pretrained(tmp_path / "source")
    _, warning = round_trip(tmp_path / "source", tmp_path, quantize=scheme)
    assert warning
    assert quantization_config(tmp_path / "out")["loadstone"]["transposed"]


@pytest.mark.parametrize("scheme", ["asym_int4", "fp8", "nvfp4"])
def test_a_class_that_transformers_unpacks_as_it_loads(tmp_path, scheme):
    model, warning = round_trip(saved(tmp_path / "source", "t5"), tmp_path, quantize=scheme)
    assert warning is None
    assert_transformers_agrees(tmp_path / "out", model, warning)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ["q6_k", "asym_int4", "fp8_row"])
def test_packed_embeddings_come_back(tmp_path, name, tied):
    source = saved(tmp_path / "source", tie_word_embeddings=tied)
    plugin = Stored(ENCODINGS[name], ends=("embed_tokens.weight",))
    model, warning = round_trip(source, tmp_path, plugins=[plugin])
    assert torch.equal(model.model.embed_tokens.weight, plugin.values["model.embed_tokens.weight"])
    assert model.config.tie_word_embeddings == tied
    assert any("lm_head" in key for key in load_file(tmp_path / "out/model.safetensors")) != tied
    assert_transformers_agrees(tmp_path / "out", model, warning)


def test_equal_scales_are_stored_once_for_each_square_block(tmp_path):
    def repeat(fields):
        return {"scales": fields["scales"][::32].repeat_interleave(32, 0)[: len(fields["codes"])]}

    source = saved(tmp_path / "source", vocab_size=203)
    ends = ("proj.weight", "lm_head.weight")
    plugin = Stored(lambda _: GroupedEncoding.fp8(32, torch.float32), repeat, ends)
    model, warning = round_trip(source, tmp_path, plugins=[plugin])
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert tensors["lm_head.weight_scale"].shape == (7, 2)
    assert warning is None
    assert_transformers_agrees(tmp_path / "out", model, warning)


@pytest.mark.parametrize(
    ("name", "field"), [("nvfp4", "outer_scales"), ("asym_int4", "zero_points")]
)
def test_values_that_the_library_cannot_hold_are_kept(wide, tmp_path, name, field):
    def change(fields):
        fields[field][-1] += 16
        return fields

    round_trip(wide, tmp_path, plugins=[Stored(ENCODINGS[name], change)])
    assert quantization_config(tmp_path / "out")["format"] == "loadstone"


def test_another_formats_name_for_an_integer_encoding_is_kept(llama, tmp_path):
    encoding = GroupedEncoding("q4_0", 4, 32, loadstone.Scales(torch.float16), zero_point=8)
    model, warning = round_trip(llama, tmp_path, plugins=[Stored(lambda _: encoding)])
    assert (encodings(model)[UP], warning) == ("q4_0/g32", None)
    assert_transformers_agrees(tmp_path / "out", model, warning)


def test_scattered_groups_of_a_codebook_are_kept_as_a_tensor(llama, tmp_path):
    def make(columns):
        index = np.random.default_rng(0).permutation(columns).astype(np.int32) // 32
        return dataclasses.replace(GroupedEncoding.nf4(32), group_index=index.tobytes())

    round_trip(llama, tmp_path, plugins=[Stored(make)])
    assert f"{UP}_g_idx" in load_file(tmp_path / "out" / "model.safetensors")


@pytest.mark.parametrize(("second", "opens"), [("fp8_row", True), ("nf4", False)])
def test_each_group_of_a_mixed_model_has_its_format(wide, tmp_path, second, opens):
    plugin = Stored(lambda columns: ENCODINGS["asym_int4" if columns == 128 else second](columns))
    model, warning = round_trip(wide, tmp_path, plugins=[plugin])
    config = quantization_config(tmp_path / "out")
    assert config["format"] == "mixed-precision"
    assert len({group["format"] for group in config["config_groups"].values()}) == 2
    assert (warning is None) == opens
    assert_transformers_agrees(tmp_path / "out", model, warning)


def test_convert_encodes_each_row_once(llama, tmp_path, monkeypatch):
    counts, encode = [], GroupedEncoding.encode_with_peak

    def counting(self, rows, peak):
        counts.append(rows.numel())
        return encode(self, rows, peak)

    monkeypatch.setattr(GroupedEncoding, "encode_with_peak", counting)
    report = loadstone.convert(llama, tmp_path / "out", quantize="nvfp4", staging_bytes=1 << 15)
    sizes = [entry.shape[0] * entry.shape[1] for entry in report.entries if entry.encoding]
    assert sum(counts) == sum(sizes)
    assert max(counts) < max(sizes)


def test_convert_writes_a_skipped_weight_of_a_low_bit_source_dense(llama, tmp_path):
    loadstone.convert(llama, tmp_path / "low", quantize="int4")
    loadstone.convert(tmp_path / "low", tmp_path / "out", quantize=Quantization(skip="up_proj"))
    assert load_file(tmp_path / "out" / "model.safetensors")[UP].dtype == torch.float32


@pytest.mark.parametrize("in_place", [False, True])
def test_nothing_that_declares_the_sources_quantization_is_inherited(llama, tmp_path, in_place):
    model = loadstone.load(llama)
    files = ["quantize_config", "quant_config", "quantization_config", "hf_quant_config"]
    for name in files:
        (llama / f"{name}.json").write_text("{}")
    model.config.quantization = {"bits": 4, "group_size": 64}
    edit_json(llama / "config.json", quantization=model.config.quantization)
    out = llama if in_place else tmp_path / "out"
    with warnings.catch_warnings(action="ignore"):
        loadstone.save(model, out)
    assert not list(out.glob("*quant*"))
    assert len(list(out.glob(".loadstone.replaced/*/*quant*"))) == len(files) * in_place
    assert "quantization" not in (out / "config.json").read_text()
    assert torch.equal(outputs(loadstone.load(out)), outputs(model))
