"""Each encoding, and experts, on a real accelerator. `test_hardware` says which one is taken."""

import contextlib

import pytest
import torch

from loadstone.lowbit.weight import LowBitWeight
from tests.rounding import assert_close
from tests.triton_kernels.encodings import ENCODINGS, random_stack, random_weight

ROWS, COLUMNS = 96, 320


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def experts(backend, name, count):
    encoding = ENCODINGS[name]
    packed, weights = random_stack(encoding.canonical(ROWS, COLUMNS), count)
    packed = packed.repacked(backend.packing(encoding, ROWS, COLUMNS, stacked=True), backend.device)
    return LowBitWeight.of(packed, torch.bfloat16, transposed=False), weights


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_encoding_multiplies_in_bfloat16(backend, name):
    encoding = ENCODINGS[name]
    packed, weight = random_weight(encoding.canonical(ROWS, COLUMNS))
    packed = packed.repacked(backend.packing(encoding, ROWS, COLUMNS), backend.device)
    for batch in (1, 19, 100):
        inputs = random(batch, COLUMNS)
        result = packed.linear(inputs.to(backend.device))
        assert_close(result.float().cpu(), inputs.float() @ weight.T)
    inputs = random(5, ROWS)
    result = packed.transposed_linear(inputs.to(backend.device))
    assert_close(result.float().cpu(), inputs.float() @ weight)


@pytest.mark.parametrize("name", ["int4", "mxfp4"])
@pytest.mark.parametrize("counts", [(0, 2, 0, 1), (130, 0, 64, 3)])
def test_experts_multiply_forward_and_backward(backend, name, counts):
    weight, dense = experts(backend, name, len(counts))
    ends = torch.tensor(counts).cumsum(0).int().to(backend.device)
    inputs, gradient = random(sum(counts), COLUMNS), random(sum(counts), ROWS)
    given = inputs.to(backend.device, copy=True).requires_grad_()
    result = torch._grouped_mm(given, weight.mT, offs=ends)
    result.backward(gradient.to(backend.device))
    for actual, left, right in ((result, inputs, dense.mT), (given.grad, gradient, dense)):
        expected = torch.cat(list(map(torch.mm, left.float().split(counts), right)))
        assert_close(actual.detach().float().cpu(), expected)


@contextlib.contextmanager
def refusing_syncs(backend):
    if backend.device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_experts_need_no_host_sync(backend):
    weight, dense = experts(backend, "int4", 4)
    if not weight._packed.packing.has_grouped_linear:
        pytest.skip(f"{backend.name} has no kernel for experts")
    picks, ends, inputs = [0, 0, 3], [2, 2, 2, 3], random(3, COLUMNS)
    expected = (dense[picks] @ inputs.float()[..., None])[..., 0]
    picks, ends = (torch.tensor(each).int().to(backend.device) for each in (picks, ends))
    inputs = inputs.to(backend.device)
    with refusing_syncs(backend):
        grouped = torch._grouped_mm(inputs, weight.mT, offs=ends)
        batched = torch.bmm(weight[picks], inputs[..., None])[..., 0]
    assert_close(grouped.float().cpu(), expected)
    assert_close(batched.float().cpu(), expected)
