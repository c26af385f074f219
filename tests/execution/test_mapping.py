"""Which files a model is mapped from, and what a mapping holds on to."""

import gc
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import loadstone
from loadstone.execution import block_reader
from loadstone.files.mapped import map_file
from tests.models import assert_identical, reference

linux = pytest.mark.skipif(sys.platform != "linux", reason="looks at Linux's tables")


@pytest.fixture
def read_only(monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_RDONLY))


def test_rewriting_the_source_leaves_the_model_alone(llama):
    expected, model = reference(llama, disable_mmap=True), loadstone.load(llama)
    path = llama / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert_identical(model, expected)


def test_a_file_cut_off_between_reading_a_block_and_using_it_is_an_error(llama, monkeypatch):
    read = block_reader.BlockReader.read

    def read_then_cut(*arguments):
        block = read(*arguments)
        os.truncate(llama / "model.safetensors", 0)
        return block

    monkeypatch.setattr(block_reader, "_LARGE_BYTES", 0)
    monkeypatch.setattr(block_reader.BlockReader, "read", read_then_cut)
    with pytest.raises(loadstone.CheckpointError, match="ended early|changed while"):
        loadstone.load(llama, dtype="float16")


@linux
@pytest.mark.usefixtures("read_only")
def test_a_read_only_mount_is_mapped_unless_it_is_on_the_network(llama, monkeypatch):
    assert loadstone.plan(llama).mapped_bytes > 0
    mount = psutil.disk_partitions(all=True)[0]._replace(mountpoint=str(llama), fstype="nfs4")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    assert loadstone.plan(llama).mapped_bytes == 0
    assert loadstone.plan(llama, mmap=True).mapped_bytes > 0


@linux
def test_a_plain_file_put_in_the_hub_cache_is_copied(llama, tmp_path):
    snapshot = tmp_path / "models--org--tiny" / "snapshots" / ("a" * 40)
    snapshot.parent.mkdir(parents=True)
    assert loadstone.plan(llama.rename(snapshot)).mapped_bytes == 0


def test_a_copy_that_does_not_fit_names_mmap_where_that_would_help(llama, monkeypatch):
    monkeypatch.setattr("loadstone.planning.memory.available_memory", lambda: (100_000, ""))
    with pytest.raises(loadstone.ResourceError, match="mmap=True would map"):
        loadstone.load(llama)
    assert loadstone.report(loadstone.load(llama, mmap=True)).mapped_bytes > 100_000
    with pytest.raises(loadstone.ResourceError) as refusal:
        loadstone.load(llama, dtype="float16")
    assert "mmap=" not in str(refusal.value)


@linux
def test_a_mapped_model_holds_no_descriptor_and_its_mappings_go_with_it(llama, tmp_path):
    folder = tmp_path / "shards"
    loadstone.convert(llama, folder, max_shard_bytes=1)
    model = loadstone.load(folder, mmap=True)
    assert not [each for each in psutil.Process().open_files() if str(folder) in each.path]
    assert str(folder) in Path("/proc/self/maps").read_text()
    weight = model.lm_head.weight
    del model
    gc.collect()
    assert torch.equal(weight, reference(llama).lm_head.weight)
    del weight
    assert str(folder) not in Path("/proc/self/maps").read_text()


@linux
def test_a_file_larger_than_memory_can_be_mapped(tmp_path):
    (path := tmp_path / "sparse").touch()
    os.truncate(path, size := 2 * (psutil.virtual_memory().total + psutil.swap_memory().total))
    memory = map_file(path)
    assert (len(memory), memory[-1]) == (size, 0)
