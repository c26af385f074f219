"""A zip archive within a byte range of a file, read with few requests.

`zipfile` parses the directory. The members are read here, because `zipfile` does not say where
their bytes are, needs a request for each, and rejects those that torch saved without a checksum.
"""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from loadstone import CheckpointError, File
from loadstone.builtin.torchfiles.records import MAX_TENSORS, check_limit, damaged
from loadstone.builtin.torchfiles.stream import RangeStream

MAX_DIRECTORY_BYTES = 100_000_000

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP64_THRESHOLD = 0xFFFFFFFF
_ENCRYPTED, _HAS_DESCRIPTOR, _UTF8_NAME = 0x1, 0x8, 0x800
_BEST_DEFLATE_RATIO = 1032
_TORCH_ALIGNMENT = 64
_CHUNK_BYTES = 1 << 20


@dataclass(slots=True)
class Member:
    info: zipfile.ZipInfo
    #: The offset of the next member's header, or of the directory.
    end: int
    is_verified: bool = False

    def __str__(self) -> str:
        return repr(self.info.orig_filename[:200])

    @property
    def is_compressed(self) -> bool:
        return self.info.compress_type != zipfile.ZIP_STORED

    @property
    def raw_name(self) -> bytes:
        encoding = "utf-8" if self.info.flag_bits & _UTF8_NAME else "cp437"
        return self.info.orig_filename.encode(encoding)

    def infer_offset(self) -> int | None:
        """Where the bytes start in the archive, if the directory proves it. That saves a request.

        torch pads each header so that the bytes are aligned, and puts a descriptor after them. The
        answer counts only if working forwards from the header and back from the next member agree.
        """
        info = self.info
        if self.is_compressed or not info.flag_bits & _HAS_DESCRIPTOR:
            return None
        zip64 = 16 if info.file_size >= _ZIP64_THRESHOLD else 0
        zip64 += 8 if info.header_offset >= _ZIP64_THRESHOLD else 0
        extra, descriptor = (8 + zip64, 24) if zip64 else (4, 16)
        unpadded = info.header_offset + _LOCAL_HEADER.size + len(self.raw_name) + extra
        forwards = unpadded + -unpadded % _TORCH_ALIGNMENT
        return forwards if forwards == self.end - descriptor - info.compress_size else None


class ZipReader:
    def __init__(self, file: File, start: int, size: int, where: str):
        self.file = file
        self._where = where
        self._start = start
        self._size = size
        self._read_ahead = min(file.request_cost // 8, _CHUNK_BYTES) + 1024
        # zipfile works backwards from the end in several small reads. One request serves them all.
        tail = max(0, size - self._read_ahead)
        self._buffer = tail, file.read(start + tail, size - tail)
        self.members = self._list_members()

    def _read(self, offset: int, count: int) -> bytes:
        at, data = self._buffer
        if not at <= offset <= offset + count <= at + len(data):
            length = min(count + self._read_ahead, self._size - offset)
            at, data = self._buffer = offset, self.file.read(self._start + offset, length)
        return data[offset - at : offset - at + count]

    def _read_directory(self, offset: int, count: int) -> bytes:
        """zipfile asks for the directory in one read, so this refuses a huge one unread."""
        if count > MAX_DIRECTORY_BYTES:
            raise CheckpointError(
                f"{self._where} claims a zip directory of {count:,} bytes; "
                f"the limit is {MAX_DIRECTORY_BYTES:,}."
            )
        data = self._read(offset, count)
        # Each storage is a member. They are counted before parsing, which is slow for so many.
        check_limit(self._where, data.count(b"PK\x01\x02"), MAX_TENSORS, "zip members")
        return data

    def _list_members(self) -> dict[str, Member]:
        try:
            with zipfile.ZipFile(RangeStream(self._read_directory, self._size)) as archive:
                infos, end = archive.infolist(), archive.start_dir
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
            raise damaged(self._where, "its zip directory is missing or malformed") from error
        members: dict[str, Member] = {}
        for info in sorted(infos, key=lambda info: -info.header_offset):
            member = Member(info, end)
            if info.header_offset + _LOCAL_HEADER.size + info.compress_size > end:
                raise damaged(self._where, f"its zip member {member} overlaps the next")
            if members.setdefault(info.orig_filename, member) is not member:
                raise damaged(self._where, f"it has two zip members named {member}")
            end = info.header_offset
        # If bytes were inserted or lost, zipfile takes them for a prefix and shifts every offset.
        if end != 0:
            raise damaged(self._where, "its zip directory does not match its length")
        return members

    def check_readable(self, member: Member) -> None:
        info, methods = member.info, (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if info.flag_bits & _ENCRYPTED or info.compress_type not in methods:
            raise CheckpointError(
                f"{self._where} was zipped again with encryption or a method other than deflate, "
                "which torch cannot read either. Unpack it, and zip it with `zip -0`."
            )
        ratio = _BEST_DEFLATE_RATIO if member.is_compressed else 1
        if info.file_size > info.compress_size * ratio:
            raise damaged(self._where, f"its zip member {member} has an impossible size")

    def find_offset(self, member: Member) -> int:
        """Where a member's bytes start in the file."""
        start, info = member.infer_offset(), member.info
        if start is None:
            header = self._read(info.header_offset, _LOCAL_HEADER.size + len(member.raw_name))
            magic, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
            start = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
            is_valid = magic == b"PK\x03\x04" and header[_LOCAL_HEADER.size :] == member.raw_name
            if not is_valid or start + info.compress_size > member.end:
                raise damaged(self._where, f"the header of its zip member {member} is wrong")
        return self._start + start

    def expect_crc(self, member: Member, start: int) -> None:
        """Have a stored member, whose bytes are at `start`, checked as its tensors are read."""
        if member.info.CRC:
            message = str(self._crc_error(member))
            self.file.expect_crc32(start, member.info.file_size, member.info.CRC, message)

    def expect_crcs(self) -> None:
        """Call `expect_crc` for each member that can be found with no further request."""
        for member in reversed(self.members.values()):
            if (start := member.infer_offset()) is not None:
                self.expect_crc(member, self._start + start)

    def read(self, member: Member) -> bytes:
        """The whole of a member, whose size the caller has limited."""
        self.check_readable(member)
        if member.is_compressed:
            return b"".join(self.inflate(member))
        data = self._read(self.find_offset(member) - self._start, member.info.file_size)
        self._check_crc(member, zlib.crc32(data))
        return data

    def inflate(self, member: Member) -> Iterator[bytes]:
        """Yield a compressed member in chunks. The checksum is verified before the last one."""
        start, inflater = self.find_offset(member), zlib.decompressobj(-zlib.MAX_WBITS)
        stop, left, crc = start + member.info.compress_size, member.info.file_size, 0
        while left:
            data = inflater.unconsumed_tail
            if not data:
                count = min(_CHUNK_BYTES + self.file.request_cost, stop - start)
                data = self.file.read(start, count)
                start += count
            try:
                chunk = inflater.decompress(data, min(left, _CHUNK_BYTES))
            except zlib.error as error:
                raise damaged(self._where, f"{member} does not inflate") from error
            if not chunk and (inflater.eof or not data):
                raise damaged(self._where, f"{member} ends early")
            left, crc = left - len(chunk), zlib.crc32(chunk, crc)
            if not left:
                self._check_crc(member, crc)
            yield chunk

    def _check_crc(self, member: Member, crc: int) -> None:
        # torch writes zero when told not to compute checksums.
        if member.info.CRC not in (0, crc):
            raise self._crc_error(member)
        member.is_verified = True

    def _crc_error(self, member: Member) -> CheckpointError:
        return damaged(self._where, f"the checksum of {member} is wrong")
