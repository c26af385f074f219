"""The layouts that plugins offer, the order of their steps, and a record of those that ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import torch

from loadstone.base.errors import (
    CheckpointError,
    OptionError,
    PluginError,
    did_you_mean,
    join_names,
)
from loadstone.checkpoint import Checkpoint
from loadstone.lazy.node import Node
from loadstone.lazy.tensor import as_lazy, node_of
from loadstone.plugins.claims import Claim, blame_plugin, highest_priority
from loadstone.plugins.layout import Layout, Stage, Step, StepContext

Tensors = Mapping[str, torch.Tensor]


class UnsuitedLayout(CheckpointError):
    """A layout has no steps for the model's architecture."""


class Layouts:
    def __init__(self, claims: Sequence[Claim[Layout | Step]]):
        # These steps are not listed in a layout. A plugin returned each on its own.
        self._standalone = [Claim(c.plugin, c.answer) for c in claims if isinstance(c.answer, Step)]
        layouts: dict[str, list[Claim[Layout]]] = defaultdict(list)
        for claim in claims:
            if isinstance(claim.answer, Layout):
                layouts[claim.answer.name].append(Claim(claim.plugin, claim.answer))
        self.by_name = {
            name: highest_priority(layouts[name], lambda _: 0, f"the layout {name!r}")
            for name in sorted(layouts)
        }
        for claim in self.by_name.values():
            if decoding := [step.name for step in claim.answer.steps if step.stage == "decode"]:
                raise PluginError(
                    f"Plugin {claim.plugin} lists {decoding[0]!r} in the layout "
                    f"{claim.answer.name!r}, but the stage 'decode' runs before a layout is "
                    "chosen. Answer it alone."
                )

    def find(self, name: str) -> Claim[Layout]:
        if name not in self.by_name:
            raise OptionError(
                f"There is no layout {name!r}.{did_you_mean(name, self.by_name)} "
                f"The known layouts: {', '.join(self.by_name)}."
            )
        return self.by_name[name]

    def detect(self, tensors: Tensors, where: str) -> Claim[Layout]:
        found = []
        for claim in self.by_name.values():
            with blame_plugin(claim.plugin, f"detecting the layout {claim.answer.name!r}"):
                if claim.answer.detect(tensors):
                    found.append(claim)
        if not found:
            raise CheckpointError(
                f"The names in {where} ({join_names(tensors, 3)}) follow no known layout: "
                f"{', '.join(self.by_name)}."
            )
        return highest_priority(found, lambda layout: layout.priority, f"the layout of {where}")

    def decode_steps(self, quant_method: str | None) -> list[Claim[Step]]:
        steps = [
            claim
            for claim in self._standalone
            if claim.answer.stage == "decode" and claim.answer.decodes in (None, quant_method)
        ]
        # Steps that strip wrappers' names go first, so that a decoder finds a weight's scales.
        return _insert_steps([], sorted(steps, key=lambda claim: claim.answer.decodes is not None))

    def find_quantization_config(
        self, checkpoint: Checkpoint, config: Mapping[str, Any]
    ) -> Mapping[str, Any] | None:
        """The first that a step finds for itself, with that step's ``quant_method``."""
        for claim in self._standalone:
            step = claim.answer
            with blame_plugin(claim.plugin, f"looking for the config of {step.name!r}"):
                found = step.find_config(checkpoint, config) if step.find_config else None
            if found is not None:
                return {**found, "quant_method": step.decodes}
        return None

    def quant_methods(self) -> list[str]:
        return sorted({claim.answer.decodes for claim in self._standalone if claim.answer.decodes})

    def steps_for(
        self, name: str | None, architecture: str | None, quant_method: str | None
    ) -> list[Claim[Step]]:
        """The steps of a layout and of those it chains to, for one architecture, in order.

        The steps that are for every layout come last. If `name` is None, there are only those.
        """

        def for_architecture(claims: Sequence[Claim[Step]]) -> list[Claim[Step]]:
            return [
                claim
                for claim in claims
                if not claim.answer.architectures or architecture in claim.answer.architectures
            ]

        standalone = [c for c in self._standalone if c.answer.decodes in (None, quant_method)]
        steps: list[Claim[Step]] = []
        chain: list[str] = []
        current = name
        while current is not None:
            if current in chain:
                raise PluginError(f"Layouts chain in a circle: {' > '.join([*chain, current])}.")
            chain.append(current)
            claim = self.find(current)
            own = [Claim(claim.plugin, step) for step in claim.answer.steps]
            added = [each for each in standalone if each.answer.layout == current]
            if (own or added) and not for_architecture(own + added):
                known = sorted({a for each in own + added for a in each.answer.architectures})
                raise UnsuitedLayout(
                    f"The layout {current!r} has steps for {', '.join(known)} models, "
                    + (
                        f"and none for {architecture!r}."
                        if architecture
                        else "so it needs to know which model this is. Pass config=."
                    )
                )
            steps = _insert_steps([*steps, *for_architecture(own)], for_architecture(added))
            current = claim.answer.then
        shared = [c for c in standalone if not c.answer.layout and c.answer.stage != "decode"]
        steps = _insert_steps(steps, for_architecture(shared))
        return sorted(steps, key=lambda claim: get_args(Stage).index(claim.answer.stage))


def _insert_steps(steps: list[Claim[Step]], additions: Sequence[Claim[Step]]) -> list[Claim[Step]]:
    """Put each addition before the step that it names, or else at the end."""
    steps = list(steps)
    pending = sorted(additions, key=lambda claim: claim.answer.before is not None)
    while pending:
        # A step waits for the one that it must precede, if that is still to be placed.
        waiting = {claim.answer.name for claim in pending}
        ready = (at for at, claim in enumerate(pending) if claim.answer.before not in waiting)
        claim = pending.pop(next(ready, 0))
        before, stage = claim.answer.before, claim.answer.stage
        names = [step.answer.name if step.answer.stage == stage else None for step in steps]
        if before is not None and before not in names:
            raise PluginError(
                f"Plugin {claim.plugin} puts {claim.answer.name!r} before {before!r}, which is not "
                f"a step of the stage {stage!r}. Those are: {', '.join(filter(None, names))}."
            )
        steps.insert(len(steps) if before is None else names.index(before), claim)
    owners: dict[str, str] = {}
    for claim in steps:
        if claim.answer.name in owners:
            raise PluginError(
                f"The step {claim.answer.name!r} is given twice, by {owners[claim.answer.name]} "
                f"and by {claim.plugin}."
            )
        owners[claim.answer.name] = claim.plugin
    return steps


class StepHistory:
    """Runs steps, and remembers which of them touched each checkpoint tensor."""

    def __init__(self) -> None:
        # Each step that has run, in order, with the leaves of the tensors that it changed.
        self._leaves: dict[str, set[Node]] = {}

    def copy(self) -> StepHistory:
        history = StepHistory()
        history._leaves = {step: set(leaves) for step, leaves in self._leaves.items()}
        return history

    def run(
        self, steps: Sequence[Claim[Step]], stage: Stage, tensors: Tensors, context: StepContext
    ) -> Tensors:
        for claim in steps:
            step = claim.answer
            if step.stage != stage:
                continue
            with blame_plugin(claim.plugin, f"the step {step.name!r}"):
                result = step.apply(dict(tensors), context)
                if not isinstance(result, Mapping) or not all(
                    isinstance(name, str) and isinstance(tensor, torch.Tensor)
                    for name, tensor in result.items()
                ):
                    raise TypeError("a step must return a mapping from names to tensors")
            result = {name: as_lazy(tensor) for name, tensor in result.items()}
            self.record(step.name, tensors, result)
            tensors = result
        return tensors

    def record(self, step: str, before: Tensors, after: Tensors) -> None:
        leaves = self._leaves.setdefault(step, set())
        for name, tensor in after.items():
            if before.get(name) is not tensor:
                leaves.update(node for node in node_of(tensor).walk() if not node.inputs)

    @property
    def steps(self) -> list[str]:
        """The names of all steps that have run, in order."""
        return list(self._leaves)

    def steps_behind(self, source: Node) -> tuple[str, ...]:
        """The names of the steps that touched any checkpoint tensor which `source` reads."""
        nodes = set(source.walk())
        return tuple(step for step, leaves in self._leaves.items() if leaves & nodes)
