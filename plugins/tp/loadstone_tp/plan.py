"""How a model is sharded, as plain data that is the same on every rank."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from loadstone_tp.arguments import map_arguments

Indices = NDArray[np.int64]
#: The start and the stop of each rank's shard.
Bounds = Sequence[tuple[int, int]]
#: For each module, the value of each size attribute on each rank.
LocalSizes = dict[str, dict[str, Sequence[int]]]


@dataclass(frozen=True)
class ParamSharding:
    """Each rank's `indices` along the `dim` of one parameter, whose full size there is `length`.

    The `zero_ranks` hold zeros in place of those values, and so add nothing to an all-reduce.
    """

    style: str
    dim: int
    length: int
    indices: Sequence[Indices]
    zero_ranks: Collection[int] = ()

    @classmethod
    def contiguous(cls, style: str, dim: int, bounds: Bounds) -> ParamSharding:
        return cls(style, dim, bounds[-1][1], [np.arange(start, stop) for start, stop in bounds])

    @classmethod
    def on_first_rank(cls, shape: Sequence[int], size: int) -> ParamSharding:
        """A bias that is added before the all-reduce must be added on one rank only."""
        indices = [np.arange(shape[-1])] * size
        return cls("first rank", len(shape) - 1, shape[-1], indices, range(1, size))

    @property
    def sizes(self) -> list[int]:
        return [len(indices) for indices in self.indices]

    def held_by(self, rank: int) -> Indices:
        return np.arange(0) if rank in self.zero_ranks else self.indices[rank]

    def spans(self, rank: int) -> list[range | int]:
        """A rank's shard in the form of `loadstone.Shard.spans`."""
        indices = self.indices[rank]
        if rank in self.zero_ranks:
            return [len(indices)]
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        return [range(int(run[0]), int(run[-1]) + 1) for run in runs]

    @functools.cached_property
    def replica_counts(self) -> Indices:
        """How many ranks hold each index."""
        held = np.concatenate([self.held_by(rank) for rank in range(len(self.indices))])
        return np.bincount(held, minlength=self.length)

    def first_replica_mask(self, rank: int) -> NDArray[np.bool_]:
        """For each index, whether `rank` is the first rank that holds it."""
        mask = np.zeros(self.length, dtype=bool)
        mask[self.held_by(rank)] = True
        for earlier in range(rank):
            mask[self.held_by(earlier)] = False
        return mask


@dataclass(frozen=True)
class PerHeadArgument:
    """An argument, such as ALiBi's bias, whose `dim` runs over all heads, or batch times heads."""

    dim: int
    num_heads: int
    bounds: Bounds

    def shard(self, rank: int, full: torch.Tensor) -> torch.Tensor:
        if full.shape[self.dim] == 1:
            return full
        start, stop = self.bounds[rank]
        by_head: torch.Tensor = full.unflatten(self.dim, (-1, self.num_heads))
        return by_head.narrow(self.dim + 1, start, stop - start).flatten(self.dim, self.dim + 1)


@dataclass
class TPPlan:
    """What to shard and where to communicate. Parameters and modules go by their names.

    A tensor is partial if each rank computes one summand of it, so that it needs an all-reduce.

    Attributes:
        shardings: the sharded parameters.
        partial_grads: the replicated parameters whose gradients are partial.
        partial_input_grads: for each module, the arguments whose gradients are partial.
        partial_output_grads: the modules, such as an expert's gate, whose output's gradient is.
        partial_outputs: for each module, the positions of its partial outputs. None stands for an
            output that is no tuple.
        random: those of `partial_outputs` whose blocks draw random numbers for their shards.
        uneven: those whose blocks have shards of different sizes.
        local_sizes: the attributes, such as ``num_heads``, that must describe the rank's shard.
        per_head_arguments: for each module, the arguments that are sliced to the rank's heads.
        gather_outputs: the standalone column-parallel layers, each with the name of its weight.
        scatter_inputs: likewise, the standalone row-parallel layers.
        embeddings: likewise, the vocabulary-parallel embeddings.
        loss_parallel_head: the sharded LM head, if the loss can be computed from local logits.
        replicated_head: the LM head, if every rank holds all of it.
        notes: the sentences that `loadstone.plan` shows.
    """

    shardings: dict[str, ParamSharding] = field(default_factory=dict)
    partial_grads: set[str] = field(default_factory=set)
    partial_input_grads: dict[str, set[str]] = field(default_factory=dict)
    partial_output_grads: set[str] = field(default_factory=set)
    partial_outputs: dict[str, set[int | None]] = field(default_factory=dict)
    random: set[str] = field(default_factory=set)
    uneven: set[str] = field(default_factory=set)
    local_sizes: LocalSizes = field(default_factory=dict)
    per_head_arguments: dict[str, dict[str, PerHeadArgument]] = field(default_factory=dict)
    gather_outputs: dict[str, str] = field(default_factory=dict)
    scatter_inputs: dict[str, str] = field(default_factory=dict)
    embeddings: dict[str, str] = field(default_factory=dict)
    loss_parallel_head: str | None = None
    replicated_head: str | None = None
    notes: list[str] = field(default_factory=list)


def tensor_names(model: nn.Module) -> dict[int, str]:
    """The name by which a plan knows each parameter and buffer, keyed by the tensor's id."""
    return {id(t): name for name, t in (*model.named_buffers(), *model.named_parameters())}


def split_evenly(length: int, count: int, unit: int = 1) -> Bounds:
    """Split `length` at multiples of `unit` into `count` shards, the larger ones first."""
    each, extra = divmod(-(-length // unit), count)
    points = [min(length, (i * each + min(i, extra)) * unit) for i in range(count + 1)]
    return list(itertools.pairwise(points))


class LocalConfig:
    """One module's view of the shared config, in which some sizes are those of this rank."""

    def __init__(self, config: object, sizes: Mapping[str, int]):
        vars(self).update(sizes, _shared=config)

    def __getattr__(self, name: str) -> object:
        if "_shared" not in vars(self):  # `copy` asks for attributes before it has set any.
            raise AttributeError(name)
        return getattr(self._shared, name)


def set_local_sizes(module: nn.Module, sizes: Mapping[str, Sequence[int]], rank: int) -> None:
    """A name that begins with ``config.`` is a field of the module's config."""
    fields: dict[str, int] = {}
    for name, values in sizes.items():
        target = fields if name.startswith("config.") else vars(module)
        target[name.removeprefix("config.")] = values[rank]
    if fields:
        vars(module)["config"] = LocalConfig(module.config, fields)


def shard_arguments(module: nn.Module, arguments: Mapping[str, PerHeadArgument], rank: int) -> None:
    map_arguments(module, {name: functools.partial(a.shard, rank) for name, a in arguments.items()})
