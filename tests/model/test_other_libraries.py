"""Models of other libraries, against their own ``from_pretrained``."""

import dataclasses
import json

import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import save_file
from torch import nn

import loadstone
from loadstone import LoadstoneError, OptionError
from tests.models import assert_identical, edit_weights, randomised

AutoencoderKL = pytest.importorskip("diffusers").AutoencoderKL
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def vae(tmp_path):
    model = AutoencoderKL(block_out_channels=(32,), norm_num_groups=8, scaling_factor=0.5)
    randomised(model).save_pretrained(tmp_path / "vae")
    return tmp_path / "vae"


@pytest.mark.parametrize("old_names", [False, True])
def test_a_diffusers_model_is_built_from_its_config(vae, old_names):
    if old_names:
        edit_weights(vae, lambda t: {k.replace("to_q", "query"): v for k, v in t.items()}, WEIGHTS)
    model, expected = (
        loadstone.load(vae, model_class=AutoencoderKL),
        AutoencoderKL.from_pretrained(vae),
    )
    assert_identical(model, expected)
    assert model.config.scaling_factor == 0.5
    latents = torch.randn(1, 4, 4, 4)
    assert torch.allclose(model.decode(latents).sample, expected.decode(latents).sample, atol=1e-5)


def test_overrides_take_effect_or_are_refused(vae):
    for option in ("config", "model_kwargs"):
        model = loadstone.load(vae, model_class=AutoencoderKL, **{option: {"shift_factor": 2.0}})
        assert (model.config.shift_factor, model.config.scaling_factor) == (2.0, 0.5)
        with pytest.raises(LoadstoneError, match="'shift_facter'"):
            loadstone.load(vae, model_class=AutoencoderKL, **{option: {"shift_facter": 2.0}})


def test_a_low_bit_one_counts_as_dense_and_saves_itself(vae, tmp_path):
    model = loadstone.load(vae, model_class=AutoencoderKL, quantize="int4")
    assert model.num_parameters() == AutoencoderKL.from_pretrained(vae).num_parameters()
    model.save_pretrained(tmp_path / "saved")
    again = loadstone.load(tmp_path / "saved", model_class=AutoencoderKL)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    loadstone.save(model, tmp_path / "out")
    again = loadstone.load(tmp_path / "out", model_class=AutoencoderKL)
    assert_identical(again, model)
    assert again.config.scaling_factor == 0.5


def test_diffusers_reopens_what_is_saved_in_place(vae):
    model = randomised(loadstone.load(vae, model_class=AutoencoderKL), seed=1)
    for shard_bytes in 100_000, 10**9:
        loadstone.save(model, vae, max_shard_bytes=shard_bytes)
        assert_identical(AutoencoderKL.from_pretrained(vae), model)


@dataclasses.dataclass
class Sizes:
    width: int = 2
    slope: float = 0.0


class Plain(nn.Sequential):
    def __init__(self, width=32, slope=0.0):
        super().__init__(nn.Linear(32, width), nn.LeakyReLU(slope))


class ByName(Plain, PyTorchModelHubMixin):
    def __init__(self, width=32, slope=0.0):
        super().__init__(width, slope)


class ByDataclass(Plain, PyTorchModelHubMixin):
    def __init__(self, config: Sizes):
        super().__init__(config.width, config.slope)


@pytest.mark.parametrize("make", [lambda: ByName(slope=0.5), lambda: ByDataclass(Sizes(3, 0.5))])
def test_a_class_with_the_hubs_mixin(tmp_path, make):
    original, inputs = randomised(make()), torch.randn(8, 32)
    original.save_pretrained(tmp_path)
    assert torch.equal(
        loadstone.load(tmp_path, model_class=type(original))(inputs), original(inputs)
    )
    (low_bit := loadstone.load_into(make(), tmp_path, quantize="int8")).save_pretrained(
        tmp_path / "out"
    )
    again = loadstone.load(tmp_path / "out", model_class=type(original))
    assert torch.equal(again(inputs), low_bit(inputs))


def test_a_plain_class_gets_the_fields_that_it_names(tmp_path):
    save_file(Plain(4).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"width": 4, "slope": 0.5, "author": "me"}))
    assert loadstone.load(tmp_path, model_class=Plain)[1].negative_slope == 0.5
    assert (
        loadstone.load(tmp_path, model_class=Plain, model_kwargs={"slope": 2})[1].negative_slope
        == 2
    )
    with pytest.raises(OptionError, match="Did you mean 'slope'"):
        loadstone.load(tmp_path, model_class=Plain, config={"slop": 2})
