"""The packing for the Triton kernels: interpreted, under fake tensors, and where it fails."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loadstone_cuda import devices

import loadstone
from loadstone import Backend, GroupedEncoding, LoadstoneWarning, SymmetricInt
from loadstone.lowbit import operators
from loadstone.lowbit.operators import Handle
from loadstone.lowbit.packed import Packed
from loadstone.lowbit.traced import traced_weight
from loadstone.lowbit.weight import LowBitWeight
from loadstone.triton_kernels.packing import TritonPacking, has_triton
from tests.devices.machines import offering, on_fakes, traced
from tests.models import outputs, reference
from tests.rounding import dequantized
from tests.triton_kernels.encodings import ENCODINGS, random_weight

pytestmark = pytest.mark.skipif(not has_triton(), reason="Triton is not installed")

pack = functools.partial(devices.pack, (8, 0), False)


def test_the_kernels_match_torch_in_the_interpreter(tmp_path):
    # Triton decides whether to interpret as it is imported, so that needs a process of its own.
    command = [sys.executable, "-m", "tests.triton_kernels.interpreted", tmp_path]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    root = Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("capability", "cores"), [((7, 0), None), ((7, 5), False), ((9, 0), True)])
def test_every_encoding_has_a_kernel_from_turing_on(capability, cores):
    for encoding in ENCODINGS.values():
        packing = devices.pack(capability, False, encoding, 64, 64)
        assert (packing and packing.tensor_cores) is cores


@pytest.mark.parametrize("encoding", [SymmetricInt(8), GroupedEncoding.nf4()])
def test_a_subclass_with_its_own_formula_gets_no_kernel(encoding):
    class Doubled(type(encoding)):
        def decode(self, fields):
            return 2 * super().decode(fields)

    assert pack(Doubled(**vars(encoding)), 64, 64) is None


def test_a_kernel_that_cannot_run_is_replaced_with_a_warning(llama):
    toy = offering(Backend("toy", torch.device("cpu"), pack=pack))
    with pytest.warns(LoadstoneWarning, match=f"{TritonPacking.kernel} failed its check"):
        model = loadstone.load(llama, quantize="int8", device="toy", plugins=[toy])
    expected = dequantized(reference(llama), loadstone.report(model))
    torch.testing.assert_close(outputs(model), outputs(expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_operator_calls_under_fake_tensors(dtype):
    packing = pack(ENCODINGS["int4"], 100, 576)
    with on_fakes(packing) as (stored, calls):
        packed = Packed(packing, stored)
        forward = packed.linear(torch.empty(300, 576, dtype=dtype))
        backward = packed.transposed_linear(forward)
    assert (forward.shape, forward.dtype) == ((300, 100), dtype)
    assert (backward.shape, backward.dtype) == ((300, 576), dtype)
    for operator in ("triton_linear", "triton_transposed_linear"):
        assert (f"loadstone.{operator}" in calls) == (dtype != torch.float64)


def meta_experts(name):
    """Any read of a value by the host raises on the meta device."""
    packed = Packed.empty(pack(ENCODINGS[name], 96, 256), "meta", (6,))
    return LowBitWeight.of(packed, torch.bfloat16, transposed=False)


def triton_calls(profile):
    return [event.name for event in profile.events() if "::triton_" in event.name]


@pytest.mark.parametrize("name", ["int4", "q5_k"])
@pytest.mark.parametrize("is_grouped", [True, False], ids=["grouped_mm", "batched_mm"])
def test_experts_take_one_launch_each_way_and_the_host_reads_nothing(name, is_grouped):
    weight = meta_experts(name)
    inputs = torch.empty(10, 256, dtype=torch.bfloat16, device="meta", requires_grad=True)
    numbers = torch.empty(6 if is_grouped else 10, dtype=torch.int32, device="meta")
    with torch.profiler.profile() as profile:
        if is_grouped:
            result = torch._grouped_mm(inputs, weight.mT, offs=numbers)
        else:
            result = torch.bmm(weight[numbers], inputs.unsqueeze(-1)).squeeze(-1)
        result.sum().backward()
    assert (result.shape, inputs.grad.shape) == ((10, 96), (10, 256))
    assert triton_calls(profile) == ["loadstone::triton_grouped_linear"] * 2


@pytest.mark.parametrize("is_grouped", [True, False], ids=["grouped_mm", "batched_mm"])
def test_compiled_experts_may_be_captured_in_a_cuda_graph(is_grouped):
    packed = meta_experts("int4")._packed
    handle = Handle.of(packed.packing, packed.stack)
    inputs = torch.empty(6, 256, dtype=torch.bfloat16, device="meta")
    numbers = torch.empty(6, dtype=torch.int32, device="meta")
    weight = traced_weight(list(packed.stored.values()), handle.name, inputs.dtype, True, False)
    with torch.profiler.profile() as profile:
        if is_grouped:
            torch._grouped_mm(inputs, weight, offs=numbers)
        else:
            torch.bmm(inputs[:, None], weight[numbers])
    (name,) = {event.name for event in profile.events() if "::low_bit_" in event.name}
    operator = getattr(torch.ops.loadstone, name.partition("::")[2]).default
    assert torch.Tag.cudagraph_unsafe not in operator.tags
    run = operators._grouped_matmul if is_grouped else operators._picked_matmul
    with torch.profiler.profile() as profile:
        run(inputs if is_grouped else inputs[:, None], *weight._operands(), numbers)
    assert triton_calls(profile) == ["loadstone::triton_grouped_linear"]


def test_the_backward_product_stays_differentiable():
    packed, weight = random_weight(pack(ENCODINGS["nf4"], 8, 64))
    inputs = torch.ones(1, 8, requires_grad=True)
    packed.transposed_linear(inputs).sum().backward()
    torch.testing.assert_close(inputs.grad[0], weight.sum(1))


@pytest.mark.parametrize("name", ["int4", "act-order, cut"])
def test_a_product_compiles_whole(name):
    assert "triton_linear" in traced(pack(ENCODINGS[name], 100, 256), torch.ones(3, 256))
