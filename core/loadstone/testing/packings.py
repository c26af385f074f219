"""What the core relies on in a packing, whether an encoding's own or a kernel's."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from loadstone.lowbit.encoding import Packing
from loadstone.testing.comparisons import HALF, require, require_close, require_equal

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]

# Kernels take different paths for one row, a few and many.
_BATCHES = (1, 5, 70)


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
    return stored
