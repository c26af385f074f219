"""Each scheme that compressed-tensors writes loads packed, with the values that it decodes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import nn
from torch.nn.functional import pad

import loadstone
from loadstone import CheckpointError
from tests.builtin.low_bit import assert_loads_as, dense_twin, weight_of
from tests.folders import assert_same_state, encodings, reloaded
from tests.models import edit_json, edit_weights, tiny

ACT_ORDER = Path(__file__).parent / "act_order"
UP = "model.layers.0.mlp.up_proj.weight"


def preset(name, **weights):
    scheme = preset_name_to_scheme(name, ["Linear"]).model_dump()
    return scheme | {"weights": scheme["weights"] | weights}


def integers(bits, size=32, format=None, **more):
    weights = {"num_bits": bits, "group_size": size, **more}
    return {"targets": ["Linear"], "weights": weights, "format": format}


BLOCK = {"strategy": "block", "block_structure": [40, 64]}
#: The library's scheme, and the encoding that it is to load in.
SCHEMES = {
    **{f"int{bits}": (integers(bits), f"int{bits}/g32") for bits in (2, 3, 5, 6, 7)},
    **{f"asym{b}": (integers(b, symmetric=False), f"asym_int{b}/g32") for b in (3, 4, 8)},
    "asym-channel": (integers(4, -1, symmetric=False), "asym_int4/row"),
    "asym-tensor": (integers(8, None, symmetric=False), "asym_int8/row"),
    "int-block": (integers(4, None, **BLOCK), "int4/g64"),
    "static-order": (integers(4, actorder="weight"), "int4/g32"),
    "naive": (integers(8, 64, "naive-quantized", symmetric=False), "asym_int8/g64"),
    "W8A8": (preset("W8A8"), "int8/row"),
    "W4A8": (preset("W4A8", group_size=32) | {"format": "int-quantized"}, "int4/g32"),
    "FP8": (preset("FP8"), "fp8/row"),
    "FP8_DYNAMIC": (preset("FP8_DYNAMIC"), "fp8/row"),
    "FP8_BLOCK": (preset("FP8_BLOCK", **BLOCK), "fp8/g64"),
    "fp8-group": (integers(8, 64, type="float"), "fp8/g64"),
    "MXFP8": (preset("MXFP8"), "fp8/g32"),
    "NVFP4": (preset("NVFP4"), "nvfp4/g16"),
    "NVFP4A16": (preset("NVFP4A16"), "nvfp4/g16"),
    "MXFP4": (preset("MXFP4"), "mxfp4/g32"),
}


def calibrate(module):
    """Set a weight's scales from its extremes, as llm-compressor's observer would."""
    weight, args = module.weight.data, module.quantization_scheme.weights
    grid = torch.atleast_2d(module.weight_scale).shape
    block = args.block_structure or [
        n // count for n, count in zip(weight.shape, grid, strict=True)
    ]
    padded = pad(weight, (0, 0, 0, grid[0] * block[0] - len(weight)))
    tiles = padded.view(grid[0], block[0], grid[1], block[1]).transpose(1, 2).flatten(2)
    outer = None
    if hasattr(module, "weight_global_scale"):
        outer = module.weight_global_scale.data = generate_gparam(*weight.aminmax())
    scale, zero = calculate_qparams(*tiles.aminmax(dim=2), args, outer)
    module.weight_scale.data = scale.view_as(module.weight_scale)
    module.weight_zero_point.data = zero.view_as(module.weight_zero_point)


def write(folder, model, groups, **settings):
    """Have the library quantize and save `model`. Returns the weights as it decompresses them."""
    schemes = {f"group_{index}": group for index, group in enumerate(groups)}
    settings = {"ignore": ["lm_head"], **settings}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, **settings))
    modules = {n: module for n, module in model.named_modules() if hasattr(module, "weight_scale")}
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.fill_(1)
    for module in modules.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.data for name, module in modules.items()}


def small(family="llama", **overrides):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
    return tiny(family, **sizes | overrides)


def assert_matches_library(folder, decoded, count=7):
    """The library unpacks 4-bit floats to bfloat16, which rounds NVFP4's values."""
    model = loadstone.load(folder, device="cpu", dequantize=True)
    for name, values in decoded.items():
        if values.dtype == torch.bfloat16:
            decoded[name] = weight_of(model, name).data
            assert torch.equal(decoded[name].bfloat16(), values), name
    return assert_loads_as(folder, dense_twin(folder, decoded), count)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_has_the_values_that_the_library_decodes(tmp_path, name):
    scheme, encoding = SCHEMES[name]
    model = assert_matches_library(tmp_path, write(tmp_path, small(), [scheme]))
    assert set(encodings(model).values()) == {encoding}
    notes = [note for note in loadstone.report(model).notes if "quantizes activations" in note]
    assert len(notes) == bool(scheme.get("input_activations"))


@pytest.mark.filterwarnings("ignore:transformers cannot open")
@pytest.mark.parametrize("kind", ["symmetric", "asymmetric"])
def test_act_order_has_the_values_that_an_older_release_decodes(tmp_path, kind):
    folder = ACT_ORDER / kind
    model = assert_loads_as(folder, dense_twin(folder, torch.load(folder.with_suffix(".pt"))), 7)
    assert all(name.endswith("int4/g16+act-order") for name in encodings(model).values())
    assert_same_state(reloaded(model, tmp_path), model)


@pytest.mark.parametrize("index", [[2] * 32, [-1] * 32, [0] * 31, [0.0] * 32], ids=str)
def test_a_wrong_group_index_is_named(tmp_path, index):
    folder = shutil.copytree(ACT_ORDER / "symmetric", tmp_path / "copy")
    edit_weights(folder, lambda tensors: tensors | {f"{UP}_g_idx": torch.tensor(index)})
    with pytest.raises(CheckpointError, match=f"{UP}_g_idx"):
        loadstone.plan(folder)


def test_targets_and_ignore_choose_among_several_schemes(tmp_path):
    groups = [
        preset("FP8_DYNAMIC"),
        preset("NVFP4A16") | {"targets": ["re:.*(gate|up)_proj$"]},
        integers(3, symmetric=False) | {"targets": ["model.layers.0.mlp.up_proj"]},
    ]
    decoded = write(tmp_path, small(), groups, ignore=["lm_head", "re:.*o_proj"])
    found = encodings(assert_matches_library(tmp_path, decoded, 6))
    assert {name.split(".")[-2]: encoding for name, encoding in found.items()} == {
        **dict.fromkeys(["q_proj", "k_proj", "v_proj", "down_proj"], "fp8/row"),
        "gate_proj": "nvfp4/g16",
        "up_proj": "asym_int3/g32",
    }


@pytest.mark.parametrize("name", ["asym4", "W8A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4"])
def test_experts_stay_packed_in_one_stack(tmp_path, name):
    # The library quantizes only modules, so its users give each expert Linear layers first.
    dense = small("qwen2_moe", moe_intermediate_size=64, shared_expert_intermediate_size=64)
    mlp, path = dense.model.layers[0].mlp, "model.layers.0.mlp.experts"
    stack, mlp.experts = mlp.experts, nn.ModuleList()
    for fused, down in zip(stack.gate_up_proj, stack.down_proj, strict=True):
        mlp.experts.append(expert := nn.ModuleDict())
        for key, weight in zip(("gate", "up", "down"), (*fused.chunk(2), down), strict=True):
            expert[f"{key}_proj"] = nn.Linear(*weight.T.shape, bias=False)
            expert[f"{key}_proj"].weight.data = weight.detach().clone()
    scheme, encoding = SCHEMES[name]
    decoded = write(tmp_path, dense, [scheme], ignore=["lm_head", "re:.*gate$"])
    model = loadstone.load(tmp_path, device="cpu")
    assert encodings(model)[f"{path}.gate_up_proj"] == encoding
    for index in range(4):
        gate, up, down = (
            decoded[f"{path}.{index}.{n}_proj.weight"] for n in ("gate", "up", "down")
        )
        for key, values in (("gate_up_proj", torch.cat([gate, up])), ("down_proj", down)):
            assert torch.equal(weight_of(model, f"{path}.{key}")[index].to(values.dtype), values)


@pytest.mark.parametrize("groups", [[preset("FP8")], []], ids=["with weights", "alone"])
def test_the_scales_of_a_cache_are_consumed_and_the_plan_says_so(tmp_path, groups):
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    decoded = write(tmp_path, small(), groups, kv_cache_scheme=cache)
    assert "model.layers.0.self_attn.k_scale" in loadstone.open_checkpoint(tmp_path)
    model = assert_matches_library(tmp_path, decoded, 7 * len(groups))
    assert "the key-value cache" in loadstone.report(model).notes[0]


def test_the_idle_tensors_of_early_releases_are_accepted(tmp_path):
    decoded = write(tmp_path, small(), [integers(4)])
    idle = {"_zero_point": torch.zeros(192, 4, dtype=torch.int8), "_g_idx": torch.full([128], -1)}
    edit_weights(tmp_path, lambda tensors: tensors | {UP + key: t for key, t in idle.items()})
    assert_matches_library(tmp_path, decoded)
    edit_weights(tmp_path, lambda tensors: tensors[f"{UP}_zero_point"].fill_(1))
    with pytest.raises(CheckpointError, match=f"{UP}_zero_point, and the config says"):
        loadstone.plan(tmp_path)


@pytest.mark.parametrize(
    ("name", "part", "change"),
    [
        ("FP8", "_scale", None),
        ("FP8", "_scale", lambda scale: scale.repeat(192, 1)),
        ("FP8", "_scale", lambda scale: scale.int()),
        ("FP8", "", lambda codes: codes.float()),
        ("FP8_BLOCK", "_scale", lambda scale: scale.T),
        ("W8A8", "_scale", None),
        ("W8A8", "", None),
        ("asym4", "_zero_point", None),
        ("asym4", "_zero_point", lambda zeros: zeros.T),
        ("NVFP4", "_global_scale", None),
        ("NVFP4", "_global_scale", lambda scale: scale.repeat(2)),
        ("NVFP4", "_scale", lambda scale: scale.view(torch.uint8)),
        ("MXFP4", "_scale", lambda scale: scale[:, :2]),
        ("MXFP4", "_packed", lambda codes: codes.view(torch.int8)),
    ],
)
def test_a_tensor_that_is_absent_or_wrong_is_named(tmp_path, name, part, change):
    def edit(tensors):
        old = tensors.pop(UP + part)
        return tensors | ({UP + part: change(old).contiguous()} if change else {})

    write(tmp_path, small(), [SCHEMES[name][0]])
    edit_weights(tmp_path, edit)
    with pytest.raises(CheckpointError, match=UP + part):
        loadstone.plan(tmp_path)


def test_codes_that_are_wider_than_the_config_says_are_refused(tmp_path):
    write(tmp_path, small(), [preset("W8A8")])
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["weights"]["num_bits"] = 4
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(CheckpointError, match="proj.weight has codes of more than .* 4 bits"):
        loadstone.load(tmp_path)
