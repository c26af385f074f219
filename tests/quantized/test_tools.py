"""Checkpoints that each format's own tool wrote give the weights that the tool decodes."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import loadstone
from loadstone.testing.comparisons import EXACT, HALF, require_close
from tests.models import assert_identical
from tests.quantized.editing import assert_decodes_as
from tests.quantized.expected import CHECKPOINTS, TOKENS

pytestmark = pytest.mark.filterwarnings("error::loadstone.LoadstoneWarning")

#: The encodings of each checkpoint, and how many of the model's tensors stay packed.
PACKED = {
    "gptq-4": ("int4/g32", 7),
    "gptq-4-act-order": ("int4/g32+act-order", 7),
    "gptq-2-asym": ("asym_int2/g32", 7),
    "gptq-3-asym-act-order": ("asym_int3/g32+act-order", 7),
    "gptq-4-asym": ("asym_int4/g32", 7),
    "gptq-4-asym-v2": ("asym_int4/g32", 7),
    "gptq-8-asym-row": ("asym_int8/row", 7),
    "gptq-dynamic": ("int2/g32 int4/g32 int8/g64", 6),
    "gptq-experts": ("int4/g32", 6),
    "gptq-gpt2": ("int4/g32", 4),
    "auto-round-layers": ("int2/g64 int4/g32 int8/g32", 6),
    "auto-round-3": ("int3/g32", 7),
    "auto-round-asym": ("asym_int2/g32", 7),
    "auto-round-gptqmodel": ("asym_int4/g32", 7),
    "auto-round-awq": ("asym_int4/g32", 7),
    "awq-gemm": ("asym_int4/g32", 7),
    "awq-gemv": ("asym_int4/g32", 7),
    "awq-sym-experts": ("int4/g32", 9),
    "bnb-nf4": ("nf4/g64", 7),
    "bnb-fp4-nested-bf16": ("fp4/g64", 7),
    "bnb-nf4-crossing": ("nf4/g32 nf4/g64", 7),
    "bnb-nf4-odd": ("nf4/g64", 6),
    "bnb-nf4-gpt2": ("nf4/g64", 3),
    "bnb-int8": ("int8/row", 7),
    "mlx-4-tied": ("affine4/g64", 8),
    "mlx-widths": ("affine2/g32 affine3/g32 affine4/g64 affine5/g32 affine6/g32 affine8/g32", 8),
    "mlx-modes": ("affine4/g64 mxfp4/g32 mxfp8/g32 nvfp4/g16", 9),
    "mlx-experts": ("affine4/g64", 8),
    "mlx-gpt2": ("affine4/g64", 5),
}


def test_every_checkpoint_is_tested():
    assert {path.name for path in CHECKPOINTS.iterdir()} == PACKED.keys()


@pytest.mark.parametrize("name", PACKED)
def test_weights_and_logits_are_the_tools(name):
    folder = CHECKPOINTS / name
    packed = loadstone.load(folder, dtype="float32", device="cpu")
    dense = loadstone.load(folder, dtype="float32", device="cpu", dequantize=True)
    encodings = [entry.encoding for entry in loadstone.report(packed).entries if entry.encoding]
    assert (" ".join(sorted(set(encodings))), len(encodings)) == PACKED[name]
    assert not any(entry.encoding for entry in loadstone.report(dense).entries)

    logits = torch.tensor(json.loads((folder / "expected.json").read_text())["logits"])
    for model in (packed, dense):
        assert_decodes_as(model, name)
        rounds = {entry.compute_dtype for entry in loadstone.report(model).entries}
        tolerance = EXACT if rounds <= {None, "float32"} else HALF
        with torch.no_grad():
            require_close(model(TOKENS).logits[0, -1], logits, tolerance, name)


@pytest.mark.parametrize("name", PACKED)
def test_packed_weights_take_about_their_stored_bytes(name):
    folder = CHECKPOINTS / name
    model, stored = loadstone.load(folder, device="cpu"), load_file(folder / "model.safetensors")
    held = sum(parameter.nbytes for parameter in model.parameters())
    odd = sum(e.memory_bytes for e in loadstone.report(model).entries if e.dense_reason)
    assert held - odd <= 1.15 * sum(tensor.nbytes for tensor in stored.values())


@pytest.mark.parametrize(
    "name", ["gptq-3-asym-act-order", "gptq-4", "awq-gemm", "bnb-nf4-crossing", "bnb-nf4-odd"]
)
def test_any_region_of_a_weight_can_be_read_alone(name):
    weight = loadstone.adapt(loadstone.open_checkpoint(CHECKPOINTS / name))[
        "model.layers.0.mlp.down_proj.weight"
    ]
    whole = weight.read()
    for region in (((0, 1), (0, 33)), ((3, 21), (7, 30)), ((63, 64), (32, 33))):
        region = loadstone.Region(region)
        assert torch.equal(weight.read(region), whole[region.slices])


def test_rows_that_end_within_a_byte_are_dequantized():
    plan = loadstone.plan(CHECKPOINTS / "bnb-nf4-odd")
    assert plan["model.layers.0.mlp.down_proj.weight"].dense_reason == "dequantized"


def test_the_plan_says_that_llm_int8_keeps_activations_in_higher_precision():
    assert "LLM.int8" in str(loadstone.plan(CHECKPOINTS / "bnb-int8"))
    assert not loadstone.plan(CHECKPOINTS / "bnb-nf4").notes


@pytest.mark.parametrize("name", ["mlx-4-tied", "gptq-gpt2"])
def test_a_dequantized_model_is_saved_as_an_ordinary_one(name, tmp_path):
    model = loadstone.load(CHECKPOINTS / name, dtype="float32", device="cpu", dequantize=True)
    loadstone.save(model, tmp_path)
    assert not [key for key in json.loads((tmp_path / "config.json").read_text()) if "quant" in key]
    assert not (tmp_path / "quantize_config.json").exists()
    assert_identical(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_rounding_to_nf4_gives_the_codes_and_scales_of_bitsandbytes():
    folder = CHECKPOINTS / "bnb-nf4"
    model = loadstone.load(folder / "original", quantize="nf4", dtype="float16", device="cpu")
    ours, theirs = model.state_dict(), load_file(folder / "model.safetensors")
    names = [name.removesuffix(".absmax") for name in theirs if name.endswith(".absmax")]
    assert len(names) == 7
    for name in names:
        data = ours[f"{name}_packed"].view(torch.uint8).flatten()
        assert torch.equal(data << 4 | data >> 4, theirs[name].flatten()), name
        assert torch.equal(ours[f"{name}_scale"].flatten(), theirs[f"{name}.absmax"]), name
