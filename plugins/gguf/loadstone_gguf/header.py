"""The header of a GGUF file: its metadata, and where each tensor is.

The gguf library's reader maps a whole local file and trusts its counts, so the header is parsed
here, by byte range.
"""

from __future__ import annotations

import itertools
import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    Keys,
)

from loadstone import CheckpointError, File
from loadstone_gguf.metadata import Metadata

# Each is many times what the largest published models need.
MAX_HEADER_BYTES = 100_000_000
MAX_ITEMS = 4_000_000
MAX_ENTRIES = 65_536

_MAX_DIMS = _MAX_NESTING = 4
_FIRST_READ = 1 << 16
_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
_LENGTH = struct.Struct("<Q")
_SCALARS = {int(kind): scalar for kind, scalar in GGUFReader.gguf_scalar_to_np.items()}


@dataclass(frozen=True)
class TensorInfo:
    """`shape` is in torch's order, the reverse of the file's."""

    file: File
    name: str
    shape: tuple[int, ...]
    kind: GGMLQuantizationType
    offset: int

    @property
    def blocks_shape(self) -> tuple[int, ...]:
        """The shape of its bytes: the rows, the blocks in a row, the bytes in a block."""
        values, size = GGML_QUANT_SIZES[self.kind]
        return (*self.shape[:-1], self.shape[-1] // values, size)

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.blocks_shape)


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: dict[str, TensorInfo]

    def matrix_shape(self, *names: str) -> tuple[int, ...]:
        """The last two sizes of the first of these tensors that the file has."""
        for name in names:
            if name in self.tensors and len(shape := self.tensors[name].shape) >= 2:
                return shape[-2:]
        cause = "" if self.tensors else " It holds no tensors at all, only metadata."
        raise CheckpointError(f"{self.metadata.where} has no matrix {names[0]}.{cause}")


class _Cursor:
    """Reads ahead in growing steps, since nothing tells how long a header is."""

    def __init__(self, file: File):
        self.file = file
        self.position = 0
        self._data = bytearray()
        self._items = 0

    def damaged(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.file.name} is damaged: {fault}. Download or copy it again.")

    def _read_up_to(self, stop: int) -> None:
        buffered, size, cost = len(self._data), self.file.size, self.file.request_cost
        if stop > size:
            raise CheckpointError(
                f"{self.file.name} has {size:,} bytes, but its header reaches to byte {stop:,}. "
                "It is cut off or damaged: download or copy it again."
            )
        if stop > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is past the limit of {MAX_HEADER_BYTES:,} bytes")
        ahead = max(cost, buffered // 8) if buffered else min(cost, _FIRST_READ)
        self._data += self.file.read(buffered, min(size, max(stop, buffered + ahead)) - buffered)

    def read(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self._data):
            self._read_up_to(self.position)
        return bytes(self._data[start : self.position])

    def read_uint(self, bits: int) -> int:
        return int.from_bytes(self.read(bits // 8), "little")

    def read_strings(self, count: int = 1) -> list[str]:
        # A vocabulary is some hundred thousand of these, so the loop is kept tight.
        data, position, strings = self._data, self.position, []
        for _ in range(count):
            start = position + _LENGTH.size
            if start > len(data):
                self._read_up_to(start)
            position = start + _LENGTH.unpack_from(data, position)[0]
            if position > len(data):
                self._read_up_to(position)
            strings.append(data[start:position].decode(errors="replace"))
        self.position = position
        return strings

    def read_value(self, key: str) -> Any:
        kind = self.read_uint(32)
        (value,) = self._read_values(key, kind, 1, 0)
        # The shortest decimal that means this float32: 1e-05, not 9.999999747378752e-06.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _read_values(self, key: str, kind: int, count: int, depth: int) -> list[Any]:
        self._items += count
        if self._items > MAX_ITEMS:
            raise self.damaged(
                f"{key!r:.80} claims {count:,} items, and a header may have {MAX_ITEMS:,}"
            )
        if scalar := _SCALARS.get(kind):
            dtype = np.dtype(scalar).newbyteorder("<")
            return list(np.frombuffer(self.read(count * dtype.itemsize), dtype).tolist())
        if kind == GGUFValueType.STRING:
            return self.read_strings(count)
        if kind != GGUFValueType.ARRAY:
            raise self.damaged(f"{key!r:.80} has the unknown type {kind}")
        if depth > _MAX_NESTING or count > MAX_ENTRIES:
            raise self.damaged(f"{key!r:.80} has too many arrays within arrays")
        return [
            self._read_values(key, self.read_uint(32), self.read_uint(64), depth + 1)
            for _ in range(count)
        ]


def read_header(file: File) -> Header:
    cursor = _Cursor(file)
    _check_version(cursor)
    tensor_count, key_count = cursor.read_uint(64), cursor.read_uint(64)
    for count, what in ((tensor_count, "tensors"), (key_count, "keys")):
        if count > MAX_ENTRIES:
            raise cursor.damaged(f"it claims {count:,} {what}, and the limit is {MAX_ENTRIES:,}")
    values = {}
    for _ in range(key_count):
        (key,) = cursor.read_strings()
        if key in values:
            raise cursor.damaged(f"it has the key {key!r:.80} twice")
        values[key] = cursor.read_value(key)
    entries = [_read_tensor_entry(cursor) for _ in range(tensor_count)]

    alignment = values.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged(f"its alignment, {alignment!r:.80}, is no power of two")
    start = cursor.position + -cursor.position % alignment
    tensors: dict[str, TensorInfo] = {}
    for name, shape, kind, offset in entries:
        if name in tensors:
            raise cursor.damaged(f"it has the tensor {name!r:.80} twice")
        if offset % alignment:
            raise cursor.damaged(f"tensor {name!r:.80} is not aligned")
        tensors[name] = TensorInfo(file, name, shape, kind, start + offset)
    for low, high in itertools.pairwise(sorted(tensors.values(), key=lambda info: info.offset)):
        if low.end > high.offset:
            raise cursor.damaged(f"tensor {low.name!r:.80} overlaps {high.name!r:.80}")
    return Header(Metadata(file.name, values), tensors)


def _check_version(cursor: _Cursor) -> None:
    name, magic = cursor.file.name, cursor.read(4)
    if magic in _GGML_MAGICS:
        raise CheckpointError(
            f"{name} is in the GGML format that came before GGUF. Convert the original model again."
        )
    if magic != b"GGUF":
        raise CheckpointError(
            f"{name} is damaged, or is not a GGUF file: it starts with {magic!r}."
        )
    version = cursor.read_uint(32)
    if version and not version & 0xFFFF:
        raise CheckpointError(
            f"{name} is a big-endian GGUF file, and only little-endian ones are read. Get that "
            "edition, or swap a copy's bytes with `gguf-convert-endian FILE little`."
        )
    if version not in (2, 3):
        raise CheckpointError(f"{name} is in version {version} of GGUF; only 2 and 3 are read.")


def _read_tensor_entry(cursor: _Cursor) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
    (name,), dims = cursor.read_strings(), cursor.read_uint(32)
    if dims > _MAX_DIMS:
        raise cursor.damaged(f"tensor {name!r:.80} claims {dims:,} dims")
    shape = tuple(cursor.read_uint(64) for _ in range(dims))[::-1] or (1,)
    code, offset = cursor.read_uint(32), cursor.read_uint(64)
    if code not in GGML_QUANT_SIZES:
        raise CheckpointError(
            f"{cursor.file.name}: tensor {name!r:.80} has the type {code}, which the installed "
            "gguf library does not know. Upgrade it, or use a file of another quantization."
        )
    kind = GGMLQuantizationType(code)
    if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise cursor.damaged(f"no {kind.name} tensor has the shape {list(shape)} of {name!r:.80}")
    return name, shape, kind, offset
