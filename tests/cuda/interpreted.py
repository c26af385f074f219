"""Runs the Triton kernels on the CPU under TRITON_INTERPRET=1.

The interpreter does not round to bfloat16 or multiply in it, so those variants are only compiled.
"""

import functools
import sys
from pathlib import Path

import pytest
import torch
from loadstone_cuda import devices, grouped, kernels
from loadstone_cuda.description import bind

import loadstone
from loadstone import Backend
from loadstone.devices.probes import with_checked_kernels
from tests.cuda.encodings import ENCODINGS, random_weight
from tests.devices.machines import offering
from tests.models import reference, saved
from tests.rounding import dequantized


def check_product(result, inputs, matrix, case):
    expected = inputs.double() @ matrix.double()
    assert (result.shape, result.dtype) == (expected.shape, inputs.dtype), case
    # One rounding to the dtype, and those of a sum in float32.
    bound = torch.finfo(inputs.dtype).eps * expected.abs()
    bound += 2**-20 * (inputs.double().abs() @ matrix.double().abs())
    assert ((result - expected).abs() <= bound).all(), case


def check_encoding(name, rows, columns, batches):
    packing = grouped.pack(ENCODINGS[name], rows, columns, tensor_cores=True)
    packed, weight = random_weight(packing)
    arguments = bind(packing._description, grouped._in_order(packed.stored))
    whole = kernels.dequantize(*arguments, slice(0, rows), slice(0, columns), torch.float32)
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


def check_the_probe_and_the_guards():
    pack = functools.partial(devices.pack, (8, 0), False)
    backend = Backend("toy", torch.device("cpu"), pack=pack, dtypes=[torch.float16])
    packing = with_checked_kernels(backend).pack(ENCODINGS["act-order, cut"], 8, 64)
    assert isinstance(packing, grouped.Grouped)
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
    model = loadstone.load(saved(folder, "mixtral"), **options)
    report = loadstone.report(model)
    assert {entry.kernel for entry in report.entries if entry.encoding} == {grouped.Grouped.kernel}
    results = []
    embeddings = torch.randn(1, 5, model.config.hidden_size, requires_grad=True)
    for each in (model, dequantized(reference(folder), report)):
        logits = each(inputs_embeds=embeddings).logits
        results.append((logits, torch.autograd.grad(logits.square().mean(), embeddings)))
    torch.testing.assert_close(*results)
    addresses = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    for key, tensor in model.state_dict().items():
        assert key.endswith("_shape") or tensor.untyped_storage().data_ptr() in addresses, key


if __name__ == "__main__":
    torch.manual_seed(0)
    library = torch.library.Library("loadstone_cuda", "IMPL")
    grouped.implement(library, "CPU")
    for name in ENCODINGS:
        check_encoding(name, 7, 301, [(torch.float16, 1), (torch.float16, 5)])
    check_encoding("int8", 1, 1, [(torch.float32, 1), (torch.float16, 2)])
    check_the_probe_and_the_guards()
    check_a_model(Path(sys.argv[1]))
    kernels.BLOCK_ELEMENTS = 1
    sizes = [(torch.float32, 2), (torch.float32, 5), (torch.float16, 33), (torch.float16, 65)]
    check_encoding("int4", 130, 160, sizes)
