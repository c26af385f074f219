"""The check that an encoder's numbers are finite, made at once or left for later.

Reading the answer waits for the device. A load onto an accelerator therefore leaves the answers
there, and reads them all together when its work is done.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

NOT_FINITE = "it holds NaN or infinity"

#: For each message, the largest magnitude that was seen. It is NaN if any number was.
Peaks = dict[str, torch.Tensor]

_deferred: ContextVar[Peaks | None] = ContextVar("deferred", default=None)


def check_finite(numbers: torch.Tensor, message: str = NOT_FINITE) -> None:
    """Raise `ValueError` for NaN or infinity, unless checks are deferred.

    The caller may thus go on with such numbers, and must not use them as indices.
    """
    peak = numbers.float().abs().max()
    if (peaks := _deferred.get()) is not None:
        peaks[message] = torch.maximum(peaks[message], peak) if message in peaks else peak
    elif not math.isfinite(peak):
        raise ValueError(message)


@contextmanager
def deferring_checks(peaks: Peaks) -> Iterator[None]:
    """Make this thread's `check_finite` note what it sees in `peaks`, and raise nothing."""
    token = _deferred.set(peaks)
    try:
        yield
    finally:
        _deferred.reset(token)
