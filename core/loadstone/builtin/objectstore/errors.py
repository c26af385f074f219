"""A store's failures: which are transient, and what to tell the user about the rest."""

from __future__ import annotations

import errno

from loadstone import CheckpointError

_S3_HINT = """ For a public bucket, set FSSPEC_S3='{"anon": true}'."""
_PERMANENT = (ValueError, TypeError, NotImplementedError, ImportError, IsADirectoryError)


class NotFoundError(CheckpointError):
    """The store has nothing of that name."""


class RefusedError(CheckpointError):
    """The store rejected the request, so a retry would not help."""


def changed_error(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} changed while it was being read. Wait for its writer to finish, then load again."
    )


def translate_error(error: Exception, name: str, cause: str) -> CheckpointError | None:
    """The error to raise, or None if the failure is transient."""
    status = _find_http_status(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError) or status in (404, 410):
        return NotFoundError(f"There is no file or folder {name}.")
    if status in (412, 416):
        return changed_error(name)
    if (
        isinstance(error, PermissionError)
        or status in (401, 403)
        or any(word in type(error).__name__ for word in ("Credential", "Authentication"))
    ):
        hint = _S3_HINT if name.startswith("s3") else ""
        return RefusedError(
            f"Access to {name} is denied ({cause}). Check the credentials in the environment or "
            f"in fsspec's config, and that they may read it.{hint}"
        )
    if status is not None and (status >= 500 or status in (408, 429)):
        return None
    if status or isinstance(error, _PERMANENT) or getattr(error, "errno", None) == errno.EINVAL:
        return RefusedError(f"Cannot read {name} ({cause}).")
    return None


def _find_http_status(error: BaseException) -> int | None:
    """The HTTP status, where aiohttp, gcsfs and botocore each keep it."""
    for each in (error, error.__cause__):
        response = getattr(each, "response", None)
        metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        candidates = getattr(each, "status", None), metadata.get("HTTPStatusCode")
        for status in (*candidates, getattr(each, "__dict__", {}).get("code")):
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None
