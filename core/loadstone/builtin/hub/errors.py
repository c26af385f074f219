"""The Hub's failures, as errors that say what to do."""

from __future__ import annotations

import difflib
import errno
from pathlib import Path

from huggingface_hub import constants, errors

from loadstone import CheckpointError, LoadstoneError, ResourceError

_LOG_IN = "log in with `hf auth login`, set HF_TOKEN, or pass token="


class UnreachableError(CheckpointError):
    """The Hub gave no answer, so a cached copy may be used."""


class BusyError(UnreachableError):
    """The Hub answered with a server error, or asked for a pause."""


def add_path_hint(source: str, message: str) -> str:
    """An id looks like a relative path. Lead with the path where that is the likelier meaning."""
    path = Path(source)
    try:
        siblings = [entry.name for entry in path.parent.iterdir()]
        nested = len(path.parts) > 1
    except OSError:
        siblings, nested = [], False
    close = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.6 if nested else 0.8)
    if not (nested or close):
        return f"{message} Nor is there a file or folder {source} in {Path.cwd()}."
    hint = f" Did you mean {(path.parent / close[0]).as_posix()}?" if close else ""
    return f"There is no file or folder {source}.{hint} It was also tried as a Hub id: {message}"


def translate_error(
    error: BaseException, repo_id: str, revision: str, cache: Path, path: str | None
) -> LoadstoneError:
    """Give the source as `path` if it may be a mistyped path rather than a Hub id."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(
            f"{repo_id} is gated. Ask for access at {constants.ENDPOINT}/{repo_id}; "
            f"once it is granted, {_LOG_IN}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(f"{repo_id} has no branch, tag or commit {revision!r}.")
    if isinstance(error, errors.EntryNotFoundError):
        return CheckpointError(f"A file of {repo_id} is missing from the Hub: {error}")
    if isinstance(error, errors.LocalTokenNotFoundError):
        return CheckpointError(f"token=True was given, and no token is stored: {_LOG_IN}.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ResourceError(
            f"The disk of {cache} filled up while downloading {repo_id}. "
            "Make room, or pass cache_dir=."
        )
    if isinstance(error, OSError) and error.filename is not None:
        return CheckpointError(
            f"Cannot write {error.filename} to the cache: {error.strerror}. Pass cache_dir=."
        )
    kind: type[CheckpointError]
    if not isinstance(error, errors.HfHubHTTPError):
        kind = UnreachableError
        message = (
            f"Cannot reach the Hub at {constants.ENDPOINT} for {repo_id} "
            f"({type(error).__name__}: {error}). Check the connection and any proxy."
        )
    elif refusal := _describe_refusal(error, repo_id):
        kind, message = CheckpointError, refusal
    else:
        kind = BusyError
        message = (
            f"The Hub at {constants.ENDPOINT} cannot serve {repo_id} now "
            f"(HTTP {error.response.status_code}). Try again later."
        )
    return kind(message if path is None else add_path_hint(path, message))


def _describe_refusal(error: errors.HfHubHTTPError, repo_id: str) -> str | None:
    status = error.response.status_code
    has_token = "authorization" in error.response.request.headers
    if status == 401 and has_token:
        return (
            f"The Hub rejected your token, when asked for {repo_id}: it is wrong, expired or "
            f"revoked. Make a new one and {_LOG_IN}; for a public model, token=False will do."
        )
    if status == 401 or isinstance(error, errors.RepositoryNotFoundError):
        if has_token:
            return f"The Hub has no model {repo_id} that your token may see. Check the spelling."
        if status == 404:
            return f"The Hub has no model {repo_id}. Check the spelling."
        return (
            f"{repo_id} is private, or does not exist: the Hub does not tell anonymous users "
            f"which. If it is private, {_LOG_IN}."
        )
    if status < 500 and status not in (408, 429):
        reason = error.server_message or "access is denied"
        return f"The Hub refused {repo_id} (HTTP {status}: {reason})."
    return None
