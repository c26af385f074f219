"""``device_map=``: the place of each parameter, which is a device, the CPU's memory or the disk."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from loadstone.base.device_map import CPU, DISK, accelerators_among
from loadstone.base.errors import OptionError, ResourceError, did_you_mean, join_names
from loadstone.base.launchers import launch_info
from loadstone.base.units import format_bytes
from loadstone.devices.backend import Backend
from loadstone.model.blocks import find_blocks
from loadstone.planning.device_policy import BlockSize, fill_devices
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job, Place, place_name
from loadstone.planning.memory import available_memory

# The rest of a device's free memory is left for activations and the KV cache.
_USABLE = 0.9


@dataclass(frozen=True)
class Placement:
    """`places` has every name of every parameter and buffer, and is empty without a device map."""

    places: Mapping[str, Place] = field(default_factory=dict)
    device_map: Mapping[str, str] | None = None


def place_parameters(inputs: LoadInputs, unplaced: Callable[[], Sequence[Job]]) -> Placement:
    """`unplaced` gives the jobs as they would be on the main device, for their sizes."""
    request, main = inputs.request, inputs.backend
    if request.device_map is None or _is_for_one_device(inputs):
        return Placement()
    blocks, jobs = find_blocks(inputs.model), unplaced()
    backends = {CPU: main, DISK: main, place_name(main): main}

    @functools.cache
    def resolve(place: str) -> str:
        if place in (CPU, DISK):
            return place
        asked = f"{main.name}:{place}" if place.isdecimal() else place
        one = dataclasses.replace(request.without_device_map(), device=asked)
        backend = inputs.plugins.select_device(one)
        backends.setdefault(place_name(backend), backend)
        return place_name(backend)

    if isinstance(request.device_map, Mapping):
        _check_keys(request.device_map, inputs.model, blocks)
        given = {name: resolve(str(place)) for name, place in request.device_map.items()}
        chosen = _follow_map(given, blocks, jobs)
    else:
        limits = _limits(inputs, resolve, backends)
        chosen = _follow_policy(str(request.device_map), limits, blocks, jobs)
    for job in jobs:  # A tied weight is held once, where its first module is.
        chosen |= dict.fromkeys(job.param.tied, chosen[job.param.name])
    chosen = {name: chosen[name] for name in blocks if name in chosen}
    places = {name: Place(at, backends[at], blocks[name]) for name, at in chosen.items()}
    return Placement(places, _shorten(chosen))


def _is_for_one_device(inputs: LoadInputs) -> bool:
    """Scripts pass "auto" whatever else they ask for, and it then means the rank's own device."""
    request = inputs.request
    if not (request.strategies or request.train or inputs.backend.offloads):
        return False
    if request.device_map == "auto" and request.max_memory is None:
        return True
    other = (
        "strategy=" if request.strategies else "train=" if request.train else inputs.backend.name
    )
    raise OptionError(f"device_map and max_memory cannot be combined with {other}. Leave them out.")


def _limits(
    inputs: LoadInputs, resolve: Callable[[str], str], backends: Mapping[str, Backend]
) -> dict[str, int]:
    """The bytes that each place may take, in the order in which they are filled."""
    request, main = inputs.request, inputs.backend
    first = place_name(main)
    if request.max_memory is not None:
        given = {place: int(size) for place, size in request.max_memory.items()}
        order = [*accelerators_among(given), *(at for at in (CPU, DISK) if at in given)]
        limits = {resolve(place): given[place] for place in order}
        if next(iter(accelerators_among(limits)), CPU) != first:
            raise OptionError(f"max_memory must name {first}, which device= asks for, first.")
        return limits
    launch, limits = launch_info(), {}
    if first != CPU:
        is_pinned = launch.world_size > 1 or str(request.device)[-1].isdecimal()
        count = (
            1 if is_pinned else inputs.plugins._count_devices(main, request.without_device_map())
        )
        for name in (first, *(resolve(str(index)) for index in range(count) if count > 1)):
            free = backends[name].free_memory()
            limits[name] = sys.maxsize if free is None else int(_USABLE * free)
    free = available_memory()[0] // (launch.local_size or 1)
    return limits | {CPU: int(_USABLE * free) - request.staging_bytes}


def _follow_policy(
    policy: str, limits: Mapping[str, int], blocks: Mapping[str, str], jobs: Sequence[Job]
) -> dict[str, str]:
    sizes = {block: BlockSize() for block in blocks.values()}
    for job in jobs:
        if job.param.name in blocks:
            size, count = sizes[blocks[job.param.name]], job.entry.memory_bytes
            size.resident += count * (not job.can_be_offloaded)
            size.sparse += count * (job.can_be_offloaded and job.is_sparse)
            size.fetched += count * (job.can_be_offloaded and not job.is_sparse)
    in_memory = {place: limit for place, limit in limits.items() if place != DISK}
    places = dict(zip(sizes, fill_devices(policy, list(sizes.values()), in_memory), strict=True))
    on_disk = sum(sizes[block].total for block, place in places.items() if place == DISK)
    if on_disk > limits.get(DISK, on_disk):
        raise ResourceError(
            f"{format_bytes(on_disk)} of the model is left for the disk, which max_memory limits "
            f"to {format_bytes(limits[DISK])}."
        )
    first = next(iter(places.values()), CPU)
    return {job.param.name: first for job in jobs} | {n: places[b] for n, b in blocks.items()}


def _prefixes(name: str) -> list[str]:
    """A name, and then those of the modules around it, up to the model's empty one."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def _follow_map(
    given: Mapping[str, str], blocks: Mapping[str, str], jobs: Sequence[Job]
) -> dict[str, str]:
    chosen = {}
    for name in (*blocks, *(job.param.name for job in jobs)):
        if (key := next((each for each in _prefixes(name) if each in given), None)) is not None:
            chosen[name] = given[key]
    for job in jobs:
        if found := [chosen[name] for name in (job.param.name, *job.param.tied) if name in chosen]:
            chosen[job.param.name] = found[0]
    if absent := [job.param.name for job in jobs if job.param.name not in chosen]:
        raise OptionError(
            f"device_map gives no place for {join_names(absent)}. The key '' covers all the rest."
        )
    return chosen


def _check_keys(keys: Iterable[str], model: nn.Module, blocks: Mapping[str, str]) -> None:
    known = {*dict(model.named_modules(remove_duplicate=False)), *blocks}
    for name in keys:
        if name not in known:
            raise OptionError(
                f"device_map has {name!r}, which is no module of {type(model).__name__}."
                + did_you_mean(name, known)
            )


def _shorten(chosen: Mapping[str, str]) -> dict[str, str]:
    """The same map, by the outermost modules that have only one place."""
    inside: dict[str, set[str]] = {}
    for name, place in chosen.items():
        for prefix in _prefixes(name):
            inside.setdefault(prefix, set()).add(place)
    return {
        next(each for each in reversed(_prefixes(name)) if len(inside[each]) == 1): place
        for name, place in chosen.items()
    }
