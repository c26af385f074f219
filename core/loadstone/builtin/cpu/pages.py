"""Memory for weights, in huge pages where Linux offers them."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence

import torch

_HUGE_PAGE = 2 << 20


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def allocate(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Touching fresh memory 4 KiB at a time would cost more than converting the weights."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if sys.platform == "linux":
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        stop = (tensor.data_ptr() + tensor.nbytes) // _HUGE_PAGE * _HUGE_PAGE
        if stop > start:
            # Only advice: if the kernel declines, ordinary pages serve.
            _libc().madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_HUGEPAGE
            )
    return tensor
