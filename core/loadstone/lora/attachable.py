"""Refusing the adapters that peft cannot attach to a base, or would attach wrongly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from loadstone.base.errors import OptionError
from loadstone.base.request import LoadRequest, matches_glob
from loadstone.lazy.encoded import holds_encoded
from loadstone.lazy.tensor import node_of
from loadstone.lora.merging import agreed
from loadstone.lora.residual import can_be_plain, changes_base, must_be_plain
from loadstone.lora.tensors import Read

Tensors = Mapping[str, torch.Tensor]


def low_bit_targets(read: Read, tensors: Tensors) -> list[str]:
    names = (f"{module}.weight" for module in read.survey.targets)
    return [name for name in names if name in tensors and holds_encoded(node_of(tensors[name]))]


def check_attachable(reads: Sequence[Read], tensors: Tensors, request: LoadRequest) -> None:
    for read in reads:
        adapter = read.adapter
        _check_experts(read, tensors, request)
        if adapter.weight != 1 and adapter.method != "LORA":
            raise OptionError(f"weight= is for LoRA, and {adapter.label} is {adapter.method}.")
        if not changes_base(adapter):
            continue
        init = adapter.config.init_lora_weights
        rewrites = f"The initialiser {init!r} of {adapter.label} rewrites the base's weights"
        if request.strategies:
            raise OptionError(
                f"{rewrites}, which no rank holds whole under a strategy. Convert it to a plain "
                "LoRA with peft."
            )
        if request.quantize or low_bit_targets(read, tensors):
            raise OptionError(f"{rewrites}, which low-bit ones do not allow. Load the base dense.")
        if must_be_plain(read, reads) and not can_be_plain(read):
            raise OptionError(
                f"{rewrites}, so it takes no weight= and no other adapter beside it. Train it "
                "alone, or convert it to a plain LoRA with peft."
            )
    # These are written into the one base, where the last would win.
    if not request.headers_only:
        agreed([read.found.values for read in reads])


def _check_experts(read: Read, tensors: Tensors, request: LoadRequest) -> None:
    """peft passes over a low-bit parameter, and experts are too large to keep dense unasked."""
    skip = request.quantization.skip if request.quantization else ()
    for name in sorted(read.survey.parameters):
        if name not in tensors or tensors[name].ndim < 3 or matches_glob(name, skip):
            continue
        if request.quantize or holds_encoded(node_of(tensors[name])):
            raise OptionError(
                f"peft cannot attach {read.adapter.label} to the low-bit {name}. Keep the experts "
                "dense with Quantization(skip=...), or leave them out of a new adapter's targets."
            )
