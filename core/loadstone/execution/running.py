"""What every run of a plan shares, whether it fills a model or writes files."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from loadstone.errors import hiding_secrets, warn
from loadstone.execution.clock import Clock
from loadstone.execution.downloads import Downloads
from loadstone.execution.ties import untie_differing
from loadstone.planning.draft import Draft
from loadstone.planning.plan import Report
from loadstone.planning.planner import Work
from loadstone.ranks.agreement import agree, plan_of, samples_of
from loadstone.ranks.team import Team

_REPORT = "_loadstone_report"


@contextmanager
def timed() -> Iterator[Clock]:
    # Tensors made under the caller's inference mode could never be trained.
    with torch.inference_mode(False), torch.no_grad(), hiding_secrets():
        yield Clock()


def ready(
    draft: Draft, make_plan: Callable[[Draft], Work], clock: Clock, team: Team
) -> tuple[Work, Downloads]:
    """Plan, settle what only values can tell, and give the warnings.

    The downloads are left for the caller to finish, unless something here needs them.
    """
    work = make_plan(draft)
    agree(team, lambda: plan_of(draft, work))
    clock.lap("plan")
    downloads = Downloads(draft, team, clock)
    if not downloads.can_wait(work):
        downloads.finish()
    if untied := untie_differing(draft.model, work):
        work = make_plan(draft)
    agree(team, lambda: samples_of(work))
    plan = dataclasses.replace(work.plan, warnings=(*work.plan.warnings, *untied))
    for message in plan.warnings:
        warn(message)
    return dataclasses.replace(work, plan=plan), downloads


def attach_report(model: nn.Module, report: Report) -> None:
    vars(model)[_REPORT] = report


def report_of(model: nn.Module) -> Report | None:
    """The report of a model, or of the one that it wraps."""
    return next((vars(each)[_REPORT] for each in model.modules() if _REPORT in vars(each)), None)
