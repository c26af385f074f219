"""Which failures are worth another try, and what to tell the user about the rest."""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from loadstone import CheckpointError, LoadstoneError, without_secrets

T = TypeVar("T")

#: The longest wait, in seconds, before each further try.
PAUSES: tuple[float, ...] = (0.25, 0.5, 1, 2, 4)

_JITTER = random.SystemRandom()  # Leaves the caller's random state alone.
_FINAL = (ValueError, TypeError, NotImplementedError, ImportError, IsADirectoryError)


class Absent(CheckpointError):
    """The store has nothing of that name."""


class Refused(CheckpointError):
    """The store answered, and said no."""


def changed(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} changed while it was being read. Wait for its writer to finish, then load again."
    )


def retrying(action: Callable[[], T], name: str, url: str) -> T:
    """The result of a request about the file `name`. Messages leave out the secrets in `url`."""
    pauses = iter(PAUSES)
    while True:
        try:
            return action()
        except (LoadstoneError, MemoryError, Warning):
            raise
        except Exception as error:
            cause = without_secrets(str(error) or type(error).__name__, url).rstrip(". ")
            verdict = _verdict(error, name, cause)
        # Raised out here, since a chained error would print the URL in a traceback.
        if verdict is not None:
            raise verdict
        if (pause := next(pauses, None)) is None:
            raise CheckpointError(
                f"Cannot reach {name}, after {len(PAUSES) + 1} tries ({cause}). "
                "Check the connection, the endpoint and any proxy."
            )
        time.sleep(pause * _JITTER.uniform(0.5, 1))


def _verdict(error: Exception, name: str, cause: str) -> CheckpointError | None:
    """The error to give, or None if the failure may pass."""
    status = _status(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError) or status in (404, 410):
        return Absent(f"There is no file or folder {name}.")
    if status in (412, 416):
        return changed(name)
    if (
        isinstance(error, PermissionError)
        or status in (401, 403)
        or any(word in type(error).__name__ for word in ("Credential", "Authentication"))
    ):
        return Refused(
            f"Access to {name} is denied ({cause}). Check the credentials in the environment or "
            "in fsspec's config, and that they may read it." + _anonymous(name)
        )
    if status is not None and (status >= 500 or status in (408, 429)):
        return None
    if status or isinstance(error, _FINAL) or getattr(error, "errno", None) == errno.EINVAL:
        return Refused(f"Cannot read {name} ({cause}).")
    return None


def _anonymous(name: str) -> str:
    return " For a public bucket, set FSSPEC_S3='{\"anon\": true}'." * name.startswith("s3")


def _status(error: BaseException) -> int | None:
    """The HTTP status, where aiohttp, gcsfs and botocore each keep it."""
    for each in (error, error.__cause__):
        response = getattr(each, "response", None)
        metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        candidates = getattr(each, "status", None), metadata.get("HTTPStatusCode")
        for status in (*candidates, getattr(each, "__dict__", {}).get("code")):
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None
