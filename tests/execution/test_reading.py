"""Reading ahead, huge pages, and reading a whole checkpoint."""

import mmap
import random
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

import loadstone
from loadstone.execution import block_reader, executor, huge_pages, readahead
from loadstone.execution.executor import spans_of
from loadstone.execution.sinks import DenseSink
from loadstone.files import direct
from loadstone.files.file import LocalFile
from loadstone.lazy.region import Region
from loadstone.lazy.tensor import node_of
from loadstone.pipeline import to_memory
from tests.folders import contents

linux = pytest.mark.skipif(sys.platform != "linux", reason="a fast path for Linux")
CHUNK = 16 * mmap.PAGESIZE


def test_a_checkpoint_is_read_whole_into_memory_of_its_own(tmp_path):
    path = tmp_path / "model.safetensors"
    large = torch.randn(1031, 4099).bfloat16()
    unusual = {"scalar": torch.tensor(3), "empty": torch.empty(0, 4), "mask": torch.rand(7) > 0.5}
    save_file({"large": large, **unusual}, path)
    with torch.inference_mode():
        tensors = loadstone.open_checkpoint(path).read()
    torch.testing.assert_close(tensors, load_file(path), rtol=0, atol=0)
    path.write_bytes(b"")
    assert torch.equal(tensors["large"], large)


@linux
def test_a_large_weight_starts_on_a_huge_page_and_is_an_ordinary_tensor():
    tensor = huge_pages.allocate((1025, 513), torch.float32)
    assert tensor.data_ptr() % (2 << 20) == 0
    assert tensor.untyped_storage().nbytes() == tensor.nbytes
    parameter = torch.nn.Parameter(tensor.fill_(2))
    parameter.square().sum().backward()
    torch.optim.SGD([parameter], lr=0.25).step()
    assert torch.equal(parameter.share_memory_(), torch.ones(1025, 513))


def test_only_the_runs_that_a_source_needs_are_read_ahead(tmp_path):
    save_file({"a": torch.zeros(8, 4), "b": torch.zeros(8, 4)}, tmp_path / "model.safetensors")
    a, b = loadstone.open_checkpoint(tmp_path).values()
    spans = spans_of(node_of(torch.cat([b[2:5], a]).T.half()))
    expected = [(node_of(b).offset + 32, 48), (node_of(a).offset, 128)]
    assert [span[1:] for span in spans] == expected
    assert not list(spans_of(node_of(a[:, :2])))


@pytest.fixture
def fetched(monkeypatch):
    chunks, fetch = [], readahead._PageCache.fetch
    monkeypatch.setattr(readahead, "_CHUNK", CHUNK)
    monkeypatch.setattr(readahead, "_MIN_BYTES", 0)
    monkeypatch.setattr(readahead._PageCache, "fetch", lambda *a: chunks.append(a[1]) or fetch(*a))
    return chunks


@pytest.fixture
def cold(monkeypatch):
    # Whether pages can really be dropped depends on the file system that tests run on.
    monkeypatch.setattr(readahead._PageCache, "seems_cached", lambda *_: False)


def finish(spans):
    readahead.ReadAhead(spans).finish()


@linux
def test_cached_chunks_are_not_fetched(tmp_path, fetched):
    (tmp_path / "file").write_bytes(bytes(3 * CHUNK + 5))
    finish([(LocalFile(tmp_path / "file"), 0, 3 * CHUNK + 5)])
    assert fetched == []


@linux
@pytest.mark.usefixtures("cold")
def test_each_chunk_is_fetched_once_and_a_file_that_is_gone_or_short_is_passed_over(
    tmp_path, fetched
):
    (tmp_path / "file").write_bytes(bytes(5 * CHUNK + 5))
    file, gone = LocalFile(tmp_path / "file"), LocalFile(tmp_path / "gone")
    finish(
        [(file, 10, CHUNK), (gone, 0, CHUNK), (file, CHUNK + 10, 9), (file, 5 * CHUNK, CHUNK + 1)]
    )
    assert sorted(fetched) == [0, 1, 5, 6]


@linux
@pytest.mark.usefixtures("cold")
def test_a_mapped_model_is_fetched_before_the_load_returns(llama, tmp_path, fetched):
    loadstone.convert(llama, tmp_path / "half", dtype="bfloat16")
    fetched.clear()
    model = loadstone.load(tmp_path / "half", mmap=True)
    assert "loadstone-readahead" not in [thread.name for thread in threading.enumerate()]
    assert all(entry.mapped for entry in loadstone.report(model).entries if entry.sources)
    size = (tmp_path / "half" / "model.safetensors").stat().st_size
    assert set(fetched) == set(range(-(-size // CHUNK)))


@linux
@pytest.mark.usefixtures("cold")
def test_a_load_reads_ahead_while_the_model_is_built_and_a_plan_does_not(llama, fetched):
    loadstone.plan(llama)
    assert not fetched
    early = []

    def wait(tensors, context):
        for thread in threading.enumerate():
            if thread.name == "loadstone-readahead":
                thread.join()
        early.extend(fetched)
        return tensors

    class Watcher:
        @loadstone.hookimpl
        def adapt_state_dict(self):
            return loadstone.Step("wait", wait, stage="rank")

    loadstone.load(llama, plugins=[Watcher()])
    assert set(early) == set(range(-(-(llama / "model.safetensors").stat().st_size // CHUNK)))


def test_the_head_start_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(readahead, "_HEAD_START", 15)
    for name in "acd":
        (tmp_path / name).write_bytes(bytes(10))
    a, gone, c, d = (LocalFile(tmp_path / name) for name in "abcd")
    assert list(readahead.head_start([a, gone, c, d])) == [(a, 0, 10), (c, 0, 5)]


@pytest.fixture
def mappings(monkeypatch):
    made, map_checked = [], block_reader.map_checked
    monkeypatch.setattr(block_reader, "_LARGE_BYTES", 0)
    monkeypatch.setattr(block_reader, "HUGE_PAGE", mmap.PAGESIZE)
    monkeypatch.setattr(block_reader, "map_checked", lambda *a: made.append(a) or map_checked(*a))
    return made


@linux
@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"dtype": "float16"}])
def test_blocks_are_converted_from_a_mapping_only_where_that_is_allowed(llama, mappings, options):
    copied = loadstone.load(llama, **options).state_dict()
    assert not mappings
    mapped = loadstone.load(llama, mmap=True, **options).state_dict()
    assert mappings
    torch.testing.assert_close(mapped, copied, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {}])
def test_convert_writes_the_same_bytes_from_large_blocks(llama, tmp_path, monkeypatch, options):
    loadstone.convert(llama, tmp_path / "small", **options)
    monkeypatch.setattr(block_reader, "_LARGE_BYTES", 0)
    loadstone.convert(llama, tmp_path / "large", **options)
    assert contents(tmp_path / "large") == contents(tmp_path / "small")


@linux
@pytest.mark.parametrize(("kept", "message"), [(1, "changed while"), (0.5, "changed|ended early")])
def test_a_file_that_has_changed_is_noticed_before_a_mapped_block_is_touched(
    llama, mappings, kept, message
):
    def replace(model):
        data = (llama / "model.safetensors").read_bytes()
        (llama / "new").write_bytes(data[: int(len(data) * kept)])
        (llama / "new").replace(llama / "model.safetensors")

    class Meddler:
        @loadstone.hookimpl
        def wrap_model(self):
            return loadstone.ModelChange("replace", replace, stage="fsdp")

    with pytest.raises(loadstone.CheckpointError, match=message):
        loadstone.load(llama, mmap=True, dtype="float16", plugins=[Meddler()])
    assert mappings


@linux
@pytest.mark.usefixtures("cold")
@pytest.mark.parametrize("alignment", [4096, 8])  # Most disks refuse the second.
def test_a_cold_file_is_read_directly_or_else_as_usual(tmp_path, monkeypatch, fetched, alignment):
    monkeypatch.setattr(direct, "_ALIGNMENT", alignment)
    monkeypatch.setattr(direct, "_BUFFER_BYTES", 8192)
    path = tmp_path / "model.safetensors"
    sizes = 0, 1, 2047, 4096, 30_011, (5 << 20) + 3  # The last is read straight into its memory.
    save_file({str(size): torch.randn(size).half() for size in sizes}, path)
    checkpoint = loadstone.open_checkpoint(path)
    torch.testing.assert_close(checkpoint.read(), load_file(path), rtol=0, atol=0)
    assert not fetched
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(loadstone.CheckpointError, match="changed while|ended early"):
        checkpoint.read()


@linux
@pytest.mark.parametrize("offset", [0, 1, 4095, 4096, 5000])
@pytest.mark.parametrize("length", [1, 3192, 4096, 4097, 20_000, None])
def test_direct_reads_fill_their_own_bytes_and_no_others(tmp_path, offset, length):
    data = random.Random(0).randbytes(30_001)
    (tmp_path / "file").write_bytes(data)
    wanted = data[offset:][:length]
    memory, start = mmap.mmap(-1, 1 << 16), 4096 + offset
    target = memoryview(memory)[start : start + len(wanted)]
    try:
        direct.DirectFile(LocalFile(tmp_path / "file"))._read_directly([(offset, target)])
    except OSError:
        pytest.skip("this file system has no direct I/O")
    assert memory[:] == (bytes(start) + wanted).ljust(len(memory), b"\0")


@linux
def test_a_file_that_is_rewritten_under_the_last_mapped_block_is_noticed(
    llama, mappings, monkeypatch
):
    path, execute = llama / "model.safetensors", to_memory.execute

    def execute_beside_a_writer(*arguments):
        execute(*arguments)
        with path.open("ab") as handle:
            handle.write(b" ")

    monkeypatch.setattr(to_memory, "execute", execute_beside_a_writer)
    with pytest.raises(loadstone.CheckpointError, match="changed while"):
        loadstone.load(llama, mmap=True, dtype="float16")
    assert mappings


@pytest.fixture
def matrix(tmp_path):
    values = torch.randn(512, 256).half()
    save_file({"before": torch.ones(3).half(), "matrix": values}, tmp_path / "model.safetensors")
    return values, loadstone.open_checkpoint(tmp_path)["matrix"]


@linux
@pytest.mark.parametrize("mode", [True, False])
@pytest.mark.parametrize("part", [(slice(None), slice(128, None)), (slice(7, 500), slice(3, 90))])
def test_a_part_of_each_row_is_mapped_only_where_that_is_allowed(matrix, mappings, mode, part):
    values, lazy = matrix
    source = node_of(lazy[part])
    region = Region.whole(source.shape).along(0, 5, source.shape[0])
    assert torch.equal(block_reader.BlockReader(mode).read(source, region), values[part][5:])
    assert bool(mappings) == mode


def test_reads_grow_only_where_that_wastes_less(matrix):
    _, lazy = matrix

    def grown(tensor):
        sink = DenseSink("matrix", torch.empty(tensor.shape), lambda values: values)
        return executor._grow(executor.Transfer(node_of(tensor), sink), 1 << 15, 1 << 20)

    node_of(lazy).file.request_cost = 1 << 10
    assert grown(lazy[:, 128:]) == 1 << 15
    assert grown(lazy.T) == lazy.numel()
