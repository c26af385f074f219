"""Which of a kind's devices a rank takes when ``device=`` gives no index."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from loadstone.base.errors import OptionError
from loadstone.base.launchers import launch_info
from loadstone.devices.backend import DeviceKind

if TYPE_CHECKING:
    import torch

# This lasts as long as each process group does, since later loads use the same group.
_GROUP_DEVICES: weakref.WeakKeyDictionary[Any, torch.device] = weakref.WeakKeyDictionary()


def note_group_device(group: Any, device: torch.device) -> None:
    """Record the device that a process group was started for, so that later loads take it."""
    _GROUP_DEVICES[group] = device


def selected_index(kind: DeviceKind) -> int | None:
    """The device that this process has chosen. A current index of 0 is torch's own default."""
    import torch
    import torch.distributed as dist

    if current := kind.current():
        return current
    # A default device that was given no index reports the current one.
    default = torch.get_default_device()
    devices: list[torch.device | None] = [default if default.index else None]
    if dist.is_available() and (group := dist.group.WORLD) is not None:
        devices += [group.bound_device_id, _GROUP_DEVICES.get(group)]
    matching = (each for each in devices if each and each.type in (kind.name, *kind.aliases))
    return next((each.index for each in matching if each.index is not None), None)


def check_one_for_each_rank(kind: DeviceKind, count: int, local_rank: int) -> None:
    """Refuse on every rank if a machine has too few devices, so that none is left waiting."""
    ranks = max(launch_info().local_size or 0, local_rank + 1)
    if ranks > count and not (count == 1 and _may_be_exclusive(kind)):
        devices = "devices" if count > 1 else "device"
        raise OptionError(
            f"This machine runs at least {ranks} ranks, and has {count} visible {kind.name} "
            f"{devices}{visibility_note(kind)}. Launch at most {count} here, or "
            f"make ranks share a device by giving each an index, as in device='{kind.name}:0'."
        )


def visibility_note(kind: DeviceKind) -> str:
    value = os.environ.get(kind.visibility) if kind.visibility else None
    return "" if value is None else f" with {kind.visibility}={value!r}"


def _may_be_exclusive(kind: DeviceKind) -> bool:
    """Whether each rank may see a device of its own, as with Slurm's ``--gpus-per-task=1``."""
    if kind.visibility is None:
        return True
    if (value := os.environ.get(kind.visibility)) is None:
        return False
    # A value that this rank inherited from its launcher is the same on the other ranks.
    parent = _parent_environment()
    return (
        launch_info(parent).launcher == launch_info().launcher
        or parent.get(kind.visibility) != value
    )


def _parent_environment() -> Mapping[str, str]:
    import psutil

    try:
        return psutil.Process(os.getppid()).environ()
    except psutil.Error:  # Slurm's daemon belongs to another user.
        return {}
