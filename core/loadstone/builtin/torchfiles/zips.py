"""A zip archive within a byte range of a file, read with few requests.

`zipfile` would not say where a member's bytes lie, and would need a request for each member.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from loadstone import CheckpointError, File
from loadstone.builtin.torchfiles.standins import damaged

MAX_DIRECTORY_BYTES = 100_000_000

_END = struct.Struct("<4s8xII2x")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s36xQQ")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_IN_ZIP64 = 0xFFFFFFFF
_MAX_COMMENT = 0xFFFF
_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8
_STORED, _DEFLATED = 0, 8
_BEST_DEFLATE_RATIO = 1032
_TORCH_ALIGNMENT = 64
_PIECE = 1 << 20


@dataclass(slots=True)
class Member:
    name: bytes
    flags: int
    method: int
    crc: int
    packed_size: int
    size: int
    header: int
    #: Where whatever follows this member starts.
    limit: int = 0
    is_checked: bool = False

    @property
    def compressed(self) -> bool:
        return self.method != _STORED


class Zip:
    def __init__(self, file: File, start: int, size: int, where: str):
        self.file = file
        self.where = where
        self._start = start
        self._size = size
        self._ahead = min(file.request_cost // 8, _PIECE) + 1024
        self._buffer = (0, b"")
        try:
            self.members = self._directory()
        except struct.error as error:
            raise damaged(where, "its zip directory ends early") from error

    def _read(self, offset: int, count: int) -> bytes:
        if offset < 0 or offset + count > self._size:
            raise damaged(self.where, "its zip directory points outside the archive")
        at, data = self._buffer
        if not at <= offset <= offset + count <= at + len(data):
            length = min(count + self._ahead, self._size - offset)
            at, data = self._buffer = offset, self.file.read(self._start + offset, length)
        return data[offset - at : offset - at + count]

    def _end_record(self) -> int:
        for reach in (self._ahead, _END.size + _MAX_COMMENT):
            first = max(0, self._size - reach)
            if (found := self._read(first, self._size - first).rfind(b"PK\x05\x06")) >= 0:
                return first + found
        raise damaged(self.where, "the end of its zip archive is missing")

    def _directory(self) -> dict[bytes, Member]:
        end = self._end_record()
        _, size, start = _END.unpack(self._read(end, _END.size))
        mark, end64 = _LOCATOR.unpack(self._read(max(0, end - _LOCATOR.size), _LOCATOR.size))
        if mark == b"PK\x06\x07":
            mark, size, start = _END64.unpack(self._read(end64, _END64.size))
            if mark != b"PK\x06\x06":
                raise damaged(self.where, "its zip64 record is missing")
        if size > MAX_DIRECTORY_BYTES:
            raise CheckpointError(
                f"{self.where} claims a zip directory of {size:,} bytes; "
                f"the limit is {MAX_DIRECTORY_BYTES:,}."
            )
        members: dict[bytes, Member] = {}
        limit = start
        for member in sorted(self._entries(self._read(start, size)), key=lambda m: -m.header):
            member.limit, limit = limit, member.header
            if member.header + _LOCAL.size + member.packed_size > member.limit:
                raise damaged(self.where, f"its zip member {_shown(member)} overlaps the next")
            if members.setdefault(member.name, member) is not member:
                raise damaged(self.where, f"it has two zip members named {_shown(member)}")
        return members

    def _entries(self, directory: bytes) -> Iterator[Member]:
        at = 0
        while at < len(directory):
            mark, flags, method, crc, packed, size, named, extra, comment, header = (
                _ENTRY.unpack_from(directory, at)
            )
            if mark != b"PK\x01\x02":
                raise damaged(self.where, "its zip directory is malformed")
            at += _ENTRY.size + named
            size, packed, header = _widened([size, packed, header], directory[at : at + extra])
            yield Member(directory[at - named : at], flags, method, crc, packed, size, header)
            at += extra + comment

    def check(self, member: Member) -> None:
        if member.flags & _ENCRYPTED or member.method not in (_STORED, _DEFLATED):
            raise CheckpointError(
                f"{self.where} was zipped again with encryption or a method other than deflate, "
                "which torch cannot read either. Unpack it, and zip it with `zip -0`."
            )
        if member.size > member.packed_size * (_BEST_DEFLATE_RATIO if member.compressed else 1):
            raise damaged(self.where, f"its zip member {_shown(member)} has an impossible size")

    def offset(self, member: Member) -> int:
        """Where a member's bytes start in the file."""
        start = _as_torch_writes(member)
        if start is None:
            header = self._read(member.header, _LOCAL.size + len(member.name))
            mark, named, extra = _LOCAL.unpack_from(header)
            start = member.header + _LOCAL.size + named + extra
            sound = mark == b"PK\x03\x04" and header[_LOCAL.size :] == member.name
            if not sound or start + member.packed_size > member.limit:
                raise damaged(self.where, f"the header of its zip member {_shown(member)} is wrong")
        return self._start + start

    def expect_crc(self, member: Member, start: int) -> None:
        """Have a stored member, whose bytes lie at `start`, checked as its tensors are read."""
        if member.crc:
            self.file.expect_crc32(start, member.size, member.crc, str(self._differs(member)))

    def expect_crcs(self) -> None:
        """The same for each member that can be found with no further request."""
        for member in reversed(self.members.values()):
            if (start := _as_torch_writes(member)) is not None:
                self.expect_crc(member, self._start + start)

    def contents(self, member: Member) -> bytes:
        """The whole of a member, whose size the caller has limited."""
        self.check(member)
        if member.compressed:
            return b"".join(self.inflated(member))
        data = self._read(self.offset(member) - self._start, member.size)
        self._check_crc(member, zlib.crc32(data))
        return data

    def inflated(self, member: Member) -> Iterator[bytes]:
        """A compressed member in pieces. Its checksum is checked before the last is given."""
        start, inflater = self.offset(member), zlib.decompressobj(-zlib.MAX_WBITS)
        stop, left, crc = start + member.packed_size, member.size, 0
        while left:
            packed = inflater.unconsumed_tail
            if not packed:
                packed = self.file.read(start, min(_PIECE + self.file.request_cost, stop - start))
                start += len(packed)
            try:
                piece = inflater.decompress(packed, min(left, _PIECE))
            except zlib.error as error:
                raise damaged(self.where, f"{_shown(member)} does not inflate") from error
            if not piece and (inflater.eof or not packed):
                raise damaged(self.where, f"{_shown(member)} ends early")
            left, crc = left - len(piece), zlib.crc32(piece, crc)
            if not left:
                self._check_crc(member, crc)
            yield piece

    def _check_crc(self, member: Member, crc: int) -> None:
        # torch writes zero when told not to compute checksums.
        if member.crc not in (0, crc):
            raise self._differs(member)
        member.is_checked = True

    def _differs(self, member: Member) -> CheckpointError:
        return damaged(self.where, f"the checksum of {_shown(member)} is wrong")


def _shown(member: Member) -> str:
    return repr(member.name[:200].decode(errors="replace"))


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """Replace the numbers that did not fit in 32 bits by those in the zip64 extra field."""
    at = 0
    while _IN_ZIP64 in numbers and at < len(extra):
        tag, length = struct.unpack_from("<HH", extra, at)
        if tag == 1:
            wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", extra, at + 4))
            return [next(wide) if number == _IN_ZIP64 else number for number in numbers]
        at += 4 + length
    return numbers


def _as_torch_writes(member: Member) -> int | None:
    """Where a member's bytes start, if the directory alone proves it, which saves a request.

    torch pads each header so that the bytes are aligned, and puts a descriptor after them. The
    answer counts only if working forwards from the header and back from the next member agree.
    """
    if member.compressed or not member.flags & _HAS_DESCRIPTOR:
        return None
    wide = 16 * (member.size >= _IN_ZIP64) + 8 * (member.header >= _IN_ZIP64)
    unpadded = member.header + _LOCAL.size + len(member.name) + 4 + (4 + wide if wide else 0)
    forwards = unpadded + -unpadded % _TORCH_ALIGNMENT
    backwards = member.limit - (24 if wide else 16) - member.packed_size
    return forwards if forwards == backwards else None
