"""What the core relies on in a packing, whether an encoding's own or a kernel's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from loadstone.lowbit.encoding import Packing
from loadstone.lowbit.packed import stored_specs
from loadstone.testing.comparisons import HALF, require, require_close, require_equal

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]

# Kernels take different paths for one row, a few and many.
_BATCHES = (1, 5, 70)
# The rows of each matrix of a stack. One more row belongs to none.
_DIVISIONS = ((0, 2, 0, 1), (70, 0, 1, 5))


def random_matrix(rows: int, columns: int) -> torch.Tensor:
    """Values that bfloat16 holds exactly."""
    generator = torch.Generator().manual_seed(rows * columns)
    return torch.randn(rows, columns, generator=generator).bfloat16().float()


def check_packing(
    packing: Packing, allocate: Allocate, dtypes: Sequence[torch.dtype], sent: bool = True
) -> dict[str, torch.Tensor]:
    """Fill a packing block by block, read it back and run its kernel. Returns what it stores.

    `sent` says whether ranks may send it to each other.
    """
    what = f"{type(packing).__name__} of {packing.rows} x {packing.columns}"
    stored = {key: allocate(shape, dtype) for key, (shape, dtype) in packing.specs().items()}
    for key, tensor in stored.items():
        require(
            not tensor.is_floating_point() and not (sent and tensor.dtype == torch.int16),
            f"{what} stores {key} as {tensor.dtype}. Store its bytes: casting a model would change "
            "floats, and collectives cannot send int16.",
        )
        tensor.fill_(85)  # Fresh memory is often zero, but not always.
    device = next(iter(stored.values())).device

    fields = packing.encoding.encode(random_matrix(packing.rows, packing.columns) / 16)
    step = packing.row_unit * max(1, packing.rows // (3 * packing.row_unit))
    blocks = {
        start: {key: field[start : start + step] for key, field in fields.items()}
        for start in range(0, packing.rows, step)
    }
    for start, block in reversed(blocks.items()):
        packing.write(stored, start, {key: part.to(device) for key, part in block.items()})
    for start, block in blocks.items():
        read = packing.read(stored, start, min(start + step, packing.rows))
        require_equal(read, block, f"{what}, read back from row {start}")

    weight = packing.encoding.decode(fields)
    for dtype in [packing.compute_dtype] if packing.compute_dtype else dtypes:
        for batch in _BATCHES:
            inputs = random_matrix(batch, packing.columns)
            outputs = packing.linear(stored, inputs.to(device, dtype, copy=True))
            if outputs is not None:
                kernel = f"The kernel of {what}, on {batch} rows of {dtype}"
                require_close(outputs, inputs @ weight.T, HALF, kernel)
            inputs = random_matrix(batch, packing.rows)
            outputs = packing.transposed_linear(stored, inputs.to(device, dtype, copy=True))
            if outputs is not None:
                kernel = f"transposed_linear of {what}, on {batch} rows of {dtype}"
                require_close(outputs, inputs @ weight, HALF, kernel)
    return stored


def check_stack(packing: Packing, allocate: Allocate, dtypes: Sequence[torch.dtype]) -> None:
    """Run `grouped_linear` in both directions, on a stack of different matrices."""
    count, rows = len(_DIVISIONS[0]), packing.rows
    stored = {key: allocate(*spec) for key, spec in stored_specs(packing, (count,)).items()}
    device = next(iter(stored.values())).device
    fields = packing.encoding.encode(random_matrix(count * rows, packing.columns) / 16)
    for index in range(count):
        own = {key: part[index * rows :][:rows].to(device) for key, part in fields.items()}
        packing.write({key: part[index] for key, part in stored.items()}, 0, own)
    weights = packing.encoding.decode(fields).unflatten(0, (count, rows))
    dtypes = [packing.compute_dtype] if packing.compute_dtype else dtypes
    ways = (True, False), (True, True), (False, False)
    for dtype, counts, (transposed, may_round) in itertools.product(dtypes, _DIVISIONS, ways):
        matrices = weights.mT if transposed else weights
        inputs = random_matrix(sum(counts) + 1, matrices.shape[1])
        ends = torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=device)
        given = inputs.to(device, dtype, copy=True)
        outputs = packing.grouped_linear(stored, given, ends, transposed, may_round)
        if outputs is None:
            continue
        what = f"grouped_linear of {type(packing).__name__}, on {counts} rows of {dtype}"
        expected = torch.cat(list(map(torch.mm, inputs[:-1].split(counts), matrices)))
        require_close(outputs[:-1], expected, HALF, what)
        require(not outputs[-1].any(), f"{what}: a row past the last end must give zeros.")
