"""Runs the Triton kernels on the CPU under TRITON_INTERPRET=1.

The interpreter does not round to bfloat16 or multiply in it, so those variants are only compiled.
"""

import functools
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from loadstone_cuda import devices

import loadstone
from loadstone import Backend, triton_packing
from loadstone.devices.probes import with_checked_kernels
from loadstone.triton_kernels import experts, matmul
from loadstone.triton_kernels.description import bind
from loadstone.triton_kernels.packing import TritonPacking, _in_order, implement
from tests.devices.machines import offering
from tests.models import reference, saved
from tests.rounding import dequantized
from tests.triton_kernels.encodings import ENCODINGS, random_stack, random_weight


def check_product(result, inputs, matrix, case):
    expected = inputs.double() @ matrix.double()
    assert (result.shape, result.dtype) == (expected.shape, inputs.dtype), case
    # One rounding to the dtype, and those of a sum in float32.
    bound = torch.finfo(inputs.dtype).eps * expected.abs()
    bound += 2**-20 * (inputs.double().abs() @ matrix.double().abs())
    assert ((result - expected).abs() <= bound).all(), case


def check_encoding(name, rows, columns, batches):
    packing = triton_packing(ENCODINGS[name], rows, columns, tensor_cores=True)
    packed, weight = random_weight(packing)
    arguments = bind(packing._description, _in_order(packed.stored))
    whole = matmul.dequantize(*arguments, slice(0, rows), slice(0, columns), torch.float32)
    assert torch.equal(whole, weight), name
    for dtype, batch in batches:
        inputs = torch.randn(columns, batch).to(dtype).T
        # Only the kernel for single tokens leaves the weight in float32.
        matrix = weight if batch == 1 else weight.to(dtype)
        check_product(packing.linear(packed.stored, inputs), inputs, matrix.T, (name, dtype, batch))
    for dtype in {dtype for dtype, _ in batches}:
        inputs = torch.randn(3, rows).to(dtype)
        result = packing.transposed_linear(packed.stored, inputs)
        check_product(result, inputs, weight.to(dtype), (name, dtype, "transposed"))


def check_experts(name, rows, columns, counts, dtype, tensor_cores=True, unused=0):
    """`counts` has the tokens of each expert, and `unused` more belong to none."""
    packing = triton_packing(ENCODINGS[name], rows, columns, tensor_cores=tensor_cores)
    packed, weights = random_stack(packing, len(counts))
    ends, batch = torch.tensor(counts).cumsum(0), sum(counts) + unused
    for transposed in (True, False):
        case = name, counts, dtype, transposed
        inputs = torch.randn(columns if transposed else rows, batch).to(dtype).T
        result = packing.grouped_linear(packed.stored, inputs, ends, transposed, False)
        # Only tensor cores take the weight in half precision.
        is_rounded = tensor_cores and not (transposed and batch <= len(counts))
        matrices = [*(weights.to(dtype) if is_rounded else weights), torch.zeros(rows, columns)]
        parts = (each.split([*counts, unused]) for each in (result, inputs))
        for product, tokens, matrix in zip(*parts, matrices, strict=True):
            check_product(product, tokens, matrix.T if transposed else matrix, case)


def check_wrong_offsets():
    """Offsets that are out of order or out of range must not reach outside the tensors."""
    packing = triton_packing(ENCODINGS["int4"], 8, 32, tensor_cores=True)
    packed, weights = random_stack(packing, 3)
    inputs = torch.randn(5, 32)
    result = packed.grouped_matmul(inputs, torch.tensor([-40, 1 << 20, 7]), True, False)
    check_product(result, inputs, weights[1].T, "wrong offsets")
    with pytest.raises(RuntimeError, match="3 matrices were given 2 offsets"):
        packing.grouped_linear(packed.stored, inputs, torch.tensor([1, 5]), True, False)


def check_the_probe_and_the_guards():
    pack = functools.partial(devices.pack, (8, 0), False)
    backend = Backend("toy", torch.device("cpu"), pack=pack, dtypes=[torch.float16])
    packing = with_checked_kernels(backend).pack(ENCODINGS["act-order, cut"], 8, 64)
    assert isinstance(packing, TritonPacking)
    stored = random_weight(packing)[0].stored
    with pytest.raises(RuntimeError, match="64 inputs was given"):
        packing.linear(stored, torch.ones(1, 63))
    with torch.autocast("cpu"):
        assert packing.linear(stored, torch.ones(9, 64)).dtype == torch.float32
    assert packing.transposed_linear(stored, torch.ones(0, 8)).shape == (0, 64)


def check_a_model(folder):
    pack = functools.partial(devices.pack, (7, 5), False)
    toy = offering(Backend("toy", torch.device("cpu"), pack=pack, dtypes=[torch.float32]))
    options = {"quantize": "int4", "dtype": torch.float32, "device": "toy", "plugins": [toy]}
    model = loadstone.load(saved(folder, "mixtral", num_hidden_layers=1), **options)
    report = loadstone.report(model)
    assert {entry.kernel for entry in report.entries if entry.encoding} == {TritonPacking.kernel}
    embeddings = torch.randn(1, 5, model.config.hidden_size, requires_grad=True)

    def run(each, tokens):
        logits = each(inputs_embeds=embeddings[:, :tokens]).logits
        return logits, torch.autograd.grad(logits.square().mean(), embeddings)

    expected = dequantized(reference(folder), report)
    for implementation, tokens in (("grouped_mm", 5), ("batched_mm", 1)):
        model.set_experts_implementation(implementation)
        with mock.patch.object(experts, "grouped_linear", wraps=experts.grouped_linear) as launch:
            torch.testing.assert_close(run(model, tokens), run(expected, tokens))
        # Each layer has two stacks, and each stack runs forward and backward.
        assert launch.call_count == 4 * model.config.num_hidden_layers
    addresses = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    for key, tensor in model.state_dict().items():
        assert key.endswith("_shape") or tensor.untyped_storage().data_ptr() in addresses, key


if __name__ == "__main__":
    torch.manual_seed(0)
    library = torch.library.Library("loadstone", "IMPL")
    implement(library, "CPU")
    for name in ENCODINGS:
        check_encoding(name, 7, 301, [(torch.float16, 1), (torch.float16, 5)])
        check_experts(name, 7, 301, [2, 0, 3], torch.float16)
    check_experts("int4", 40, 160, [0, 65, 0, 64, 1], torch.float16, unused=3)
    check_experts("nf4", 20, 130, [15, 2, 17, 0], torch.float32)
    check_experts("int4", 20, 64, [16, 16], torch.float16, tensor_cores=False)
    check_experts("q5_k", 9, 256, [0, 2, 0, 0, 1, 0], torch.float16, unused=1)
    check_experts("int8", 1, 1, [1], torch.float32)
    check_wrong_offsets()
    check_encoding("int8", 1, 1, [(torch.float32, 1), (torch.float16, 2)])
    check_the_probe_and_the_guards()
    check_a_model(Path(sys.argv[1]))
    matmul.BLOCK_ELEMENTS = 1
    sizes = [(torch.float32, 2), (torch.float32, 5), (torch.float16, 33), (torch.float16, 65)]
    check_encoding("int4", 130, 160, sizes)
