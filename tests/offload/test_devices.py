"""A model spread over two devices of a test backend computes what the whole one does."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import pytest
import torch

import loadstone
from tests.models import TOKENS, outputs, saved


@pytest.fixture(scope="module")
def in_child():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def run(function):
            code = "import cloudpickle; RESULT = cloudpickle.loads(DATA)()"
            pool.submit(exec, code, {"DATA": cloudpickle.dumps(function)}).result()

        yield run


def _load(source, free=None, **options):
    os.environ.pop("LOADSTONE_DEVICE", None)
    plugin = importlib.import_module("tests.offload.two_devices").Plugin(free)
    return loadstone.load(source, plugins=[plugin], attn_implementation="eager", **options)


def _assert_same(model, source, **options):
    whole = _load(source, device="cpu", **options)
    torch.testing.assert_close(outputs(model), outputs(whole), rtol=0, atol=1e-5)


def _places(model):
    return [str(layer.input_layernorm.weight.device) for layer in model.model.layers]


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2", "t5"])
def test_auto_uses_both_devices(in_child, tmp_path, family, quantize):
    source = saved(tmp_path / "source", family)

    def check():
        model = _load(source, device_map="auto", quantize=quantize)
        assert {str(each.device) for each in model.parameters()} == {"toy:0", "toy:1"}
        assert len(set(model.hf_device_map.values())) == 2
        _assert_same(model, source, quantize=quantize)

    in_child(check)


def test_each_policy_places_the_layers_its_way(in_child, tmp_path):
    source = saved(tmp_path / "source", num_hidden_layers=4)
    size = loadstone.plan(source).weight_bytes

    def check():
        for policy, on_first in (("balanced", 2), ("sequential", 3), ("balanced_low_0", 1)):
            model = _load(source, free=int(size * 0.9), device_map=policy)
            assert _places(model) == ["toy:0"] * on_first + ["toy:1"] * (4 - on_first), policy
            _assert_same(model, source)
        assert _places(_load(source, device_map="sequential")) == ["toy:0"] * 4
        assert _places(_load(source, device_map="auto", device="toy:1")) == ["toy:1"] * 4
        with pytest.raises(loadstone.ResourceError, match="on toy:1"):
            _load(source, free=size // 2, device_map={"": 1, "lm_head": 0})

    in_child(check)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_what_the_devices_cannot_hold_goes_to_the_cpu_and_the_disk(in_child, tmp_path, quantize):
    source = saved(tmp_path / "source", num_hidden_layers=12, tie_word_embeddings=True)
    size = loadstone.plan(source, quantize=quantize).weight_bytes
    limits = {0: size // 3, 1: size // 5, "cpu": size // 3}

    def check():
        folder = tmp_path / "offload"
        model = _load(source, max_memory=limits, offload_folder=folder, quantize=quantize)
        plan = loadstone.report(model)
        held = plan.device_bytes
        assert held.keys() == {"toy:0", "toy:1", "cpu", "disk"}
        assert held["toy:0"] + plan.prefetch_bytes <= limits[0] and held["toy:1"] <= limits[1]
        _assert_same(model, source, quantize=quantize)

    in_child(check)


def test_a_dict_with_tied_weights_generates(in_child, tmp_path):
    source = saved(tmp_path / "source", tie_word_embeddings=True)
    places = {"model.embed_tokens": 0, "model.layers": "toy:1", "model.norm": 1, "lm_head": 1}

    def check():
        model = _load(source, device_map=places)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert _places(model) == ["toy:1"] * 2
        _assert_same(model, source)
        generated = model.generate(TOKENS.to(model.device), max_new_tokens=3).cpu()
        assert torch.equal(
            generated, _load(source, device="cpu").generate(TOKENS, max_new_tokens=3)
        )

    in_child(check)


def test_a_hooked_module_is_dequantized(in_child, tmp_path):
    source = saved(tmp_path / "source")

    def check():
        quantize = loadstone.Quantization("int8", embeddings=True)
        model = _load(source, device_map="auto", quantize=quantize)
        _assert_same(model.dequantize(), source, quantize=quantize)

    in_child(check)
