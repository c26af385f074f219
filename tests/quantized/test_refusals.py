"""What cannot be read, or contradicts itself, is refused by name while planning."""

import json

import pytest
import torch

import loadstone
from loadstone import CheckpointError
from tests.models import edit_json
from tests.quantized.editing import edited

DOWN = "model.layers.0.mlp.down_proj"
NF4, FP4 = (f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
NESTED = "bnb-fp4-nested-bf16"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gptq-4", {"bits": 8}, "g_idx has .* inputs, but with bits=8"),
        ("gptq-4", {"bits": 5}, "bits=5. Only these can be read: 2, 3, 4, 8"),
        ("gptq-4", {"bits": "4"}, "bits='4'. It must be of the type int"),
        ("gptq-4", {"bits": None}, "lacks bits"),
        ("gptq-4", {"group_size": 64}, r"proj.scales has the shape \[2, 64\].*\[1, 64\]"),
        ("gptq-4", {"group_size": 0}, "group_size=0. It must be positive"),
        ("gptq-8-asym-row", {"group_size": 10**30}, "group_size=10+. It must be positive"),
        ("gptq-4", {"sym": "yes"}, "sym='yes'"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq-4", {"format": "gptq_v2"}, "contradicts its checkpoint_format"),
        ("gptq-4", {"format": None, "checkpoint_format": "gptq_v2"}, "qzeros reads as 7"),
        ("gptq-4", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq-4", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("gptq-4", {"dynamic": []}, r"dynamic=\[\]"),
        ("gptq-4", {"dynamic": {"(": {}}}, "not a regular expression"),
        ("gptq-4", {"dynamic": {".*": 8}}, r"\['dynamic'\] has \.\*=8"),
        ("gptq-4", {"dynamic": {".*": {}, "-:.*down": {}}}, f"{DOWN} is quantized, but"),
        ("gptq-4", {"quant_method": "awq", "format": "gemm"}, "proj.scales has the shape"),
        ("auto-round-3", {"bits": 2}, "proj.scales has the shape"),
        ("auto-round-3", {"packing_format": "auto_round"}, "qzeros reads as 3"),
        ("auto-round-3", {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        ("auto-round-3", {"data_type": "mx_fp"}, "data_type='mx_fp'"),
        ("auto-round-3", {"act_bits": 8}, "act_bits=8"),
        ("auto-round-3", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("auto-round-3", {"extra_config": {DOWN: {"bits": 16}}}, f"{DOWN} is quantized, but"),
        ("awq-gemm", {"version": "gemv_fast"}, "version='gemv_fast'"),
        ("awq-gemm", {"version": "gemv"}, "proj.scales has the shape"),
        ("awq-gemm", {"backend": "llm-awq"}, "llm-awq"),
        ("awq-gemm", {"bits": 8}, "bits=8"),
        ("awq-gemv", {"group_size": 64}, "proj.scales has the shape"),
        ("bnb-nf4", {"load_in_8bit": True}, "proj.weight is stored as for load_in_4bit"),
        ("bnb-int8", {"load_in_4bit": True}, "proj is stored as for load_in_8bit"),
        ("mlx-4-tied", {"bits": 8}, "weight has the shape .* bits=8"),
        ("mlx-4-tied", {"bits": 7}, "bits=7"),
        ("mlx-4-tied", {"group_size": 32}, "scales has the shape"),
        ("mlx-4-tied", {"mode": "ternary"}, "mode='ternary'"),
        ("mlx-4-tied", {"mode": "mxfp4", "group_size": 32}, "scales is float16, and must be uint8"),
        ("mlx-4-tied", {DOWN: False}, f"{DOWN} is quantized, but"),
        ("mlx-4-tied", {DOWN: 4}, f"{DOWN}=4"),
    ],
    ids=str,
)
def test_a_bad_config(tmp_path, name, settings, message):
    with pytest.raises(CheckpointError, match=message):
        loadstone.plan(edited(name, tmp_path, **settings))


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gptq-4-act-order", ["qweight", "qzeros", "scales", "g_idx"]),
        ("awq-gemm", ["qweight", "qzeros", "scales"]),
        ("bnb-nf4", ["weight", "weight.absmax", "weight.quant_map", NF4]),
        (NESTED, ["weight.nested_absmax", "weight.nested_quant_map"]),
        ("bnb-int8", ["weight", "SCB"]),
        ("mlx-4-tied", ["weight", "scales", "biases"]),
    ],
)
def test_a_missing_part(tmp_path, name, parts):
    for part in parts:
        key = f"{DOWN}.{part}"
        folder = edited(name, tmp_path / part, lambda tensors, key=key: tensors.pop(key))
        message = f"{DOWN}.weight .* no SCB" if part == "SCB" else f"{key} is missing"
        with pytest.raises(CheckpointError, match=message):
            loadstone.plan(folder)


def state_with(**changes):
    def change(tensor):
        text = json.dumps(json.loads(tensor.numpy().tobytes()) | changes)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq-4", "qweight", torch.Tensor.float, "qweight is float32, and must be int32"),
        ("gptq-4", "qweight", torch.Tensor.flatten, "qweight has the shape"),
        ("gptq-4", "qzeros", lambda x: x[:, 1:].contiguous(), "qzeros has the shape"),
        ("gptq-4", "g_idx", lambda x: x + 1, "g_idx names a group outside 0 to 3"),
        ("gptq-4", "g_idx", lambda x: x - 1, "g_idx names a group outside 0 to 3"),
        ("gptq-4", "weight", lambda _: torch.ones(64, 128), "weight is stored both dense and"),
        ("awq-gemm", "act.scales", lambda _: torch.arange(128.0), "act.scales divides the output"),
        ("bnb-int8", "weight_format", lambda x: x + 2, "weight_format is 2"),
        ("bnb-int8", "SCB", lambda x: x[1:], "SCB has the shape"),
        ("bnb-nf4", "weight.quant_map", lambda x: x / 0, "weight.quant_map holds NaN"),
        ("bnb-nf4", NF4, lambda x: x[1:], "weight.quant_state"),
        ("bnb-nf4", NF4, state_with(shape=[64, 64]), "weight has 4,096 bytes.* needs 2,048"),
        ("bnb-nf4", NF4, state_with(shape=[64, "128"]), "weight.quant_state has shape="),
        ("bnb-nf4", NF4, state_with(blocksize=128), "weight.absmax has the shape"),
        ("bnb-nf4", NF4, state_with(blocksize=0), "weight.quant_state has blocksize=0"),
        ("bnb-nf4", NF4, state_with(quant_type="af4"), "weight.quant_state has quant_type='af4'"),
        (NESTED, FP4, state_with(nested_offset=None), "weight.quant_state lacks nested_offset"),
        ("mlx-modes", "global_scale", lambda _: torch.ones(1), "global_scale"),
        ("mlx-modes", "biases", lambda _: torch.ones(64, 4), "biases has no place in the mode"),
    ],
)
def test_a_bad_tensor(tmp_path, name, part, change, message):
    key = f"{DOWN}.{part}"
    folder = edited(name, tmp_path, lambda tensors: tensors | {key: change(tensors.get(key))})
    with pytest.raises(CheckpointError, match=f"{DOWN}.{message}"):
        loadstone.plan(folder)


@pytest.mark.parametrize("method", ["gptq", "awq", "auto-round", "bitsandbytes"])
def test_dense_weights_under_a_config_that_says_quantized(llama, method):
    config = {"quant_method": method, "bits": 4, "group_size": 32}
    edit_json(llama / "config.json", quantization_config=config)
    with pytest.raises(CheckpointError, match="says that it is quantized, but it has no"):
        loadstone.plan(llama)


def test_an_mlx_family_whose_tensors_may_have_been_rewritten(tmp_path):
    folder = edited("mlx-4-tied", tmp_path)
    edit_json(folder / "config.json", model_type="qwen3_next")
    with pytest.raises(CheckpointError, match="model_type='qwen3_next'. mlx-lm rewrites"):
        loadstone.plan(folder)
