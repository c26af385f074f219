"""``loadstone plugins``"""

import dataclasses

from loadstone.cli.options import Json
from loadstone.cli.output import show, show_json
from loadstone.display import table
from loadstone.plugins.manager import PluginManager


def plugins(as_json: Json = False) -> None:
    """List the installed plugins and their hooks."""
    found = PluginManager().plugins
    if as_json:
        show_json([dataclasses.asdict(info) for info in found])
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
