"""Torch files that need code, are damaged, or are built to exhaust a reader."""

import contextlib
import os
import pickle
import struct
import tracemalloc
import zipfile

import pytest
import torch
from hypothesis import given

from loadstone import CheckpointError
from tests.builtin.test_torchfiles import CONTAINERS, GRID, WEIGHTS, assert_holds, write
from tests.builtin.torchfiles_damage import (
    assert_loads_or_is_refused,
    damage,
    members,
    opened,
    randoms,
    seeded,
    zipped,
)

SAMPLE = {
    "model": {"a.w": GRID[0, :2].clone().T, "a.b": torch.nn.Parameter(torch.ones(2).half())},
    "more": [{1}, 2.5, torch.ones(1, dtype=torch.uint16)],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


class Calls:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("container", ["zip", "legacy", "pickle"])
@pytest.mark.parametrize("protocol", [2, 4])
def test_no_code_runs(path, container, protocol):
    witness = path.with_name("ran")
    saved = {"extra": Calls(os.mkdir, str(witness)), "model": WEIGHTS}
    if container == "pickle":
        path.write_bytes(pickle.dumps(saved, protocol))
    else:
        write(path, saved, container, pickle_protocol=protocol)
    with pytest.raises(CheckpointError, match=r"weights.pt .* needs the code '\w+.mkdir'"):
        opened(path)
    assert not witness.exists()


@pytest.mark.parametrize("container", ["zip", "legacy"])
@pytest.mark.parametrize(
    ("value", "name"),
    [
        (torch.nn.Linear(2, 2), "torch.nn.modules.linear.Linear"),
        (Calls(os.system, "exit 0"), "system"),
        (Calls(eval, "1"), "builtins.eval"),
        (Calls(getattr, "text", "upper"), "builtins.getattr"),
        (Calls(getattr, dict, "__subclasses__"), "builtins.dict.__subclasses__"),
    ],
)
def test_the_code_that_is_needed_is_named(path, container, value, name):
    with pytest.raises(CheckpointError, match=f"needs the code '.*{name}'.*state_dict"):
        opened(write(path, value, container))


@pytest.mark.parametrize("container", ["zip", "legacy", "deflated"])
def test_a_tensor_cannot_leave_its_storage(path, container):
    storage = torch.ones(4).untyped_storage()
    rebuild = torch._utils._rebuild_tensor_v3
    wide = Calls(rebuild, storage, 1, (4,), (1,), False, {}, torch.float32)
    with pytest.raises(CheckpointError, match="'wide' reaches outside its storage"):
        opened(write(path, {"wide": wide, **WEIGHTS}, container))


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_file_that_is_cut_off(path, container):
    path.write_bytes(write(path, WEIGHTS, container).read_bytes()[:-30])
    with pytest.raises(CheckpointError, match="weights.pt is cut off"):
        opened(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files: files.pop("data/0"), "'layer.weight' is absent"),
        (lambda files: files.update({"data/0": bytes(8)}), "'layer.weight' is of the wrong size"),
        (lambda files: files.update(byteorder=b"middle"), "byte order"),
        (lambda files: files.pop("data.pkl"), "not one written by torch.save"),
    ],
)
def test_an_archive_with_a_wrong_member(path, change, message):
    contents = members(write(path, WEIGHTS))
    change(contents)
    with pytest.raises(CheckpointError, match=message):
        opened(zipped(path, contents))


@pytest.mark.parametrize("inserted", [0, 128])
def test_an_archive_that_lost_or_gained_bytes(path, inserted):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        data = write(path, WEIGHTS).read_bytes()
    at = data.index(GRID.numpy().tobytes())
    path.write_bytes(data[:at] + bytes(inserted) + data[at + 64 :])
    with pytest.raises(CheckpointError, match="damaged: its zip directory"):
        opened(path)


def test_a_huge_zip_directory_is_refused_unread(path, reads):
    size = 100_000_001
    with path.open("wb") as file:
        file.write(b"PK\x03\x04")
        file.seek(4 + size)
        file.write(struct.pack("<4s8xII2x", b"PK\x05\x06", size, 4))
    with pytest.raises(CheckpointError, match="zip directory of 100,000,001 bytes; the limit is"):
        opened(path)
    assert sum(length for *_, length in reads) < 100_000


def test_too_many_zip_members_are_refused_unparsed(path, monkeypatch):
    directory = b"PK\x01\x02".ljust(46, b"\0") * 1_000_001
    end = struct.pack("<4s8xII2x", b"PK\x05\x06", len(directory), 4)
    path.write_bytes(b"PK\x03\x04" + directory + end)
    monkeypatch.setattr(zipfile, "ZipInfo", lambda name: pytest.fail("A member was parsed."))
    with pytest.raises(CheckpointError, match="past the limit of 1,000,000 zip members"):
        opened(path)


def test_an_archive_compressed_in_another_way(path):
    with pytest.raises(CheckpointError, match="other than deflate"):
        opened(zipped(path, members(write(path, WEIGHTS)), zipfile.ZIP_BZIP2))


def test_a_changed_pickle_fails_its_checksum(path):
    path.write_bytes(write(path, WEIGHTS).read_bytes().replace(b"layer.bias", b"layer.bios"))
    with pytest.raises(CheckpointError, match="checksum"):
        opened(path)


def beside_weights(path, instructions):
    """A file whose dict gets one more item from `instructions`."""
    contents = members(write(path, WEIGHTS))
    contents["data.pkl"] = contents["data.pkl"][:-1] + instructions + b"s."
    return zipped(path, contents)


@contextlib.contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


# A tuple that holds the last one twice, 100 times over.
DOUBLING = b")q\xf0" + b"h\xf0\x86q\xf0" * 100


@pytest.mark.parametrize(
    "item",
    [
        pytest.param(b"K\x01Nr\xff\xff\xff\x7f", id="huge memo index"),
        pytest.param(b")" + b"\x85" * 300_000 + b"N", id="deep tuple as a key"),
        pytest.param(b"K\x01\x8f()" + b"\x85" * 300_000 + b"\x90", id="deep tuple in a set"),
        pytest.param(DOUBLING + b"N", id="exponential key"),
        pytest.param(b"K\x01" + DOUBLING, id="exponential value"),
        pytest.param(b"K\x01h\x00", id="cycle"),
        pytest.param(b"K\x01cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R", id="huge bytearray"),
    ],
)
def test_bombs_in_metadata_are_inert(path, item):
    assert_holds(write(path, WEIGHTS), WEIGHTS)  # Imports are not part of the measurement.
    beside_weights(path, item)
    with memory_below(50_000_000):
        assert_holds(path, WEIGHTS)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        pytest.param(b"\x8e" + struct.pack("<Q", 1 << 62), "makes no sense", id="huge bytes"),
        pytest.param(b"X\xff\xff\xff\xff", "makes no sense", id="huge text"),
        pytest.param(b"(" * 10_000, "1,000 levels of nesting", id="marks"),
        pytest.param(b"N" * 1_100_000, "1,000,000 unattached values", id="stack"),
        pytest.param(b"K\x01}" * 5_000 + b"s" * 4_999, "32 levels of nesting", id="dicts"),
    ],
)
def test_bombs_are_refused(path, item, message):
    with pytest.raises(CheckpointError, match=message):
        opened(beside_weights(path, item))


def test_shared_dicts_cannot_multiply_tensors(path):
    level = WEIGHTS
    for _ in range(30):
        level = {"a": level, "b": level}
    with pytest.raises(CheckpointError, match="limit of 1,000,000 tensors"):
        opened(write(path, {**WEIGHTS, **level}))


def test_a_long_name_is_refused(path):
    with pytest.raises(CheckpointError, match="limit of 1,000 characters"):
        opened(write(path, {"w" * 1001: GRID}))


def test_a_pickle_that_inflates_too_far_is_refused_unread(path):
    zipped(path, {"data.pkl": b"]0" * 2_000_000}, zipfile.ZIP_DEFLATED)
    with pytest.raises(CheckpointError, match="pickle of 4,000,000 bytes; the limit is"):
        opened(path)


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_damage_to_a_file_loads_or_is_refused(path, container):
    data = write(path, SAMPLE, container).read_bytes()

    @seeded
    @given(randoms)
    def check(random):
        path.write_bytes(damage(data, random))
        assert_loads_or_is_refused(path)

    check()


@pytest.mark.parametrize("protocol", [2, 4])
def test_any_damage_to_a_pickle_with_a_good_checksum_loads_or_is_refused(path, protocol):
    contents = members(write(path, SAMPLE, pickle_protocol=protocol))

    @seeded
    @given(randoms)
    def check(random):
        zipped(path, contents | {"data.pkl": damage(contents["data.pkl"], random)})
        assert_loads_or_is_refused(path)

    check()
