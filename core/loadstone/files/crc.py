"""Checking a file's CRC-32s in the pass that reads it.

The CRCs of adjacent ranges combine into the CRC of their union. So each thread computes the CRC of
the bytes that it has just read, in any order and at any offsets.
"""

from __future__ import annotations

import bisect
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from zlib_ng.zlib_ng import crc32, crc32_combine

from loadstone.base.errors import CheckpointError

#: A start, a stop, and the CRC-32 of the bytes between them.
PartialCrc = tuple[int, int, int]
#: Reads the bytes from a start to a stop, and returns their CRC-32.
ReadCrc = Callable[[int, int], int]

_START = operator.attrgetter("start")


@dataclass(eq=False, slots=True)
class CrcRange:
    """A range of a file whose CRC-32 is known. `matches` is None until it has been checked."""

    start: int
    stop: int
    crc: int
    error_message: str
    partial_crcs: list[PartialCrc] = field(default_factory=list)
    #: The bytes that were read of this range. A byte that was read twice counts twice.
    read_bytes: int = 0
    matches: bool | None = None

    def check(self, read_crc: ReadCrc) -> None:
        """Set `matches`, reading whatever the partial CRCs do not cover."""
        if self.matches is not None:
            return
        crc, position = 0, self.start
        for start, stop, partial in sorted(self.partial_crcs, key=lambda p: (p[0], -p[1])):
            if start > position:
                crc = crc32_combine(crc, read_crc(position, start), start - position)
            if start >= position:
                crc, position = crc32_combine(crc, partial, stop - start), stop
        if position < self.stop:
            crc = crc32_combine(crc, read_crc(position, self.stop), self.stop - position)
        self.matches, self.partial_crcs = crc == self.crc, []


class CrcChecker:
    """Compares what is read of one file's tensors with the file's known CRC-32s."""

    def __init__(self) -> None:
        #: The ranges are sorted and do not overlap.
        self.ranges: list[CrcRange] = []
        self.read_bytes = 0
        #: Whether reading a damaged range raises. `verify` turns it off to report all damage.
        self.strict = True
        self._lock = threading.Lock()

    def expect(self, new: CrcRange) -> None:
        """Add a range, unless it is empty or overlaps one that is already known."""
        with self._lock:
            index = bisect.bisect_left(self.ranges, new.start, key=_START)
            neighbours = self.ranges[max(index - 1, 0) : index + 1]
            overlaps = any(each.start < new.stop and new.start < each.stop for each in neighbours)
            if new.start < new.stop and not overlaps:
                self.ranges.insert(index, new)

    def update(self, reads: Sequence[tuple[int, memoryview]], read_crc: ReadCrc) -> None:
        """Record the data read at some offsets, and check each range that is now fully read."""
        count = sum(len(data) for _, data in reads)
        if len(reads) == 1:
            offset, data = reads[0]
            for crc_range in self._overlapping(offset, offset + count):
                start, stop = max(offset, crc_range.start), min(offset + count, crc_range.stop)
                if crc_range.matches is None:
                    crc = crc32(data[start - offset : stop - offset])
                    crc_range.partial_crcs.append((start, stop, crc))
                self._advance(crc_range, stop - start, read_crc)
        elif count:
            # A partial CRC for each row would be too many to keep, so these bytes are read again.
            low, high = min(at for at, _ in reads), max(at + len(data) for at, data in reads)
            for crc_range in self._overlapping(low, high):
                overlap = min(high, crc_range.stop) - max(low, crc_range.start)
                self._advance(crc_range, -(-overlap * count // (high - low)), read_crc)
        with self._lock:
            self.read_bytes += count

    def _advance(self, crc_range: CrcRange, count: int, read_crc: ReadCrc) -> None:
        with self._lock:
            crc_range.read_bytes += count
            # Only the read that completes the range checks it.
            completes = 0 <= crc_range.read_bytes - (crc_range.stop - crc_range.start) < count
        if completes:
            crc_range.check(read_crc)
        if crc_range.matches is False and self.strict:
            raise CheckpointError(crc_range.error_message)

    def _overlapping(self, start: int, stop: int) -> list[CrcRange]:
        with self._lock:
            first = max(bisect.bisect_right(self.ranges, start, key=_START) - 1, 0)
            last = bisect.bisect_left(self.ranges, stop, key=_START)
            return [each for each in self.ranges[first:last] if each.stop > start]
