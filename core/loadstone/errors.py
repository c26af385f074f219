"""The errors and the warning that a user's input can cause."""

import difflib
import inspect
import re
import warnings
from collections.abc import Iterable


class LoadstoneError(Exception):
    """Base of every error that an option, a checkpoint, a plugin or the machine can cause."""


class OptionError(LoadstoneError):
    """An option is unknown, has a bad value, or asks for what nothing installed can deliver."""


class CheckpointError(LoadstoneError):
    """A checkpoint is absent, damaged, out of reach, or does not fit the model."""


class ResourceError(LoadstoneError):
    """There is too little memory or disk space."""


class RankError(LoadstoneError):
    """Another rank failed, died, never came, or was asked to load something else."""


class PluginError(LoadstoneError):
    """A plugin is malformed, raised an exception, or conflicts with another."""


class LoadstoneWarning(UserWarning):
    """Base of every warning that Loadstone gives."""


def warn(message: str) -> None:
    """Warn from the caller's line, however deep in the package this is."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("loadstone."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LoadstoneWarning, stacklevel=level)


def without_secrets(source: object) -> str:
    """A source as messages may show it: a URL loses its user, password and query."""
    text = str(source)
    return re.sub(r"(?<=://)[^/]*@|\?\w[^:]*=.*", "", text) if "://" in text else text


def listing(names: Iterable[str], limit: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    items = list(names)
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
