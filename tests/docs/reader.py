"""Someone who follows a page. Commands run in this process, since a new one takes seconds."""

import contextlib
import importlib
import io
import runpy
import shlex
import traceback
from functools import partial
from pathlib import Path

import loadstone
from loadstone.cli import app
from loadstone.testing.ranks import on_ranks
from tests.conformance.nested import run_pytest
from tests.plugins.installing import forget, install

ROOT = Path(__file__).parents[2]


class Unsupported(BaseException):
    """Not an `Exception`, so that it cannot pass for the failure that a sample expects."""


def _execute(sample, names):
    exec(sample.compiled(), {"__name__": "__main__", **names})


def _loadstone(arguments):
    assert not app(arguments, standalone_mode=False), "The status is not 0."


def _has(device):
    try:
        loadstone.PluginManager().select_device(loadstone.LoadRequest("a model", device=device))
    except loadstone.OptionError:
        return False
    return True


class Reader:
    """`given` are the names that a page's Python takes for granted."""

    def __init__(self, scratch, monkeypatch, given, hub):
        self._scratch, self._monkeypatch, self._given, self._hub = scratch, monkeypatch, given, hub
        self._names = {"__name__": "__main__", **given}
        self._printed, self._projects = None, []

    def follow(self, samples):
        try:
            for sample in samples:
                self._follow(sample)
        finally:
            self._forget_modules()

    def _follow(self, sample):
        marks = sample.marks
        if sample.language == "python":
            sample.compiled()
        if "output" in marks:
            for line in [] if self._printed is None else sample.code.splitlines():
                assert line.strip() in self._printed, f"{sample}: no {line!r} in\n{self._printed}"
            return
        self._printed = None
        offline = "hub" in marks and not self._hub
        if "skip" in marks or offline or ("device" in marks and not _has(marks["device"])):
            return
        printed, failure = io.StringIO(), None
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            try:
                self._run(sample)
            except Exception:
                failure = traceback.format_exc()
        self._printed = printed.getvalue() + (failure or "")
        if "fails" in marks:
            assert failure, f"{sample} does not fail."
        else:
            assert not failure, f"{sample} fails:\n{self._printed}"

    def _run(self, sample):
        if path := sample.marks.get("file"):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(sample.code, "utf-8")
            self._forget_modules()
        elif sample.language == "sh":
            for line in sample.code.replace("\\\n", " ").splitlines():
                self._command(shlex.split(line, comments=True))
        elif "ranks" in sample.marks:
            on_ranks(int(sample.marks["ranks"]), partial(_execute, sample, self._given))
        else:
            exec(sample.compiled(), self._names)

    def _command(self, words):
        match words:
            case []:
                pass
            case ["cd", folder]:
                self._monkeypatch.chdir(folder)
            case ["export", setting]:
                self._monkeypatch.setenv(*setting.split("=", 1))
            case ["loadstone", "run", *arguments] if "--tp" in arguments:
                size = int(arguments[arguments.index("--tp") + 1])
                on_ranks(size, partial(_loadstone, ["run", *arguments]))  # Not on new ranks.
            case ["loadstone", *arguments]:
                _loadstone(arguments)
            case ["python", script, *arguments] if script.endswith(".py"):
                self._monkeypatch.setattr("sys.argv", [script, *arguments])
                runpy.run_path(script, run_name="__main__")
            case ["pytest", *arguments]:
                outcomes = run_pytest(self._scratch / "pytest", *arguments)
                assert outcomes.passed
                assert not outcomes.failed, "\n".join(outcomes.failed.values())
            case ["pip", "install", "-e", target] if _is_project(Path(), target):
                self._projects.append(Path(target.partition("[")[0]).absolute())
                install(self._projects[-1:], self._scratch / "site", self._monkeypatch)
                self._monkeypatch.syspath_prepend(self._projects[-1])
            case ["pip", "install", *targets] if all(_is_project(ROOT, each) for each in targets):
                pass  # These are installed already, and tests/packaging installs them afresh.
            case _:
                raise Unsupported(f'Teach this file `{shlex.join(words)}`, or mark it skip="why".')

    def _forget_modules(self):
        for project in self._projects:
            forget(project)
        importlib.invalidate_caches()


def _is_project(root, target):
    return target.startswith(".") and (root / target.partition("[")[0] / "pyproject.toml").exists()
