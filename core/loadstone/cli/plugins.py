"""``loadstone plugins``"""

import dataclasses

from loadstone.base.display import table
from loadstone.cli.options import Json
from loadstone.cli.output import show, show_json
from loadstone.plugins.device_listing import BackendStatus
from loadstone.plugins.manager import PluginInfo, PluginManager


def plugins(as_json: Json = False) -> None:
    """List the installed plugins, their hooks, and each backend's devices."""
    manager = PluginManager()
    found, backends = manager.plugins, manager._devices()
    if as_json:
        show_json([_as_data(info, backends) for info in found])
        return
    rows = [
        (
            info.name,
            f"{info.package} {info.version}",
            ", ".join(info.hooks),
            f"{info.status}: {info.reason}" if info.reason else info.status,
        )
        for info in found
    ]
    show(table(("Plugin", "Package", "Hooks", "Status"), rows))
    show(table(("Backend", "Devices"), (row for each in backends for row in _device_rows(each))))


def _as_data(info: PluginInfo, backends: list[BackendStatus]) -> dict[str, object]:
    own = [
        {"name": each.name, "devices": each.devices, "problem": each.problem}
        for each in backends
        if each.plugin == str(info)
    ]
    return {**dataclasses.asdict(info), "backends": own}


def _device_rows(backend: BackendStatus) -> list[tuple[str, str]]:
    lines = [f"{index}: {device}" for index, device in enumerate(backend.devices)]
    if backend.problem:
        lines.append(f"{'Unusable' if lines else 'None'}. {backend.problem}")
    return [("" if number else backend.name, line) for number, line in enumerate(lines)]
