"""Timing a load, and keeping its report with the model."""

import time

from torch import nn

from loadstone.planning.plan import Plan, Report

_REPORT = "_loadstone_report"


class Clock:
    def __init__(self) -> None:
        self._timings = {"plan": 0.0, "download": 0.0, "read": 0.0, "total": 0.0}
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        last, self._last = self._last, time.perf_counter()
        self._timings[phase] = self._timings.get(phase, 0.0) + self._last - last
        self._timings["total"] += self._last - last

    def report(self, plan: Plan) -> Report:
        self.lap("read")
        return Report(**vars(plan), timings=self._timings)


def attach_report(model: nn.Module, report: Report) -> None:
    vars(model)[_REPORT] = report


def find_report(model: nn.Module) -> Report | None:
    """The report of a model, or of the one that it wraps."""
    return next((vars(each)[_REPORT] for each in model.modules() if _REPORT in vars(each)), None)
