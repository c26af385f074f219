"""A plugin's output format, and the transaction that writes its file."""

import multiprocessing
import os
import signal
import stat
import sys

import pytest
import torch

import loadstone
from loadstone import LoadstoneError, OptionError, OutputFile, PluginError, ResourceError
from loadstone.saving.file_transaction import file_transaction
from loadstone.testing import tiny_checkpoint

DOWN = "model.layers.0.mlp.down_proj.weight"
posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs signals, limits and modes.")


class Raw:
    def __init__(self, describe=None):
        self.describe = describe or (lambda export: OutputFile([b"<", export.tensors[DOWN], b">"]))

    @loadstone.hookimpl
    def export_model(self):
        return loadstone.OutputFormat("raw", suffixes=[".raw"], describe=self.describe)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source"))


@pytest.fixture
def target(tmp_path):
    (path := tmp_path / "x.raw").write_bytes(b"old")
    return path


def assert_untouched(target):
    assert list(target.parent.iterdir()) == [target]
    assert target.read_bytes() == b"old"


def test_the_parts_follow_one_another(source, target):
    model = loadstone.load(source, quantize="int8")
    expected = b"<" + model.model.layers[0].mlp.down_proj.weight.clone().numpy().tobytes() + b">"
    loadstone.convert(source, target, quantize="int8", plugins=[Raw()])
    assert target.read_bytes() == expected
    loadstone.save(model, other := target.parent / "new" / "y.RAW", plugins=[Raw()])
    assert other.read_bytes() == expected


def test_a_format_gets_the_codes_and_reports_back(source, target):
    def describe(export):
        weight = export.tensors[DOWN]
        assert loadstone.encoding_of(weight) == loadstone.SymmetricInt(8)
        assert loadstone.encoding_of(weight.T) is None
        rows = loadstone.PackedRows(DOWN, weight, 2, lambda stored: stored["scale"])
        return OutputFile([rows], engines={"acme": None}, finish=lambda: [export.name])

    report = loadstone.convert(source, target, quantize="int8", plugins=[Raw(describe)])
    scales = torch.frombuffer(bytearray(target.read_bytes()), dtype=torch.bfloat16)
    assert torch.equal(
        scales, (loadstone.open_checkpoint(source)[DOWN].read().abs().amax(1) / 127).bfloat16()
    )
    assert (report.engines, report.notes[-1]) == ({"acme": None}, "x")


@pytest.mark.parametrize(
    "describe",
    [
        lambda export: 1 / 0,
        lambda export: OutputFile(["text"]),
        lambda export: OutputFile([b"new"], finish=lambda: 1 / 0),
        lambda e: OutputFile([loadstone.PackedRows("x", e.tensors["lm_head.weight"], 1, dict)]),
        lambda e: OutputFile([loadstone.PackedRows("x", e.tensors[DOWN], 1, lambda s: s["scale"])]),
    ],
)
def test_a_faulty_format_is_named_and_leaves_the_old_file(source, target, describe):
    with pytest.raises(PluginError, match="Raw"):
        loadstone.convert(source, target, quantize="int8", plugins=[Raw(describe)])
    assert_untouched(target)


def test_wrong_targets_are_refused(source, tmp_path, monkeypatch):
    with pytest.raises(OptionError, match="one file"):
        loadstone.convert(source, tmp_path / "x.raw", max_shard_bytes=100, plugins=[Raw()])
    with pytest.raises(PluginError, match="each claim"):
        loadstone.convert(source, tmp_path / "x.raw", plugins=[Raw(), Raw()])
    loadstone.convert(source, f"{tmp_path}/x.raw/", plugins=[Raw()])
    with pytest.raises(OptionError, match="is a folder"):
        loadstone.convert(source, tmp_path / "x.raw", plugins=[Raw()])
    loadstone.convert(source, path := tmp_path / "x.gguf")
    with pytest.raises(OptionError, match="is the source"):
        loadstone.convert(path, path, quantize="int4")
    monkeypatch.setenv("LOADSTONE_DISABLE_PLUGINS", "gguf")
    with pytest.raises(OptionError, match="pip install ./plugins/gguf"):
        loadstone.convert(source, tmp_path / "y.gguf")


def _die_while_writing(target):
    with file_transaction(target) as staged:
        staged.write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_leaves_the_old_file_and_the_next_save_tidies_up(source, target):
    writer = multiprocessing.get_context("fork").Process(target=_die_while_writing, args=[target])
    writer.start()
    writer.join()
    assert (writer.exitcode, target.read_bytes()) == (-signal.SIGKILL, b"old")
    assert len(list(target.parent.iterdir())) == 2
    loadstone.convert(source, target, plugins=[Raw()])
    assert list(target.parent.iterdir()) == [target]


def test_a_live_writer_is_not_taken_for_a_dead_one(source, target):
    with file_transaction(target) as staged:
        staged.write_bytes(b"later")
        loadstone.convert(source, target, plugins=[Raw()])
    assert target.read_bytes() == b"later"


@posix
def test_a_full_disk_leaves_the_old_file(source, target):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(ResourceError, match="unchanged"):
            loadstone.convert(source, target, plugins=[Raw()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_untouched(target)


def test_a_file_larger_than_the_disk_is_refused_before_it_is_written(source, target):
    huge = Raw(lambda export: OutputFile([export.tensors[DOWN][0, 0].expand(1 << 46)]))
    with pytest.raises(LoadstoneError, match="its disk has"):
        loadstone.convert(source, target, plugins=[huge])
    assert_untouched(target)


@posix
def test_the_mode_is_kept_and_a_link_is_not_written_through(source, target):
    target.chmod(0o600)
    (link := target.with_name("link.raw")).symlink_to(target)
    loadstone.convert(source, link, plugins=[Raw()])
    assert target.read_bytes() == b"old"
    assert stat.S_IMODE(link.lstat().st_mode) == 0o600
