"""Stand-ins for accelerators that this machine lacks."""

import contextlib
import types

import torch

import loadstone

#: The integer dtypes that Gloo, NCCL and XCCL take, as DDP's first broadcast needs.
BROADCASTABLE = {torch.uint8, torch.int8, torch.int32, torch.int64}


def card(name="Toy GPU", capability=(8, 0), **others):
    facts = {"total_memory": 16 << 30, "has_fp16": True, "has_fp64": False, "is_integrated": 0}
    facts |= {"has_subgroup_matrix_multiply_accumulate": True, **others}
    return types.SimpleNamespace(name=name, major=capability[0], minor=capability[1], **facts)


def pretend(monkeypatch, kind, cards, current=None):
    """Make torch answer as a build for "cuda" or "xpu" does when it sees these cards."""
    answers = {
        "is_available": lambda: bool(cards),
        "device_count": lambda: len(cards),
        "get_device_properties": lambda index: cards[index],
        "is_initialized": lambda: current is not None,
        "current_device": lambda: current,
        "get_arch_list": lambda: ["sm_70", "sm_80", "sm_90a", "sm_100", "compute_120"],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(getattr(torch, kind), name, answer)
    monkeypatch.setattr(torch.version, kind, "1")
    if kind == "cuda":
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)


def bare(monkeypatch):
    """Start from a CPU build of torch and a clean environment, whatever this machine is."""
    for kind in ("cuda", "xpu"):
        pretend(monkeypatch, kind, [])
        monkeypatch.setattr(torch.version, kind, None)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr("loadstone.builtin.accelerators._intel_npus", list)
    for name in ("LOADSTONE_DEVICE", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name in ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def offering(*answers):
    """A plugin that gives these answers to select_device."""

    class Toy:
        @loadstone.hookimpl
        def select_device(self):
            return answers

    return Toy()


def manager_of(*plugins):
    """The built-in backends and these, whatever else is installed."""
    from loadstone.builtin import accelerators, cpu

    manager = loadstone.PluginManager(discover=False)
    for number, plugin in enumerate((accelerators, cpu, *plugins)):
        manager.register(plugin, f"plugin {number}")
    return manager


def selected(*plugins, **options):
    return manager_of(*plugins).select_device(loadstone.LoadRequest("a model", **options))


def packed_in_blocks(packing, weight, step):
    """A weight written as the executor does: in blocks, in any order, over dirty memory."""
    stored = {
        key: torch.full(shape, 0x7F, dtype=dtype) for key, (shape, dtype) in packing.specs().items()
    }
    assert {part.dtype for part in stored.values()} <= BROADCASTABLE
    for start in reversed(range(0, len(weight), step)):
        packing.write(stored, start, packing.encoding.encode(weight[start : start + step]))
    return stored


@contextlib.contextmanager
def on_fakes(packing):
    """A packing's tensors as fakes, and the operators then called.

    torch checks each call with its meta kernel, whatever the device. That is the CPU here, since
    a build without an accelerator cannot index even its fake tensors.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls[str(func).removesuffix(".default")] = args
            return func(*args, **(kwargs or {}))

    with FakeTensorMode(), Recorder():
        specs = packing.specs().items()
        yield {key: torch.empty(shape, dtype=dtype) for key, (shape, dtype) in specs}, calls


def traced(packing, inputs):
    """The code of the one graph that torch.compile makes of a product, which is not run."""
    graphs = []

    def keep(graph, examples):
        graphs.append(graph.code)
        return lambda *arguments: [None]

    stored = {
        key: torch.empty(shape, dtype=dtype) for key, (shape, dtype) in packing.specs().items()
    }
    torch.compile(packing.linear, fullgraph=True, backend=keep)(stored, inputs)
    return graphs[0]
