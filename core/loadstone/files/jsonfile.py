"""Parsing JSON files and headers, with limits and with errors that say what to correct."""

from __future__ import annotations

import json
import re
from typing import Any

from loadstone.base.errors import CheckpointError
from loadstone.base.units import format_bytes
from loadstone.files.file import File

MAX_JSON_BYTES = 100 << 20
MAX_JSON_DEPTH = 64

_LFS_POINTER = b"version https://git-lfs"
_WEB_PAGE = re.compile(rb"\s*<(!doctype|html|\?xml)", re.IGNORECASE)


def check_content(file: File) -> None:
    """Refuse what failed downloads leave behind: an empty file, an LFS pointer, a web page."""
    start = file.read_prefix(64)
    if not start:
        raise CheckpointError(f"{file.name} is empty. Download or copy it again.")
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{file.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
        )
    if _WEB_PAGE.match(start):
        raise CheckpointError(f"{file.name} is a web page, left by a download that failed.")


def read_json(file: File) -> dict[str, Any]:
    check_content(file)
    if file.size > MAX_JSON_BYTES:
        raise CheckpointError(
            f"{file.name} has {format_bytes(file.size)}; "
            f"the limit for JSON is {format_bytes(MAX_JSON_BYTES)}."
        )
    return parse_json(file.read(0, file.size), file.name)


def parse_json(data: bytes, where: str) -> dict[str, Any]:
    """The JSON object in `data`, in UTF-8, 16 or 32, with or without a byte-order mark.

    Raises:
        CheckpointError: naming `where`, if it is not an object, nests too deeply, or gives one
            key two different values.
    """

    def check_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            for key, value in pairs:
                if result[key] is not value and result[key] != value:
                    raise CheckpointError(f"{where} gives {key!r} twice, with different values.")
        return result

    too_deep = CheckpointError(f"{where} nests deeper than the limit of {MAX_JSON_DEPTH} levels.")
    try:
        value = json.loads(data, object_pairs_hook=check_duplicates)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{where} is not valid JSON: byte {error.start} is not {error.encoding} text. "
            "If you edited it, save it as UTF-8."
        ) from error
    except json.JSONDecodeError as error:
        before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 2]
        hint = ""
        if after.startswith(("//", "/*", "#")):
            hint = " JSON allows no comments."
        elif before.endswith(",") and after.startswith(("}", "]")):
            hint = " Remove the comma before it."
        raise CheckpointError(f"{where} is not valid JSON: {error}.{hint}") from error
    except ValueError as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{where} must hold a JSON object, not {type(value).__name__}.")
    if _nests_too_deeply(value):
        raise too_deep
    return value


def _nests_too_deeply(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)
