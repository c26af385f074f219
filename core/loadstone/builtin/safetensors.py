"""The safetensors format.

The safetensors library opens only whole local files, so the header is parsed here: that is what
lets a plan be made from a range request.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import loadstone
from loadstone import (
    SAFETENSORS_DTYPES,
    CheckpointError,
    File,
    FileFormat,
    Folder,
    hookimpl,
    parse_json,
)

if TYPE_CHECKING:
    from loadstone import LazyTensor

MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 1_000_000


@hookimpl
def resolve_checkpoint() -> FileFormat:
    return FileFormat(
        "safetensors",
        suffixes=[".safetensors"],
        standard_names=["model.safetensors"],
        read=read,
        priority=10,
    )


def read(folder: Folder, name: str) -> dict[str, LazyTensor]:
    file = folder.file(name)
    prefix = file.read(0, 9)
    length = int.from_bytes(prefix[:8], "little")
    if prefix[8:] not in (b"{", b" "):
        is_torch = prefix.startswith((b"PK", b"\x80"))
        hint = " It looks like a zip or a torch file." if is_torch else ""
        raise CheckpointError(f"{file.name} is damaged, or is not a safetensors file.{hint}")
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{file.name} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}."
        )
    text = file.read(8, length)
    # Tensors are counted before parsing, which would take gigabytes for so many.
    if text.count(b'"data_offsets"') > MAX_TENSORS:
        raise CheckpointError(f"{file.name} is past the limit of {MAX_TENSORS:,} tensors.")
    header = parse_json(text, f"The header of {file.name}")
    header.pop("__metadata__", None)
    start = 8 + length
    tensors = {key: _parse_tensor(file, start, key, entry) for key, entry in header.items()}

    reached, previous = 0, "the header"
    for (low, high), key in sorted((entry["data_offsets"], key) for key, entry in header.items()):
        if low != reached and high > low:
            fault = "overlaps" if low < reached else "does not follow on from"
            raise CheckpointError(f"{file.name} is damaged: tensor {key!r} {fault} {previous}.")
        reached, previous = max(reached, high), f"tensor {key!r}"
    if start + reached != file.size:
        raise CheckpointError(
            f"{file.name} is damaged: {file.size - start - reached:,} bytes follow its last tensor."
        )
    return tensors


def _parse_tensor(file: File, start: int, key: str, entry: Any) -> LazyTensor:
    import torch

    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(low), int(high)]} if (
            0 <= low <= high
        ):
            if code not in SAFETENSORS_DTYPES:
                raise CheckpointError(
                    f"{file.name}: tensor {key!r} has the unknown dtype {code!r}."
                )
            dtype = getattr(torch, SAFETENSORS_DTYPES[code])
            tensor = loadstone.LazyTensor.from_file(file, start + low, shape, dtype, name=key)
            if tensor.nbytes != high - low:
                raise CheckpointError(
                    f"{file.name} is damaged: tensor {key!r} has {high - low:,} bytes, and its "
                    f"shape needs {tensor.nbytes:,}."
                )
            return tensor
    raise CheckpointError(f"{file.name} is damaged: the header's entry for {key!r} is malformed.")
