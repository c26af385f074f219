"""The packings for Loadstone's own matrix product of a `GroupedEncoding`, where that was built."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from types import ModuleType

import torch

from loadstone import Encoding, GroupedEncoding, Packing
from loadstone.builtin.cpu.act_order import sort_columns, sorted_length
from loadstone.builtin.cpu.described import described_operator
from loadstone.builtin.cpu.description import UNIT, has_kernel
from loadstone.builtin.cpu.extensions import (
    DTYPE_CODES,
    Fields,
    Specs,
    import_extension,
    is_turned_off,
)
from loadstone.builtin.cpu.integer import WithIntegerKernel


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
class Grouped(WithIntegerKernel):
    encoding: GroupedEncoding

    kernel = "loadstone.grouped_linear"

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


_OPERATOR = described_operator("grouped_linear", _module)
