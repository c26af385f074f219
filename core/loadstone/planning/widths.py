"""The encodings among which ``max_bytes`` may choose for each weight."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from loadstone.base.errors import OptionError
from loadstone.lowbit.encoding import Encoding
from loadstone.lowbit.packed import stored_bytes
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job
from loadstone.planning.schemes import Schemes
from loadstone.plugins.param import Param

_WIDTHS = (3, 4, 5, 6, 8)
_GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class WidthChoices:
    """`encodings` has the same schemes in the same order for all weights that are fused.

    `room` is the bytes that those weights may take together.
    """

    encodings: dict[str, list[Encoding]]
    room: int


def encoded_bytes(param: Param, encoding: Encoding) -> int:
    *stack, rows = (size for dim, size in enumerate(param.shape) if dim != param.column_dim)
    return stored_bytes(encoding.canonical(rows, param.shape[param.column_dim]), tuple(stack))


def find_width_choices(inputs: LoadInputs, jobs: Sequence[Job]) -> WidthChoices | None:
    options = inputs.request.quantization
    if options is None or options.max_bytes is None:
        return None
    family = re.fullmatch(r"(asym_|sym_|)int\d", options.scheme)
    if family is None:
        raise OptionError(f"max_bytes chooses among integers' widths, and not {options.scheme}'s.")
    schemes = Schemes(inputs, [job.param for job in jobs])
    encodings: dict[str, list[Encoding]] = {}
    fixed = sum(each.nbytes for each in inputs.model.buffers() if not each.is_meta)
    for job in jobs:
        param = job.param
        if job.is_pending and not schemes.is_named(param):
            # Other readers take only whole groups.
            sizes = [size for size in _GROUP_SIZES if param.shape[param.column_dim] % size == 0]
            offered = (
                schemes.ask(
                    dataclasses.replace(param, encoding=None),
                    dataclasses.replace(options, scheme=f"{family[1]}int{bits}", group_size=size),
                )
                for bits in _WIDTHS
                for size in ([options.group_size] if options.group_size else sizes or [32])
            )
            encodings[param.name] = [each for each in offered if isinstance(each, Encoding)]
        elif param.encoding is not None:
            fixed += encoded_bytes(param, param.encoding)
        elif job.match.origin != "adapter":
            fixed += math.prod(param.shape) * param.dtype.itemsize
    params = {job.param.name: job.param for job in jobs}
    least = fixed + sum(
        min(encoded_bytes(params[name], each) for each in offered)
        for name, offered in encodings.items()
    )
    if least > options.max_bytes:
        raise OptionError(
            f"max_bytes is {options.max_bytes:,}, and even with {_WIDTHS[0]} bits "
            f"{type(inputs.model).__name__} takes {least:,} bytes."
        )
    return WidthChoices(encodings, options.max_bytes - fixed)
