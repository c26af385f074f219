"""The two containers of ``torch.save``: each gives a pickled object, and its storages' bytes."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch

from loadstone import CheckpointError, File, LazyTensor, Region
from loadstone.builtin.torchfiles.pickles import Unpickler, check_size
from loadstone.builtin.torchfiles.standins import (
    STORAGE_DTYPES,
    Call,
    Global,
    damaged,
    is_count,
    is_key,
)
from loadstone.builtin.torchfiles.zips import Member, Zip

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001
# Pickles deflate about tenfold. One that claims far more would cost far more than its file's size.
_MAX_PICKLE_RATIO = 200


@dataclass(frozen=True, slots=True)
class Storage:
    """A run of elements: all of those saved under `key`, or in early torch a part of them."""

    key: str
    dtype: torch.dtype
    saved_bytes: int
    start: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class View:
    """A tensor within a storage; `start` and `stop` count bytes."""

    name: str
    start: int
    stop: int
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    def in_file(self, file: File, offset: int) -> LazyTensor:
        return LazyTensor.from_file(
            file, offset + self.start, self.shape, self.dtype, name=self.name, strides=self.strides
        )

    def from_reader(self, read: Callable[[Region], torch.Tensor], splits: bool) -> LazyTensor:
        return LazyTensor.from_reader(read, self.shape, self.dtype, name=self.name, splits=splits)


class Container(Protocol):
    where: str
    root: object

    def tensor(self, storage: Storage, view: View) -> LazyTensor: ...


def storage_of(value: object, where: str) -> Storage:
    match value:
        case Call("persistent", args) if len(args) in (5, 6):
            tag, kind, key, _, count, part = (*args, None)[:6]
            dtype = STORAGE_DTYPES.get(kind.name) if isinstance(kind, Global) else None
            if tag == "storage" and dtype and is_key(key) and is_count(count):
                width = dtype.itemsize
                match part:
                    case None:
                        return Storage(key, dtype, count * width, 0, count * width)
                    case (_, int(first), int(length)) if 0 <= first <= first + length <= count:
                        return Storage(key, dtype, count * width, first * width, length * width)
    raise damaged(where, "the record of a storage is malformed")


def open_container(file: File) -> Container:
    head = file.read(0, min(file.size, 10))
    if head.startswith(b"PK"):
        return Archive(file, 0, file.size, file.name)
    if head[5:] == b'\0\0\0{"':
        raise CheckpointError(f"{file.name} is a safetensors file. End its name in .safetensors.")
    if head.startswith(b"GGUF"):
        raise CheckpointError(f"{file.name} is a GGUF file, not one written by torch.save.")
    if head.startswith(b"\x80"):
        return Legacy(file)
    raise CheckpointError(f"{file.name} is damaged, or was not written by torch.save.")


class Archive:
    """The zip format, written since torch 1.6."""

    def __init__(self, file: File, start: int, size: int, where: str):
        self.where = where
        self._zip = Zip(file, start, size, where)
        members = self._zip.members
        pickles = [name for name in members if name.partition(b"/")[2] == b"data.pkl"]
        if len(pickles) != 1:
            raise CheckpointError(
                f"{where} is a zip archive, but not one written by torch.save: it needs exactly "
                "one folder with a data.pkl in it. If it holds a checkpoint, unpack it first."
            )
        self._folder = pickles[0].removesuffix(b"data.pkl")
        if self._folder + b"constants.pkl" in members:
            raise CheckpointError(
                f"{where} is a TorchScript archive, which is a program. If you trust it, save "
                "torch.jit.load(path).state_dict() and load that."
            )
        data = self._pickle(members[pickles[0]])
        self._big_endian = self._byte_order() == b"big"
        self.root = Unpickler(io.BytesIO(data), len(data), where).load()
        self._zip.expect_crcs()

    def _pickle(self, member: Member) -> bytes:
        check_size(member.size, self.where)
        check_size(member.size, self.where, max(1 << 20, member.packed_size * _MAX_PICKLE_RATIO))
        return self._zip.contents(member)

    def _byte_order(self) -> bytes:
        member = self._zip.members.get(self._folder + b"byteorder")
        if member is None:
            return b"little"
        if member.size > 6 or (order := self._zip.contents(member)) not in (b"little", b"big"):
            raise damaged(self.where, "its byte order is unknown")
        return order

    def tensor(self, storage: Storage, view: View) -> LazyTensor:
        key = storage.key.encode(errors="replace")
        member = self._zip.members.get(self._folder + b"data/" + key)
        if member is None or member.size != storage.saved_bytes:
            fault = "absent" if member is None else "of the wrong size"
            raise damaged(self.where, f"the storage of tensor {view.name!r} is {fault}")
        self._zip.check(member)
        if member.compressed:
            inflate = functools.partial(_inflate, self._zip, member, view)
            tensor = view.from_reader(inflate, splits=False)
        else:
            offset = self._zip.offset(member)
            self._zip.expect_crc(member, offset)
            tensor = view.in_file(self._zip.file, offset)
        if self._big_endian:
            return view.from_reader(lambda part: _swapped(tensor.read(part)), not member.compressed)
        return tensor


def _inflate(archive: Zip, member: Member, view: View, whole: Region) -> torch.Tensor:
    span = torch.empty(view.stop - view.start, dtype=torch.uint8, device="cpu")
    memory, at = span.numpy().data, 0
    for piece in archive.inflated(member):
        low, high = max(at, view.start), min(at + len(piece), view.stop)
        if low < high:
            memory[low - view.start : high - view.start] = piece[low - at : high - at]
        at += len(piece)
        if at >= view.stop and member.is_checked:
            break
    return span.view(view.dtype).as_strided(view.shape, view.strides)


def _swapped(values: torch.Tensor) -> torch.Tensor:
    width = values.dtype.itemsize // (2 if values.is_complex() else 1)
    octets = values.view(-1).view(torch.uint8).view(-1, width)
    return octets.flip(1).view(-1).view(values.dtype).view(values.shape)


class Legacy:
    """The format before zip: five pickles, then each storage's length and little-endian bytes."""

    def __init__(self, file: File):
        self.where = file.name
        self._file = file
        stream = io.BufferedReader(_Stream(file), file.request_cost)
        pickles = Unpickler(stream, file.size, file.name)
        if pickles.load() != _LEGACY_MAGIC or pickles.load() != _LEGACY_VERSION:
            raise CheckpointError(
                f"{file.name} is a pickle, but was not written by torch.save. "
                "Save the model's state_dict() with torch.save."
            )
        pickles.load()  # The writer's C type sizes, which torch ignores too.
        self.root, keys = pickles.load(), pickles.load()

        storages = [storage_of(each, file.name) for each in pickles.persistent]
        self._sizes = {storage.key: storage.saved_bytes for storage in storages}
        self._offsets: dict[str, int] = {}
        at = stream.tell()
        for key in keys if isinstance(keys, list) else [None]:
            if not is_key(key) or key not in self._sizes or key in self._offsets:
                raise damaged(file.name, "its list of storages is malformed")
            self._offsets[key] = at + 8
            at += 8 + self._sizes[key]
        # Checking the total spares a request for each storage's own length.
        if at != file.size:
            raise damaged(file.name, f"it has {file.size:,} bytes, and its contents need {at:,}")

    def tensor(self, storage: Storage, view: View) -> LazyTensor:
        if storage.key not in self._offsets or storage.saved_bytes != self._sizes[storage.key]:
            raise damaged(self.where, f"the storage of tensor {view.name!r} is absent")
        return view.in_file(self._file, self._offsets[storage.key])


class _Stream(io.RawIOBase):
    def __init__(self, file: File):
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer)[: self._file.size - self._position]
        if target:
            self._file.read_into([(self._position, target)])
        self._position += len(target)
        return len(target)
