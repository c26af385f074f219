"""The modes of torch in which weights are read, made and saved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from loadstone.base.errors import redact_errors


@contextmanager
def weight_mode() -> Iterator[None]:
    """Record no gradients, and keep credentials out of any error that leaves the block."""
    # Tensors made under the caller's inference mode could never be trained.
    with torch.inference_mode(False), torch.no_grad(), redact_errors():
        yield
