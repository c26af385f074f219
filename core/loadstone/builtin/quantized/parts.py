"""From a format's lazy codes, scales and zero points to a weight that stays packed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import loadstone
from loadstone import CheckpointError

if TYPE_CHECKING:
    import torch

    from loadstone import Encoding

_MAX_WORKERS = 16


def packed_weight(
    label: str, encoding: Encoding, shape: Sequence[int], parts: Mapping[str, torch.Tensor]
) -> torch.Tensor:
    """A lazy weight ``[..., rows, columns]`` from the tensors of its canonical packing.

    ``packed`` may have any dtype whose bytes are the stream of codes. `label` names the weight in
    errors.
    """
    import torch

    *rows, columns = shape
    packing, packed = encoding.canonical(rows[-1], columns), parts["packed"]
    if packed.dtype != torch.int32:
        data = packed.view(torch.uint8)
        if padding := -data.shape[-1] % 4:
            data = torch.nn.functional.pad(data, (0, padding))
        packed = data.view(torch.int32)
    stored = packing.imported({**parts, "packed": packed})
    for key, ((_, width), _) in packing.specs().items():
        if min(shape) < 1 or stored[key].shape != (*rows, width):
            raise CheckpointError(
                f"{label} should be {encoding.name} of the shape {list(shape)}, but its {key} has "
                f"the shape {list(parts[key].shape)}. The config contradicts the tensors."
            )
    return loadstone.LazyTensor.from_canonical(encoding, stored, shape, torch.float32)


def unpacked(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` codes in each row of a lazy stream of bits, as lazy uint8."""
    import torch

    data = words.view(torch.uint8)
    if padding := -data.shape[-1] % bits:
        data = torch.nn.functional.pad(data, (0, padding))
    blocks = data.reshape(*data.shape[:-1], -1, bits)
    (codes,) = loadstone.decode_blocks(
        blocks, lambda each: [loadstone.unpack_bits(each, bits)], kind=f"{bits}-bit"
    )
    return codes[..., :count]


def checked_group_index(label: str, index: torch.Tensor, columns: int, groups: int) -> Any:
    """The group of each column, from a ``g_idx`` that has been read, as a NumPy array."""
    import torch

    if index.dtype not in (torch.int32, torch.int64) or index.shape != (columns,):
        raise CheckpointError(f"{label} must give a group for each of {columns} columns.")
    if index.min() < 0 or index.max() >= groups:
        raise CheckpointError(f"{label} names a group outside 0 to {groups - 1}.")
    return index.numpy()


def read_small(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Read tensors that describe a weight, at once, since on the Hub each is a request."""

    def read(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.read() if isinstance(tensor, loadstone.LazyTensor) else tensor

    with ThreadPoolExecutor(_MAX_WORKERS) as pool:
        return dict(zip(tensors, pool.map(read, tensors.values()), strict=True))
