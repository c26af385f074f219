"""A weight that Loadstone saved as its encoding's canonical tensors, for lack of another format."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import loadstone
from loadstone import CheckpointError
from loadstone.builtin.quantized.parts import checked_group_index

if TYPE_CHECKING:
    import torch

    from loadstone import Encoding, Packing, Region

    Tensors = Mapping[str, torch.Tensor]


def take_canonical(
    name: str, where: str, tensors: dict[str, torch.Tensor], encoding: Encoding
) -> torch.Tensor:
    """Remove a weight's tensors and return it. Its shape and group index must have been read."""
    import torch

    label, shape = f"{where}: {name}", tensors.pop(f"{name}_shape").tolist()
    *stack, rows, columns = shape
    try:
        if min(shape) < 1 or encoding.starting_at(0) != encoding:
            raise ValueError("it is not a whole weight")
        packing = encoding.canonical(rows, columns)
        expected = packing.exported(_zeros(packing, "meta"))
    except Exception as error:  # A plugin's class may raise anything at fields that are wrong.
        raise CheckpointError(
            f"{label} of the shape {shape} cannot have the encoding in the config: {error}."
        ) from error
    if type(encoding) is loadstone.GroupedEncoding and f"{name}_g_idx" in tensors:
        groups = 0 if encoding.outer_size else encoding.groups(columns)
        index = checked_group_index(f"{label}_g_idx", tensors.pop(f"{name}_g_idx"), columns, groups)
        data = index.astype("int32").tobytes()
        packing = dataclasses.replace(encoding, group_index=data).canonical(rows, columns)
    parts = {}
    for key, like in expected.items():
        if (part := tensors.pop(f"{name}_{key}", None)) is None:
            raise CheckpointError(f"{where} lacks {name}_{key}, a part of a low-bit weight.")
        if (part.dtype, part.shape) != (like.dtype, (*stack, *like.shape)):
            raise CheckpointError(
                f"{label}_{key} is {part.dtype} {list(part.shape)}, but {encoding.name} of the "
                f"shape {shape} needs {like.dtype} {[*stack, *like.shape]}."
            )
        parts[key] = part
    stored = packing.imported(parts)
    if _is_by_rows(packing):
        return loadstone.LazyTensor.from_canonical(packing.encoding, stored, shape, torch.float32)
    fields = _whole_fields(f"{name}_{next(iter(parts))}", packing, stored, stack)
    return loadstone.LazyTensor.from_encoded(packing.encoding, fields, shape, torch.float32)


def _zeros(packing: Packing, device: str) -> Tensors:
    import torch

    specs = packing.specs().items()
    return {key: torch.zeros(shape, dtype=dtype, device=device) for key, (shape, dtype) in specs}


def _is_by_rows(packing: Packing) -> bool:
    """Whether any rows of its tensors are the packing of those rows of the weight."""
    one = packing.encoding.canonical(1, packing.columns).specs()
    return packing.row_unit == 1 and all(
        len(shape) == 2 and shape[0] == packing.rows and one[key][0] == (1, shape[1])
        for key, (shape, _) in packing.specs().items()
    )


def _whole_fields(name: str, packing: Packing, stored: Tensors, stack: list[int]) -> Tensors:
    """The fields of a flat or padded packing, which is read a whole weight at a time."""
    import torch

    def read(key: str, region: Region) -> torch.Tensor:
        whole = {
            k: t.read() if isinstance(t, loadstone.LazyTensor) else t for k, t in stored.items()
        }
        matrices = [
            packing.read({k: part[index] for k, part in whole.items()}, 0, packing.rows)[key]
            for index in itertools.product(*map(range, stack))
        ]
        return torch.stack(matrices).view(region.shape)

    one = packing.encoding.canonical(1, packing.columns)
    return {
        key: loadstone.LazyTensor.from_reader(
            functools.partial(read, key),
            (*stack, packing.rows, row.shape[1]),
            row.dtype,
            name=name,
            splits=False,
        )
        for key, row in one.read(_zeros(one, "cpu"), 0, 1).items()
    }
