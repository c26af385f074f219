"""Where a load's bytes go: into a model, a folder or a file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import nn

from loadstone.pipeline.downloads import Downloads
from loadstone.planning.jobs import Job
from loadstone.planning.plan import Plan
from loadstone.planning.planner import BoundPlan


@dataclass(frozen=True)
class Result:
    """What a run of the pipeline returns.

    Attributes:
        model: the model as the caller gets it. It is empty unless it was the destination.
        unwrapped: the model within any wrapper that a plugin or an adapter put around it.
        plan: the plan, which is a `Report` if it ran.
    """

    model: nn.Module
    unwrapped: nn.Module
    plan: Plan


class Destination(Protocol):
    """The pipeline makes one for each run, and calls these methods in order."""

    def check(self, plan: BoundPlan) -> None:
        """Refuse a plan that this destination cannot take. Nothing has been downloaded yet."""

    def prepare(self, plan: BoundPlan) -> None:
        """Do what must precede the first weight."""

    def fill(self, jobs: Sequence[Job], downloads: Downloads) -> None:
        """Stream each job's source to its place, and finish the downloads that it needs."""

    def finish(self, plan: BoundPlan) -> Result:
        """Do what needs all the weights, and make the report."""
