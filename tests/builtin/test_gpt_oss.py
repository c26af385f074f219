"""gpt-oss's MXFP4 experts stay packed, with the values that transformers decodes."""

import pytest
import torch
import transformers

import loadstone
from loadstone import CheckpointError
from tests.builtin.low_bit import assert_loads_as
from tests.folders import assert_same_state, encodings, reloaded, tiny_moe
from tests.models import edit_json, edit_weights, randomised, reference

DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture
def folder(tmp_path):
    """Random blocks in the published layout. The only writer of it needs a GPU and Triton."""
    generator = torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
            experts, inputs, outputs = tensors.pop(name).shape
            grid = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), generator=generator).byte()
            tensors[f"{name}_scales"] = torch.randint(119, 123, grid, generator=generator).byte()

    config = tiny_moe("GptOss").config
    config.intermediate_size = 64
    randomised(transformers.GptOssForCausalLM(config)).save_pretrained(tmp_path / "source")
    edit_weights(tmp_path / "source", pack)
    edit_json(tmp_path / "source" / "config.json", quantization_config={"quant_method": "mxfp4"})
    return tmp_path / "source"


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`", "ignore:transformers cannot")
def test_experts_have_the_values_that_transformers_decodes(folder, tmp_path):
    expected = reference(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    model = assert_loads_as(folder, expected.float(), 2 * expected.config.num_hidden_layers)
    assert set(encodings(model).values()) == {"mxfp4/g32"}
    assert_same_state(reloaded(model, tmp_path / "out"), model)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("_scales", None),
        ("_blocks", None),
        ("_scales", lambda scales: scales[:, :5]),
        ("_scales", lambda scales: scales.float()),
        ("_blocks", lambda blocks: blocks.flatten(2)),
    ],
)
def test_a_tensor_that_is_absent_or_wrong_is_named(folder, part, change):
    def edit(tensors):
        old = tensors.pop(DOWN + part)
        return tensors | ({DOWN + part: change(old).contiguous()} if change else {})

    edit_weights(folder, edit)
    with pytest.raises(CheckpointError, match=DOWN + part):
        loadstone.plan(folder)
