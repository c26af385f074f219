"""Checking a file's CRC-32s in the pass that reads it.

The CRCs of adjacent pieces combine into that of the whole, so each thread takes the CRC of what it
has just read, in any order and at any offsets.
"""

from __future__ import annotations

import bisect
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from zlib_ng.zlib_ng import crc32, crc32_combine

from loadstone.base.errors import CheckpointError

#: A start, a stop, and the CRC-32 of the bytes between them.
Piece = tuple[int, int, int]
#: Reads from a start to a stop, and gives the CRC-32.
CrcOf = Callable[[int, int], int]

_START = operator.attrgetter("start")


@dataclass(eq=False, slots=True)
class CrcRange:
    """Bytes of a file whose CRC-32 is known."""

    start: int
    stop: int
    crc: int
    #: The message for when they differ.
    complaint: str
    pieces: list[Piece] = field(default_factory=list)
    #: How much was read here, with repeats.
    read_bytes: int = 0
    matches: bool | None = None

    def conclude(self, crc_of: CrcOf) -> None:
        """Compare, reading again whatever the pieces leave out."""
        if self.matches is not None:
            return
        crc = 0
        for start, stop, part in self._chain():
            crc = crc32_combine(crc, crc_of(start, stop) if part is None else part, stop - start)
        self.matches, self.pieces = crc == self.crc, []

    def _chain(self) -> Iterator[tuple[int, int, int | None]]:
        at = self.start
        for start, stop, crc in sorted(self.pieces, key=lambda piece: (piece[0], -piece[1])):
            if start > at:
                yield at, start, None
            if start >= at:
                yield start, stop, crc
                at = stop
        if at < self.stop:
            yield at, self.stop, None


class Tally:
    """What has been read of one file's tensors, and how that compares with its CRC-32s."""

    def __init__(self) -> None:
        #: In order, and with no overlap.
        self.stretches: list[CrcRange] = []
        self.read_bytes = 0
        #: Whether reading a damaged stretch is an error. A report of all damage turns it off.
        self.strict = True
        self._lock = threading.Lock()

    def expect(self, start: int, stop: int, crc: int, complaint: str) -> None:
        with self._lock:
            at = bisect.bisect_left(self.stretches, start, key=_START)
            near = self.stretches[max(at - 1, 0) : at + 1]
            if start < stop and not any(each.start < stop and start < each.stop for each in near):
                self.stretches.insert(at, CrcRange(start, stop, crc, complaint))

    def add(self, ranges: Sequence[tuple[int, memoryview]], crc_of: CrcOf) -> None:
        """Count what has been read, and check each stretch once that much has been read of it."""
        if len(ranges) == 1:
            offset, data = ranges[0]
            for stretch in self._within(offset, offset + len(data)):
                start, stop = max(offset, stretch.start), min(offset + len(data), stretch.stop)
                if stretch.matches is None:
                    stretch.pieces.append(
                        (start, stop, crc32(data[start - offset : stop - offset]))
                    )
                self._count(stretch, stop - start, crc_of)
        count = sum(len(data) for _, data in ranges)
        if len(ranges) > 1 and count:
            # A run for each row would be too many pieces to keep, so these are read again.
            low, high = min(at for at, _ in ranges), max(at + len(data) for at, data in ranges)
            for stretch in self._within(low, high):
                overlap = min(high, stretch.stop) - max(low, stretch.start)
                self._count(stretch, -(-overlap * count // (high - low)), crc_of)
        with self._lock:
            self.read_bytes += count

    def _count(self, stretch: CrcRange, count: int, crc_of: CrcOf) -> None:
        with self._lock:
            stretch.read_bytes += count
            is_due = 0 <= stretch.read_bytes - (stretch.stop - stretch.start) < count
        if is_due:
            stretch.conclude(crc_of)
        if stretch.matches is False and self.strict:
            raise CheckpointError(stretch.complaint)

    def _within(self, start: int, stop: int) -> list[CrcRange]:
        with self._lock:
            first = max(bisect.bisect_right(self.stretches, start, key=_START) - 1, 0)
            last = bisect.bisect_left(self.stretches, stop, key=_START)
            return [each for each in self.stretches[first:last] if each.stop > start]
