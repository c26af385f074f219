"""Streaming lazy tensors into safetensors shards.

The safetensors library writes only tensors that are whole in memory. Here the headers are written
first, and the executor's threads then put each block at its offset.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from loadstone.base.errors import LoadstoneError
from loadstone.base.units import SAFETENSORS_DTYPES, dtype_name
from loadstone.checksums.stamp import BLANK_STAMP
from loadstone.execution.executor import Transfer
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.node import InMemory, Node
from loadstone.lowbit.packed import Packed, Specs
from loadstone.saving.file_sinks import CanonicalSink, FileSink
from loadstone.saving.forms import Form

_CODES = {name: code for code, name in SAFETENSORS_DTYPES.items()}


def _write_packed(
    form: Form, sinks: Mapping[str, FileSink], matrix: tuple[int, ...], start: int, packed: Packed
) -> None:
    parts = packed.packing.exported(packed.stored)
    for suffix, (row, values) in form.arrange(parts, start, packed.packing.columns).items():
        sinks[suffix].write((*matrix, row), values)


def _exported(form: Form, rows: int, columns: int) -> Mapping[str, torch.Tensor]:
    packing = form.encoding.canonical(rows, columns)
    return packing.exported(Packed.empty(packing, "meta").stored)


@functools.lru_cache(maxsize=256)
def _row_unit(form: Form, rows: int, columns: int) -> int:
    """A matrix is written whole if its packing is flat or padded, since blocks would not join."""
    unit = math.lcm(form.row_unit, form.encoding.canonical(rows, columns).row_unit)
    whole, block = _exported(form, rows, columns), _exported(form, rows + unit, columns)
    by_rows = all(
        part.shape[:1] == (rows,) and block[key].shape == (rows + unit, *part.shape[1:])
        for key, part in whole.items()
    )
    return unit if by_rows else rows


@functools.lru_cache(maxsize=256)
def _streamed_specs(form: Form, shape: tuple[int, ...]) -> Specs:
    """The tensors that hold a weight's values, by the suffixes of their names."""
    *stack, rows, columns = shape
    pieces = form.arrange(_exported(form, rows, columns), 0, columns)
    specs = {suffix: ((*stack, *part.shape), part.dtype) for suffix, (_, part) in pieces.items()}
    if form.scale_dtype is not None:
        specs["_scale"] = specs["_scale"][0], form.scale_dtype
    return specs


def _header_entries(name: str, node: Node, form: Form | None) -> Specs:
    """The tensors that a file holds for one of the model's."""
    if form is None or not isinstance(node, Encoded):
        return {name: (node.shape, node.dtype)}
    constants = {key: (tuple(t.shape), t.dtype) for key, t in form.constants(node).items()}
    parts = _streamed_specs(form, node.shape) | constants
    return {name + suffix: spec for suffix, spec in parts.items()}


def _count_bytes(entries: Specs) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in entries.values())


class SafetensorsFile:
    """The tensors of one file."""

    def __init__(self, forms: Mapping[str, Form]) -> None:
        self.forms = forms
        self.nodes: dict[str, Node] = {}
        self.entries: Specs = {}
        self.nbytes = 0

    def create(self, path: Path) -> list[Transfer]:
        """Write the header, and return the transfers that fill in the rest."""
        header: dict[str, object] = {"__metadata__": {"format": "pt", **BLANK_STAMP}}
        offsets, end = {}, 0
        # Sizes with more factors of two go first, so that each tensor is aligned and can be mapped.
        by_size = sorted(self.entries.items(), key=lambda e: -math.gcd(_count_bytes(dict([e])), 64))
        for name, (shape, dtype) in by_size:
            if dtype_name(dtype) not in _CODES:
                raise LoadstoneError(f"{name} is {dtype_name(dtype)}, which safetensors lacks.")
            offsets[name], end = end, end + math.prod(shape) * dtype.itemsize
            code = _CODES[dtype_name(dtype)]
            header[name] = {"dtype": code, "shape": shape, "data_offsets": [offsets[name], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        sinks = {
            name: FileSink(path, 8 + len(text) + offset, *self.entries[name])
            for name, offset in offsets.items()
        }

        transfers = []
        for name, node in self.nodes.items():
            if (form := self.forms.get(name)) is None or not isinstance(node, Encoded):
                transfers.append(Transfer(node, sinks[name]))
                continue
            parts = {suffix: sinks[name + suffix] for suffix in _streamed_specs(form, node.shape)}
            unit, write = (
                _row_unit(form, *node.shape[-2:]),
                functools.partial(_write_packed, form, parts),
            )
            sink = CanonicalSink(name, lambda block: block, unit, write)
            transfers.append(Transfer(node, sink))
            for suffix, values in form.constants(node).items():
                transfers.append(Transfer(InMemory(values), sinks[name + suffix]))
        return transfers


def split_into_shards(
    nodes: Mapping[str, Node],
    limit: int,
    stem: str,
    forms: Mapping[str, Form] | None = None,
    stacks: Iterable[Sequence[str]] = (),
) -> dict[str, SafetensorsFile]:
    """Shards by file name, each within `limit` bytes unless one tensor alone is larger.

    The tensors of each of the `stacks` lie side by side, so that a load can map them as one.
    """
    forms = forms or {}
    entries = {name: _header_entries(name, node, forms.get(name)) for name, node in nodes.items()}
    sizes = {name: _count_bytes(each) for name, each in entries.items()}
    fitting = (tuple(names) for names in stacks if sum(sizes[name] for name in names) <= limit)
    stack_of = {name: names for names in fitting for name in names}
    shards = [SafetensorsFile(forms)]
    for names in dict.fromkeys(stack_of.get(name, (name,)) for name in nodes):
        size = sum(sizes[name] for name in names)
        if shards[-1].nodes and shards[-1].nbytes + size > limit:
            shards.append(SafetensorsFile(forms))
        shards[-1].nodes |= {name: nodes[name] for name in names}
        # All the codes come first, then all the scales, and so on.
        by_part = itertools.zip_longest(*(entries[name].items() for name in names))
        shards[-1].entries.update(entry for part in by_part for entry in part if entry)
        shards[-1].nbytes += size
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{i + 1:05}-of-{len(shards):05}.safetensors": s for i, s in enumerate(shards)}
