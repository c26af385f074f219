"""A PyTorch distributed checkpoint: a pickled ``.metadata`` that maps out ``.distcp`` files."""

from __future__ import annotations

import io
import re

from loadstone import CheckpointError, File, Folder, LazyTensor, Region
from loadstone.builtin.torchfiles.chunks import Extent, join, open_chunk
from loadstone.builtin.torchfiles.records import Call, damaged, is_count, is_key, parse_dims
from loadstone.builtin.torchfiles.state_dict import MAX_DEPTH, find_weights
from loadstone.builtin.torchfiles.tensors import make_empty, parse_dtype
from loadstone.builtin.torchfiles.unpickler import Unpickler, check_pickle_size

# The metadata grows with tensors times ranks, so it may be larger than other pickles.
MAX_METADATA_BYTES = 500_000_000
MAX_CHUNKS = 2_000_000

_FILE_NAME = re.compile(r"(?!\.\.?$)[^/\\:\0\ud800-\udfff]{1,255}")

_Extents = dict[tuple[str, tuple[int, ...] | None], Extent]


def read(folder: Folder, name: str) -> dict[str, LazyTensor]:
    file = folder.file(name)
    check_pickle_size(file.size, file.name, MAX_METADATA_BYTES)
    stream = io.BytesIO(file.read(0, file.size))
    match Unpickler(stream, file.size, file.name, MAX_METADATA_BYTES).load():
        case Call(
            kind="Metadata",
            fields={"state_dict_metadata": dict(entries), "storage_data": dict(stored)} as fields,
        ):
            root = _unflatten(entries, fields.get("planner_data"), file.name)
        case _:
            raise CheckpointError(
                f"{file.name} is damaged, or was not written by torch.distributed.checkpoint."
            )
    weights = find_weights(root, lambda value: isinstance(value, tuple), file.name)
    builder = _TensorBuilder(_find_extents(folder, name, stored), file.name)
    return {key: builder.build(key, entry) for key, entry in weights.items()}


def _unflatten(entries: dict[object, object], paths: object, where: str) -> dict[object, object]:
    """The dicts as they were before torch flattened them.

    The key is not enough: ``model.norm.weight`` may be a name, or ``norm.weight`` under ``model``.
    """
    root: dict[object, object] = {}
    for key, entry in entries.items():
        path = paths.get(key, (key,)) if isinstance(paths, dict) else (key,)
        if not isinstance(key, str) or not isinstance(entry, Call) or not _is_path(path):
            raise damaged(where, "an entry is malformed")
        parent: object = root
        for step in path[:-1]:
            parent = parent.setdefault(step, {}) if isinstance(parent, dict) else None
        if not isinstance(parent, dict) or path[-1] in parent:
            raise damaged(where, f"the entry {key[:200]!r} collides with another")
        is_tensor = entry.kind != "BytesStorageMetadata"
        parent[path[-1]] = (key, entry) if is_tensor else None
    return root


def _is_path(path: object) -> bool:
    return (
        isinstance(path, tuple)
        and 0 < len(path) <= MAX_DEPTH
        and all(is_key(step) or is_count(step) for step in path)
    )


def _find_extents(folder: Folder, name: str, stored: dict[object, object]) -> _Extents:
    """Where each entry lies. Every file is checked here, before any weight is read."""
    where = folder.file(name).name
    directory = name[: name.rfind("/") + 1]
    present = set(folder.names())
    files: dict[str, File] = {}
    extents: _Extents = {}
    for index, info in stored.items():
        match index, info:
            case Call(fields={"fqn": str(key)} as position), Call(
                fields={"relative_path": str(path), "offset": offset, "length": length} as location
            ) if is_key(key) and is_count(offset) and is_count(length):
                if location.get("transform_descriptors"):
                    raise CheckpointError(
                        f"{where}: {key[:200]!r} was compressed or otherwise transformed when it "
                        "was saved. Save it with a FileSystemWriter that has no extensions."
                    )
            case _:
                raise damaged(where, "the place of an entry is malformed")
        if path not in files:
            if not _FILE_NAME.fullmatch(path):
                raise CheckpointError(
                    f"{where} names {path[:200]!r}, which is not a file inside its folder."
                )
            if not directory and path not in present:
                raise CheckpointError(
                    f"{folder.name} lacks {path!r}, which {name} names. "
                    + (folder.explain_absence() or "Copy every rank's files into this one folder.")
                )
            files[path] = folder.file(directory + path)
        file = files[path]
        if offset + length > file.size:
            raise damaged(
                file.name, f"it has {file.size:,} bytes, and {name} needs {offset + length:,}"
            )
        extents[key, parse_dims(position.get("offset"))] = Extent(file, offset, length)
    return extents


class _TensorBuilder:
    def __init__(self, extents: _Extents, where: str):
        self._extents = extents
        self._where = where
        self._chunk_count = 0

    def build(self, name: str, entry: object) -> LazyTensor:
        match entry:
            case str(key), Call(
                fields={"properties": Call() as properties, "size": size, "chunks": list(records)}
            ) if (shape := parse_dims(size)) is not None:
                # torch has pickled the properties both as a tuple and as attributes.
                state, fields = properties.state, properties.fields
                stated = state[0] if isinstance(state, tuple) and state else fields.get("dtype")
                dtype = parse_dtype(stated, self._where, name)
            case _:
                raise damaged(self._where, f"the record of tensor {name!r} is malformed")
        self._chunk_count += len(records)
        if self._chunk_count > MAX_CHUNKS:
            raise CheckpointError(f"{self._where} is past the limit of {MAX_CHUNKS:,} chunks.")
        if not all(shape):
            return make_empty(shape, dtype, name)
        regions = [self._parse_region(chunk, shape, name) for chunk in records]
        chunks = [
            open_chunk(self._find_extent(key, region, dtype.itemsize, name), region, dtype, name)
            for region in regions
            if region.numel
        ]
        return join(chunks, Region.whole(shape), self._where, name)

    def _parse_region(self, chunk: object, shape: tuple[int, ...], name: str) -> Region:
        fields = chunk.fields if isinstance(chunk, Call) else {}
        offsets, sizes = parse_dims(fields.get("offsets")), parse_dims(fields.get("sizes"))
        if offsets is not None and sizes is not None and len(offsets) == len(sizes):
            region = Region(tuple((at, at + size) for at, size in zip(offsets, sizes, strict=True)))
            if region.fits(shape) or not region.numel:
                return region
        raise damaged(self._where, f"a chunk of tensor {name!r} lies outside it")

    def _find_extent(self, key: str, region: Region, itemsize: int, name: str) -> Extent:
        extent = self._extents.get((key, tuple(start for start, _ in region.bounds)))
        if extent is None or extent.length < region.numel * itemsize:
            raise damaged(self._where, f"the bytes of {region} of tensor {name!r} are not listed")
        if extent.length == region.numel * itemsize:
            raise CheckpointError(
                f"{self._where} was saved with serialization_format=SAFETENSORS, which is not "
                "read. Save it in the default format, or with HuggingFaceStorageWriter."
            )
        return extent
