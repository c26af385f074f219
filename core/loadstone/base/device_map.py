"""The options ``device_map=`` and ``max_memory=``, in one form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from loadstone.base.checks import expect
from loadstone.base.units import parse_bytes

CPU, DISK = "cpu", "disk"
POLICIES = ("auto", "balanced", "balanced_low_0", "sequential")


def _place(option: str, value: object) -> str:
    is_device = type(value) in (str, int) or type(value).__name__ == "device"
    expect(option, value, is_device, "made of devices, such as 0, 'cuda:1', 'cpu' or 'disk'")
    return str(value)


def parse_device_map(value: object) -> tuple[str | None, str | dict[str, str] | None]:
    """The one device that takes the whole model, or else the policy or the map."""
    if value is None or (isinstance(value, str) and value in POLICIES):
        return None, value
    given = value if isinstance(value, Mapping) else {"": value}
    valid = bool(given) and all(isinstance(name, str) for name in given)
    expect("device_map", value, valid, "a policy, a device, or a dict from modules to devices")
    places = {name: _place("device_map", each) for name, each in given.items()}
    first, *others = set(places.values())
    return (None, places) if others or first == DISK else (first, None)


def parse_max_memory(value: object) -> dict[str, int] | None:
    if value is None:
        return None
    valid = isinstance(value, Mapping) and bool(value)
    expect("max_memory", value, valid, "a dict such as {0: '20GiB', 'cpu': '60GiB'}")
    assert isinstance(value, Mapping)
    return {
        _place("max_memory", place): parse_bytes("max_memory", size, minimum=0)
        for place, size in value.items()
    }


def accelerators_among(places: Iterable[str]) -> list[str]:
    return [place for place in dict.fromkeys(places) if place not in (CPU, DISK)]
