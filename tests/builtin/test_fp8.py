import itertools
import re
import shutil

import pytest
import torch
from compressed_tensors.quantization import disable_quantization
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import FineGrainedFP8Config

import loadstone
from loadstone import Checkpoint, CheckpointError, LoadstoneWarning, Region, StepContext
from loadstone.builtin.quantized import fp8
from tests.builtin.low_bit import assert_loads_as, weight_of
from tests.folders import assert_same_state, encodings, reloaded, tiny_moe
from tests.models import assert_identical, edit_json, edit_weights, outputs, reference, saved

E4M3 = torch.float8_e4m3fn
UP = "model.layers.0.mlp.up_proj.weight"


def quantized(weight, block, dtype=E4M3, powers_of_two=False):
    """A matrix in FP8, its scales, and the values that they stand for, one block at a time."""
    rows, columns = (range(0, size, step) for size, step in zip(weight.shape, block, strict=True))
    stored, dense = torch.empty(weight.shape, dtype=dtype), torch.empty(weight.shape)
    scales = torch.empty(len(rows), len(columns))
    for (i, top), (j, left) in itertools.product(enumerate(rows), enumerate(columns)):
        tile = slice(top, top + block[0]), slice(left, left + block[1])
        scale = weight[tile].abs().max().float() / torch.finfo(dtype).max
        scales[i, j] = 2 ** scale.log2().ceil() if powers_of_two else scale
        stored[tile] = (weight[tile] / scales[i, j]).to(dtype)
        dense[tile] = stored[tile].float() * scales[i, j]
    return stored, scales, dense


def to_fp8(folder, block=(16, 32), declared=True, store=None, **options):
    """Quantize a folder's projections in place, and return a dense folder of the same values."""
    twin = shutil.copytree(folder, folder.with_name("dense"))
    store = store or (lambda stem, scales: {f"{stem}.weight_scale_inv": scales})
    packed, dense = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if re.search(r"(_proj|\.w\d)\.weight$", name):
            packed[name], scales, dense[name] = quantized(weight, block, **options)
            packed |= store(name.removesuffix(".weight"), scales)
    assert packed
    edit_weights(folder, lambda tensors: tensors | packed)
    edit_weights(twin, lambda tensors: tensors | dense)
    scheme = {"quant_method": "fp8", "weight_block_size": list(block) if declared else None}
    edit_json(folder / "config.json", quantization_config=scheme)
    return twin


def assert_same_weights(folder, expected, packed=True, **options):
    model = loadstone.load(folder, device="cpu", **options)
    assert bool(encodings(model)) == packed
    for name, values in expected.named_parameters():
        assert torch.equal(weight_of(model, name), values), name
    assert_identical(loadstone.load(folder, dequantize=True, **options), expected)
    return model


def decoded(tensors, block):
    checkpoint = Checkpoint(tensors, name="test")
    context = StepContext(checkpoint, quantization_config={"weight_block_size": block})
    return fp8.STEPS[0].apply(dict(checkpoint), context)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block", [(16, 32), (40, 24), (1, 32), (128, 128)], ids=str)
def test_blocks_are_scaled_even_where_the_shape_does_not_fill_them(llama, block, dtype):
    twin = to_fp8(llama, block)
    model = assert_same_weights(llama, reference(twin, dtype=dtype), dtype=dtype)
    assert encodings(model)[UP] == f"fp8/g{block[1]}"
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_equals_the_dequantization_in_transformers(tmp_path, family):
    folder = saved(tmp_path / "model", family)
    twin = to_fp8(folder)
    expected = reference(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert_identical(expected, reference(twin))
    model = assert_loads_as(folder, expected, {"llama": 14, "mixtral": 12}[family])
    assert "quantizes activations" in loadstone.report(model).notes[0]


def test_square_blocks_are_saved_as_blocks_that_transformers_reads(llama, tmp_path):
    twin = to_fp8(llama, (32, 32))
    model = loadstone.load(llama, device="cpu")
    assert_same_state(reloaded(model, tmp_path / "out"), model)
    assert load_file(tmp_path / "out" / "model.safetensors")[f"{UP}_scale"].shape == (3, 2)
    theirs = reference(tmp_path / "out")
    outputs(theirs)  # The first call unpacks the weights.
    theirs.apply(disable_quantization)  # It would round the activations, as engines do.
    assert torch.equal(outputs(theirs), outputs(reference(twin)))


@pytest.mark.parametrize(
    ("block", "shape"),
    [((999, 999), ()), ((999, 999), (1,)), ((1, 999), (-1, 1)), ((1, 999), (-1,))],
)
@pytest.mark.parametrize("activations", ["input_scale", "activation_scale"])
def test_one_scale_for_a_tensor_or_a_row(llama, block, shape, activations):
    def store(stem, scales):
        return {
            f"{stem}.weight_scale": scales.reshape(shape),
            f"{stem}.{activations}": torch.ones(1),
        }

    twin = to_fp8(llama, block, declared=False, store=store)
    assert_same_weights(llama, reference(twin))


@pytest.mark.parametrize("name", ["weight_scale_inv", "scale", "qscale_weight"])
@pytest.mark.parametrize("kind", [torch.float8_e8m0fnu, torch.uint8, torch.bfloat16])
def test_scales_that_are_powers_of_two(llama, name, kind):
    def store(stem, scales):
        values = scales.log2().round() + 127 if kind == torch.uint8 else scales
        return {f"{stem}.{name}": values.to(kind)}

    twin = to_fp8(llama, store=store, powers_of_two=True)
    assert_same_weights(llama, reference(twin))


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz], ids=str)
def test_other_kinds_of_fp8(llama, dtype):
    twin = to_fp8(llama, (40, 24), dtype=dtype)
    assert_same_weights(llama, reference(twin), packed=dtype == torch.float8_e5m2)


def test_one_scale_for_each_input_is_dequantized(llama):
    twin = to_fp8(llama, (999, 1), declared=False)
    assert_same_weights(llama, reference(twin), packed=False)


def test_fbgemm_has_a_scale_for_each_output(tmp_path):
    expected = tiny_moe("Llama4")
    expected.save_pretrained(tmp_path)

    def pack(tensors):
        for name in [n for n in tensors if n.endswith(("_proj", "q_proj.weight"))]:
            values = expected.get_parameter(name).data
            if values.ndim == 2:
                tensors[name], scales, dense = quantized(values, (1, 999))
            else:  # transformers gives the scales of down_proj the shape [experts, outputs, 1].
                parts = zip(*(quantized(expert, (999, 1)) for expert in values), strict=True)
                tensors[name], scales, dense = map(torch.stack, parts)
                scales = scales.mT.contiguous() if "down" in name else scales
            tensors[f"{name}_scale"] = scales
            values.copy_(dense)

    edit_weights(tmp_path, pack)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fbgemm_fp8"})
    model = assert_same_weights(tmp_path, expected)
    assert encodings(model)["model.layers.0.feed_forward.experts.down_proj"] == "fp8/row"


def test_a_tensor_that_the_class_ignores_adds_no_scheme_to_a_folder(llama, tmp_path):
    to_fp8(llama)
    codes, scales, dense = quantized(torch.linspace(-1, 1, 512).view(16, 32), (16, 32))
    extra = {"draft.weight": codes, "draft.weight_scale_inv": scales}
    edit_weights(llama, lambda tensors: tensors | extra)
    with pytest.warns(LoadstoneWarning):
        loadstone.convert(llama, tmp_path / "int4", quantize="int4")
        loadstone.convert(llama, tmp_path / "fp8")
    assert torch.equal(load_file(tmp_path / "int4" / "model.safetensors")["draft.weight"], dense)
    assert load_file(tmp_path / "fp8" / "model.safetensors")["draft.weight"].dtype == E4M3


@pytest.mark.parametrize(("block", "shape"), [((40, 32), None), ((999, 999), (-1,))])
def test_experts_that_are_stored_stacked(tmp_path, block, shape):
    folder = saved(tmp_path / "model", "mixtral")
    expected, packed = reference(folder), {}
    for name, stack in expected.state_dict().items():
        packed[name] = stack.clone()
        if stack.ndim == 3:
            parts = zip(*(quantized(expert, block) for expert in stack), strict=True)
            packed[name], scales, dense = map(torch.stack, parts)
            packed[f"{name}_scale_inv"] = scales.reshape(shape or scales.shape)
            packed[f"{name}_activation_scale"] = torch.ones(len(stack))
            stack.copy_(dense)
    target = shutil.copytree(folder, tmp_path / "fp8")
    edit_weights(target, lambda _: packed)
    scheme = {"quant_method": "fp8", "weight_block_size": [40, 32]}
    edit_json(target / "config.json", quantization_config=scheme)
    assert_same_weights(target, expected)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_int4_on_top_equals_int4_of_the_dense_values(tmp_path, family):
    folder = saved(tmp_path / "model", family)
    twin = to_fp8(folder, (40, 24))
    with pytest.warns(LoadstoneWarning, match="fp8/g24 to int4/g32 rounds it a second time"):
        model = loadstone.load(folder, quantize="int4")
    expected = loadstone.load(twin, quantize="int4")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(outputs(model), outputs(expected))


@pytest.mark.parametrize("block", [(16, 32), (40, 24)], ids=str)
def test_the_plan_streams_every_weight_and_names_its_scale(tmp_path, block):
    folder = saved(tmp_path / "model", "mixtral")
    to_fp8(folder, block)
    entries = {entry.name: entry for entry in loadstone.plan(folder).entries}
    assert not any(entry.unsplit_bytes for entry in entries.values())
    name = "model.layers.0.self_attn.q_proj.weight"
    assert entries[name].sources == (name, f"{name}_scale_inv")
    assert entries[name].steps == ("unpack-fp8",)
    assert 64 * 64 < entries[name].read_bytes < 64 * 64 + 100


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data())
def test_any_region_equals_that_part_of_the_whole(data):
    shape = data.draw(st.tuples(st.integers(1, 150), st.integers(1, 150)))
    block = data.draw(st.tuples(st.integers(5, 64), st.sampled_from([5, 16, 50, shape[1]])))
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    stored, scales, dense = quantized(weight, block)
    edges = (data.draw(st.lists(st.integers(0, n), min_size=2, max_size=2)) for n in shape)
    region = Region(tuple(tuple(sorted(pair)) for pair in edges))
    result = decoded({"a.weight": stored, "a.weight_scale_inv": scales}, block)
    assert list(result) == ["a.weight"]
    assert torch.equal(result["a.weight"].read(region), dense[region.slices])


def test_parameters_that_only_look_like_scales_are_kept():
    names = ["norm.weight", "norm.scale", "norm.input_scale", "logit", "logit_scale"]
    assert list(decoded({name: torch.ones(4) for name in names}, None)) == names


def _set(name, change):
    return lambda tensors: tensors | {name: change(tensors).contiguous()}


SCALE = f"{UP}_scale_inv"
FAULTS = {
    "has no scale": lambda tensors: {k: v for k, v in tensors.items() if k != SCALE},
    r"has shape \[2, 6\].*\[6, 2\] for blocks": _set(SCALE, lambda t: t[SCALE].T),
    r"has shape \[5, 2\]": _set(SCALE, lambda t: t[SCALE][:5]),
    r"has shape \[12\]": _set(SCALE, lambda t: t[SCALE].flatten()),
    "torch.int32. A scale is": _set(SCALE, lambda t: t[SCALE].int()),
    "Keep only one": _set(f"{UP}_scale", lambda t: torch.ones(1)),
    "torch.bfloat16 rather than FP8": _set(UP, lambda t: t[UP].bfloat16()),
    "torch.int8 rather than FP8": _set(UP, lambda t: t[UP].view(torch.int8)[:, ::2]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_weight_and_a_scale_that_do_not_fit_are_named(llama, message):
    to_fp8(llama)
    edit_weights(llama, FAULTS[message])
    with pytest.raises(CheckpointError, match=message) as caught:
        loadstone.plan(llama)
    assert UP in str(caught.value)


@pytest.mark.parametrize("block", [128, [128], [0, 32], [16.0, 32], [True, 32], "16", [1, 2, 3]])
def test_an_impossible_block_size_is_refused(llama, block):
    scheme = {"quant_method": "fp8", "weight_block_size": block}
    edit_json(llama / "config.json", quantization_config=scheme)
    with pytest.raises(CheckpointError, match="weight_block_size.*two positive integers"):
        loadstone.plan(llama)


def test_fp8_that_the_config_does_not_declare_is_refused(llama):
    to_fp8(llama)
    edit_json(llama / "config.json", remove=["quantization_config"])
    with pytest.raises(CheckpointError, match="quantized in a scheme that the config does not"):
        loadstone.plan(llama)


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "aqlm", "in_group_size": 8}, "aqlm"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4}, "an unnamed scheme"),
    ],
)
def test_other_schemes_are_refused_by_name(llama, scheme, name):
    edit_json(llama / "config.json", quantization_config=scheme)
    with pytest.raises(CheckpointError, match=f"quantized with {name}, which no .*fp8"):
        loadstone.load(llama)
