"""How a model is split, as plain data that is the same on every rank."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from loadstone_tp.arguments import map_arguments

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Held:
    """What each rank holds of one parameter along `dim`: these indices, or that many zeros."""

    role: str
    dim: int
    length: int
    ranks: Sequence[Indices | int]

    @classmethod
    def between(cls, role: str, dim: int, edges: Sequence[int]) -> Held:
        return cls(role, dim, edges[-1], [np.arange(*pair) for pair in itertools.pairwise(edges)])

    @classmethod
    def once(cls, shape: Sequence[int], size: int) -> Held:
        """For a bias that is added before the ranks' results are summed."""
        return cls(
            "first rank",
            len(shape) - 1,
            shape[-1],
            [np.arange(shape[-1])] + [shape[-1]] * (size - 1),
        )

    def size(self, rank: int) -> int:
        own = self.ranks[rank]
        return own if isinstance(own, int) else len(own)

    def indices(self, rank: int) -> Indices:
        own = self.ranks[rank]
        return np.arange(0) if isinstance(own, int) else own

    def spans(self, rank: int) -> list[range | int]:
        own = self.ranks[rank]
        if isinstance(own, int):
            return [own]
        runs = np.split(own, np.flatnonzero(np.diff(own) != 1) + 1)
        return [range(int(run[0]), int(run[-1]) + 1) for run in runs]

    @functools.cached_property
    def holders(self) -> Indices:
        """How many ranks hold each index."""
        everyone = np.concatenate([self.indices(rank) for rank in range(len(self.ranks))])
        return np.bincount(everyone, minlength=self.length)

    @property
    def everywhere(self) -> bool:
        return bool((self.holders == len(self.ranks)).all())

    def counted_by(self, rank: int) -> NDArray[np.bool_]:
        """For each index, whether `rank` is the first that holds it."""
        first = np.zeros(self.length, dtype=bool)
        first[self.indices(rank)] = True
        for earlier in range(rank):
            first[self.indices(earlier)] = False
        return first


@dataclass(frozen=True)
class Table:
    """An argument whose `dim` runs through all `heads`, once or for each row of a batch."""

    dim: int
    heads: int
    ranks: Sequence[tuple[int, int]]

    def cut(self, rank: int, whole: torch.Tensor) -> torch.Tensor:
        if whole.shape[self.dim] == 1:
            return whole
        start, stop = self.ranks[rank]
        own = whole.unflatten(self.dim, (-1, self.heads)).narrow(self.dim + 1, start, stop - start)
        result: torch.Tensor = own.flatten(self.dim, self.dim + 1)
        return result


@dataclass
class Split:
    """Parameters and modules go by their names in the model.

    Attributes:
        held: the parameters that are cut.
        summed: the whole parameters of whose gradient each rank computes only a part.
        entries: for each module, the arguments of whose gradient each rank computes only a part.
        gates: likewise, the modules of whose output's gradient it does.
        exits: for each module, the outputs of which each rank computes one summand. None stands
            for an output that is no tuple.
        random: the exits before which ranks draw random numbers for their own parts.
        uneven: the exits before which the ranks' parts differ in size.
        attributes: for each module, the sizes that its code must see, on each rank.
        tables: for each module, the whole arguments of which it must get only its own heads.
        gathers: the linear layers whose outputs are joined, each with the name of its weight.
        scatters: likewise, those that take their own part of a whole input.
        embeddings: likewise, the embeddings that are cut by rows.
        head: the one of `gathers` on whose columns alone the loss can be computed.
        whole_head: the head that every rank holds whole, and of whose outputs each computes its
            own when no gradient is taken.
        notes: what the plan says.
    """

    held: dict[str, Held] = field(default_factory=dict)
    summed: set[str] = field(default_factory=set)
    entries: dict[str, set[str]] = field(default_factory=dict)
    gates: set[str] = field(default_factory=set)
    exits: dict[str, set[int | None]] = field(default_factory=dict)
    random: set[str] = field(default_factory=set)
    uneven: set[str] = field(default_factory=set)
    attributes: dict[str, dict[str, Sequence[int]]] = field(default_factory=dict)
    tables: dict[str, dict[str, Table]] = field(default_factory=dict)
    gathers: dict[str, str] = field(default_factory=dict)
    scatters: dict[str, str] = field(default_factory=dict)
    embeddings: dict[str, str] = field(default_factory=dict)
    head: str | None = None
    whole_head: str | None = None
    notes: list[str] = field(default_factory=list)


def even_edges(length: int, count: int, unit: int = 1) -> list[int]:
    """Where to cut, on multiples of `unit`, into `count` parts of which the first are largest."""
    each, extra = divmod(-(-length // unit), count)
    return [min(length, (part * each + min(part, extra)) * unit) for part in range(count + 1)]


class LocalConfig:
    """A config as one module must see it: with this rank's sizes, and otherwise the live one."""

    def __init__(self, config: object, sizes: Mapping[str, int]):
        vars(self).update(sizes, _whole=config)

    def __getattr__(self, name: str) -> object:
        if "_whole" not in vars(self):  # While it is being copied.
            raise AttributeError(name)
        return getattr(self._whole, name)


def cut_tables(module: torch.nn.Module, tables: Mapping[str, Table], rank: int) -> None:
    map_arguments(module, {name: functools.partial(t.cut, rank) for name, t in tables.items()})


def set_sizes(module: object, sizes: Mapping[str, Sequence[int]], rank: int) -> None:
    """A name that begins with ``config.`` is a field of the module's config."""
    own = {name: values[rank] for name, values in sizes.items()}
    shared = {n.removeprefix("config."): own.pop(n) for n in sizes if n.startswith("config.")}
    vars(module).update(own)
    if shared:
        vars(module)["config"] = LocalConfig(vars(module)["config"], shared)
