"""The Intel NPU's graphs, run through OpenVINO's NPU plugin on the CPU."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loadstone_npu.intel import kernel
from loadstone_npu.intel.graph import Graph
from loadstone_npu.intel.packing import pack
from loadstone_npu.intel.runtime import Runtime, runtime
from safetensors.torch import save_file
from torch import nn

import loadstone
from loadstone import LoadstoneWarning, Quantization, SymmetricInt
from tests.devices.machines import BROADCASTABLE
from tests.rounding import rounded

pytestmark = pytest.mark.usefixtures("has_openvino")


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected):
    """Each row is right up to the few roundings to float16 that it meets."""
    actual, expected = actual.double(), expected.double()
    assert ((actual - expected).norm(dim=-1) <= 2e-3 * expected.norm(dim=-1)).all()


def packed(weight, encoding):
    packing, fields = pack(True, encoding, *weight.shape), encoding.encode(weight)
    stored = {key: torch.empty(shape, dtype=kind) for key, (shape, kind) in packing.specs().items()}
    assert {part.dtype for part in stored.values()} <= BROADCASTABLE
    for rows in (slice(5, None), slice(0, 5)):
        packing.write(stored, rows.start, {key: part[rows] for key, part in fields.items()})
    return packing, stored


def layer(tmp_path, weight, **options):
    save_file({"0.weight": weight}, tmp_path / "layer.safetensors")
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(*weight.shape[::-1], bias=False))
    return loadstone.load_into(model, tmp_path / "layer.safetensors", device="npu", **options)[0]


@pytest.mark.parametrize(
    ("bits", "group", "columns"),
    [
        (4, 128, 256),
        (4, 128, 576),
        (4, 32, 96),
        (4, 7, 30),
        (4, 128, 33),
        (4, None, 64),
        (8, None, 37),
        (8, 32, 80),
    ],
)
def test_any_shape_and_group_computes_and_reads_back(bits, group, columns):
    weight, inputs, encoding = randn(19, columns), randn(3, columns), SymmetricInt(bits, group)
    packing, stored = packed(weight, encoding)
    assert_close(packing.linear(stored, inputs), inputs @ rounded(weight, bits, group).T)
    assert torch.equal(
        encoding.decode(packing.read(stored, 2, 9)), rounded(weight, bits, group)[2:9]
    )


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_scales_of_any_dtype_and_spread_are_kept_exactly(scale_dtype):
    weight, encoding = randn(19, 96), SymmetricInt(4, 32, scale_dtype)
    weight[:, :32] *= 1e-6
    weight[3] = 0
    packing, stored = packed(weight, encoding)
    fields, inputs = encoding.encode(weight), randn(3, 96)
    assert torch.equal(packing.read(stored, 0, 19)["scales"], fields["scales"])
    assert_close(packing.linear(stored, inputs), inputs @ encoding.decode(fields).T)


@pytest.mark.parametrize("bits", [4, 8])
def test_values_outside_the_range_of_float16(bits):
    weight, inputs = randn(19, 64), randn(4, 64) * torch.tensor([[1e7], [1e-9], [1], [0]])
    for size in (1e-8, 1e6):
        packing, stored = packed(weight * size, SymmetricInt(bits))
        assert_close(packing.linear(stored, inputs), inputs @ rounded(weight * size, bits, None).T)


def test_a_token_that_is_not_finite_spoils_only_itself():
    weight, inputs = randn(19, 64), randn(3, 64)
    packing, stored = packed(weight, SymmetricInt(8))
    inputs[1, 5] = torch.nan
    found = packing.linear(stored, inputs)
    assert found[1].isnan().all()
    assert_close(found[::2], inputs[::2] @ rounded(weight, 8, None).T)


def test_a_dense_product_that_overflows_is_done_on_the_cpu(tmp_path):
    weight, inputs = randn(16, 24) * 1e6, randn(2, 24)
    with pytest.warns(LoadstoneWarning, match="overflowed the NPU's float16"):
        assert_close(layer(tmp_path, weight)(inputs), inputs @ weight.T)


def test_every_count_of_tokens_runs_in_a_few_static_shapes(runs):
    weight = randn(19, 256)
    packing, stored = packed(weight, SymmetricInt(4, 128))
    for count in (1, 2, 8, 9, 33, 129, 512, 513, 1100):
        inputs = randn(count, 256, seed=count)
        assert_close(packing.linear(stored, inputs), inputs @ rounded(weight, 4, 128).T)
    assert {run[0] for run in runs} == {((1, n, 256), "f16") for n in (1, 8, 32, 128, 512)}
    assert {run[1] for run in runs} == {((2, 19, 128), "i4")}


def test_layers_of_one_shape_share_a_graph_across_threads():
    weights, inputs = [randn(19, 64, seed=seed) for seed in range(4)], randn(5, 64)
    layers = [packed(weight, SymmetricInt(8)) for weight in weights]
    assert len({id(packing.product) for packing, _ in layers}) == 1
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: each[0].linear(each[1], inputs), layers * 20))
    for found, weight in zip(results, weights * 20, strict=True):
        assert_close(found, inputs @ rounded(weight, 8, None).T)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_graph_reads_the_one_copy_of_the_weights(tmp_path, quantize):
    module, inputs = layer(tmp_path, randn(64, 256), quantize=quantize), randn(1, 256)
    assert module(inputs).any()
    stored = module.weight_packed if quantize else module.weight
    assert stored.data_ptr() % 4096 == 0
    stored.data.zero_()
    assert not module(inputs).any()


def test_weights_are_freed_with_their_model(tmp_path):
    module = layer(tmp_path, randn(48, 256), quantize="int8")
    module(randn(1, 256))
    weight = weakref.ref(module.weight_packed)
    del module
    gc.collect()
    assert weight() is None


def test_compiled_graphs_are_cached_and_hold_no_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADSTONE_NPU_CACHE", str(tmp_path / "cached graphs é"))

    def compiled():
        device = Runtime(simulated=True)
        return device.compile(Graph(4096, 4096, "i4", 32).model(device.ov, 1), low_bit=True)

    assert not compiled().get_property("LOADED_FROM_CACHE")
    [blob] = (tmp_path / "cached graphs é").iterdir()
    assert blob.stat().st_size < 100_000
    assert compiled().get_property("LOADED_FROM_CACHE")
    blob.chmod(0o600)
    blob.write_bytes(b"damaged")
    assert not compiled().get_property("LOADED_FROM_CACHE")


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LOADSTONE_NPU_CACHE", str(tmp_path / "file" / "cache"))
    weight, inputs = randn(17, 24), randn(1, 24)
    with pytest.warns(LoadstoneWarning, match="not cached.*LOADSTONE_NPU_CACHE"):
        assert_close(layer(tmp_path, weight)(inputs), inputs @ weight.T)


def cannot_compile(self, model, low_bit):
    raise RuntimeError("the compiler gave up")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_shape_that_does_not_compile_runs_on_the_cpu(tmp_path, monkeypatch, quantize):
    weight, inputs = randn(21, 24), randn(2, 24)
    module = layer(tmp_path, weight, quantize=quantize)
    expected = inputs @ (rounded(weight, 8, None) if quantize else weight).T
    monkeypatch.setattr(Runtime, "compile", cannot_compile)
    with pytest.warns(LoadstoneWarning, match="21x24.*on the CPU.*the compiler gave up"):
        assert_close(module(inputs), expected)
    assert_close(module(inputs), expected)


def test_a_kind_of_weight_that_does_not_compile_is_reported_as_dequantized(tmp_path, monkeypatch):
    monkeypatch.setattr(Runtime, "compile", cannot_compile)
    weight, inputs = randn(22, 96), randn(2, 96)
    with pytest.warns(LoadstoneWarning, match="the compiler gave up"):
        module = layer(tmp_path, weight, quantize=Quantization(group_size=48))
    assert not hasattr(module, "weight_row_scale")
    assert_close(module(inputs), inputs @ rounded(weight, 4, 48).T)


def test_a_graph_that_computes_wrongly_is_caught(tmp_path, monkeypatch):
    run = kernel._Bucket.run
    monkeypatch.setattr(kernel._Bucket, "run", lambda *args: run(*args).flip(1))
    weight, inputs = randn(23, 24), randn(2, 24)
    with pytest.warns(LoadstoneWarning, match="differs from the CPU's"):
        assert_close(layer(tmp_path, weight)(inputs), inputs @ weight.T)


def test_a_driver_that_keeps_the_first_layers_weight_is_caught(tmp_path, monkeypatch):
    run, first = kernel._Bucket.run, {}

    def stale(bucket, inputs, weights):
        return run(bucket, inputs, first.setdefault(bucket, weights))

    monkeypatch.setattr(kernel._Bucket, "run", stale)
    weights, inputs = [randn(25, 24, seed=seed) for seed in range(2)], randn(2, 24)
    layers = [layer(tmp_path, weight) for weight in weights]
    assert_close(layers[0](inputs), inputs @ weights[0].T)
    with pytest.warns(LoadstoneWarning, match="differs from the CPU's"):
        assert_close(layers[1](inputs), inputs @ weights[1].T)


class Driver:
    """OpenVINO's core as it answers where there is an NPU, with real tensors for its memory."""

    def __init__(self, properties):
        self.properties, self.tensors = properties, []

    def get_property(self, device, name):
        assert device == "NPU"
        return self.properties[name]

    def get_default_context(self, device):
        assert device == "NPU"
        return self

    def create_host_tensor(self, kind, shape):
        if len(self.tensors) == 1:
            raise RuntimeError("out of memory")
        tensor = runtime(True).ov.Tensor(kind, shape)
        self.tensors.append(tensor.data.ctypes.data)
        return tensor

    def compile_model(self, model, device, options):
        return device, options


def test_on_hardware_weights_lie_in_the_drivers_memory_while_it_lasts():
    device = Runtime(simulated=False)
    device._core = driver = Driver({})
    first, second = (device.allocate((64, 64), torch.bfloat16).fill_(2) for _ in range(2))
    assert driver.tensors == [first.data_ptr()]
    assert second.data_ptr() % 4096 == 0
    assert first.float().sum() == second.float().sum() == 2 * 64 * 64


@pytest.mark.parametrize("offered", [[], ["NPU_COMPILER_DYNAMIC_QUANTIZATION"]])
def test_on_hardware_nothing_lets_the_plugin_use_the_cpu(offered, cache):
    device = Runtime(simulated=False)
    device._core = Driver({"SUPPORTED_PROPERTIES": dict.fromkeys(offered, "RW")})
    expected = {"CACHE_DIR": str(cache), **dict.fromkeys(offered, "YES")}
    assert device.compile(None, low_bit=True) == ("NPU", expected)


def test_torch_compile_leaves_a_layer_to_the_npu(tmp_path, runs):
    weight, inputs = randn(16, 24), randn(2, 24)
    compiled = torch.compile(layer(tmp_path, weight), backend="eager")
    assert_close(compiled(inputs), inputs @ weight.T)
    assert runs
