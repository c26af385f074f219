"""What is asked of every plugin, and the fixtures that the suites share."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest
import torch

import loadstone
from loadstone.plugins.manager import PluginInfo, PluginManager
from loadstone.testing.comparisons import require, require_same_model
from loadstone.testing.models import tiny_model

Options = Mapping[str, Any]

_IMPORT_ALONE = (
    "import importlib, sys; importlib.import_module(sys.argv[1]); print('torch' in sys.modules)"
)


def manager_with(plugin: object) -> PluginManager:
    """The installed plugins, and this one if it is an object."""
    manager = PluginManager()
    if not isinstance(plugin, str):
        manager.register(plugin)
    return manager


@functools.cache
def _imports_torch(module: str) -> bool:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _IMPORT_ALONE, module]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    require(not result.returncode, f"{module} cannot be imported alone:\n{result.stderr}")
    return result.stdout.split()[-1] == "True"


class Suite:
    """The base of the suites. A `LoadstoneWarning` fails any of their tests.

    Attributes:
        plugin: the name of its entry point, or an object as ``plugins=`` takes it.
    """

    plugin: object

    # Another broken plugin in the environment is no fault of this one.
    pytestmark = pytest.mark.filterwarnings(
        "error::loadstone.LoadstoneWarning",
        "ignore:transformers cannot open:loadstone.LoadstoneWarning",
        "default:Plugin .* was skipped:loadstone.LoadstoneWarning",
    )

    @pytest.fixture
    def model(self) -> Any:
        """The transformers model that the tests load. Override it to test another."""
        return tiny_model()

    @pytest.fixture
    def options(self) -> Options:
        """Further options for the loads that use the plugin, such as ``config``."""
        return {}

    @pytest.fixture(autouse=True)
    def _one_thread(self) -> Iterator[None]:
        """On a busy machine, threads that spin for each other make tiny models far slower."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        yield
        torch.set_num_threads(threads)

    @pytest.fixture
    def _manager(self) -> PluginManager:
        manager = manager_with(self.plugin)
        info = self._info(manager)
        require(info.status == "active", f"Plugin {info} is {info.status}: {info.reason}")
        return manager

    @pytest.fixture
    def _folder(self, model: Any, tmp_path_factory: pytest.TempPathFactory) -> Path:
        folder = tmp_path_factory.mktemp("plain")
        model.save_pretrained(folder)
        return folder

    def _info(self, manager: PluginManager) -> PluginInfo:
        if not isinstance(self.plugin, str):
            return manager.plugins[-1]
        found = [info for info in manager.plugins if info.name == self.plugin]
        require(
            found,
            f"No installed plugin is named {self.plugin!r}. Install its package with "
            "`pip install -e .`, and check [project.entry-points.loadstone] in its pyproject.toml.",
        )
        require(len(found) == 1, f"{' and '.join(map(str, found))} have the same name.")
        return found[0]

    def _answers(self, manager: PluginManager, hook: str, **arguments: object) -> list[Any]:
        """What the plugin under test answers, whatever the others do."""
        claims = manager._call(hook, str(self._info(manager)), **arguments)
        return [claim.answer for claim in claims]

    def test_discovery_imports_no_torch(self, _manager: PluginManager) -> None:
        if not isinstance(self.plugin, str):
            pytest.skip("The plugin is an object, so it is not discovered.")
        module = metadata.entry_points(group="loadstone")[self.plugin].module
        require(
            not _imports_torch(module),
            f"Importing {module} imports torch, which slows every command. Import it in the hooks, "
            "along with the names of loadstone that need it, such as LazyTensor and Encoding.",
        )

    def test_other_loads_are_left_alone(
        self, model: Any, _folder: Path, _manager: PluginManager
    ) -> None:
        loaded = loadstone.load(_folder, device="cpu", plugins=_manager)
        report = loadstone.report(loaded)
        used = report.device, report.format, report.layout, report.changes
        require(
            used == ("cpu", "safetensors", "hf", ()),
            f"A plain folder was loaded with the device, format, layout and changes {used}.",
        )
        require_same_model(loaded, model)
