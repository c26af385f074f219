"""Build every wheel, and use the packages as a user would, in a new environment.

Only other people's packages come from an index, at the versions in constraints.txt. Every step that
involves one of ours runs with ``--no-index``, or names the core's wheel by its path.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHIPPED = (".py", ".pyi", ".typed", ".template")
EXTENSIONS = set(re.findall(r'"loadstone[\w.]*\.(_\w+)"', (ROOT / "setup.py").read_text()))

CORE_ALONE = """
import sys, loadstone
from loadstone.testing import tiny_checkpoint

assert loadstone.__file__.startswith(sys.prefix), loadstone.__file__
assert {info.package for info in loadstone.PluginManager(strict=True).plugins} == {"loadstone"}
tiny_checkpoint("tiny")
try:
    loadstone.load("tiny", strategy="tp")
except loadstone.OptionError as error:
    print(error)
"""
DISCOVERY = """
import sys, loadstone

print(*sorted({info.package for info in loadstone.PluginManager(strict=True).plugins}))
assert "torch" not in sys.modules
"""


def expect(condition, problem):
    if not condition:
        sys.exit(f"Failed: {problem}")


class Environment:
    """A virtual environment, and a working folder that is outside the checkout."""

    def __init__(self, home):
        self.home, self.started = home, time.monotonic()
        self.tools = home / "tools"
        venv.create(home / "venv", with_pip=True)
        self.bin = home / "venv" / ("Scripts" if os.name == "nt" else "bin")
        ambient = ("PYTHONPATH", "LOADSTONE_", "GIT_DIR", "GIT_INDEX", "GIT_WORK")
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(ambient)}
        self.variables |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

    def run(self, program, *arguments, cwd=None):
        command = [shutil.which(program, path=self.bin) or program, *map(str, arguments)]
        result = subprocess.run(
            command, cwd=cwd or self.home, env=self.variables, capture_output=True, text=True
        )
        output = result.stdout + result.stderr
        expect(not result.returncode, f"{' '.join(command)}\n{output}")
        return output

    def fetch(self, verb, *arguments):
        self.run("python", "-m", "pip", verb, "-c", ROOT / "constraints.txt", *arguments)

    def offline(self, verb, *arguments, cwd=None):
        options = "--no-index", "--find-links", self.tools
        self.run("python", "-m", "pip", verb, *options, *arguments, cwd=cwd)

    def discovers(self, packages):
        found = self.run("python", "-c", DISCOVERY).split()
        expect(found == sorted(packages), f"discovered {found}, not {sorted(packages)}")

    def answers(self, *flags):
        options = "--prompt", "hello", "--max-new-tokens", "4", "--device", "cpu", *flags
        output = self.run("loadstone", "run", "tiny", *options)
        expect("Loaded in" in output and "Warning" not in output, output)
        return output

    def done(self, what):
        print(f"{time.monotonic() - self.started:4.0f} s  {what}", flush=True)


def snapshot(environment):
    """A repository of the working tree, so that builds leave nothing in the checkout."""
    repository = environment.home / "repository"
    listed = environment.run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    author = "-c", "user.name=check", "-c", "user.email=check@example.com"
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Snapshot"]):
        environment.run("git", *command, cwd=repository)
    return repository


def check_contents(wheel, sources):
    """The wheel has each file of the package in `sources`, and nothing outside that package."""
    package = wheel.name.partition("-")[0]
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (sources / package).rglob("*") if path.suffix in SHIPPED)
    due = {path.relative_to(sources).as_posix() for path in files} | {f"{package}/py.typed"}
    expect(due <= held, f"{wheel.name} lacks {sorted(due - held)}")
    strays = sorted(name for name in held if not name.startswith(f"{package}/"))
    expect(not strays, f"{wheel.name} also has {strays}")


def check_extensions(wheel):
    """An extension that does not compile fails no build, so only its absence shows it."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return
    if not shutil.which(sysconfig.get_config_var("CC").split()[0]):
        return
    with zipfile.ZipFile(wheel) as archive:
        built = {Path(name).name.removesuffix(".abi3.so") for name in archive.namelist()}
    expect(built >= EXTENSIONS, f"{wheel.name} lacks {sorted(EXTENSIONS - built)}")


def check(environment):
    repository, wheels = snapshot(environment), environment.home / "wheels"
    folders = [repository, *(path.parent for path in repository.glob("plugins/*/pyproject.toml"))]
    settings = [tomllib.loads((each / "pyproject.toml").read_text("utf-8")) for each in folders]
    packages = [each["project"]["name"] for each in settings]

    tools = {tool for each in settings for tool in each["build-system"]["requires"]}
    environment.fetch("download", "--dest", environment.tools, *tools)
    environment.offline("install", "--no-compile", *tools)
    environment.offline("wheel", "--no-deps", "--no-build-isolation", "-w", wheels, *folders)
    core, *plugins = (next(wheels.glob(f"{name.replace('-', '_')}-*.whl")) for name in packages)
    for wheel, sources in zip([core, *plugins], [repository / "core", *folders[1:]], strict=True):
        check_contents(wheel, sources)
    check_extensions(core)
    environment.done(f"{len(packages)} wheels build, each with all its files and py.typed")

    environment.fetch("install", "--no-compile", core)
    refusal = environment.run("python", "-c", CORE_ALONE)
    expect("pip install ./plugins/tp" in refusal, f'strategy="tp" with no plugin gave: {refusal}')
    environment.answers("--quantize", "int4")
    environment.done('the core alone runs a model, and says what strategy="tp" needs')

    needs = {need for each in settings[1:] for need in each["project"]["dependencies"]}
    needs |= set(settings[0]["project"]["optional-dependencies"]["testing"])
    others = [need for need in needs if not need.lower().startswith("loadstone")]
    environment.fetch("install", "--no-compile", *others)
    environment.offline("install", *plugins)
    environment.run("python", "-m", "pip", "check")
    environment.discovers(packages)
    environment.answers()
    environment.done("all plugins install, are discovered without torch, and a model runs")

    environment.run("loadstone", "new-plugin", "acme")
    environment.offline("install", "-e", ".[test]", cwd=environment.home / "loadstone-acme")
    environment.run("pytest", cwd=environment.home / "loadstone-acme")
    environment.done("a new plugin installs and passes its tests")

    environment.run("python", "-m", "pip", "uninstall", "--yes", "loadstone-acme", *packages)
    url = f"git+{repository.as_uri()}"
    environment.offline("install", url, f"{url}#subdirectory=plugins/tp")
    environment.discovers(["loadstone", "loadstone-tp"])
    expect("first of 2 ranks" in environment.answers("--tp", "2"), "--tp 2 ran on one rank")
    environment.done("the core and plugins/tp install from a git URL, and run on two ranks")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="loadstone-packaging-") as folder:
        check(Environment(Path(folder).resolve()))
