"""A kernel that is wrong or missing gives way to dequantizing, with a warning."""

from dataclasses import dataclass

import pytest
import torch

import loadstone
from loadstone import Backend, LoadstoneWarning, ResourceError, SymmetricInt
from loadstone.builtin.cpu import kernels
from loadstone.devices import probes
from loadstone.lowbit.packed import Packed
from loadstone.testing.packings import check_stack
from tests.devices.machines import BROADCASTABLE, offering, selected
from tests.models import outputs, reference
from tests.rounding import dequantized

CPU = torch.device("cpu")
KERNEL = "_weight_int4pack_mm_for_cpu"


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    monkeypatch.setattr(probes, "_kernel_error_cache", {})
    monkeypatch.setenv("LOADSTONE_NATIVE", "0")  # The faults are put into torch's kernels.


def _missing(kernel, *args):
    raise NotImplementedError("Could not run it.\nA long list of backends")


def _drops_a_column(kernel, inputs, *rest):
    return kernel(torch.nn.functional.pad(inputs[:, :-1], (0, 1)), *rest)


def _wrong_for_one_row(kernel, inputs, *rest):
    return kernel(inputs, *rest) * (1.1 if len(inputs) == 1 else 1)


def _wrong_past_a_tile(kernel, *args):
    result = kernel(*args)
    result[16:] = torch.nan
    return result


def _swaps_nibbles(kernel, inputs, packed, *rest):
    return kernel(inputs, packed * 16 + packed // 16, *rest)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (_missing, "NotImplementedError: Could not run it. int4/g32"),
        (_drops_a_column, "off by"),
        (_wrong_for_one_row, "off by"),
        (_wrong_past_a_tile, "off by nan"),
        (_swaps_nibbles, "off by"),
        (lambda kernel, *args: kernel(*args).T, "shape"),
    ],
)
def test_a_faulty_cpu_kernel_is_not_used(llama, monkeypatch, fault, message):
    kernel = getattr(torch, KERNEL)
    monkeypatch.setattr(torch, KERNEL, lambda *args: fault(kernel, *args))
    with pytest.warns(LoadstoneWarning, match=f"{KERNEL} failed.*{message}") as caught:
        model = loadstone.load(llama, quantize="int4", device="cpu")
    assert len(caught) == 1
    report = loadstone.report(model)
    assert {entry.kernel for entry in report.entries if entry.encoding} == {"dequantize"}
    torch.testing.assert_close(outputs(model), outputs(dequantized(reference(llama), report)))


def test_a_later_load_warns_too_and_other_kernels_stay(llama, monkeypatch):
    monkeypatch.delattr(torch, KERNEL)
    for _ in range(2):
        with pytest.warns(LoadstoneWarning, match=KERNEL):
            loadstone.load(llama, quantize="int4", device="cpu")
    report = loadstone.report(loadstone.load(llama, quantize="int8", device="cpu"))
    assert report["model.layers.0.mlp.up_proj.weight"].kernel == "aten._weight_int8pack_mm"


def test_one_small_check_serves_every_layer_and_load_and_a_plan_needs_none(llama, monkeypatch):
    kernel, shapes = getattr(torch, KERNEL), []
    monkeypatch.setattr(torch, KERNEL, lambda *args: shapes.append(args[1].shape) or kernel(*args))
    loadstone.plan(llama, quantize="int4", device="cpu")
    assert not shapes
    state = torch.get_rng_state()
    selected(device="cpu").packing(SymmetricInt(4, 32), 100_000, 100_000)
    assert torch.equal(torch.get_rng_state(), state)
    loadstone.load(llama, quantize="int4", device="cpu")
    assert shapes == [(128, 256)] * 2


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", [(4, 32), (4, 64), (4, 128), (4, 256), (8, None)])
def test_sound_kernels_pass_with_room_to_spare(monkeypatch, kind, scale_dtype):
    monkeypatch.setattr(probes, "_TOLERANCE", probes._TOLERANCE / 2)
    with torch.device("meta"), torch.autocast("cpu"):
        packing = selected(device="cpu").packing(SymmetricInt(*kind, scale_dtype), 64, 64)
    assert packing.kernel
    assert {dtype for _, dtype in packing.specs().values()} <= BROADCASTABLE


@dataclass(frozen=True)
class InAnyDtype(kernels.Int8):
    kernel, compute_dtype = "toy", None

    def linear(self, stored, inputs):
        return super().linear(stored, inputs) * (inputs.dtype != torch.float16)


@dataclass(frozen=True)
class Forgetful(kernels.Int8):
    def read(self, stored, start, stop):
        return super().read({**stored, "packed": stored["packed"].flip(0)}, start, stop)


def packing_on(pack, **fields):
    toy = offering(Backend("toy", CPU, pack=pack, **fields))
    return selected(toy, device="toy").packing(SymmetricInt(8), 300, 2048)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (InAnyDtype, "in float16 it is off"),
        (Forgetful, "reads back changed"),
        (lambda e, rows, columns: Forgetful(e, rows, columns) if columns > 1024 else None, "reads"),
        (lambda e, rows, columns: Forgetful(e, rows, columns) if rows > 256 else None, "reads"),
    ],
)
def test_a_plugins_kernel_is_checked_in_each_dtype_and_at_a_size_that_it_takes(pack, message):
    with pytest.warns(LoadstoneWarning, match=message):
        assert packing_on(pack).kernel is None


def test_a_dtype_that_the_device_lacks_is_not_tried():
    assert packing_on(InAnyDtype, dtypes=[torch.float32]).kernel == "toy"


def test_a_full_device_is_not_taken_for_a_faulty_kernel():
    def full(shape, dtype):
        raise torch.OutOfMemoryError("0 bytes free")

    with pytest.raises(ResourceError, match="0 bytes free"):
        packing_on(kernels.Int8, allocate=full)
    assert packing_on(kernels.Int8).kernel


@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_the_product_of_the_backward_pass_is_checked_too(factor):
    class WithBackward(type(SymmetricInt(4, 32).canonical(1, 1))):
        kernel = "toy.linear"

        def transposed_linear(self, stored, inputs):
            weight = self.encoding.decode(self.read(stored, 0, self.rows))
            return inputs.float() @ weight * factor

    backend = probes.with_checked_kernels(Backend("toy", CPU, pack=WithBackward))
    if factor == 1:
        assert isinstance(backend.pack(SymmetricInt(4, 32), 8, 64), WithBackward)
        return
    with pytest.warns(LoadstoneWarning, match="toy.linear failed.*off by"):
        assert backend.pack(SymmetricInt(4, 32), 8, 64) is None


@pytest.mark.parametrize("fault", [None, "one matrix", "unused rows", "backward"])
def test_the_kernel_for_stacks_is_checked_for_stacks_alone_and_by_the_suite(fault):
    calls = []

    class Stacked(type(SymmetricInt(4, 32).canonical(1, 1))):
        kernel = "toy.linear"

        def grouped_linear(self, stored, inputs, ends, transposed, may_round):
            calls.append(transposed)
            owners = torch.bucketize(torch.arange(len(inputs)), ends, right=True)
            used = (owners < len(ends)) | (fault == "unused rows")
            owners.clamp_(max=0 if fault == "one matrix" else len(ends) - 1)
            weights = Packed(self, stored, ends.shape).dequantize(torch.float32)[owners]
            outputs = inputs.float()[:, None] @ (weights.mT if transposed else weights)
            sign = -1 if fault == "backward" and not transposed else 1
            return sign * outputs[:, 0] * used[:, None]

    backend = probes.with_checked_kernels(Backend("toy", CPU, pack=Stacked))
    weight = SymmetricInt(4, 32), 8, 64
    assert backend.packing(*weight).kernel and not calls
    arguments = Stacked(*weight), lambda shape, dtype: torch.empty(shape, dtype=dtype)
    if fault is None:
        assert backend.packing(*weight, stacked=True).kernel and calls
        check_stack(*arguments, [torch.float32])
        return
    with pytest.warns(LoadstoneWarning, match="toy.linear failed.*off by"):
        assert backend.packing(*weight, stacked=True).kernel is None
    with pytest.raises(AssertionError, match="grouped_linear of Stacked"):
        check_stack(*arguments, [torch.float32])
