"""Running one rank's twin, to see that it computes its part of what the whole twin computed.

Every product's inputs are compared, so a wrong head, offset, scale or slope shows, whatever the
analysis believed. A row's result is scaled by a negative factor, which its exit undoes: only what
is linear in between comes out right.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from loadstone_tp.inference import sizes
from loadstone_tp.inference.blocks import Block
from loadstone_tp.inference.cuts import Cut
from loadstone_tp.inference.recording import Trace
from loadstone_tp.inference.runner import Product, Runner, digest, results_in
from loadstone_tp.inference.twin import Weight
from loadstone_tp.split import Held, cut_tables, set_sizes

_FACTOR = -0.5
_TOLERANCE = 2e-3
_MAX_TRIALS = 80
_MAX_SEARCHES = 6


class _Mismatch(Exception):
    pass


@dataclass(frozen=True)
class _Failure:
    """`cut` is the last that ran, and `progress` the number of rows whose inputs were right."""

    cut: Cut
    progress: int
    reason: str


def _computed(held: Held, rank: int) -> torch.Tensor:
    """A rank that holds zeros computes as the last one before it that does not."""
    own = next(each for each in held.ranks[rank::-1] if isinstance(each, np.ndarray))
    return torch.from_numpy(own)


class _Rank(Runner):
    def __init__(self, model: nn.Module, trace: Trace, blocks: Sequence[Block], rank: int):
        self._trace, self._rank, self.progress = trace, rank, 0
        self._cuts = {name: cut for b in blocks for cut in b.cuts for name in cut.held}
        self._once = {name for block in blocks for name in block.once}
        self._scaled = {op.weight for block in blocks for op in block.tail}
        self.last = blocks[0].cuts[0]
        super().__init__(model, trace.eager, trace.computed)
        self.modules = dict(self.twin.named_modules())
        for name, places in (item for block in blocks for item in block.exits.items()):
            self.modules[name].register_forward_hook(functools.partial(_undo, places))
        for name, tables in (i for b in blocks for cut in b.cuts for i in cut.tables.items()):
            cut_tables(self.modules[name], tables, rank)

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name not in self._cuts:
            return Weight(name, shape, factor=_FACTOR if name in self._once else 1.0)
        held = self._cuts[name].held[name]
        return Weight(name, shape, held.dim, _computed(held, self._rank))

    def scale(self, weight: Weight) -> float:
        return _FACTOR if weight.name in self._scaled else 1.0

    def on_product(self, product: Product) -> None:
        name, cut = product.weight.name, self._cuts.get(product.weight.name)
        is_row = cut is not None and cut.held[name].role == "row"
        expected = self._trace.digests.get(product.key)
        if cut is not None and is_row and expected is not None:
            self.last, expected = cut, expected[slice(*cut.bounds[self._rank])]
            if not expected.isfinite().all():
                raise _Mismatch(f"the inputs of {name} could not be checked")
        elif name in self._scaled and expected is not None:
            expected = expected * _FACTOR
        self.compare(product.inputs, expected, f"the inputs of {name}")
        self.last, self.progress = cut or self.last, self.progress + is_row

    def compare(self, values: torch.Tensor, expected: torch.Tensor | None, what: str) -> None:
        found = digest(values)
        if expected is None or found.shape != expected.shape:
            raise _Mismatch(f"{what} would have another shape")
        finite = expected.isfinite()
        limit = _TOLERANCE * float(expected[finite].abs().mean()) if finite.any() else 0.0
        if not torch.allclose(found, expected, _TOLERANCE, limit, equal_nan=True):
            raise _Mismatch(f"{what} would have other values")


def _undo(places: set[int | None], module: nn.Module, args: Any, output: Any) -> Any:
    if None in places:
        return output / _FACTOR
    return type(output)(each / _FACTOR if at in places else each for at, each in enumerate(output))


class Prover:
    """Finds the sizes with which blocks compute rightly, and drops the blocks that never do."""

    def __init__(self, model: nn.Module, trace: Trace, blocks: Sequence[Block]):
        self._model, self._trace = model, trace
        self._modules = dict(model.named_modules()) | {"": model}
        self.blocks = list(blocks)
        self.dropped: list[tuple[Block, str]] = []
        self._kinds = {cut: self._kind(cut) for block in blocks for cut in block.cuts}
        self._resizings: dict[object, sizes.Resizing] = {kind: {} for kind in self._kinds.values()}
        self._searches = dict.fromkeys(self._resizings, 0)

    def _kind(self, cut: Cut) -> object:
        """Equal for cuts that the same code handles in the same way."""
        classes = tuple(type(self._modules[name]) for name in sizes.modules_of(cut))
        return classes, tuple(self._trace.shapes[name] for name in cut.held), tuple(cut.bounds)

    def attributes(self) -> dict[str, dict[str, Sequence[int]]]:
        result: dict[str, dict[str, Sequence[int]]] = {}
        for cut in (cut for block in self.blocks for cut in block.cuts):
            resizing = self._resizings[self._kinds[cut]]
            for name, values in sizes.resized(cut, resizing, self._modules).items():
                result.setdefault(name, {}).update(values)
        return result

    def prove(self) -> None:
        while failed := next(((r, f) for r in self._ranks() if (f := self._check(r))), None):
            rank, failure = failed
            if self._search(rank, failure):
                continue
            culprit = self._culprit(rank, failure)
            if culprit is not failure.cut and self._search(rank, replace(failure, cut=culprit)):
                continue
            doomed = self._like(culprit)
            reason = f"on one rank, {failure.reason}"
            self.dropped += [(block, reason) for block in doomed if not block.parts]
            self.blocks = [block for block in self.blocks if block not in doomed]
            self.blocks += [part for block in doomed for part in block.parts]

    def _like(self, cut: Cut) -> list[Block]:
        return [b for b in self.blocks if self._kinds[cut] in map(self._kinds.get, b.cuts)]

    def _culprit(self, rank: int, failure: _Failure) -> Cut:
        """A cut without whose kind this failure does not happen. Mostly it is the last that ran."""
        blocks = self.blocks
        kinds = {self._kinds[cut]: cut for block in blocks for cut in block.cuts}
        del kinds[self._kinds[failure.cut]]
        for cut in (failure.cut, *kinds.values()):
            doomed = self._like(cut)
            self.blocks = [block for block in blocks if block not in doomed]
            again = self._check(rank) if self.blocks else None
            self.blocks = blocks
            if again is None or again.reason != failure.reason:
                return cut
        return failure.cut

    def _ranks(self) -> list[int]:
        """Of the ranks whose shapes are all alike, the last: it is furthest from the start."""
        held = [h for block in self.blocks for cut in block.cuts for h in cut.held.values()]
        ranks = range(len(held[0].ranks)) if held else ()
        return list({tuple(each.size(rank) for each in held): rank for rank in ranks}.values())

    def _search(self, rank: int, failure: _Failure) -> bool:
        kind = self._kinds[failure.cut]
        known = self._resizings[kind]
        self._searches[kind] += 1
        limit = _MAX_TRIALS if self._searches[kind] <= _MAX_SEARCHES else 0
        for trial in itertools.islice(sizes.trials(failure.cut, known, self._modules), limit):
            self._resizings[kind] = trial
            if (again := self._check(rank)) is None or again.progress > failure.progress:
                self._prune(kind, known, rank, again)
                return True
        self._resizings[kind] = known
        return False

    def _prune(
        self, kind: object, known: sizes.Resizing, rank: int, reached: _Failure | None
    ) -> None:
        """A size that the trace does not need changed may be no count at all, such as a width."""
        added = [size for size in self._resizings[kind] if size not in known]
        for size in added if len(added) > 1 else ():
            kept = self._resizings[kind]
            self._resizings[kind] = {each: how for each, how in kept.items() if each != size}
            again = self._check(rank)
            if again is not None and (reached is None or again.progress < reached.progress):
                self._resizings[kind] = kept

    def _check(self, rank: int) -> _Failure | None:
        runner = _Rank(self._model, self._trace, self.blocks, rank)
        for name, values in self.attributes().items():
            set_sizes(runner.modules[name], values, rank)
        try:
            for example, run in runner.run(self._trace.examples):
                for at, result in enumerate(results_in(run())):
                    runner.compare(
                        result, self._trace.digests.get((example.name, at)), "the results"
                    )
        except _Mismatch as error:
            return _Failure(runner.last, runner.progress, str(error))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            return _Failure(runner.last, runner.progress, f"its code would fail: {cause}")
        return None
