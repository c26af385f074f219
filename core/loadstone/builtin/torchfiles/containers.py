"""The two containers of ``torch.save``: each gives a pickled object, and its storages' bytes."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from loadstone import CheckpointError, File, LazyTensor, Region
from loadstone.builtin.torchfiles.records import (
    STORAGE_DTYPES,
    Call,
    Global,
    damaged,
    is_count,
    is_key,
)
from loadstone.builtin.torchfiles.stream import RangeStream
from loadstone.builtin.torchfiles.unpickler import Unpickler, check_pickle_size
from loadstone.builtin.torchfiles.zip_reader import Member, ZipReader

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001
# Pickles deflate about tenfold. One that claims far more would cost far more than its file's size.
_MAX_PICKLE_RATIO = 200


@dataclass(frozen=True, slots=True)
class Storage:
    """The elements saved under `key`. Early versions of torch could refer to a part of them."""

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

    def from_file(self, file: File, offset: int) -> LazyTensor:
        return LazyTensor.from_file(
            file, offset + self.start, self.shape, self.dtype, name=self.name, strides=self.strides
        )

    def from_reader(self, read: Callable[[Region], torch.Tensor], splits: bool) -> LazyTensor:
        return LazyTensor.from_reader(read, self.shape, self.dtype, name=self.name, splits=splits)


def parse_storage(value: object, where: str) -> Storage:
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
    head = file.read_prefix(10)
    if head.startswith(b"PK"):
        return ZipContainer(file, 0, file.size, file.name)
    if head[5:] == b'\0\0\0{"':
        raise CheckpointError(f"{file.name} is a safetensors file. End its name in .safetensors.")
    if head.startswith(b"GGUF"):
        raise CheckpointError(f"{file.name} is a GGUF file, not one written by torch.save.")
    if head.startswith(b"\x80"):
        return LegacyContainer(file)
    raise CheckpointError(f"{file.name} is damaged, or was not written by torch.save.")


class ZipContainer:
    """The zip format, written since torch 1.6."""

    def __init__(self, file: File, start: int, size: int, where: str):
        self.where = where
        self._zip = ZipReader(file, start, size, where)
        members = self._zip.members
        pickles = [name for name in members if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise CheckpointError(
                f"{where} is a zip archive, but not one written by torch.save: it needs exactly "
                "one folder with a data.pkl in it. If it holds a checkpoint, unpack it first."
            )
        self._folder = pickles[0].removesuffix("data.pkl")
        if self._folder + "constants.pkl" in members:
            raise CheckpointError(
                f"{where} is a TorchScript archive, which is a program. If you trust it, save "
                "torch.jit.load(path).state_dict() and load that."
            )
        member = members[pickles[0]]
        check_pickle_size(member.info.file_size, where)
        plausible = max(1 << 20, member.info.compress_size * _MAX_PICKLE_RATIO)
        check_pickle_size(member.info.file_size, where, plausible)
        data = self._zip.read(member)
        self._big_endian = self._is_big_endian()
        self.root = Unpickler(io.BytesIO(data), len(data), where).load()
        self._zip.expect_crcs()

    def _is_big_endian(self) -> bool:
        member = self._zip.members.get(self._folder + "byteorder")
        if member is None:
            return False
        order = self._zip.read(member) if member.info.file_size <= len("little") else None
        if order not in (b"little", b"big"):
            raise damaged(self.where, "its byte order is unknown")
        return order == b"big"

    def tensor(self, storage: Storage, view: View) -> LazyTensor:
        member = self._zip.members.get(f"{self._folder}data/{storage.key}")
        if member is None or member.info.file_size != storage.saved_bytes:
            fault = "absent" if member is None else "of the wrong size"
            raise damaged(self.where, f"the storage of tensor {view.name!r} is {fault}")
        self._zip.check_readable(member)
        if member.is_compressed:
            inflate = functools.partial(_inflate, self._zip, member, view)
            tensor = view.from_reader(inflate, splits=False)
        else:
            offset = self._zip.find_offset(member)
            self._zip.expect_crc(member, offset)
            tensor = view.from_file(self._zip.file, offset)
        if self._big_endian:
            splits = not member.is_compressed
            return view.from_reader(lambda region: _swap_bytes(tensor.read(region)), splits)
        return tensor


def _inflate(archive: ZipReader, member: Member, view: View, region: Region) -> torch.Tensor:
    span = torch.empty(view.stop - view.start, dtype=torch.uint8, device="cpu")
    memory, at = span.numpy().data, 0
    for chunk in archive.inflate(member):
        low, high = max(at, view.start), min(at + len(chunk), view.stop)
        if low < high:
            memory[low - view.start : high - view.start] = chunk[low - at : high - at]
        at += len(chunk)
        if at >= view.stop and member.is_verified:
            break
    return span.view(view.dtype).as_strided(view.shape, view.strides)


def _swap_bytes(values: torch.Tensor) -> torch.Tensor:
    width = values.dtype.itemsize // (2 if values.is_complex() else 1)
    octets = values.view(-1).view(torch.uint8).view(-1, width)
    return octets.flip(1).view(-1).view(values.dtype).view(values.shape)


class LegacyContainer:
    """The format before zip: five pickles, then each storage's length and little-endian bytes."""

    def __init__(self, file: File):
        self.where = file.name
        self._file = file
        stream = io.BufferedReader(RangeStream(file.read, file.size), file.request_cost)
        pickles = Unpickler(stream, file.size, file.name)
        if pickles.load() != _LEGACY_MAGIC or pickles.load() != _LEGACY_VERSION:
            raise CheckpointError(
                f"{file.name} is a pickle, but was not written by torch.save. "
                "Save the model's state_dict() with torch.save."
            )
        pickles.load()  # The writer's C type sizes, which torch ignores too.
        self.root, keys = pickles.load(), pickles.load()

        storages = [parse_storage(each, file.name) for each in pickles.persistent]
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
        return view.from_file(self._file, self._offsets[storage.key])


Container = ZipContainer | LegacyContainer
