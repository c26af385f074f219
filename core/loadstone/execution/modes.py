"""The modes of torch in which weights are read, made and saved."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from loadstone.base.errors import redact_errors


@contextmanager
def weight_mode() -> Iterator[None]:
    """Record no gradients, and keep credentials out of any error that leaves the block."""
    # Tensors made under the caller's inference mode could never be trained.
    with torch.inference_mode(False), torch.no_grad(), redact_errors():
        yield


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Compute as if the caller were not under autocast."""
    has_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else nullcontext()
