"""Counting the bytes that are in use while a step is simulated."""

from __future__ import annotations

from collections import Counter

# glibc maps larger blocks one by one, and gives them back when they are freed.
_HEAP_BLOCK_BYTES = 32 << 20
# These two are fitted to the resident memory that benchmarks/training_memory.py measures.
_LIBRARY_BYTES = 80 << 20
_FRAGMENTED = 0.22


class Ledger:
    """The bytes in use of each kind, the most that each has been, and the most of all together."""

    def __init__(self) -> None:
        self.live: Counter[str] = Counter()
        self.largest: Counter[str] = Counter()
        self.total = self.peak = 0
        self._from_heap = 0

    def cpu_overhead(self) -> int:
        """What a process holds beyond its tensors: torch's code, and the holes in malloc's heap.

        Ask after the forward pass, whose temporaries leave holes between the tensors that it saves.
        """
        return _LIBRARY_BYTES + int(_FRAGMENTED * self._from_heap)

    def allocate(self, kind: str, nbytes: int) -> Allocation:
        self.add(kind, nbytes)
        self._from_heap += nbytes if nbytes < _HEAP_BLOCK_BYTES else 0
        return Allocation(self, kind, nbytes)

    def add(self, kind: str, nbytes: int) -> None:
        self.live[kind] += nbytes
        self.total += nbytes
        self.largest[kind] = max(self.largest[kind], self.live[kind])
        self.peak = max(self.peak, self.total)


class Allocation:
    """Bytes that count until nothing refers to this."""

    __slots__ = ("_kind", "_ledger", "_nbytes")

    def __init__(self, ledger: Ledger, kind: str, nbytes: int):
        self._ledger, self._kind, self._nbytes = ledger, kind, nbytes

    def __del__(self) -> None:
        self._ledger.add(self._kind, -self._nbytes)
