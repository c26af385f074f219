"""The check that one rank's fake model computes its shard of what the full one computed.

The inputs of every matmul are compared, so a wrong head, offset, scale or slope shows, whatever the
analysis concluded. In place of an all-reduce, row-parallel results are multiplied by a negative
factor that a hook divides out again. That is right only if everything between the two is linear.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from loadstone_tp.plan import LocalSizes, set_local_sizes, shard_arguments
from loadstone_tp.tracing import size_attributes
from loadstone_tp.tracing.blocks import Block, groups_in
from loadstone_tp.tracing.fake_model import WeightSpec
from loadstone_tp.tracing.groups import ColRowGroup
from loadstone_tp.tracing.interpreter import Interpreter, Matmul, digest, first_line
from loadstone_tp.tracing.trace import Trace

_FACTOR = -0.5
_TOLERANCE = 2e-3
_MAX_GUESSES = 80
_MAX_SEARCHES = 6


class _Mismatch(Exception):
    pass


@dataclass(frozen=True)
class _Failure:
    """`group` ran last, and `progress` counts the row-parallel matmuls with correct inputs."""

    group: ColRowGroup
    progress: int
    reason: str


class _RankInterpreter(Interpreter):
    def __init__(self, model: nn.Module, trace: Trace, blocks: Sequence[Block], rank: int):
        self._trace, self._rank = trace, rank
        self._groups = {name: group for group in groups_in(blocks) for name in group.shardings}
        self._biases = {name for block in blocks for name in block.biases}
        self._partial = {op.weight for block in blocks for op in block.partial_ops}
        self._last_group, self._progress = blocks[0].groups[0], 0
        super().__init__(model, trace.eager, trace.materialized)
        self._modules = modules = dict(self.fake_model.named_modules())
        for block in blocks:
            for name, positions in block.partial_outputs.items():
                modules[name].register_forward_hook(functools.partial(_unscale, positions))
        for group in groups_in(blocks):
            for name, arguments in group.per_head_arguments.items():
                shard_arguments(modules[name], arguments, rank)

    def check(self, local_sizes: LocalSizes) -> _Failure | None:
        for name, sizes in local_sizes.items():
            set_local_sizes(self._modules[name], sizes, self._rank)
        try:
            for example in self._trace.examples:
                for index, result in enumerate(self.run(example)):
                    _compare(result, self._trace.digests.get((example.name, index)), "the results")
        except _Mismatch as error:
            reason = str(error)
        except Exception as error:
            reason = f"its code would fail: {first_line(error)}"
        else:
            return None
        return _Failure(self._last_group, self._progress, reason)

    def weight_spec(self, name: str, shape: tuple[int, ...]) -> WeightSpec:
        if name not in self._groups:
            return WeightSpec(name, shape, scale=_FACTOR if name in self._biases else 1.0)
        sharding = self._groups[name].shardings[name]
        return WeightSpec(name, shape, sharding.dim, torch.from_numpy(sharding.indices[self._rank]))

    def output_scale(self, weight: str) -> float:
        return _FACTOR if weight in self._partial else 1.0

    def on_matmul(self, matmul: Matmul) -> None:
        name, group = matmul.weight, self._groups.get(matmul.weight)
        is_row = group is not None and group.shardings[name].style == "row"
        expected = self._trace.digests.get(matmul.key)
        if group is not None and is_row and expected is not None:
            self._last_group, expected = group, expected[slice(*group.bounds[self._rank])]
            if not expected.isfinite().all():
                raise _Mismatch(f"the inputs of {name} could not be checked")
        elif name in self._partial and expected is not None:
            expected = expected * _FACTOR
        _compare(matmul.inputs, expected, f"the inputs of {name}")
        self._last_group = group or self._last_group
        self._progress += is_row


def _compare(values: torch.Tensor, expected: torch.Tensor | None, what: str) -> None:
    found = digest(values)
    if expected is None or found.shape != expected.shape:
        raise _Mismatch(f"{what} would have another shape")
    if torch.equal(found, expected):  # This is the usual case, and by far the cheaper test.
        return
    finite = expected.isfinite()
    atol = _TOLERANCE * float(expected[finite].abs().mean()) if finite.any() else 0.0
    if not torch.allclose(found, expected, _TOLERANCE, atol, equal_nan=True):
        raise _Mismatch(f"{what} would have other values")


def _unscale(positions: set[int | None], module: nn.Module, args: Any, output: Any) -> Any:
    if None in positions:
        return output / _FACTOR
    return type(output)(each / _FACTOR if i in positions else each for i, each in enumerate(output))


class Verifier:
    """Finds the size attributes with which the blocks compute correctly, or drops the blocks.

    Groups with the same classes, shapes and bounds are of one kind, and pass or fail together.
    """

    def __init__(self, model: nn.Module, trace: Trace, blocks: Sequence[Block]):
        self._model, self._trace, self.blocks = model, trace, list(blocks)
        self._modules = dict(model.named_modules())
        self._kinds = {group: self._find_kind(group) for group in groups_in(blocks)}
        self._guesses: dict[object, size_attributes.Guess] = defaultdict(dict)
        self._searches: Counter[object] = Counter()

    def drop_failing_blocks(self) -> dict[str, str]:
        """Return the reason for each matrix that was dropped."""
        reasons: dict[str, str] = {}
        while failed := self._find_failure():
            rank, failure = failed
            if self._search_sizes(rank, failure.group, failure.progress):
                continue
            cause = self._find_cause(rank, failure)
            if cause is not failure.group and self._search_sizes(rank, cause, failure.progress):
                continue
            dropped = self._blocks_like(cause)
            self.blocks = [block for block in self.blocks if block not in dropped]
            self.blocks += [part for block in dropped for part in block.merged_from]
            for group in groups_in(block for block in dropped if not block.merged_from):
                reasons |= dict.fromkeys(group.matrices, f"on one rank, {failure.reason}")
        return reasons

    def local_sizes(self, blocks: Sequence[Block]) -> LocalSizes:
        result: LocalSizes = {}
        for group in groups_in(blocks):
            guess = self._guesses[self._kinds[group]]
            for name, sizes in size_attributes.apply_guess(group, guess, self._modules).items():
                result.setdefault(name, {}).update(sizes)
        return result

    def _check(self, rank: int, blocks: Sequence[Block]) -> _Failure | None:
        interpreter = _RankInterpreter(self._model, self._trace, blocks, rank)
        return interpreter.check(self.local_sizes(blocks))

    def _find_kind(self, group: ColRowGroup) -> object:
        classes = tuple(type(self._modules[name]) for name in size_attributes.find_modules(group))
        return classes, tuple(self._trace.shapes[n] for n in group.shardings), tuple(group.bounds)

    def _blocks_like(self, group: ColRowGroup) -> list[Block]:
        return [b for b in self.blocks if self._kinds[group] in map(self._kinds.get, b.groups)]

    def _find_failure(self) -> tuple[int, _Failure] | None:
        """Of the ranks with the same shapes only the last is run, as its offsets are largest."""
        groups = groups_in(self.blocks)
        sizes = [sharding.sizes for group in groups for sharding in group.shardings.values()]
        for rank in {shapes: i for i, shapes in enumerate(zip(*sizes, strict=True))}.values():
            if failure := self._check(rank, self.blocks):
                return rank, failure
        return None

    def _find_cause(self, rank: int, failure: _Failure) -> ColRowGroup:
        """Find a group without whose kind the failure goes away. It is usually the last to run."""
        others = {self._kinds[group]: group for group in groups_in(self.blocks)}
        del others[self._kinds[failure.group]]
        for group in (failure.group, *others.values()):
            suspects = self._blocks_like(group)
            rest = [block for block in self.blocks if block not in suspects]
            again = self._check(rank, rest) if rest else None
            if again is None or again.reason != failure.reason:
                return group
        return failure.group

    def _search_sizes(self, rank: int, group: ColRowGroup, progress: int) -> bool:
        """Return whether some guess for the group's kind lets the run get beyond `progress`."""
        kind = self._kinds[group]
        self._searches[kind] += 1
        if self._searches[kind] > _MAX_SEARCHES:
            return False
        known = self._guesses[kind]
        guesses = size_attributes.make_guesses(group, known, self._modules)
        for guess in itertools.islice(guesses, _MAX_GUESSES):
            self._guesses[kind] = guess
            again = self._check(rank, self.blocks)
            if again is None or again.progress > progress:
                if len(added := [size for size in guess if size not in known]) > 1:
                    self._prune(kind, added, rank, again)
                return True
        self._guesses[kind] = known
        return False

    def _prune(
        self, kind: object, sizes: Sequence[object], rank: int, best: _Failure | None
    ) -> None:
        """Undo each change that the run does not need, since its attribute may be no count."""
        for size in sizes:
            guess = self._guesses[kind]
            self._guesses[kind] = {each: guess[each] for each in guess if each != size}
            again = self._check(rank, self.blocks)
            if again is not None and (best is None or again.progress < best.progress):
                self._guesses[kind] = guess
