"""Finding XPU devices, on machines that torch is made to describe."""

import loadstone_xpu
import pytest
import torch
from loadstone_xpu import devices

import loadstone
from loadstone import LoadstoneWarning, OptionError
from tests.devices.machines import bare, card, pretend, selected

GIB = 1 << 30


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    bare(monkeypatch)


def xpu(**options):
    return selected(loadstone_xpu, **options)


def test_auto_takes_this_ranks_gpu_and_xccl(monkeypatch):
    pretend(monkeypatch, "xpu", [card()] * 4)
    monkeypatch.setattr(torch.distributed, "is_xccl_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "set_device", (made_current := []).append)
    backend = xpu(rank=7, world_size=8, local_rank=3, strategy="ddp")
    assert (backend.device, backend.collective) == (torch.device("xpu:3"), "xccl")
    assert backend.runtime is torch.xpu and not made_current
    backend.activate()
    assert made_current == [backend.device]
    pretend(monkeypatch, "xpu", [card()] * 4, current=2)
    assert xpu(local_rank=3).device.index == 2
    assert xpu(device=0).device == torch.device("xpu:0")


def test_what_it_cannot_serve(monkeypatch):
    pretend(monkeypatch, "xpu", [card(has_fp64=False)])
    monkeypatch.setattr(torch.distributed, "is_xccl_available", lambda: False)
    with pytest.raises(OptionError, match="needs XCCL"):
        xpu(device="xpu", strategy="ddp")
    with pytest.warns(LoadstoneWarning, match="xpu has no float64"):
        assert xpu(dtype="float64").name == "cpu"


def test_what_is_missing_is_named(monkeypatch, tmp_path):
    def refuses(message):
        assert xpu().name == "cpu"
        with pytest.raises(OptionError, match=message):
            xpu(device="xpu")

    def plug_in(vendor, kind):
        (node := tmp_path / f"{vendor}{kind}").mkdir()
        (node / "vendor").write_text(f"{vendor}\n")
        (node / "class").write_text(f"{kind}\n")

    refuses("built without XPU")
    pretend(monkeypatch, "xpu", [])
    monkeypatch.setattr(devices, "_PCI", tmp_path)
    plug_in("0x8086", "0x060000")
    plug_in("0x10de", "0x030000")
    refuses("has no Intel GPU")
    plug_in("0x8086", "0x038000")
    refuses("Level Zero driver")
    monkeypatch.setenv("ZE_AFFINITY_MASK", "7")
    refuses("visible with ZE_AFFINITY_MASK='7'")


@pytest.mark.parametrize(("reported", "free"), [(4, 6), (16, 13), (None, 13)])
def test_free_memory_whatever_the_driver_reports(monkeypatch, reported, free):
    def mem_get_info(device):
        if reported is None:
            raise RuntimeError("The device doesn't support querying the available free memory.")
        return reported * GIB, 16 * GIB

    pretend(monkeypatch, "xpu", [card(total_memory=16 * GIB)])
    monkeypatch.setattr(torch.xpu, "mem_get_info", mem_get_info)
    monkeypatch.setattr(torch.xpu, "memory_reserved", lambda device: 5 * GIB)
    monkeypatch.setattr(torch.xpu, "memory_allocated", lambda device: 3 * GIB)
    assert xpu().free_memory() == free * GIB


def test_a_plan_for_xpu_needs_no_gpu(llama):
    with pytest.warns(LoadstoneWarning, match="assumes a recent xpu device"):
        plan = loadstone.plan(llama, device="xpu", quantize="int8")
    assert (plan.device, plan.mapped_bytes) == ("xpu", 0)


@pytest.mark.parametrize("matrix_units", [True, False])
def test_triton_takes_experts_and_the_encodings_that_onednn_lacks(monkeypatch, matrix_units):
    pretend(monkeypatch, "xpu", [card(has_subgroup_matrix_multiply_accumulate=matrix_units)])
    backend = devices.make_backend(0, loadstone.LoadRequest("a model"))
    int8, nf4 = loadstone.SymmetricInt(8), loadstone.GroupedEncoding.nf4()
    monkeypatch.setattr("loadstone.triton_kernels.packing.has_triton", lambda: True)
    assert backend.packing(int8, 64, 64).kernel == "aten._weight_int8pack_mm"
    for packing in (backend.packing(nf4, 64, 64), backend.packing(int8, 64, 64, stacked=True)):
        assert (packing.kernel, packing.tensor_cores) == ("loadstone.triton_linear", matrix_units)
    for name in ("linear", "transposed_linear", "grouped_linear"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"loadstone::triton_{name}", "XPU")
    monkeypatch.setattr("loadstone.triton_kernels.packing.has_triton", lambda: False)
    assert backend.packing(nf4, 64, 64).kernel is None
    assert backend.packing(int8, 64, 64, stacked=True).kernel == "aten._weight_int8pack_mm"
