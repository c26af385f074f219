"""Memory for weights on the CPU, in huge pages where Linux offers them."""

import contextlib
import math
import mmap
import sys
from collections.abc import Sequence

import torch

HUGE_PAGE = 2 << 20


def allocate(shape: Sequence[int], dtype: torch.dtype, page_offset: int = 0) -> torch.Tensor:
    """Touching fresh memory 4 KiB at a time would cost more than converting the weights.

    A tensor that gets huge pages starts `page_offset` bytes into the first.
    """
    count = math.prod(shape)
    if sys.platform == "linux" and (size := page_offset + count * dtype.itemsize) >= HUGE_PAGE:
        # torch's allocator does not align to huge pages, and a tensor of a few would get none.
        # If the mapping or the advice is refused, that allocator serves, or gives its usual error.
        with contextlib.suppress(OSError, OverflowError):
            memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % HUGE_PAGE
            memory.madvise(mmap.MADV_HUGEPAGE, start, size // HUGE_PAGE * HUGE_PAGE)
            flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=start + page_offset)
            return flat.view(tuple(shape)).detach()
    return torch.empty(shape, dtype=dtype, device="cpu")
