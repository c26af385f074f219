"""Folders that NVIDIA's Model Optimizer exported. `modelopt/generate.py` wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import loadstone
from loadstone import CheckpointError
from tests.builtin.low_bit import assert_loads_as, dense_twin
from tests.folders import assert_same_state, contents, encodings, reloaded
from tests.models import edit_json, edit_weights

KEPT = Path(__file__).parent / "modelopt"
UP = "model.layers.0.mlp.up_proj.weight"
#: How many low-bit weights each has, and in which encodings.
FOLDERS = {
    "fp8": (7, "fp8/row"),
    "fp8-channel": (7, "fp8/row"),
    "fp8-block": (7, "fp8/g16"),
    "mxfp8": (7, "fp8/g32"),
    "nvfp4": (7, "nvfp4/g16"),
    "mixed": (7, "fp8/row", "nvfp4/g16"),
    "nvfp4-experts": (6, "nvfp4/g16"),
    "nvfp4-stacks": (6, "nvfp4/g16"),
    "fp8-stacks": (6, "fp8/row"),
}


def copy_of(name, tmp_path):
    return shutil.copytree(KEPT / name, tmp_path / name)


@pytest.mark.filterwarnings("ignore:transformers cannot open")
@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_has_the_values_that_modelopt_decodes(tmp_path, name):
    folder, (count, *names) = KEPT / name, FOLDERS[name]
    model = assert_loads_as(
        folder, dense_twin(folder, torch.load(folder.with_suffix(".pt"))), count
    )
    assert set(encodings(model).values()) == set(names)
    notes = " ".join(loadstone.report(model).notes)
    assert ("activations" in notes, "cache" in notes) == (name != "fp8-block", name == "fp8")
    assert_same_state(reloaded(model, tmp_path), model)


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "mixed"])
@pytest.mark.parametrize("declared", ["in its own file", "in the config", "with no method"])
def test_either_declaration_is_enough(tmp_path, name, declared):
    folder = copy_of(name, tmp_path)
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    if declared == "in its own file":
        edit_json(folder / "config.json", remove=["quantization_config"])
    else:
        (folder / "hf_quant_config.json").unlink()
    if declared == "with no method":
        del stated["quant_method"]
        edit_json(folder / "config.json", quantization_config=stated)
    model = loadstone.load(folder, device="cpu")
    assert not loadstone.report(model).unused
    assert_same_state(model, loadstone.load(KEPT / name, device="cpu"))


def test_a_dequantized_copy_declares_no_quantization(tmp_path):
    loadstone.convert(KEPT / "nvfp4", tmp_path, dequantize=True)
    assert not any(b"quant" in data for n, data in contents(tmp_path).items() if "json" in n)
    assert not encodings(loadstone.load(tmp_path))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("nvfp4", {"quant_algo": "W4A16_AWQ"}, "quant_algo 'W4A16_AWQ'"),
        ("nvfp4", {"quant_algo": ["NVFP4"]}, "quant_algo"),
        ("nvfp4", {"quant_algo": "FP8"}, "proj.weight is torch.uint8 .* not the FP8"),
        ("nvfp4", {"quant_algo": None}, "proj.weight is quantized, and has no quant_algo"),
        ("nvfp4", {"group_size": 32}, "group_size 32"),
        ("nvfp4", {"ignore": ["*.mlp.up*"]}, "up_proj.weight is quantized, but .* ignore"),
        ("nvfp4", {"exclude_modules": "lm_head"}, "exclude_modules .* must be a list"),
        ("fp8", {"quant_algo": "NVFP4"}, "lacks .*weight_scale_2"),
        ("fp8-channel", {"quant_algo": "FP8"}, "weight_scale has the shape"),
        ("fp8-block", {"group_size": 32}, "weight_scale has the shape"),
        ("mixed", {"quantized_layers": []}, "quantized_layers"),
        ("mixed", {"quantized_layers": {}}, "has no quant_algo"),
    ],
    ids=str,
)
def test_a_config_that_contradicts_the_tensors_is_refused(tmp_path, name, change, message):
    path = copy_of(name, tmp_path) / "config.json"
    edit_json(
        path, quantization_config=json.loads(path.read_text())["quantization_config"] | change
    )
    with pytest.raises(CheckpointError, match=message):
        loadstone.plan(path.parent)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{UP}_scale", None, f"lacks {UP}_scale,"),
        (f"{UP}_scale_2", None, f"lacks {UP}_scale_2"),
        (f"{UP}_scale_2", torch.ones(2), f"{UP}_scale_2 is not one float"),
        (f"{UP}_scale", torch.ones(64, 2), f"{UP}_scale is torch.float32"),
        (f"{UP}_scale", torch.ones(64, 1).to(torch.float8_e4m3fn), f"{UP} should be nvfp4"),
        (UP, torch.ones(64, 32), f"{UP} is torch.float32"),
        (UP.replace("weight", "pre_quant_scale"), torch.ones(32), "up_proj.pre_quant_scale"),
    ],
)
def test_a_tensor_that_is_absent_or_wrong_is_named(tmp_path, key, tensor, message):
    folder = copy_of("nvfp4", tmp_path)
    edit_weights(folder, lambda t: {n: v for n, v in (t | {key: tensor}).items() if v is not None})
    with pytest.raises(CheckpointError, match=message):
        loadstone.plan(folder)
