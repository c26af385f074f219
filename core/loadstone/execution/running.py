"""What every run of a plan shares, whether it fills a model or writes files."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from loadstone.errors import warn
from loadstone.execution.ties import untie_differing
from loadstone.planning.draft import Draft
from loadstone.planning.plan import Plan, Report
from loadstone.planning.planner import Work
from loadstone.ranks.agreement import agree, plan_of, samples_of
from loadstone.ranks.team import Team

_REPORT = "_loadstone_report"


class Clock:
    def __init__(self) -> None:
        self._timings = {"plan": 0.0, "download": 0.0, "read": 0.0, "total": 0.0}
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        last, self._last = self._last, time.perf_counter()
        self._timings[phase] += self._last - last
        self._timings["total"] += self._last - last

    def report(self, plan: Plan) -> Report:
        self.lap("read")
        return Report(**vars(plan), timings=self._timings)


@contextmanager
def timed() -> Iterator[Clock]:
    # Tensors made under the caller's inference mode could never be trained.
    with torch.inference_mode(False), torch.no_grad():
        yield Clock()


def ready(draft: Draft, make_plan: Callable[[Draft], Work], clock: Clock, team: Team) -> Work:
    """Plan, download, settle what only values can tell, and give the warnings."""
    work = make_plan(draft)
    agree(team, lambda: plan_of(draft, work))
    clock.lap("plan")
    for checkpoint in (draft.checkpoint, *(each.checkpoint for each in draft.lora.adapters)):
        if checkpoint is not None and checkpoint.folder is not None:
            team.meanwhile(functools.partial(checkpoint.folder.fetch, checkpoint.files))
    clock.lap("download")
    if untied := untie_differing(draft.model, work):
        work = make_plan(draft)
    agree(team, lambda: samples_of(work))
    plan = dataclasses.replace(work.plan, warnings=(*work.plan.warnings, *untied))
    for message in plan.warnings:
        warn(message)
    return dataclasses.replace(work, plan=plan)


def attach_report(model: nn.Module, report: Report) -> None:
    vars(model)[_REPORT] = report


def report_of(model: nn.Module) -> Report | None:
    """The report of a model, or of the one that it wraps."""
    return next((vars(each)[_REPORT] for each in model.modules() if _REPORT in vars(each)), None)
