"""Refusing a load that cannot fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import psutil

from loadstone.base.device_map import CPU, DISK
from loadstone.base.errors import ResourceError
from loadstone.base.launchers import launch_info
from loadstone.base.units import format_bytes
from loadstone.devices.backend import Backend
from loadstone.planning.plan import Plan

# The limit, the usage, and the prefix of the statistics, by the type of the cgroup mount.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def check_memory(plan: Plan, backend: Backend, held: int = 0, offloaded: int = 0) -> None:
    """Of the weights, `held` bytes have memory already, and `offloaded` ones stay on the CPU."""
    owned = plan.weight_bytes - plan.mapped_bytes - held
    copied = owned + sum(entry.read_bytes for entry in plan.entries if not entry.mapped)
    on_host = min(plan.staging_bytes, 2 * copied) + plan.unsplit_bytes
    if backend.device.type == "cpu":
        on_host += owned
    else:
        on_host, owned = on_host + offloaded, owned - offloaded
    free = backend.free_memory()
    if free is not None and owned > free:
        raise _refusal(plan, f"{format_bytes(owned)} on {plan.device}", free, "")

    _check_host(plan, on_host)


def check_placed_memory(plan: Plan, backends: Mapping[str, Backend]) -> None:
    """`check_memory` for a device map. `backends` has each accelerator by its place's name."""
    sizes = plan.device_bytes
    for place, backend in backends.items():
        needed = sizes.get(place, 0) + plan.prefetch_bytes * (place == plan.device)
        if (free := backend.free_memory()) is not None and needed > free:
            raise _refusal(plan, f"{format_bytes(needed)} on {place}", free, "")
    staging = min(plan.staging_bytes, 2 * (plan.read_bytes + plan.weight_bytes))
    passing = max(staging + plan.unsplit_bytes, plan.prefetch_bytes * (DISK in sizes))
    _check_host(plan, sizes.get(CPU, 0) - plan.mapped_bytes + passing)


def _check_host(plan: Plan, on_host: int) -> None:
    available, limit = available_memory()
    if on_host > available:
        raise _refusal(plan, format_bytes(on_host), available, limit)
    ranks = launch_info().local_size or 1
    if ranks * on_host > available:
        # Ranks check at different moments, so what the others took already is theirs to count.
        available += min(_held_by_siblings(), (ranks - 1) * on_host)
        if ranks * on_host > available:
            need = f"{format_bytes(ranks * on_host)} for the {ranks} ranks on this machine"
            raise _refusal(plan, need, available, limit)


def check_calibration_memory(plan: Plan, backend: Backend) -> None:
    on_host = backend.device.type == "cpu"
    free, limit = available_memory() if on_host else (backend.free_memory(), "")
    if free is not None and plan.calibration_bytes > free:
        raise ResourceError(
            f"Calibrating {plan.source} needs {format_bytes(plan.calibration_bytes)} on "
            f"{backend.device}, and {format_bytes(free)} is available{limit}. Give data instead of "
            "'self', which holds a rounded copy of the model, or fewer calibration_tokens, or pass "
            "check_memory=False to try anyway."
        )


def _refusal(plan: Plan, need: str, available: int, limit: str) -> ResourceError:
    mapping = (
        f" mmap=True would map {format_bytes(plan.mappable_bytes)} of that from the files instead, "
        "which is safe while nothing rewrites them."
    )
    return ResourceError(
        f"Loading {plan.source} needs {need}, and {format_bytes(available)} of memory is "
        f"available{limit}.{mapping if plan.mappable_bytes else ''} Use quantize= or a smaller "
        "dtype=, offload with device_map='auto', or pass check_memory=False to try anyway."
    )


def _held_by_siblings() -> int:
    """The private memory of the launcher's other children, beyond what this process has."""
    me = psutil.Process()

    def private(process: psutil.Process) -> int:
        try:
            info = process.memory_info()
        except psutil.Error:
            return 0
        return int(info.rss - getattr(info, "shared", 0))

    parent, baseline = me.parent(), private(me)
    siblings = [] if parent is None else [p for p in parent.children() if p.pid != me.pid]
    return sum(max(0, private(sibling) - baseline) for sibling in siblings)


def available_memory(proc: Path = Path("/proc/self")) -> tuple[int, str]:
    """The bytes that can still be taken, counting page cache as free, and what limits them."""
    rooms = [(int(psutil.virtual_memory().available), "")]
    for folder, (limit_file, usage_file, prefix) in _cgroups(proc):
        try:
            limit = int((folder / limit_file).read_text())
            usage = int((folder / usage_file).read_text())
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # No controller at this level, or its limit is "max".
            continue
        cache = sum(int(stats.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
        reason = f" under this container's limit of {format_bytes(limit)}"
        rooms.append((max(0, limit - usage + cache), reason))
    return min(rooms)


def _cgroups(proc: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's memory cgroup and each one above it."""
    try:
        groups = [line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (proc / "mountinfo").read_text().splitlines()]
    except OSError:
        return
    for mount in mounts:
        root, point, kind = mount[3], Path(mount[4]), mount[mount.index("-") + 1]
        controller = "memory" if kind == "cgroup" else ""
        if kind not in _CGROUP_FILES or controller not in ("", *mount[-1].split(",")):
            continue
        for _, controllers, group in groups:
            if controller in controllers.split(","):
                path = PurePosixPath(group)
                inner = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
                for level in (inner, *inner.parents):
                    yield point / level, _CGROUP_FILES[kind]
