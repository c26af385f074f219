"""The suite for a strategy. Ranks only report what they compute, and this process judges it."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch

import loadstone
from loadstone.planning.plan import PlanEntry
from loadstone.plugins.manager import PluginManager
from loadstone.testing.comparisons import (
    EXACT,
    HALF,
    forward,
    inputs_for,
    logits,
    require,
    require_close,
    require_equal,
    require_same_model,
)
from loadstone.testing.ranks import on_ranks
from loadstone.testing.suite import Options, Suite, manager_with

Batch = Mapping[str, torch.Tensor]

_LEARNING_RATE = 0.1


@dataclass(frozen=True)
class _Job:
    """What every rank is told."""

    plugin: object
    source: Path
    options: Options
    batch: Batch
    saved: Path

    def load(self, **more: Any) -> Any:
        plugins = manager_with(self.plugin)
        return loadstone.load(self.source, **self.options, **more, plugins=plugins)

    def finish(self, model: Any) -> torch.Tensor:
        with torch.no_grad():
            result = forward(model, self.batch)
        loadstone.save(model, self.saved)
        return result

    def infer(self, **more: Any) -> tuple[torch.Tensor, tuple[PlanEntry, ...]]:
        model = self.load(**more)
        return self.finish(model), loadstone.report(model).entries

    def train(self, batches: Sequence[Batch]) -> torch.Tensor:
        model = self.load()
        _step(model, [batches[int(os.environ["RANK"])]])
        return self.finish(model)


def _step(model: Any, batches: Sequence[Batch]) -> None:
    """One step of plain descent, in eval mode so that dropout is off."""
    optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE, foreach=False)
    for batch in batches:
        scores = forward(model, batch).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(scores, batch["input_ids"].flatten().flip(0))
        (loss / len(batches)).backward()
    optimizer.step()


class StrategySuite(Suite):
    """Set `plugin` and `strategy`. The tests start real ranks on this machine.

    Attributes:
        strategy: as `loadstone.load` takes it. It and `plugin` are sent to the ranks by
            cloudpickle, so their classes must be importable or local to a function.
        world_size: how many ranks.
        data_parallel: whether each rank trains on a batch of its own, with the gradients averaged.
            Otherwise all get the same batch.
    """

    strategy: object
    world_size: int = 2
    data_parallel: bool = False

    @pytest.fixture
    def _job(self, model: Any, options: Options, _folder: Path, tmp_path: Path) -> _Job:
        options = {"device": "cpu", **options, "strategy": self.strategy}
        return _Job(self.plugin, _folder, options, inputs_for(model), tmp_path / "saved")

    def test_ranks_follow_their_plans_and_compute_the_whole_model(
        self, model: Any, _manager: PluginManager, _job: _Job
    ) -> None:
        size, expected = self.world_size, logits(model)
        for rank, (result, entries) in enumerate(on_ranks(size, _job.infer)):
            require_close(result, expected, EXACT, f"The logits on rank {rank}")
            plan = loadstone.plan(
                _job.source, **_job.options, world_size=size, rank=rank, plugins=_manager
            )
            for entry in entries:
                planned = plan[entry.name]
                same = (entry.region, entry.held_shape) == (planned.region, planned.held_shape)
                require(same, f"Rank {rank} holds another part of {entry.name} than was planned.")
        require_same_model(loadstone.load(_job.saved, device="cpu", plugins=_manager), model)

    def test_low_bit_weights_are_those_of_one_process(
        self, _manager: PluginManager, _job: _Job
    ) -> None:
        results = on_ranks(self.world_size, partial(_job.infer, quantize="int4"))
        whole = loadstone.load(_job.source, device="cpu", quantize="int4", plugins=_manager)
        for rank, (result, _) in enumerate(results):
            require_close(result, logits(whole), HALF, f"The int4 logits on rank {rank}")
        saved = loadstone.load(_job.saved, device="cpu", plugins=_manager)
        require_equal(saved.state_dict(), whole.state_dict(), "The saved int4 model")

    def test_a_training_step_is_that_of_one_process(
        self, model: Any, _manager: PluginManager, _job: _Job
    ) -> None:
        batches = [inputs_for(model, rank * self.data_parallel) for rank in range(self.world_size)]
        results = on_ranks(self.world_size, partial(_job.train, batches))
        _step(whole := copy.deepcopy(model), batches)
        saved = loadstone.load(_job.saved, device="cpu", plugins=_manager).state_dict()
        before = model.state_dict()
        for name, after in whole.state_dict().items():
            # Beside the gradient's own error, there is the rounding of the weight that it moves.
            allowed = 10 * EXACT * (after - before[name]).norm() + 1e-6 * after.norm()
            require((saved[name] - after).norm() <= allowed, f"The gradient of {name} is wrong.")
        for rank, result in enumerate(results):
            require_close(result, logits(whole), EXACT, f"After a step, the logits on rank {rank}")
