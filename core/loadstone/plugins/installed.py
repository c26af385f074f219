"""The installed plugins, and what can be known of each without importing it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from loadstone.base.version import __version__
from loadstone.plugins.hookspecs import PROJECT

DISABLING = "LOADSTONE_DISABLE_PLUGINS"


@dataclass(frozen=True)
class Installed:
    """An entry point. `misfit` says why its package cannot work with this core, if it cannot."""

    entry: metadata.EntryPoint
    package: str | None
    version: str | None
    misfit: str | None
    disabled: bool


def installed_plugins() -> Iterator[Installed]:
    """Each one, in the order of their names."""
    words = os.environ.get(DISABLING, "").replace(",", " ").split()
    disabled = set(map(canonicalize_name, words))
    describe = functools.cache(_describe)  # Parsing metadata is most of what discovery costs.
    for entry in sorted(metadata.entry_points(group=PROJECT), key=lambda e: (e.name, e.value)):
        package, version, misfit = describe(entry.dist) if entry.dist else (None, None, None)
        names = {canonicalize_name(name) for name in (entry.name, package) if name}
        yield Installed(entry, package, version, misfit, bool(names & disabled))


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
        fits = needed.specifier.contains(__version__, prereleases=True)
        if canonicalize_name(needed.name) == PROJECT and applies and not fits:
            misfit = (
                f"{package} {version} needs loadstone{needed.specifier}, and this is "
                f"{__version__}. Install versions that fit each other"
            )
            return package, version, misfit
    return package, version, None
