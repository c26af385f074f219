"""The suite for a layout, or for steps that extend one."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

import pytest
import torch

import loadstone
from loadstone.base.errors import CheckpointError, LoadstoneError, LoadstoneWarning
from loadstone.base.request import SOURCE_OPTIONS, LoadRequest
from loadstone.checkpoint import Checkpoint
from loadstone.planning.plan import Plan
from loadstone.plugins.manager import PluginManager
from loadstone.testing.comparisons import require, require_equal, require_same_model, weights_of
from loadstone.testing.fake_sources import FakeSource, edited_checkpoint
from loadstone.testing.suite import Options, Suite


class CustomSourceSuite(Suite):
    """The base of the suites whose subclass writes the model in a way of its own."""

    @pytest.fixture
    def source(self, model: Any, tmp_path: Path) -> str | os.PathLike[str]:
        """Override this: store `model` as the plugin expects, and return what `load` is given."""
        raise NotImplementedError(f"{type(self).__name__} needs a fixture named `source`.")

    @pytest.fixture
    def _options(self, options: Options, _manager: PluginManager) -> Options:
        return {"device": "cpu", **options, "plugins": _manager}

    @pytest.fixture
    def _checkpoint(self, source: str, _options: Options) -> Checkpoint:
        finding = {name: value for name, value in _options.items() if name in SOURCE_OPTIONS}
        return loadstone.open_checkpoint(source, **finding)

    @pytest.fixture
    def _fake_source(self, _manager: PluginManager) -> FakeSource:
        _manager.register(fake := FakeSource())
        return fake

    def test_the_loaded_model_is_the_one_written(
        self, model: Any, source: str, _options: Options
    ) -> None:
        require_same_model(loadstone.load(source, **_options), model)

    def test_quantizing_gives_what_a_plain_folder_does(
        self, model: Any, source: str, _folder: Path, _options: Options
    ) -> None:
        loaded = loadstone.load(source, **{**_options, "quantize": "int4"})
        plain = loadstone.load(_folder, device="cpu", quantize="int4", plugins=_options["plugins"])
        require_equal(weights_of(loaded, model), weights_of(plain, model), "The int4 weights")


class LayoutSuite(CustomSourceSuite):
    """Set `plugin` and `layout`, and define the fixture `source`.

    Write the files without the plugin's own code, so that a mistake cannot cancel out.

    Attributes:
        layout: the layout that the source is in; ``"hf"`` for steps that only extend that.
    """

    layout: str

    def test_the_layout_is_detected_and_can_be_named(
        self, source: str, _checkpoint: Checkpoint, _manager: PluginManager, _options: Options
    ) -> None:
        request = LoadRequest(source)
        answers = self._answers(
            _manager, "adapt_state_dict", checkpoint=_checkpoint, request=request
        )
        require(answers, "The plugin does not answer adapt_state_dict.")
        detected = loadstone.plan(source, **_options)
        require(detected.layout == self.layout, f"The layout was detected as {detected.layout!r}.")
        require(not detected.unused, f"The model has no place for {', '.join(detected.unused)}.")
        named = loadstone.plan(source, **{**_options, "layout": self.layout})
        require(named.entries == detected.entries, f"layout={self.layout!r} gives another plan.")

    def test_steps_read_no_weights(
        self, _checkpoint: Checkpoint, _fake_source: FakeSource, _options: Options
    ) -> None:
        reads: list[str] = []
        _fake_source.answer = edited_checkpoint(_checkpoint, reads)
        loadstone.plan(_fake_source.source, **_options)
        # A vector may stand for a part of the config, such as a shape or rotary frequencies.
        weights = [name for name in dict.fromkeys(reads) if _checkpoint[name].ndim > 1]
        require(
            not weights,
            f"Planning read {', '.join(weights)}. A step must not call read(), item() or "
            "numpy(), or copy a weight into an ordinary tensor.",
        )

    def test_a_missing_tensor_is_an_error(
        self, source: str, _checkpoint: Checkpoint, _fake_source: FakeSource, _options: Options
    ) -> None:
        lost = _sources_of_a_layer(loadstone.plan(source, **_options))
        _fake_source.answer = edited_checkpoint(_checkpoint, [], without=lost)
        try:
            loadstone.plan(_fake_source.source, **_options)
        except LoadstoneError:
            return
        pytest.fail(f"The checkpoint is accepted without {', '.join(lost)}.")

    def test_an_unknown_tensor_is_not_dropped_silently(
        self, _checkpoint: Checkpoint, _fake_source: FakeSource, _options: Options
    ) -> None:
        _fake_source.answer = edited_checkpoint(
            _checkpoint, [], extra={"stranger.weight": torch.ones(3)}
        )
        try:
            with warnings.catch_warnings(action="ignore", category=LoadstoneWarning):
                reported = " ".join(loadstone.plan(_fake_source.source, **_options).unused)
        except CheckpointError as error:
            reported = str(error)
        require(
            "stranger" in reported,
            "A tensor that the layout does not know vanished. Have each step pass on the names "
            "that it does not know, so that they are reported as unused.",
        )

    def test_converting_gives_a_folder_that_needs_no_layout(
        self, model: Any, source: str, _options: Options, tmp_path_factory: pytest.TempPathFactory
    ) -> None:
        folder = tmp_path_factory.mktemp("converted")
        loadstone.convert(source, folder, **{k: v for k, v in _options.items() if k != "device"})
        loaded = loadstone.load(folder, device="cpu", layout="hf", plugins=_options["plugins"])
        require_same_model(loaded, model)


def _sources_of_a_layer(plan: Plan) -> tuple[str, ...]:
    """Those of a matrix in the middle, since a format may rightly do without a tied head."""
    matrices = [entry for entry in plan.entries if len(entry.shape) > 1 and entry.sources]
    require(matrices, "No weight of the model can be traced back to the checkpoint.")
    return matrices[len(matrices) // 2].sources
