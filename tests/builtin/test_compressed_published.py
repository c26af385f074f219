"""Ways in which published compressed-tensors folders differ from what the library writes today."""

import json

import pytest
import torch

import loadstone
from tests.builtin.low_bit import assert_loads_as, dense_twin
from tests.builtin.test_compressed_schemes import preset, small, write
from tests.folders import tiny_moe
from tests.models import edit_json, edit_weights

pytestmark = pytest.mark.filterwarnings("error::loadstone.LoadstoneWarning")


def test_a_config_under_the_key_of_early_releases(tmp_path):
    folder = tmp_path / "source"
    expected = dense_twin(folder, write(folder, small(), [preset("W8A8")]))
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", remove=["quantization_config"], compression_config=stated)
    model = assert_loads_as(folder, expected, 7)
    assert "compression_config" not in model.config.to_dict()
    loadstone.convert(folder, tmp_path / "dense", dequantize=True)
    assert "compression_config" not in (tmp_path / "dense" / "config.json").read_text()


@pytest.mark.parametrize("family", ["Llama4", "Mixtral"])
def test_stacked_experts_that_were_split_into_linear_layers(tmp_path, family):
    """llm-compressor quantizes only linear layers, so it makes three of each expert."""
    expected = tiny_moe(family)
    expected.save_pretrained(tmp_path)
    stacks = {name: each.data for name, each in expected.named_parameters() if each.ndim == 3}

    def split(tensors):
        tensors = {name: each for name, each in tensors.items() if ".experts." not in name}
        for name, stack in stacks.items():
            path, _, key = name.rpartition(".")
            kinds = key.split("_")[:-1]
            for at, matrix in enumerate(stack.mT if family == "Llama4" else stack):
                for kind, weight in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                    scale = weight.abs().amax(1, keepdim=True) / 448
                    codes = (weight / scale).to(torch.float8_e4m3fn).contiguous()
                    weight.copy_(codes.float() * scale)
                    stem = f"{path}.{at}.{kind}_proj.weight"
                    tensors |= {stem: codes, f"{stem}_scale": scale}
        return tensors

    edit_weights(tmp_path, split)
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    stated = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    edit_json(tmp_path / "config.json", quantization_config=stated)
    assert_loads_as(tmp_path, expected, len(stacks))
