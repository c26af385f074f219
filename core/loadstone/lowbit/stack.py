"""A stack of act-order matrices, such as experts, of which each has its own order of columns.

Backends and kernels never see these classes, but only the encoding and packing of one matrix.
Pickled models and saved folders name `StackEncoding` and its field, which must stay in this module.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from loadstone.lowbit.encoding import Encoding, Fields, Packing
from loadstone.lowbit.grouped import GroupedEncoding
from loadstone.lowbit.scales import Scales
from loadstone.lowbit.symmetric import SymmetricInt

_Specs = Mapping[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True)
class StackEncoding(Encoding):
    """The encoding of each matrix of a weight ``[matrices, rows, columns]``.

    They differ only in ``group_index``, so they share their fields and their canonical layout.
    """

    members: tuple[Encoding, ...]

    def __post_init__(self) -> None:
        if not _differ_only_in_order(self.members):
            raise ValueError("the matrices of a stack may differ only in their group_index")

    def __repr__(self) -> str:
        return f"StackEncoding({len(self.members)} x {self.name})"

    @property
    def name(self) -> str:
        return self.members[0].name

    @property
    def column_unit(self) -> int:
        return self.members[0].column_unit

    def encode(self, rows: torch.Tensor) -> Fields:
        raise ValueError(f"weights can be read as {self.name}, but not rounded to it")

    def decode(self, fields: Fields) -> torch.Tensor:
        """`fields` has equally many rows of each matrix, one matrix after another."""
        split = {key: part.tensor_split(len(self.members)) for key, part in fields.items()}
        matrices = [
            member.decode({key: parts[index] for key, parts in split.items()})
            for index, member in enumerate(self.members)
        ]
        return matrices[0] if len(matrices) == 1 else torch.cat(matrices)

    def cut(self, fields: Fields, start: int, stop: int) -> Fields:
        return self.members[0].cut(fields, start, stop)

    def starting_at(self, column: int) -> StackEncoding:
        return StackEncoding(tuple(member.starting_at(column) for member in self.members))

    def canonical(self, rows: int, columns: int) -> Packing:
        return replace(self.members[0].canonical(rows, columns), encoding=self)


def _differ_only_in_order(encodings: Sequence[Encoding]) -> bool:
    kinds = set()
    for each in encodings:
        if type(each) is not GroupedEncoding or each.group_index is None:
            return False
        kinds.add((replace(each, group_index=None), len(each.group_index)))
    return len(kinds) == 1


def stackable(encodings: Sequence[Encoding], columns: int, canonical: bool) -> list[Encoding]:
    """Encodings with the same values that can share a stack, or nothing if there are none.

    An expert that no calibration sample reached may have its groups in order, and then its reader
    has dropped the index. `canonical` says that the matrices are given as canonical tensors, which
    are all that `SymmetricInt` has in common with `GroupedEncoding`.
    """

    def indexed(each: Encoding) -> Encoding:
        if type(each) is SymmetricInt and canonical:
            bits, scales = each.bits, Scales(each.scale_dtype)
            each = GroupedEncoding(
                f"int{bits}", bits, each.group_size, scales, zero_point=1 << (bits - 1)
            )
        if type(each) is not GroupedEncoding or each.group_index or each.outer_size:
            return each
        return replace(each, group_index=each.column_groups(columns).numpy().tobytes())

    if not any(isinstance(each, GroupedEncoding) and each.group_index for each in encodings):
        return []
    found = list(map(indexed, encodings))
    return found if _differ_only_in_order(found) else []


def members_of(encoding: Encoding) -> tuple[Encoding, ...]:
    return encoding.members if isinstance(encoding, StackEncoding) else (encoding,)


def take_matrices(encoding: Encoding, indices: Iterable[int]) -> Encoding:
    """The encoding of some matrices of a weight, along its first dim."""
    if not isinstance(encoding, StackEncoding):
        return encoding
    members = tuple(encoding.members[index] for index in indices)
    return StackEncoding(members) if members else encoding


@dataclass(frozen=True)
class StackPacking(Packing):
    """A kernel's packing of each matrix.

    A kernel may pad each order differently. Every matrix gets the room that the largest needs, and
    lies contiguously at the start of it.
    """

    members: tuple[Packing, ...]
    _specs: tuple[_Specs, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_specs", tuple(member.specs() for member in self.members))

    @property
    def row_unit(self) -> int:
        return math.lcm(*(member.row_unit for member in self.members))

    @property
    def kernel(self) -> str | None:
        return self.members[0].kernel

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return self.members[0].compute_dtype

    @property
    def inference_dtype(self) -> torch.dtype | None:
        return self.members[0].inference_dtype

    def specs(self) -> _Specs:
        return {
            key: max((each[key] for each in self._specs), key=lambda spec: math.prod(spec[0]))
            for key in self._specs[0]
        }

    def trim(self, index: int, stored: Fields) -> Fields:
        """The tensors of one matrix, given its room in each of the stack's."""
        return {
            key: stored[key].view(-1)[: math.prod(shape)].view(shape)
            for key, (shape, _) in self._specs[index].items()
        }

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        raise TypeError("A stack is written one matrix at a time.")

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        raise TypeError("A stack is read one matrix at a time.")


def pack_matrices(
    encoding: Encoding, rows: int, columns: int, pack: Callable[[Encoding], Packing]
) -> Packing:
    """The packing of a weight, where `pack` gives that of one matrix."""
    if not isinstance(encoding, StackEncoding):
        return pack(encoding)
    members = tuple(map(pack, encoding.members))
    if len({(type(each), each.kernel) for each in members}) > 1 or members[0].kernel is None:
        return encoding.canonical(rows, columns)
    return StackPacking(encoding, rows, columns, members)
