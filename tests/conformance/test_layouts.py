import json

import pytest
import torch

from loadstone.testing import LayoutSuite, tiny_model
from tests import llamas
from tests.gguf_plugin.writing import write
from tests.models import edit_json
from tests.rounding import rounded

# FMS's name for each of transformers' modules.
FMS_NAMES = {
    "model.embed_tokens": "base_model.embedding",
    "model.norm": "base_model.dec_norm",
    "model.layers": "base_model.layers",
    "lm_head": "head",
    "self_attn.q_proj": "attn.in_proj.query",
    "self_attn.k_proj": "attn.in_proj.key",
    "self_attn.v_proj": "attn.in_proj.value",
    "self_attn.o_proj": "attn.dense",
    "mlp.gate_proj": "ff_sub_layer.wg",
    "mlp.up_proj": "ff_sub_layer.w1",
    "mlp.down_proj": "ff_sub_layer.w2",
    "input_layernorm": "ln",
    "post_attention_layernorm": "ff_ln",
}


def as_fms(model):
    tensors = {}
    for name, tensor in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            halves = tensor.unflatten(0, (-1, 2, model.config.head_dim // 2))
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        for old, new in FMS_NAMES.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    return tensors


def projections(model):
    return {name: p.data for name, p in model.named_parameters() if name.endswith("_proj.weight")}


def saved_with(model, folder, replace, scheme):
    """A folder in which `replace` gives the tensors that stand for each projection."""
    tensors = model.state_dict()
    for name, weight in projections(model).items():
        del tensors[name]
        tensors |= {name + suffix: part for suffix, part in replace(weight).items()}
    llamas.write(folder / "model.safetensors", tensors)
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=scheme)
    return folder


class TestHuggingFace(LayoutSuite):
    plugin = layout = "hf"

    @pytest.fixture
    def model(self):
        return tiny_model("mixtral")

    @pytest.fixture
    def source(self, model, tmp_path):
        model.save_pretrained(tmp_path)
        return tmp_path


class TestFms(LayoutSuite):
    plugin = layout = "fms"

    @pytest.fixture
    def options(self, model):
        return {"config": model.config}

    @pytest.fixture
    def source(self, model, tmp_path):
        return llamas.write(tmp_path / "model.pth", as_fms(model))


class TestMetaRankFiles(LayoutSuite):
    plugin = layout = "meta"

    @pytest.fixture
    def model(self):
        return tiny_model(vocab_size=128, num_attention_heads=llamas.HEADS, rms_norm_eps=1e-5)

    @pytest.fixture
    def options(self):
        return {"config": llamas.SPECIAL_TOKENS}

    @pytest.fixture
    def source(self, model, tmp_path):
        for rank in range(2):
            tensors = llamas.with_meta_names(llamas.rank_of(as_fms(model), rank, 2))
            llamas.write(tmp_path / f"consolidated.{rank:02}.pth", tensors)
        (tmp_path / "params.json").write_text(json.dumps(llamas.PARAMS))
        return tmp_path


class TestGguf(LayoutSuite):
    plugin = layout = "gguf"

    @pytest.fixture
    def source(self, model, tmp_path):
        return write(tmp_path / "tiny.gguf", model)


@pytest.mark.filterwarnings("ignore:.*rounds it a second time")
class TestFp8(LayoutSuite):
    plugin, layout = "quantized", "hf"

    @pytest.fixture
    def model(self):
        model = tiny_model()
        for weight in projections(model).values():
            weight.copy_((weight * 512).to(torch.float8_e4m3fn).float() / 512)
        return model

    @pytest.fixture
    def source(self, model, tmp_path):
        def stored(weight):
            scales = torch.full([size // 32 for size in weight.shape], 1 / 512)
            return {"": (weight * 512).to(torch.float8_e4m3fn), "_scale_inv": scales}

        scheme = {"quant_method": "fp8", "weight_block_size": [32, 32]}
        return saved_with(model, tmp_path, stored, scheme)


class TestCompressedTensors(LayoutSuite):
    plugin, layout = "quantized", "hf"

    @pytest.fixture
    def model(self):
        model = tiny_model()
        for weight in projections(model).values():
            weight.copy_(rounded(weight, 4, 32))
        return model

    @pytest.fixture
    def source(self, model, tmp_path):
        def stored(weight):
            groups = weight.unflatten(1, (-1, 32))
            scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
            codes = (groups / scales).round().int().view(len(weight), -1, 8) + 8
            words = (codes << torch.arange(0, 32, 4)).sum(2).int()
            shape = torch.tensor(weight.shape)
            return {"_packed": words, "_scale": scales[..., 0].bfloat16(), "_shape": shape}

        weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
        scheme = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "ignore": ["lm_head"],
            "config_groups": {
                "0": {"targets": ["Linear"], "weights": weights | {"group_size": 32}}
            },
        }
        return saved_with(model, tmp_path, stored, scheme)
