"""The timings of a report."""

import time

from loadstone.planning.plan import Plan, Report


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
