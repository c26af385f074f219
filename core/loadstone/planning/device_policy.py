"""The policies of ``device_map=``, which fill devices with a model's blocks in their order."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from loadstone.base.device_map import CPU, DISK, accelerators_among


@dataclass
class BlockSize:
    """A block's bytes, by what becomes of them if it is offloaded."""

    #: Vectors and buffers, which stay on the main device.
    resident: int = 0
    #: What is fetched ahead of the block.
    fetched: int = 0
    #: Embeddings and experts, of which only the rows in use are read.
    sparse: int = 0

    @property
    def total(self) -> int:
        return self.resident + self.fetched + self.sparse


def fill_devices(policy: str, sizes: Sequence[BlockSize], limits: Mapping[str, int]) -> list[str]:
    """The place of each block. `limits` has the main device first, and the CPU last if at all."""
    devices = accelerators_among(limits) or [CPU]
    computing = {device: limits.get(device, 0) for device in devices}
    if DISK not in _fill(sizes, computing):
        return _fill(
            sizes, computing if policy == "sequential" else _balance(policy, sizes, computing)
        )
    reserved: dict[str, int] = {}
    while True:
        places = _fill(sizes, {at: limit - reserved.get(at, 0) for at, limit in limits.items()})
        needed = _reserve(sizes, places, devices)
        if all(count <= reserved.get(at, 0) for at, count in needed.items()):
            return places
        reserved |= {at: max(count, reserved.get(at, 0)) for at, count in needed.items()}


def _fill(sizes: Sequence[BlockSize], limits: Mapping[str, int]) -> list[str]:
    rooms, places = list(limits.items()), []
    for size in sizes:
        while rooms and size.total > rooms[0][1]:
            del rooms[0]
        if rooms:
            rooms[0] = rooms[0][0], rooms[0][1] - size.total
        places.append(rooms[0][0] if rooms else DISK)
    return places


def _reserve(
    sizes: Sequence[BlockSize], places: Sequence[str], devices: Sequence[str]
) -> dict[str, int]:
    """What offloading takes: room for two blocks on each step of their way, and what stays."""
    offloaded = [size for size, at in zip(sizes, places, strict=True) if at not in devices]
    buffers = 2 * max((size.fetched for size in offloaded), default=0)
    on_main = buffers + sum(size.resident for size in offloaded)
    return {CPU: buffers if DISK in places else 0, devices[0]: on_main}


def _balance(
    policy: str, sizes: Sequence[BlockSize], limits: Mapping[str, int]
) -> Mapping[str, int]:
    """The lowest even limits that the model still fits."""

    def lowest(with_cap: Callable[[int], Mapping[str, int]]) -> Mapping[str, int]:
        caps = range(sum(size.total for size in sizes) + 1)
        fits = bisect.bisect_left(caps, True, key=lambda c: DISK not in _fill(sizes, with_cap(c)))
        return with_cap(fits)

    if policy == "balanced_low_0":
        first = next(iter(limits))
        limits = lowest(lambda cap: {**limits, first: min(cap, limits[first])})
    return lowest(lambda cap: {device: min(cap, limit) for device, limit in limits.items()})
