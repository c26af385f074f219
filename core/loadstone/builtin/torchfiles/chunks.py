"""The chunks in which a distributed checkpoint stores a tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from loadstone import CheckpointError, File, LazyTensor, Region
from loadstone.builtin.torchfiles.containers import ZipContainer
from loadstone.builtin.torchfiles.records import damaged
from loadstone.builtin.torchfiles.tensors import Rebuilder

# A chunk worth this many requests is opened at once, so that the plan knows where its bytes are
# and can map them. Smaller ones wait until they are read: a rank needs few of a great many.
_EAGER_REQUESTS = 64
_MAX_DEPTH = 8


@dataclass(frozen=True, slots=True)
class Extent:
    """The bytes of one entry in a ``.distcp`` file."""

    file: File
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class Chunk:
    region: Region
    tensor: LazyTensor


def open_chunk(extent: Extent, region: Region, dtype: torch.dtype, name: str) -> Chunk:
    """Each chunk is a whole ``torch.save`` archive of one tensor."""

    @functools.cache
    def open_tensor() -> LazyTensor:
        where = f"{extent.file.name} (the chunk of {name!r} at byte {extent.offset:,})"
        archive = ZipContainer(extent.file, extent.offset, extent.length, where)
        tensor = Rebuilder(archive, name).rebuild(archive.root)
        if tensor.shape != region.shape or tensor.dtype != dtype:
            raise CheckpointError(
                f"{where} is {tensor.dtype} {list(tensor.shape)}, but the metadata says {dtype} "
                f"{list(region.shape)}. The folder may mix the files of two saves."
            )
        return tensor

    if extent.length >= _EAGER_REQUESTS * extent.file.request_cost:
        return Chunk(region, open_tensor())
    lazy = LazyTensor.from_reader(
        lambda part: open_tensor().read(part), region.shape, dtype, name=name
    )
    return Chunk(region, lazy)


def join(chunks: Sequence[Chunk], box: Region, where: str, name: str, depth: int = 0) -> LazyTensor:
    """Concatenate the non-empty chunks that tile `box`, splitting it where no chunk is crossed."""
    if len(chunks) == 1 and chunks[0].region == box:
        return chunks[0].tensor
    if not chunks:
        raise _gap_error(where, name, box)
    for dim, (start, stop) in enumerate(box.bounds):
        if depth >= _MAX_DEPTH:
            break
        bands: list[list[Chunk]] = []
        edges = [start]
        for chunk in sorted(chunks, key=lambda each: each.region.bounds[dim]):
            low, high = chunk.region.bounds[dim]
            if low > edges[-1]:
                raise _gap_error(where, name, box.along(dim, edges[-1], low))
            if low == edges[-1]:
                bands.append([])
                edges.append(high)
            bands[-1].append(chunk)
            edges[-1] = max(edges[-1], high)
        if edges[-1] < stop:
            raise _gap_error(where, name, box.along(dim, edges[-1], stop))
        if len(bands) > 1:
            parts: list[torch.Tensor] = [
                join(band, box.along(dim, edges[i], edges[i + 1]), where, name, depth + 1)
                for i, band in enumerate(bands)
            ]
            joined = torch.cat(parts, dim)
            assert isinstance(joined, LazyTensor)
            return joined
    raise damaged(where, f"the chunks of tensor {name!r} overlap, or form no grid, in {box}")


def _gap_error(where: str, name: str, region: Region) -> CheckpointError:
    return CheckpointError(
        f"{where}: no chunk holds {region} of tensor {name!r}. The checkpoint is damaged, or "
        "describes only some of the ranks; save it again from all of them."
    )
