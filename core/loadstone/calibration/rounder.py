"""One pass through the model, which rounds each matrix just before it is first used.

Every layer therefore sees what the layers before it give once they are quantized. Only one dense
matrix, its statistics and the activations are in memory. The results go to a temporary file.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from loadstone.base.errors import CheckpointError
from loadstone.calibration.batches import Batch, run_batch
from loadstone.calibration.gptq import Hessian, mean_squares, round_with_feedback
from loadstone.calibration.grid import Grid
from loadstone.calibration.heap import Heap
from loadstone.calibration.lockstep import Lockstep, Stop
from loadstone.calibration.scratch import ScratchFile
from loadstone.calibration.streamed import Weight
from loadstone.devices.backend import Backend
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.reshape import Reshape
from loadstone.lazy.views import Concatenate
from loadstone.lowbit.encoding import Encoding, Fields
from loadstone.lowbit.packed import Packed
from loadstone.model.linear import is_embedding
from loadstone.planning.calibration import CHUNK_ELEMENTS, MIN_TOKENS


@dataclass(frozen=True)
class Target:
    """What a weight is to be rounded to. `peak` is for the encodings that need one."""

    encoding: Encoding
    peak: Node | None = None


@dataclass(frozen=True)
class _Use:
    weight: Weight
    matrix: int
    inputs: torch.Tensor


class Rounder:
    """Observes a streamed model.

    Attributes:
        unseen: for each weight, how many of its matrices saw too few tokens to be calibrated.
    """

    def __init__(
        self,
        targets: Mapping[Weight, Target],
        effort: str,
        scratch: ScratchFile,
        advance: Callable[[int], None],
    ):
        self._targets, self._effort = targets, effort
        self._scratch, self._advance = scratch, advance
        self._heap = Heap()
        self._lockstep = Lockstep[_Use](self._heap)
        self._parts: dict[tuple[Weight, int], dict[str, Node]] = {}
        self._latest: tuple[Weight, int, torch.Tensor] | None = None
        self._statistics: tuple[list[torch.Tensor], Hessian | torch.Tensor] | None = None
        self._head: Weight | None = None
        self.unseen = dict.fromkeys(targets, 0)
        # Experts are visited one after another, each with all of its matrices.
        modules = {weight.job.param.module: 0 for weight in targets}
        self._modules = {module: place for place, module in enumerate(modules)}
        self._places = {weight: place for place, weight in enumerate(targets)}

    def run(
        self, model: nn.Module, head: Weight | None, batches: Sequence[Batch], backend: Backend
    ) -> None:
        """A pass ends at the `head`, whose outputs are large and of no use."""
        self._head = head
        for weight in self._targets:
            # An embedding has no inputs. One that is tied to the head waits for those of the head.
            if weight is not head and _is_looked_up(weight):
                alike = torch.ones(weight.columns, dtype=torch.float32, device=weight.device)
                self._round(weight, 0, alike)
        works = [functools.partial(_run_in_thread, model, batch, backend) for batch in batches]
        self._lockstep.run(works, self._key, self._serve)
        self._latest = self._statistics = None
        for weight in self._targets:
            for matrix in range(weight.matrices):
                if matrix not in weight.replaced:
                    self._round(weight, matrix, None)

    def result(self, weight: Weight) -> dict[str, Node]:
        """The tensors of a weight's canonical packing."""
        parts = [self._parts[weight, matrix] for matrix in range(weight.matrices)]
        return {
            key: Reshape(
                Concatenate([each[key] for each in parts], 0), (*weight.stack, *like.shape)
            )
            for key, like in parts[0].items()
        }

    def forward(self, weight: Weight, matrix: int, inputs: torch.Tensor) -> torch.Tensor | None:
        if weight in self._targets and matrix not in weight.replaced:
            self._lockstep.pause(_Use(weight, matrix, inputs))
        if weight is self._head:
            raise Stop
        if self._latest is not None and self._latest[:2] == (weight, matrix):
            return F.linear(inputs, self._latest[2])
        return None

    def backward(self, weight: Weight, gradients: torch.Tensor) -> None:
        """No gradient is computed in this pass."""

    def _key(self, use: _Use) -> tuple[int, ...]:
        return self._modules[use.weight.job.param.module], use.matrix, self._places[use.weight]

    def _serve(self, uses: list[_Use]) -> None:
        weight, inputs = uses[0].weight, [use.inputs for use in uses]
        self._latest = None
        statistics = self._measure(weight, inputs) if sum(map(len, inputs)) >= MIN_TOKENS else None
        dense = self._round(weight, uses[0].matrix, statistics, keep=weight is not self._head)
        self._latest = None if dense is None else (weight, uses[0].matrix, dense)
        if weight.columns > weight.rows:  # No other layer shares the inputs of one that narrows.
            self._statistics = None

    def _measure(self, weight: Weight, inputs: list[torch.Tensor]) -> Hessian | torch.Tensor:
        """Layers that share their inputs, as q, k and v do, share their statistics."""
        if self._statistics is None or not _are_same(self._statistics[0], inputs):
            self._statistics = None
            if not (squares := mean_squares(inputs)).isfinite().all():
                raise CheckpointError(
                    f"Cannot calibrate {weight.name}: its inputs hold NaN or infinity. Check the "
                    "calibration data, and the checkpoint with `loadstone verify`."
                )
            is_full = self._effort == "full"
            self._statistics = inputs, Hessian.of(inputs, squares) if is_full else squares
        return self._statistics[1]

    def _round(
        self,
        weight: Weight,
        matrix: int,
        statistics: Hessian | torch.Tensor | None,
        keep: bool = False,
    ) -> torch.Tensor | None:
        """Round one matrix, some rows at a time. With `keep`, returns its new values."""
        encoding, shape = self._targets[weight].encoding, (weight.rows, weight.columns)
        dense = torch.empty(shape, device=weight.device, dtype=torch.float32) if keep else None
        packed = Packed.empty(encoding.canonical(*shape), weight.device)
        step = max(1, CHUNK_ELEMENTS // weight.columns)
        for start in range(0, weight.rows, step):
            self._heap.trim()
            rows = weight.read(matrix, range(start, min(start + step, weight.rows)))
            try:
                fields = self._choose(rows, self._targets[weight], statistics)
            except ValueError as error:
                raise CheckpointError(f"Cannot quantize {weight.name}: {error}.") from error
            packed.packing.write(packed.stored, start, fields)
            self._advance(rows.numel())
            if dense is not None:
                dense[start : start + step] = encoding.decode(fields)
        parts: dict[str, Node] = {k: self._scratch.append(t) for k, t in packed.stored.items()}
        self._parts[weight, matrix] = parts
        weight.replaced[matrix] = Encoded.of_canonical(encoding, parts, shape, torch.float32)
        self.unseen[weight] += statistics is None
        return dense

    def _choose(
        self, rows: torch.Tensor, target: Target, statistics: Hessian | torch.Tensor | None
    ) -> Fields:
        peak = None if target.peak is None else target.peak.read(Region(())).to(rows.device)
        if statistics is None:
            return target.encoding.encode_with_peak(rows, peak)
        grid = Grid(target.encoding, rows.shape[1], rows.device)
        if isinstance(statistics, Hessian):
            return round_with_feedback(grid, rows, statistics, peak)
        return grid.search(rows, statistics, peak)


def _is_looked_up(weight: Weight) -> bool:
    return any(is_embedding(slot.module) for slot in weight.job.match.slots)


def _run_in_thread(model: nn.Module, batch: Batch, backend: Backend) -> None:
    backend.activate()
    with torch.no_grad():
        run_batch(model, batch)


def _are_same(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """Whether they view the same memory. `first` is kept alive, so none of it has been reused."""

    def views(tensors: Sequence[torch.Tensor]) -> list[object]:
        return [(each.data_ptr(), each.shape, each.stride()) for each in tensors]

    return views(first) == views(second)
