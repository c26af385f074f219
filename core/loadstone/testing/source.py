"""The suite for a place that holds checkpoints, or for a file format."""

from __future__ import annotations

import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

import loadstone
from loadstone.base.errors import CheckpointError
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint, FileFormat
from loadstone.files.folder import Folder
from loadstone.lazy.region import Region
from loadstone.plugins.manager import PluginManager
from loadstone.sources.resolve import locate
from loadstone.testing.comparisons import require, require_equal, require_same_model
from loadstone.testing.fake_sources import FakeSource, WatchedFolder
from loadstone.testing.layout import CustomSourceSuite
from loadstone.testing.models import tiny_model
from loadstone.testing.suite import Options

_THREADS = 4


class SourceSuite(CustomSourceSuite):
    """Set `plugin`, and define the fixture `source`."""

    @pytest.fixture
    def model(self) -> Any:
        """Large enough to tell reading headers, with some read-ahead, from reading weights."""
        return tiny_model(vocab_size=8192)

    @pytest.fixture
    def absent(self, source: str) -> str:
        """A source of the same kind that does not exist."""
        return f"{source}-absent"

    @pytest.fixture
    def _files(self, _checkpoint: Checkpoint) -> tuple[Folder, str]:
        """The folder, and the name of its largest weight file."""
        if (folder := _checkpoint.folder) is None or not _checkpoint.files:
            pytest.skip("The source's tensors do not come from files.")
        return folder, max(_checkpoint.files, key=lambda name: folder.file(name).size)

    def test_the_plugin_is_what_opens_the_source(
        self, source: str, _checkpoint: Checkpoint, _manager: PluginManager, _options: Options
    ) -> None:
        place, formats = locate(LoadRequest(source, **_options), _manager)
        used = [place, *(claim for claim in formats if claim.answer.name == _checkpoint.format)]
        plugins = [claim.plugin for claim in used]
        require(str(self._info(_manager)) in plugins, f"It is opened by {' and '.join(plugins)}.")

    def test_a_format_is_offered_for_every_source(
        self, source: str, _manager: PluginManager
    ) -> None:
        def formats(text: str) -> set[str]:
            request = LoadRequest(text)
            answers = self._answers(_manager, "resolve_checkpoint", source=text, request=request)
            return {answer.name for answer in answers if isinstance(answer, FileFormat)}

        lost = formats(str(source)) - formats(FakeSource.source)
        require(not lost, f"Answer {', '.join(lost)} whatever the source, so it works everywhere.")

    def test_an_absent_source_is_a_checkpoint_error(self, absent: str, _options: Options) -> None:
        with pytest.raises(CheckpointError):
            loadstone.plan(absent, **_options)

    def test_regions_are_right_from_several_threads(self, _checkpoint: Checkpoint) -> None:
        chance = random.Random(0)

        def box(shape: tuple[int, ...]) -> Region:
            starts = [chance.randrange(size or 1) for size in shape]
            ends = zip(starts, shape, strict=True)
            return Region(tuple((at, min(at + chance.randint(1, 40), size)) for at, size in ends))

        regions = {name: box(tuple(tensor.shape)) for name, tensor in _checkpoint.items()}
        with ThreadPoolExecutor(_THREADS) as pool:
            parts = pool.map(lambda name: _checkpoint[name].read(regions[name]), regions)
            read = dict(zip(regions, parts, strict=True))
        expected = {name: _checkpoint[name].read()[part.slices] for name, part in regions.items()}
        require_equal(read, expected, "A region, against the same part of the whole")

    def test_files_are_read_by_range(self, _files: tuple[Folder, str]) -> None:
        folder, name = _files
        file = folder.file(name)
        require(folder.file(name) is file, "Folder.file must return the same object each time.")
        whole, size = file.read(0, file.size), file.size
        spans = [(0, 1), (size // 3, size // 7), (size // 2, 5), (size - 1, 1)]
        ranges = [(offset, memoryview(bytearray(count))) for offset, count in spans]
        file.read_into(ranges)
        for offset, buffer in ranges:
            right = buffer == whole[offset : offset + len(buffer)]
            require(right, f"read_into gave other bytes at {offset} than a read of the whole.")
        try:
            file.read_into([(size - 4, memoryview(bytearray(8)))])
        except CheckpointError:
            return
        pytest.fail("read_into must raise CheckpointError if it cannot fill a buffer.")

    def test_a_plan_reads_headers_and_a_load_needs_no_local_file(
        self, model: Any, _files: tuple[Folder, str], _fake_source: FakeSource, _options: Options
    ) -> None:
        _fake_source.answer = watched = WatchedFolder(_files[0])
        loadstone.plan(_fake_source.source, **_options)
        file = watched.file(_files[1])
        require(
            file.read_bytes <= file.size // 2,
            f"Planning read {file.read_bytes:,} of the {file.size:,} bytes of {file.name}.",
        )
        require_same_model(loadstone.load(_fake_source.source, **_options), model)

    def test_a_file_that_is_cut_off_is_a_checkpoint_error(
        self, _files: tuple[Folder, str], _fake_source: FakeSource, _options: Options
    ) -> None:
        _fake_source.answer = WatchedFolder(_files[0], cut=_files[1])
        with pytest.raises(CheckpointError):
            loadstone.load(_fake_source.source, **_options)
