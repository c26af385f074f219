"""The errors and the warning that a user's input can cause."""

import difflib
import inspect
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import quote, unquote

# A password may hold a slash or an @, as cloud keys do, but a web server's port is no password.
# Digits are a port after what looks like a host, or if nothing like a host follows an @.
_WEB_PORT = (
    r"(?:(?<=http://)|(?<=https://))"
    r"(?:(?:localhost|\[[^\]/@]*\]|[^/@:\s]*\.[^/@:\s]*):\d+[/?\s]|[^/@:\s]*:\d+[/?](?!\S*@\w[\w-]*[.:/]))"
)
_PASSWORD = r"[^/?:\s]*:(?:(?:(?!://)\S)*|[^/@\s][^/@\n]*)"
# The second alternative is for a URL that pathlib has left with one slash.
_USERINFO = re.compile(
    rf"(?<=://)(?:(?!{_WEB_PORT}){_PASSWORD}|[^/?\s]*)@|(?<=\w\w:/)[^/?:\s]+:(?:(?!://)\S)*@"
)
_URL = re.compile(r"://\S*")
# A ? with no key=value after it belongs to a glob.
_QUERY = re.compile(r"\?(?=[^/\s]*=)[^\s'\"]*")
_WEB_QUERY = re.compile(r"(https?://[^\s?#]*)[?#][^\s'\"]*", re.IGNORECASE)
_SHORTEST_SECRET = 8


class _RedactedException(Exception):
    def __init__(self, *args: object):
        super().__init__(*(without_secrets(a) if isinstance(a, str) else a for a in args))


class LoadstoneError(_RedactedException):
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


class LoadstoneWarning(_RedactedException, UserWarning):
    """Base of every warning that Loadstone gives."""


def warn(message: str) -> None:
    """Warn from the caller's line, however deep in the package this is."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("loadstone."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LoadstoneWarning, stacklevel=level)


def without_secrets(text: object, url: str = "") -> str:
    """A source or a message as it may be shown: each URL in it loses its user, password and query.

    Errors and warnings are redacted automatically. Pass `url` along with a library's message about
    that URL, because the message may quote the credentials on their own.
    """
    shown = _URL.sub(lambda found: _QUERY.sub("", found[0]), _USERINFO.sub("", str(text)))
    shown = _WEB_QUERY.sub(r"\1", shown)
    secrets = [part for user in _USERINFO.findall(url) for part in re.split(r"[:/?#@]", user)]
    secrets += [
        pair.partition("=")[2] for query in _QUERY.findall(url) for pair in query.split("&")
    ]
    for secret in filter(None, secrets):
        for form in (secret, unquote(secret), quote(secret, safe="")):
            # A short secret is hidden only as a whole word, or it would blot out ordinary text.
            boundary = "" if len(form) >= _SHORTEST_SECRET else r"\b"
            shown = re.sub(boundary + re.escape(form) + boundary, "***", shown)
    return shown


@contextmanager
def redact_errors() -> Iterator[None]:
    """Remove credentials from any error that leaves the block, and from its causes."""
    try:
        yield
    except Exception as error:
        _redact_chain(error)
        raise


def _redact_chain(error: BaseException) -> None:
    def has_secrets(each: BaseException) -> bool:
        return without_secrets(each) != str(each)

    if has_secrets(error):
        error.args = (without_secrets(error),)
    seen = {id(error)}
    while (cause := error.__cause__ or error.__context__) is not None and id(cause) not in seen:
        seen.add(id(cause))
        if has_secrets(cause):
            # Many errors build their message from their own fields, so it cannot be edited.
            replacement = Exception(f"{type(cause).__name__}: {without_secrets(cause)}")
            replacement.__cause__ = cause.__cause__ or cause.__context__
            cause = replacement.with_traceback(cause.__traceback__)
            if error.__cause__ is not None:
                error.__cause__ = cause
            error.__context__ = cause
        error = cause


def join_names(names: Iterable[str], limit: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    items = list(names)
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
