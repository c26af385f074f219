"""The order in which the native kernel stores the columns of an act-order weight.

Each group is a run of whole units. A shard has only some columns of each group, so it pads them.
A group of which it has none still gets a unit, since the kernel needs groups to be consecutive.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone import GroupedEncoding
from loadstone.builtin.cpu.description import UNIT


@dataclass(frozen=True)
class SortedColumns:
    """The tables between a weight's columns and its stored ones.

    Attributes:
        order: the column that each stored one is. Padding has the number of columns.
        places: where each column is stored.
        unit_groups: the group of each unit of stored columns.
    """

    order: NDArray[np.int64]
    places: NDArray[np.int64]
    unit_groups: NDArray[np.int64]


def sorted_length(encoding: GroupedEncoding, columns: int) -> int:
    """How many columns are stored, with the padding."""
    return int(_group_units(np.bincount(_groups(encoding, columns))).sum()) * UNIT


def sort_columns(encoding: GroupedEncoding, columns: int) -> SortedColumns:
    return _sort(_groups(encoding, columns).tobytes())


def _groups(encoding: GroupedEncoding, columns: int) -> NDArray[np.int32]:
    # `column_groups` gives a tensor, which would have no values in a model that is being traced.
    assert encoding.group_index is not None
    return np.frombuffer(encoding.group_index, np.int32)[encoding.offset :][:columns]


def _group_units(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.maximum(-(-counts // UNIT), 1)


# A weight is written and read a block of rows at a time, and each block needs the tables.
@functools.lru_cache(maxsize=16)
def _sort(group_bytes: bytes) -> SortedColumns:
    groups = np.frombuffer(group_bytes, np.int32)
    counts, by_group = np.bincount(groups), np.argsort(groups, kind="stable")
    units = _group_units(counts)
    padding = units * UNIT - counts
    places = np.empty(len(groups), np.int64)
    places[by_group] = np.arange(len(groups)) + np.repeat(padding.cumsum() - padding, counts)
    order = np.full(units.sum() * UNIT, len(groups), np.int64)
    order[places] = np.arange(len(groups))
    return SortedColumns(order, places, np.repeat(np.arange(len(units)), units))
