"""Streaming lazy tensors into safetensors shards.

The safetensors library writes only tensors that are whole in memory. Here the headers are written
first, and the executor's threads then put each block at its offset.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from loadstone.base.errors import LoadstoneError
from loadstone.base.units import SAFETENSORS_DTYPES, dtype_name
from loadstone.checksums.stamp import BLANK_STAMP
from loadstone.execution.block_reader import read_block
from loadstone.execution.executor import Transfer
from loadstone.execution.sinks import Block, FieldSink, Sink
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.node import InMemory, Node
from loadstone.lazy.region import Region, row_major_strides
from loadstone.lazy.stored import bytes_of
from loadstone.lowbit.encoding import Encoding
from loadstone.lowbit.packed import Packed, Specs

_CODES = {name: code for code, name in SAFETENSORS_DTYPES.items()}


@dataclass(frozen=True)
class _FileSink(Sink):
    """Writes one dense tensor, or one field of a low-bit weight, at its offset in a file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def move(self, source: Node, region: Region) -> None:
        self.write([start for start, _ in region.bounds], read_block(source, region))

    def write(self, corner: Sequence[int], values: torch.Tensor) -> None:
        values = values.to(self.dtype)
        steps = zip(corner, row_major_strides(self.shape), strict=True)
        with self.path.open("r+b") as file:
            file.seek(self.offset + sum(at * step for at, step in steps) * values.dtype.itemsize)
            file.write(bytes_of(values.contiguous().as_strided([values.numel()], [1])))


@dataclass(frozen=True)
class _PackedFileSink(FieldSink):
    encoding: Encoding
    columns: int
    sinks: Mapping[str, _FileSink]

    def _block_elements(self, source: Encoded, region: Region) -> int:
        direct = source.skips_fields(self.encoding.canonical(*source.shape[-2:]))
        return region.numel if direct else super()._block_elements(source, region)

    def write(self, matrix: tuple[int, ...], start: int, source: Encoded, block: Block) -> None:
        packed = Packed.empty(self.encoding.canonical(len(block[0]), self.columns), "cpu")
        source.store(block, packed.packing, packed.stored, 0)
        for key, part in packed.packing.exported(packed.stored).items():
            self.sinks[key].write((*matrix, start, 0), part)


def _canonical_specs(weight: Encoded) -> Specs:
    packing = weight.encoding.canonical(*weight.shape[-2:])
    parts = packing.exported(Packed.empty(packing, "meta", weight.shape[:-2]).stored)
    return {key: (tuple(part.shape), part.dtype) for key, part in parts.items()}


def _header_entries(name: str, node: Node, scale_dtype: torch.dtype | None) -> Specs:
    """The tensors that a file holds for one of the model's."""
    if not isinstance(node, Encoded):
        return {name: (node.shape, node.dtype)}
    parts = {**_canonical_specs(node), "shape": ((len(node.shape),), torch.int64)}
    if scale_dtype is not None:
        parts["scale"] = parts["scale"][0], scale_dtype
    return {f"{name}_{key}": spec for key, spec in parts.items()}


def _count_bytes(entries: Specs) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in entries.values())


class SafetensorsFile:
    """The tensors of one file."""

    def __init__(self) -> None:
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
            name: _FileSink(path, 8 + len(text) + offset, *self.entries[name])
            for name, offset in offsets.items()
        }

        transfers = []
        for name, node in self.nodes.items():
            if not isinstance(node, Encoded):
                transfers.append(Transfer(node, sinks[name]))
                continue
            parts = {key: sinks[f"{name}_{key}"] for key in _canonical_specs(node)}
            sink = _PackedFileSink(name, lambda block: block, node.encoding, node.shape[-1], parts)
            sizes = InMemory(torch.tensor(node.shape, device="cpu"))
            transfers += [Transfer(node, sink), Transfer(sizes, sinks[f"{name}_shape"])]
        return transfers


def split_into_shards(
    nodes: Mapping[str, Node], limit: int, stem: str, scale_dtype: torch.dtype | None = None
) -> dict[str, SafetensorsFile]:
    """Shards by file name, each within `limit` bytes unless one tensor alone is larger."""
    shards = [SafetensorsFile()]
    for name, node in nodes.items():
        entries = _header_entries(name, node, scale_dtype)
        if shards[-1].nodes and shards[-1].nbytes + _count_bytes(entries) > limit:
            shards.append(SafetensorsFile())
        shards[-1].nodes[name] = node
        shards[-1].entries |= entries
        shards[-1].nbytes += _count_bytes(entries)
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{i + 1:05}-of-{len(shards):05}.safetensors": s for i, s in enumerate(shards)}
