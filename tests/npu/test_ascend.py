"""Ascend, against a stand-in for torch_npu that keeps to the operator's manual."""

import contextlib
import dataclasses
import sys
import types

import pytest
import torch
from loadstone_npu import ascend
from loadstone_npu.ascend.kernels import pack

import loadstone
from loadstone import LoadRequest, LoadstoneWarning, OptionError, PluginManager, SymmetricInt
from tests.devices.machines import BROADCASTABLE
from tests.models import outputs, reference
from tests.rounding import assert_close, dequantized, rounded


def int4_values(words):
    """Eight signed values from each int32, lowest bits first, as CANN's packer writes them."""
    values = (words.long().unsqueeze(-1) >> torch.arange(0, 32, 4)) & 15
    return torch.where(values > 7, values - 16, values).flatten(1)


def weight_quant_batchmatmul(
    x,
    weight,
    antiquant_scale,
    antiquant_offset=None,
    quant_scale=None,
    quant_offset=None,
    bias=None,
    antiquant_group_size=0,
    inner_precise=0,
):
    assert antiquant_offset is quant_scale is quant_offset is bias is None
    assert x.ndim == weight.ndim == 2 and x.numel() and x.is_contiguous()
    assert x.dtype == antiquant_scale.dtype and x.dtype in (torch.float16, torch.bfloat16)
    assert antiquant_scale.is_contiguous()
    transposed = weight.stride() == (1, weight.shape[0])
    assert transposed or weight.is_contiguous()
    if weight.dtype == torch.int32:
        assert not (transposed and weight.shape[0] == 1)
        weight = int4_values(weight.T).T if transposed else int4_values(weight)
    else:
        assert weight.dtype == torch.int8
    k, n = weight.shape
    assert x.shape[1] == k and max(k, n) <= 65535
    if group := antiquant_group_size:
        assert 32 <= group <= k - 1 and group % 32 == 0
        assert antiquant_scale.shape == (-(-k // group), n)
        antiquant_scale = antiquant_scale.repeat_interleave(group, dim=0)[:k]
    else:
        assert antiquant_scale.shape in ((n,), (1, n))
    return (x.float() @ (weight.float() * antiquant_scale.float())).to(x.dtype)


class Npu:
    """``torch.npu``, which notes each device on which a call would start a context."""

    def __init__(self, count, bfloat16=True):
        self.count, self.bfloat16, self.current, self.started = count, bfloat16, 0, set()

    def is_available(self):
        return self.count > 0

    def device_count(self):
        return self.count

    def get_device_name(self, index):
        return "Ascend910B2"

    def current_device(self):
        self.started.add(self.current)
        return self.current

    def set_device(self, index):
        self.current = index

    @contextlib.contextmanager
    def device(self, index):
        before, self.current = self.current, index
        yield
        self.current = before

    def is_bf16_supported(self):
        self.current_device()
        return self.bfloat16

    def mem_get_info(self, index):
        self.current_device()
        return 1000 + index, 9000

    def memory_reserved(self, index):
        return 500

    def memory_allocated(self, index):
        return 300


@pytest.fixture
def torch_npu(monkeypatch):
    module = types.ModuleType("torch_npu")

    def on_the_current_device(x, *args, **options):
        assert module.npu.current == x.device
        return weight_quant_batchmatmul(x, *args, **options)

    module.npu, module.npu_weight_quant_batchmatmul = Npu(8), on_the_current_device
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    return module


def select(device):
    return PluginManager().select_device(LoadRequest("-", device=device))


@pytest.mark.parametrize("device", ["npu:5", "ascend:5"])
def test_a_device_by_its_index(torch_npu, device):
    backend = select(device)
    assert (backend.name, backend.collective, backend.device.index) == ("ascend", "hccl", 5)
    assert backend.device.type == torch._C._get_privateuse1_backend_name()
    assert backend.runtime is torch_npu.npu
    assert backend.free_memory() == 1205
    assert (torch_npu.npu.current, torch_npu.npu.started) == (0, {5})
    backend.activate()
    assert torch_npu.npu.current == 5
    on_rank_two = LoadRequest("-", device="ascend", local_rank=2)
    assert PluginManager().select_device(on_rank_two).device.index == 5


def test_npu_means_ascend_where_there_is_one(torch_npu, has_openvino):
    assert select("npu").name == "ascend"
    assert select("intel-npu").name == "intel-npu"
    torch_npu.npu.count = 0
    assert select("npu").name == "intel-npu"


def test_what_is_missing_is_named(torch_npu, monkeypatch, tmp_path):
    torch_npu.npu.count = 0
    with pytest.raises(OptionError, match="hardware or its driver.*ASCEND_RT_VISIBLE_DEVICES"):
        select("ascend")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(OptionError, match="torch_npu, which is not installed"):
        select("ascend")
    monkeypatch.delitem(sys.modules, "torch_npu")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(OptionError, match="libhccl.so.*set_env.sh"):
        select("ascend")


def test_a_chip_without_bfloat16(torch_npu):
    torch_npu.npu.bfloat16 = False
    assert list(select("ascend").dtypes) == [torch.float16, torch.float32]


def test_a_plan_needs_no_torch_npu(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.warns(LoadstoneWarning, match="assumes"):
        plan = loadstone.plan(llama, device="ascend", quantize="int4")
    assert plan.device == "ascend"
    assert {e.kernel for e in plan.entries} == {None, "torch_npu.npu_weight_quant_batchmatmul"}


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("bits", "group", "rows", "columns"),
    [
        (4, 32, 48, 128),
        (4, 128, 21, 577),
        (4, 128, 21, 128),
        (4, None, 1, 8),
        (8, None, 21, 37),
        (8, 64, 21, 100),
    ],
)
def test_packings_fit_the_operator(torch_npu, bits, group, rows, columns, scale_dtype):
    generator = torch.Generator().manual_seed(0)
    weight, inputs = (torch.randn(n, columns, generator=generator) for n in (rows, 3))
    encoding = SymmetricInt(bits, group, scale_dtype)
    packing, fields = pack(encoding, rows, columns), encoding.encode(weight)
    stored = {key: torch.ones(shape, dtype=kind) for key, (shape, kind) in packing.specs().items()}
    assert {part.dtype for part in stored.values()} <= BROADCASTABLE
    for start in reversed(range(0, rows, 16)):
        packing.write(stored, start, {key: f[start : start + 16] for key, f in fields.items()})
    for start in range(0, rows, 16):
        for key, found in packing.read(stored, start, min(start + 16, rows)).items():
            assert torch.equal(found, fields[key][start : start + 16])
    values = (
        rounded(weight, bits, group) if scale_dtype == torch.bfloat16 else encoding.decode(fields)
    )
    assert_close(packing.linear(stored, inputs).float(), inputs @ values.T)


@pytest.mark.parametrize(
    ("group", "rows", "columns"), [(None, 65536, 64), (32, 64, 65536), (16, 64, 64), (48, 64, 96)]
)
def test_what_the_operator_does_not_take_is_left_to_dequantize(group, rows, columns):
    assert pack(SymmetricInt(4, group), rows, columns) is None


@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_a_model_through_the_operator(torch_npu, llama, monkeypatch, quantize):
    def on_the_cpu(index):
        return dataclasses.replace(ascend._describe_backend(index), device=torch.device("cpu"))

    monkeypatch.setattr(ascend, "_make_backend", on_the_cpu)
    model = loadstone.load(llama, device="ascend", quantize=quantize)
    report = loadstone.report(model)
    assert {e.kernel for e in report.entries} == {None, "torch_npu.npu_weight_quant_batchmatmul"}
    assert_close(outputs(model), outputs(dequantized(reference(llama), report)))
    expected = loadstone.load(llama, device="cpu", quantize=quantize)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
