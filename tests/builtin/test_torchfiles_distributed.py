"""Distributed checkpoints and rank files, as torch writes them from one process or three."""

import dataclasses
import io
import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from torch.distributed.checkpoint.filesystem import SerializationFormat, _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

import loadstone
from loadstone import CheckpointError
from tests.builtin.test_torchfiles import assert_holds
from tests.builtin.torchfiles_damage import (
    assert_loads_or_is_refused,
    damage,
    members,
    opened,
    randoms,
    seeded,
    zipped,
)
from tests.builtin.torchfiles_ranks import GRID, WORLD
from tests.models import assert_identical, tiny

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """The folder that three ranks saved into."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": loopback[0]} if loopback else {})
    command = [sys.executable, "-m", "tests.builtin.torchfiles_ranks", str(folder)]
    root = Path(__file__).parents[2]
    workers = [
        subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(WORLD)
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0] * WORLD
    finally:
        for worker in workers:
            worker.kill()
    tiny().config.save_pretrained(folder / "dcp")
    return folder


@pytest.fixture
def placed(ranks, tmp_path):
    """A small checkpoint of three ranks, which the test may change."""
    return shutil.copytree(ranks / "placed", tmp_path / "placed")


def tiled(folder, boxes):
    """A checkpoint of GRID, cut into boxes of (top, left, rows, columns)."""
    data, chunks, places = io.BytesIO(), [], {}
    for top, left, rows, columns in boxes:
        start = data.tell()
        torch.save(GRID[top : top + rows, left : left + columns].clone(), data)
        chunks.append(ChunkStorageMetadata(torch.Size([top, left]), torch.Size([rows, columns])))
        place = _StorageInfo("__0_0.distcp", start, data.tell() - start)
        places[MetadataIndex("w", [top, left])] = place
    entry = TensorStorageMetadata(TensorProperties(GRID.dtype), GRID.shape, chunks)
    (folder / "__0_0.distcp").write_bytes(data.getvalue())
    (folder / ".metadata").write_bytes(pickle.dumps(Metadata({"w": entry}, storage_data=places)))
    return folder


def edit_places(folder, **changes):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for index, place in metadata.storage_data.items():
        metadata.storage_data[index] = dataclasses.replace(place, **changes)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_a_fully_sharded_model_loads_in_one_process(ranks):
    assert_identical(loadstone.load(ranks / "dcp", device="cpu"), tiny())


def test_column_cuts_and_copies(placed):
    checkpoint = opened(placed)
    assert set(checkpoint) == {"columns", "copied", "parameter"}
    assert all(torch.equal(tensor.read(), GRID) for tensor in checkpoint.values())


@pytest.mark.parametrize(
    "nest",
    [
        lambda weights: weights,
        lambda weights: {"model": weights, "optimizer": {"state": {"w": {"step": GRID}}}},
        lambda weights: {"state_dict": weights, "step": 3, "rng": [GRID, GRID]},
        lambda weights: {**weights, "optimizer": {"state.w.step": GRID}, "train_state": {"n": 1}},
    ],
)
def test_one_process_with_any_nesting(tmp_path, nest):
    model = tiny()
    dcp.save(nest(model.state_dict()), checkpoint_id=tmp_path)
    model.config.save_pretrained(tmp_path)
    assert_identical(loadstone.load(tmp_path, device="cpu"), model)


def test_names_that_all_start_with_model_keep_it(tmp_path):
    tensors = {
        "model.scalar": torch.tensor(3),
        "model.empty": torch.empty(0, 2),
        "model.turned": GRID.bfloat16().T,
        "model.large": torch.arange(300_000.0),
    }
    dcp.save(tensors, checkpoint_id=tmp_path)
    assert_holds(tmp_path / ".metadata", tensors)


def test_small_chunks_are_opened_only_when_read(placed, reads):
    checkpoint = opened(placed)
    assert {name for name, *_ in reads} == {".metadata"}
    assert torch.equal(checkpoint["parameter"][3:5].read(), GRID[3:5])
    assert {name for name, *_ in reads} == {".metadata", "__1_0.distcp"}


@pytest.mark.parametrize(
    "boxes",
    [
        [(4, 5, 3, 5), (0, 0, 4, 5), (4, 0, 3, 5), (0, 5, 4, 5)],
        [(0, 0, 2, 5), (2, 0, 5, 5), (0, 5, 6, 5), (6, 5, 1, 5)],
        [(0, 0, 7, 10), (7, 0, 0, 10)],
    ],
)
def test_grids(tmp_path, boxes):
    assert_holds(tiled(tmp_path, boxes), {"w": GRID})


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([(0, 0, 3, 10), (4, 0, 3, 10)], r"no chunk holds \[3:4, 0:10\] of tensor 'w'"),
        ([(0, 0, 7, 5), (0, 5, 6, 5)], r"no chunk holds \[6:7, 5:10\]"),
        ([], r"no chunk holds \[0:7, 0:10\]"),
        ([(0, 0, 4, 10), (3, 0, 4, 10)], "overlap"),
        ([(0, 0, 7, 10), (0, 0, 7, 10)], "overlap"),
        ([(0, 0, 8, 10)], "lies outside"),
    ],
)
def test_gaps_and_overlaps_are_refused(tmp_path, boxes, message):
    with pytest.raises(CheckpointError, match=message):
        opened(tiled(tmp_path, boxes))


def test_an_absent_or_cut_off_file_is_refused_on_opening(placed):
    file = placed / "__1_0.distcp"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="__1_0.distcp is cut off"):
        opened(placed)
    file.unlink()
    with pytest.raises(CheckpointError, match="lacks '__1_0.distcp'"):
        opened(placed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"relative_path": "../placed/__0_0.distcp"}, "not a file inside its folder"),
        ({"transform_descriptors": ["stream.zstd/1"]}, "compressed or otherwise transformed"),
    ],
)
def test_places_that_cannot_be_read(placed, changes, message):
    edit_places(placed, **changes)
    with pytest.raises(CheckpointError, match=message):
        opened(placed)


def test_a_chunk_from_another_save_is_refused(tmp_path):
    dcp.save({"w": GRID}, checkpoint_id=tmp_path / "first")
    dcp.save({"w": GRID.view(10, 7)}, checkpoint_id=tmp_path / "second")
    shutil.copy(tmp_path / "second" / "__0_0.distcp", tmp_path / "first")
    with pytest.raises(CheckpointError, match="mix the files of two saves"):
        opened(tmp_path / "first")["w"].read()


def test_safetensors_chunks_are_refused(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"w": GRID}, storage_writer=writer)
    with pytest.raises(CheckpointError, match="SAFETENSORS"):
        opened(tmp_path)


def test_metadata_that_needs_code_is_refused(placed):
    (placed / ".metadata").write_bytes(pickle.dumps(Metadata({}, planner_data=os.mkdir)))
    with pytest.raises(CheckpointError, match="needs the code '.*mkdir'"):
        opened(placed)


@pytest.mark.parametrize("kind", ["dtensor", "sharded"])
@pytest.mark.parametrize("rank", range(WORLD))
def test_a_rank_file_gives_that_ranks_rows(ranks, kind, rank):
    whole = {**tiny().state_dict(), "few_rows": GRID[:2]}
    rows = {name: [*tensor.chunk(WORLD), tensor[:0]][rank] for name, tensor in whole.items()}
    assert_holds(ranks / f"{kind}_{rank}.pt", rows)


def test_other_plain_placements(ranks):
    local = {"columns": GRID[:, 4:8], "copied": GRID, "parameter": GRID[3:6]}
    assert_holds(ranks / "placed_1.pt", local)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("partial", r"placed as \(Partial\)"),
        ("strided", r"placed as \(_StridedShard\)"),
        ("reversed", "on a mesh whose ranks are not in order"),
    ],
)
def test_parts_that_cannot_be_joined_in_order_are_refused(ranks, name, message):
    with pytest.raises(CheckpointError, match=f"'w' is a DTensor {message}"):
        opened(ranks / f"{name}_0.pt")


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_any_damage_loads_or_is_refused(placed, name):
    data = (placed / name).read_bytes()

    @seeded
    @given(randoms)
    def check(random):
        (placed / name).write_bytes(damage(data, random))
        assert_loads_or_is_refused(placed)

    check()


@pytest.mark.parametrize("name", ["placed_0.pt", "chunked_0.pt"])
def test_any_damage_to_a_rank_file_loads_or_is_refused(ranks, tmp_path, name):
    contents = members(ranks / name)

    @seeded
    @given(randoms)
    def check(random):
        changed = contents | {"data.pkl": damage(contents["data.pkl"], random)}
        assert_loads_or_is_refused(zipped(tmp_path / name, changed))

    check()
