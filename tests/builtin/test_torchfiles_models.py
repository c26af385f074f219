"""Whole models from torch files, as training scripts and old releases saved them."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import loadstone
from loadstone import CheckpointError
from tests.models import assert_identical, outputs, tiny


def write(folder, model, contents, name="pytorch_model.bin", **options):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    torch.save(contents, folder / name, **options)
    return folder


def under(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("prefix", ["model.", "net.backbone."])
@pytest.mark.parametrize("family", ["llama", "bert", "t5", "gpt2", "mixtral"])
def test_the_prefix_of_a_lightning_module_is_removed(tmp_path, family, prefix):
    model = tiny(family)
    write(tmp_path, model, {"state_dict": under(prefix, model), "epoch": 1}, "last.ckpt")
    assert_identical(loadstone.load(tmp_path), model)


def test_under_a_prefix_an_absent_tensor_is_named(tmp_path):
    model = tiny()
    tensors = under("net.", model)
    del tensors["net.model.norm.weight"]
    with pytest.raises(CheckpointError, match=r"Missing: model\.norm\.weight\."):
        loadstone.load(write(tmp_path, model, tensors))


def test_two_models_under_prefixes_are_not_chosen_between(tmp_path):
    model = tiny()
    tensors = under("net.student.", model) | under("net.teacher.", tiny(num_hidden_layers=4))
    with pytest.raises(CheckpointError, match="does not fit"):
        loadstone.load(write(tmp_path, model, tensors))


def test_a_prefix_that_the_module_has_is_kept(tmp_path):
    inner = nn.Linear(2, 2)
    module = nn.Linear(2, 2)
    module.inner = nn.Linear(2, 2)
    torch.save(under("inner.", inner), tmp_path / "part.pt")
    with pytest.raises(CheckpointError, match=r"Missing: weight, bias\."):
        loadstone.load_into(module, tmp_path)


def test_a_pth_tar_file(tmp_path):
    model = tiny()
    write(tmp_path, model, {"state_dict": under("module.", model)}, "checkpoint.pth.tar")
    assert_identical(loadstone.load(tmp_path), model)


@pytest.mark.parametrize("tied", [True, False])
def test_a_shared_storage_is_one_parameter_only_if_the_config_ties_it(tmp_path, tied):
    expected = tiny(tie_word_embeddings=True)
    expected.config.tie_word_embeddings = tied
    model = loadstone.load(write(tmp_path, expected, expected.state_dict()))
    assert torch.equal(outputs(model), outputs(expected))
    model.lm_head.weight.data.add_(1)
    assert torch.equal(model.model.embed_tokens.weight, expected.lm_head.weight) != tied


def test_bert_as_it_was_first_released(tmp_path):
    model = tiny("bert")
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in model.state_dict().items()
        if name != "cls.predictions.decoder.bias"
    }
    tensors["bert.embeddings.position_ids"] = torch.arange(512).expand(1, -1)
    write(tmp_path, model, tensors, _use_new_zipfile_serialization=False)
    assert_identical(loadstone.load(tmp_path), model)


def test_t5_with_the_bias_that_it_no_longer_has(tmp_path):
    model = tiny("t5")
    stale = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    write(tmp_path, model, model.state_dict() | {stale: torch.ones(32, 4)})
    assert_identical(loadstone.load(tmp_path), model)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_int4_is_the_same_from_every_format(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path / "safe")
    write(tmp_path / "bin", model, model.state_dict())
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    expected = outputs(loadstone.load(tmp_path / "safe", quantize="int4"))
    for name in ("bin", "dcp"):
        loaded = loadstone.load(tmp_path / name, quantize="int4", config=tmp_path / "safe")
        assert torch.equal(outputs(loaded), expected)
