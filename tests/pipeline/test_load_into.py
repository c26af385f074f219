"""`load_into`, `open_checkpoint` and `adapt`."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import loadstone
from loadstone import CheckpointError, LazyTensor, LoadstoneError, OptionError
from tests.models import assert_identical, outputs, randomised, reference, saved, tiny
from tests.rounding import rounded


def network():
    return nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


@pytest.fixture
def trained(tmp_path):
    model = randomised(network()).train()
    model(torch.randn(4, 32))
    save_file(model.state_dict(), tmp_path / "net.safetensors")
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_any_module_is_filled(tmp_path, trained, device):
    module = network().to(device)
    module[0].bias.requires_grad_(False)
    assert loadstone.load_into(module, tmp_path) is module
    assert_identical(module, trained)
    assert module.training
    assert [p.requires_grad for p in module[0].parameters()] == [True, False]


def test_real_parameters_keep_their_identity_memory_and_dtype(tmp_path, trained):
    module = network().bfloat16()
    weight, address = module[0].weight, module[0].weight.data_ptr()
    loadstone.load_into(module, tmp_path)
    assert (module[0].weight is weight, weight.data_ptr()) == (True, address)
    assert torch.equal(weight, trained[0].weight.bfloat16())
    loadstone.load_into(module, tmp_path, dtype="float32")
    assert module[0].weight is weight
    assert_identical(module, trained)


def test_a_module_is_quantized_as_it_is_filled(tmp_path, trained):
    module = loadstone.load_into(network(), tmp_path, quantize="int4")
    assert torch.equal(module[0].weight, rounded(trained[0].weight, 4, 32))


def test_a_refused_load_leaves_the_module_as_it_was(tmp_path, trained):
    module = network().append(nn.Linear(2, 2))
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises(CheckpointError, match="Missing: 3.weight"):
        loadstone.load_into(module, tmp_path, quantize="int8")
    assert all(torch.equal(module.state_dict()[name], before[name]) for name in before)
    loadstone.load_into(module, tmp_path, allow_missing="3")
    assert torch.equal(module[3].weight, before["3.weight"])
    loadstone.load_into(module.to("meta"), tmp_path, allow_missing="3")
    assert 0 < module[3].weight.abs().max() <= 0.5**0.5


def test_a_computed_buffer_on_meta_is_an_error(llama):
    with pytest.raises(LoadstoneError, match="rotary_emb.inv_freq.*meta"):
        loadstone.load_into(tiny().to("meta"), llama)


def test_a_transformers_model_gets_its_conversions_even_when_wrapped(tmp_path):
    saved(tmp_path / "moe", "mixtral")
    model = loadstone.load_into(tiny("mixtral", seed=1), tmp_path / "moe")
    assert_identical(model, reference(tmp_path / "moe"))
    wrapped = loadstone.load_into(nn.DataParallel(tiny(seed=1)), saved(tmp_path / "dense"))
    assert_identical(wrapped.module, reference(tmp_path / "dense"))
    with pytest.raises(OptionError, match="built already"):
        loadstone.load_into(model, tmp_path / "moe", model_class="AutoModel")


def test_open_checkpoint_is_lazy_and_keeps_the_files_names(tmp_path, reads):
    checkpoint = loadstone.open_checkpoint(saved(tmp_path, "mixtral"))
    assert max(offset for _, offset, _ in reads) <= 8
    expected = load_file(tmp_path / "model.safetensors")
    assert checkpoint.keys() == expected.keys()
    assert checkpoint.config["model_type"] == "mixtral"
    assert all(torch.equal(checkpoint[name].read(), expected[name]) for name in expected)


@pytest.mark.parametrize("lazy", [True, False])
def test_adapt_gives_what_load_state_dict_takes(tmp_path, lazy):
    saved(tmp_path, "mixtral")
    if lazy:
        tensors = loadstone.adapt(loadstone.open_checkpoint(tmp_path))
    else:
        tensors = loadstone.adapt(load_file(tmp_path / "model.safetensors"), config=tmp_path)
    assert {isinstance(tensor, LazyTensor) for tensor in tensors.values()} == {lazy}
    model = tiny("mixtral", seed=1)
    model.load_state_dict(tensors)
    assert torch.equal(outputs(model), outputs(reference(tmp_path)))


def test_adapt_with_no_config_strips_wrappers():
    weight = torch.ones(2)
    adapted = loadstone.adapt({"module._orig_mod.weight": weight})
    assert list(adapted) == ["weight"]
    assert adapted["weight"].data_ptr() == weight.data_ptr()


def test_buffers_emptied_by_to_empty_are_warned_of(llama):
    model = tiny()
    model.model.rotary_emb.inv_freq.zero_()
    with pytest.warns(loadstone.LoadstoneWarning, match="rotary_emb.inv_freq differ.*to_empty"):
        loadstone.load_into(model, llama)


def test_state_dict_hooks_are_not_skipped_silently(tmp_path, trained):
    module = network()
    module[2].register_load_state_dict_post_hook(lambda module, keys: None)
    with pytest.warns(loadstone.LoadstoneWarning, match="hooks of 2"):
        loadstone.load_into(module, tmp_path)


def test_an_integer_that_does_not_fit_is_named(tmp_path):
    module = nn.Module()
    module.register_buffer("ids", torch.zeros(2, dtype=torch.int8))
    save_file({"ids": torch.tensor([3, 300])}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="ids holds values that int8 cannot"):
        loadstone.load_into(module, tmp_path)


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = gain = nn.Parameter(torch.ones(3))
        self.lstm = nn.LSTM(3, 3)
        self.register_buffer("offset", torch.zeros(3))
        self.by_name, self.listed, self.same = {"gain": gain}, [self.gain], self.offset

    def forward(self, x):
        return self.lstm(x * self.by_name["gain"] * self.listed[0] + self.same)[0]


def test_plain_references_to_tensors_follow_the_load(tmp_path):
    expected = randomised(Aliased())
    expected.offset += 1
    save_file(expected.state_dict(), tmp_path / "model.safetensors")
    inputs = torch.randn(2, 3)
    assert torch.allclose(loadstone.load(tmp_path, model_class=Aliased)(inputs), expected(inputs))


def test_an_option_that_would_do_nothing_is_refused(llama):
    with pytest.raises(OptionError, match="'quantize' does not apply"):
        loadstone.open_checkpoint(llama, quantize="int4")


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_dense_model_stays_dense_and_trains_after_a_low_bit_folder(tmp_path, family):
    loadstone.convert(saved(tmp_path / "dense", family), tmp_path / "int4", quantize="int4")
    model, low_bit = tiny(family, seed=1), loadstone.load(tmp_path / "int4")
    before = {name: (id(p), p.data_ptr()) for name, p in model.named_parameters()}
    loadstone.load_into(model, tmp_path / "int4")
    assert {name: (id(p), p.data_ptr()) for name, p in model.named_parameters()} == before
    for name, parameter in model.named_parameters():
        module, _, attribute = name.rpartition(".")
        assert parameter.requires_grad
        assert torch.equal(parameter, getattr(low_bit.get_submodule(module), attribute)), name
