"""Readers of quantized checkpoints. Each module with `STEPS` describes one tool's tensors."""

import importlib
import pkgutil
from collections.abc import Iterator

from loadstone import Quantizer, Step, hookimpl
from loadstone.builtin.quantized.bitsandbytes_rounding import quantizers


@hookimpl
def adapt_state_dict() -> Iterator[Step]:
    for module in pkgutil.iter_modules(__path__):
        yield from getattr(importlib.import_module(f"{__name__}.{module.name}"), "STEPS", ())


@hookimpl
def quantize() -> list[Quantizer]:
    return quantizers()
