"""The packings for Loadstone's own matrix product of a `GroupedEncoding`, where that was built."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from types import ModuleType

import torch

from loadstone import Encoding, GroupedEncoding, Packing
from loadstone.builtin.cpu.act_order import sort_columns, sorted_length
from loadstone.builtin.cpu.description import UNIT, describe, has_kernel, parse
from loadstone.builtin.cpu.extensions import (
    DTYPE_CODES,
    NOT_BUILT,
    Fields,
    InPlace,
    Specs,
    define_operator,
    import_extension,
    is_turned_off,
)


@functools.cache
def _module() -> ModuleType | None:
    return import_extension("_grouped")


def pack(encoding: Encoding, rows: int, columns: int) -> Packing | None:
    if not isinstance(encoding, GroupedEncoding) or is_turned_off() or _module() is None:
        return None
    # The kernel cannot read a subclass that has a layout or a formula of its own.
    kind = type(encoding)
    if (kind.canonical, kind.decode) != (GroupedEncoding.canonical, GroupedEncoding.decode):
        return None
    if not has_kernel(encoding):
        return None
    return (Grouped if encoding.group_index is None else SortedByGroup)(encoding, rows, columns)


@dataclass(frozen=True)
class Grouped(InPlace):
    encoding: GroupedEncoding
    _description: str = field(init=False, compare=False, repr=False)
    _other_keys: tuple[str, ...] = field(init=False, compare=False, repr=False)

    kernel = "loadstone.grouped_linear"

    def __post_init__(self) -> None:
        description = describe(self.encoding, self.columns, self._canonical.columns)
        object.__setattr__(self, "_description", description)
        object.__setattr__(self, "_other_keys", tuple(self.specs())[1:])

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        return _OPERATOR(
            inputs if inputs.dtype in DTYPE_CODES else inputs.float(),
            stored["packed"],
            [stored[key] for key in self._other_keys],
            self._description,
        )


@dataclass(frozen=True)
class SortedByGroup(Grouped):
    """Act-order: the codes are stored in their groups, and the kernel permutes its inputs to match.

    The two tables of `sort_columns` are stored with the weight, as ``order`` and ``unit_groups``.
    """

    is_canonical = False

    @property
    def _canonical(self) -> Packing:
        """The canonical packing of the sorted columns."""
        return self.encoding.canonical(self.rows, sorted_length(self.encoding, self.columns))

    def specs(self) -> Specs:
        inner = self._canonical
        return {
            **inner.specs(),
            "order": ((inner.columns,), torch.int32),
            "unit_groups": ((inner.columns // UNIT,), torch.int32),
        }

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        columns = sort_columns(self.encoding, self.columns)
        order = torch.from_numpy(columns.order)
        if start == 0:
            stored["order"].copy_(order)
            stored["unit_groups"].copy_(torch.from_numpy(columns.unit_groups))
        # Padding takes the code of an extra column, which is 0 and so never FP8's NaN.
        codes = self.pad(fields["codes"], len(fields["codes"]), self.columns + 1)
        super().write(stored, start, {**fields, "codes": _pick_columns(codes, order)})

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        fields = super().read(stored, start, stop)
        places = torch.from_numpy(sort_columns(self.encoding, self.columns).places)
        return {**fields, "codes": _pick_columns(fields["codes"], places)}


def _pick_columns(codes: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    # For bytes, this is several times as fast as `index_select`.
    return codes.gather(1, index.to(codes.device).expand(len(codes), -1))


def _linear(
    inputs: torch.Tensor, packed: torch.Tensor, others: list[torch.Tensor], description: str
) -> torch.Tensor:
    module, weight = _module(), parse(description)
    if module is None:
        raise RuntimeError(NOT_BUILT)
    (tokens, columns), rows = inputs.shape, packed.shape[0]
    tensors = [each.contiguous() for each in (packed, *others)]
    addresses = [each.data_ptr() for each in tensors]
    sizes = [*[rows * size for size in weight.row_bytes], *weight.table_bytes]
    # The kernel trusts its arguments. A sharding wrapper may have freed a parameter's memory.
    if (
        columns != weight.columns
        or [each.nbytes for each in tensors] != sizes
        or (sizes[0] and not all(addresses))
    ):
        raise RuntimeError(
            f"Tensors {[list(each.shape) for each in tensors]} do not hold a weight in "
            f"{weight.name} with {columns} inputs."
        )
    outputs = inputs.new_empty((tokens, rows))
    if not (tokens and rows and columns):
        return outputs.zero_()
    inputs = inputs.contiguous()
    module.linear(
        weight.struct,
        *(inputs.data_ptr(), DTYPE_CODES[inputs.dtype], tokens, columns, rows),
        *(outputs.data_ptr(), torch.get_num_threads(), *addresses),
    )
    return outputs


_OPERATOR = define_operator(
    "grouped_linear(Tensor inputs, Tensor packed, Tensor[] others, str description) -> Tensor",
    _linear,
)
