"""The installed plugins, and what can be known of each without importing it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from loadstone.plugins.hookspecs import PROJECT

DISABLING = "LOADSTONE_DISABLE_PLUGINS"


@dataclass(frozen=True)
class InstalledPlugin:
    """An entry point. `incompatibility` says why its package cannot work with this core."""

    entry: metadata.EntryPoint
    package: str | None
    version: str | None
    incompatibility: str | None
    disabled: bool


def installed_plugins() -> Iterator[InstalledPlugin]:
    """Each one, in the order of their names."""
    words = os.environ.get(DISABLING, "").replace(",", " ").split()
    disabled = set(map(canonicalize_name, words))
    describe = functools.cache(_describe)  # Parsing metadata is most of what discovery costs.
    for entry in sorted(metadata.entry_points(group=PROJECT), key=lambda e: (e.name, e.value)):
        package, version, incompatibility = (
            describe(entry.dist) if entry.dist else (None, None, None)
        )
        names = {canonicalize_name(name) for name in (entry.name, package) if name}
        yield InstalledPlugin(entry, package, version, incompatibility, bool(names & disabled))


@functools.cache
def _core_version() -> str:
    return metadata.version(PROJECT)


def _describe(distribution: metadata.Distribution) -> tuple[str, str, str | None]:
    fields = distribution.metadata
    package, version = fields["Name"], fields["Version"]
    lines = [] if package == PROJECT else distribution.requires or []
    for line in (line for line in lines if line.lower().startswith(PROJECT)):
        try:
            needed = Requirement(line)
        except InvalidRequirement:
            return package, version, f"its requirement {line!r} cannot be read"
        applies = needed.marker is None or needed.marker.evaluate({"extra": ""})
        fits = needed.specifier.contains(_core_version(), prereleases=True)
        if canonicalize_name(needed.name) == PROJECT and applies and not fits:
            incompatibility = (
                f"{package} {version} needs loadstone{needed.specifier}, and this is "
                f"{_core_version()}. Install versions that fit each other"
            )
            return package, version, incompatibility
    return package, version, None
