"""Telling weights that were replaced from weights that were damaged.

``save_pretrained`` over a saved folder leaves its ``loadstone.json`` there, and can write a file of
the same size with the same header. So a file that Loadstone writes has a stamp in its metadata,
made from its contents. Damage to the tensors leaves the stamp, and another writer does not.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from loadstone.base.errors import CheckpointError
from loadstone.files.file import File
from loadstone.files.jsonfile import MAX_JSON_BYTES, parse_json
from loadstone.files.names import natural_order

_BLANK = "-" * 8
#: Metadata for a safetensors file that is to get a stamp.
BLANK_STAMP = {"loadstone": _BLANK}

_STAMP = re.compile(rb'"loadstone":"([0-9a-f-]{8})"')
_HEAD_BYTES = 256


def fill_stamp(path: Path, value: int) -> str | None:
    """Write the stamp if the file has a blank one. Returns the stamp that it then has."""
    with path.open("rb") as file:
        found = _STAMP.search(file.read(_HEAD_BYTES))
    if found is None or found[1].decode() != _BLANK:
        return found and found[1].decode()
    with path.open("r+b") as file:
        file.seek(found.start(1))
        file.write(b"%08x" % value)
    return f"{value:08x}"


def read_stamp(file: File) -> str | None:
    found = _STAMP.search(file.read_prefix(_HEAD_BYTES))
    return found and found[1].decode()


def _read_header(file: File) -> tuple[bytes, dict[str, Any]]:
    text = file.read(8, min(int.from_bytes(file.read(0, 8), "little"), MAX_JSON_BYTES))
    header = parse_json(text, f"The header of {file.name}")
    return text, {key: entry for key, entry in header.items() if key != "__metadata__"}


def is_complete(file: File) -> bool:
    """Whether a safetensors file has a header, and ends where that says."""
    try:
        text, header = _read_header(file)
        end: int = max((entry["data_offsets"][1] for entry in header.values()), default=0)
        return file.size == 8 + len(text) + end
    except (CheckpointError, LookupError, TypeError):
        return False


def is_from_loadstone(file: File) -> bool | None:
    """Whether Loadstone wrote a complete file that has no stamp, or None if that is unclear.

    Loadstone pads a header to 64 bytes and puts layer 2 before layer 10. The safetensors library
    pads to 8, and sorts names as text.
    """
    text, header = _read_header(file)
    if (8 + len(text)) % 64:
        return False
    if text.endswith(b" " * 8):
        return True
    names = list(header)
    is_sorted_as_text = names == sorted(names) and names != sorted(names, key=natural_order)
    return False if is_sorted_as_text else None
