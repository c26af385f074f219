"""Finding CUDA devices, on machines that torch is made to describe."""

import types

import loadstone_cuda
import psutil
import pytest
import torch

import loadstone
from loadstone import LoadstoneWarning, OptionError, ResourceError, SymmetricInt
from tests.devices.machines import bare, card, pretend, selected


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    bare(monkeypatch)


def cuda(**options):
    return selected(loadstone_cuda, **options)


def test_auto_takes_this_ranks_gpu_and_changes_nothing_until_it_is_activated(monkeypatch):
    pretend(monkeypatch, "cuda", [card()] * 8)
    pretend(monkeypatch, "xpu", [card()])
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", (made_current := []).append)
    backend = cuda(rank=13, world_size=16, local_rank=5)
    assert (backend.device, backend.collective) == (torch.device("cuda:5"), "nccl")
    assert backend.runtime is torch.cuda and not made_current
    backend.activate()
    assert made_current == [backend.device]


def test_one_visible_gpu_or_the_current_one(monkeypatch):
    pretend(monkeypatch, "cuda", [card()])
    with pytest.raises(OptionError, match="at least 4 ranks, and has 1 visible cuda device"):
        cuda(local_rank=3)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3")
    assert cuda(local_rank=3).device.index == 0
    pretend(monkeypatch, "cuda", [card()] * 4, current=2)
    assert cuda(device="cuda").device.index == cuda(local_rank=1).device.index == 2


def test_each_card_gets_the_kernels_that_it_has(monkeypatch):
    monkeypatch.setattr("loadstone.triton_kernels.packing.has_triton", lambda: False)
    pretend(monkeypatch, "cuda", [card(capability=(7, 5)), card(capability=(8, 9))])
    backends = [cuda(device=index, headers_only=True) for index in (0, 1)]
    kernels = [backend.packing(SymmetricInt(4, 32), 64, 64).kernel for backend in backends]
    assert kernels == [None, "aten._weight_int4pack_mm"]


def test_a_cpu_build_of_torch_is_named():
    assert cuda().name == "cpu"
    with pytest.raises(OptionError, match="'cuda' is not available. torch .* built without CUDA"):
        cuda(device="cuda")


@pytest.mark.parametrize(
    ("said", "visible", "message"),
    [
        ("Found no NVIDIA driver on your system.", None, "driver is missing"),
        ("The NVIDIA driver on your system is too old", "0", "driver is missing.*too old"),
        ("No CUDA GPUs are available", None, "There is no GPU"),
        ("No CUDA GPUs are available", "", "visible with CUDA_VISIBLE_DEVICES=''"),
    ],
)
def test_an_absent_driver_or_gpu_is_named(monkeypatch, said, visible, message):
    def init():
        raise RuntimeError(said)

    pretend(monkeypatch, "cuda", [])
    monkeypatch.setattr(torch.cuda, "init", init)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cuda().name == "cpu"
    with pytest.raises(OptionError, match=message):
        cuda(device="cuda")


@pytest.mark.parametrize(
    ("capability", "built", "advice"),
    [
        ((6, 1), "sm_70 sm_90a compute_90", "older"),
        ((12, 0), "sm_70 sm_90a", "newer"),
        ((10, 0), "sm_90 sm_120 compute_120", "newer"),
        ((12, 0), "sm_70 sm_90a compute_90", None),
        ((8, 9), "sm_80 sm_90", None),
        ((11, 0), "sm_101", None),
        ((8, 0), "", None),
    ],
)
def test_a_card_that_torch_was_not_built_for(monkeypatch, capability, built, advice):
    pretend(monkeypatch, "cuda", [card(capability=capability)])
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    if advice is None:
        assert cuda().name == "cuda"
        return
    with pytest.raises(OptionError, match=f"Toy GPU has capability.*built for.* 9.0.*{advice}"):
        cuda(device="cuda")
    with pytest.warns(LoadstoneWarning, match="passes over cuda"):
        assert cuda().name == "cpu"


def test_an_integrated_gpu_may_take_the_page_cache(monkeypatch):
    pretend(monkeypatch, "cuda", [card(is_integrated=1)])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=9000))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 16 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 70)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 50)
    assert cuda().free_memory() == 9020


def test_a_model_that_does_not_fit_is_refused_before_it_is_read(llama, monkeypatch, reads):
    pretend(monkeypatch, "cuda", [card()])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100 << 10, 16 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 150 << 10)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 50 << 10)
    with pytest.raises(ResourceError, match=r"on cuda:0, and 200(\.0)? KiB"):
        loadstone.load(llama)
    assert max(length for _, _, length in reads) < 4096


def test_a_plan_for_cuda_needs_no_gpu(llama, monkeypatch):
    monkeypatch.setattr("loadstone.triton_kernels.packing.has_triton", lambda: True)
    with pytest.warns(LoadstoneWarning, match="assumes a recent cuda device"):
        plan = loadstone.plan(llama, device="cuda", quantize="int4")
    assert plan["model.layers.0.mlp.up_proj.weight"].kernel == "loadstone.triton_linear"
    assert plan.mapped_bytes == 0
