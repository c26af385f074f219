"""Running pytest inside this process, since a new one would spend seconds importing torch."""

import sys
from dataclasses import dataclass, field

import pytest


@dataclass(eq=False)
class Outcomes:
    """Tests by their ids without the file. `failed` and `skipped` hold the messages."""

    passed: list = field(default_factory=list)
    failed: dict = field(default_factory=dict)
    skipped: dict = field(default_factory=dict)

    def pytest_collectreport(self, report):
        if report.failed:
            self.failed[report.nodeid] = report.longreprtext

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.partition("::")[2]
        if report.failed:
            self.failed[name] = report.longreprtext
        elif report.skipped:
            self.skipped[name] = report.longrepr[2]
        elif report.when == "call":
            self.passed.append(name)


def run_pytest(scratch, *arguments):
    outcomes, before = Outcomes(), set(sys.modules)
    quiet = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    apart = ["--disable-plugin-autoload", "--import-mode=importlib", f"--basetemp={scratch}"]
    try:
        pytest.main([*quiet, *apart, *map(str, arguments)], plugins=[outcomes])
    finally:
        # Another package's tests may come to have the same names.
        for name in set(sys.modules) - before:
            if name.rpartition(".")[2].startswith("test_") and name.startswith(
                ("test", "loadstone-")
            ):
                del sys.modules[name]
    return outcomes
