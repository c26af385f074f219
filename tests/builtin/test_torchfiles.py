"""Files written by torch.save, compared with what torch saved or loads."""

import argparse
import collections
import datetime
import json
import pathlib
import pickle
import warnings
import zipfile

import numpy as np
import pytest
import torch

import loadstone
from loadstone import CheckpointError, LocalFile, Region
from tests.builtin.torchfiles_damage import members, opened, zipped
from tests.models import assert_identical, reference, tiny

CONTAINERS = ["zip", "legacy", "stored", "deflated", "zip64"]
GRID = torch.arange(120.0).view(4, 5, 6)
WEIGHTS = {"layer.weight": GRID, "layer.bias": -GRID[0, 0]}
OTHER = {"layer.weight": GRID + 1}


def write(path, value, container="zip", **options):
    torch.save(value, path, _use_new_zipfile_serialization=container != "legacy", **options)
    if container in ("zip", "legacy"):
        return path
    contents = members(path)
    with pytest.MonkeyPatch.context() as patch:
        if container == "zip64":
            patch.setattr(zipfile, "ZIP64_LIMIT", 16)
        method = zipfile.ZIP_DEFLATED if container == "deflated" else zipfile.ZIP_STORED
        return zipped(path, contents, method)


def octets(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_holds(source, expected):
    checkpoint = opened(source)
    assert list(checkpoint) == list(expected)
    for name, tensor in expected.items():
        values = checkpoint[name].read()
        assert (values.shape, values.dtype) == (tensor.shape, tensor.dtype), name
        assert torch.equal(octets(values), octets(tensor)), name


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_model_loads_as_transformers_loads_it(tmp_path, container):
    model = tiny(tie_word_embeddings=True).bfloat16()
    model.save_pretrained(tmp_path)
    expected = reference(tmp_path, disable_mmap=True)
    (tmp_path / "model.safetensors").rename(tmp_path / "moved")
    write(tmp_path / "pytorch_model.bin", model.state_dict(), container)
    torch.save(torch.nn.Linear(1, 1), tmp_path / "training_args.bin")
    assert_identical(loadstone.load(tmp_path, device="cpu"), expected)


def test_shards_follow_their_index_and_safetensors_come_first(llama):
    weights = tiny(seed=1).state_dict()
    homes = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(weights)}
    for file in set(homes.values()):
        torch.save({name: weights[name] for name in homes if homes[name] == file}, llama / file)
    (llama / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert opened(llama).format == "safetensors"
    (llama / "model.safetensors").unlink()
    assert_identical(loadstone.load(llama, device="cpu"), tiny(seed=1))


@pytest.mark.parametrize("container", CONTAINERS)
def test_views_of_every_kind(path, container):
    tagged = GRID[1].clone()
    tagged.note = "an attribute"
    wave = torch.complex(GRID, GRID + 1)
    tensors = {
        "whole": GRID,
        "same": GRID,
        "offset": GRID[2:],
        "permuted": GRID.permute(2, 0, 1),
        "stepped": GRID[1::2, :, 1::3],
        "expanded": GRID[0, :1].expand(7, 6),
        "scalar": GRID[3, 4, 5],
        "empty": torch.empty(0, 3),
        "empty_view": GRID[4:],
        "parameter": torch.nn.Parameter(GRID[1]),
        "buffer": torch.nn.Buffer(GRID[2].clone()),
        "tagged": tagged,
        "conjugated": wave.conj(),
        "negated": torch._neg_view(GRID),
    }
    assert_holds(write(path, tensors, container), tensors)
    region = Region(((1, 5), (2, 4), (0, 3)))
    assert torch.equal(opened(path)["permuted"].read(region), tensors["permuted"][region.slices])


@pytest.mark.parametrize("container", ["zip", "legacy", "deflated"])
def test_dtypes(path, container):
    names = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32
        float64 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu"""
    tensors = {name: GRID.to(getattr(torch, name), copy=True)[1:] for name in names.split()}
    assert_holds(write(path, tensors, container), tensors)


def test_a_big_endian_file_reads_as_torch_reads_it(path):
    tensors = {"a": GRID.mT, "b": GRID.short(), "c": torch.complex(GRID, -GRID), "d": GRID.sum()}
    zipped(path, members(write(path, tensors)) | {"byteorder": b"big"})
    assert not torch.equal(torch.load(path)["a"], tensors["a"])
    assert_holds(path, torch.load(path))


def test_a_file_saved_without_checksums(path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        assert_holds(write(path, WEIGHTS), WEIGHTS)


@pytest.mark.parametrize("container", ["zip", "legacy"])
def test_headers_take_few_requests_and_a_region_only_its_bytes(path, reads, monkeypatch, container):
    tensors = {f"layers.{i}.weight": torch.full((64, 256), float(i)) for i in range(300)}
    write(path, tensors, container)
    monkeypatch.setattr(LocalFile, "request_cost", 1 << 20)
    checkpoint = opened(path)
    assert len(reads) <= 6
    assert sum(length for *_, length in reads) < path.stat().st_size / 10
    reads.clear()
    rows = checkpoint["layers.299.weight"][8:10].read()
    assert torch.equal(rows, torch.full((2, 256), 299.0))
    assert [length for *_, length in reads] == [rows.nbytes]


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("container", ["zip", "legacy"])
def test_plain_metadata_beside_the_weights(path, container, protocol):
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    cycle = {"list": []}
    cycle["list"].append(cycle)
    cycle["self"] = cycle
    saved = {
        "epoch": 3,
        "state_dict": collections.OrderedDict(WEIGHTS),
        "adam": optimizer.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}},
        "loss": torch.tensor(0.1),
        "mask": torch.eye(3).to_sparse(),
        "args": argparse.Namespace(lr=1e-3, out=pathlib.Path("out"), dtype=torch.bfloat16),
        "numpy": [np.float64(1), np.arange(5), np.random.RandomState(0).get_state()],
        "sets": [{1, (2, 3)}, frozenset("ab"), range(3), slice(1), collections.deque([1])],
        "loops": collections.defaultdict(dict, a={(1, 2): None, 0.5: 2**80, None: 1 << 3000}),
        "others": [b"\xff", bytearray(3), 1j, torch.device("cpu"), torch.Size([1]), cycle],
        "when": datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        "counts": collections.Counter("aab"),
        "version": torch.__version__,
    }
    assert_holds(write(path, saved, container, pickle_protocol=protocol), WEIGHTS)


@pytest.mark.parametrize(
    "saved",
    [
        *({key: WEIGHTS, "step": 1} for key in ("model", "module", "model_state_dict")),
        {"model_state": WEIGHTS, "ema": OTHER},
        {"state": {"model": {"state_dict": WEIGHTS}, "optimizers": OTHER}},
        {"generator": WEIGHTS, "best": torch.tensor(1.0), "opt_g": OTHER},
        {"model": WEIGHTS, "state_dict": WEIGHTS},
        {**WEIGHTS, "epoch": 3, "optimizer": OTHER},
    ],
)
def test_nested_weights_are_found(path, saved):
    assert_holds(write(path, saved), WEIGHTS)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"model": WEIGHTS, "state_dict": OTHER}, "2 sets of weights.*'model', 'state_dict'"),
        ({"net": {"teacher": WEIGHTS, "student": OTHER}}, "'net.teacher', 'net.student'"),
        ({"a.b": GRID, "a": {"b": GRID}}, "two tensors named 'a.b'"),
        ({"epoch": 3, "optimizer": WEIGHTS}, "holds no model weights"),
        (GRID, "holds no model weights"),
    ],
)
def test_unclear_weights_are_refused(path, saved, message):
    with pytest.raises(CheckpointError, match=message):
        opened(write(path, saved))


def quantized():
    return torch.quantize_per_tensor(GRID, 1.0, 0, torch.qint8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (quantized, "is quantized"),
        (lambda: (quantized(), GRID), "is quantized"),
        (GRID.to_sparse, "is sparse"),
        (GRID[0].to_sparse_csr, "is sparse"),
        (lambda: torch.nn.Parameter(GRID.to("meta")), "was on the meta device"),
        (lambda: torch.nested.nested_tensor([GRID[0], GRID[1, :2]]), "is a nested tensor"),
        (lambda: GRID.byte().view(torch.bits8), "has the dtype torch.bits8"),
    ],
)
def test_tensors_that_are_not_plain_are_refused_by_name(path, make, message):
    with warnings.catch_warnings(action="ignore"):
        write(path, {**WEIGHTS, "odd.weight": make()})
    with pytest.raises(CheckpointError, match=f"weights.pt: tensor 'odd.weight' {message}"):
        opened(path)


def test_torchscript_is_refused(path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(str(path))
    with pytest.raises(CheckpointError, match="TorchScript"):
        opened(path)


def test_a_misnamed_safetensors_file_is_recognised(llama):
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="is a safetensors file"):
        opened(llama)


def test_a_file_as_python_2_and_early_torch_wrote_it(path):
    """Byte strings, an OrderedDict made from pairs, and a view of a storage that was on a GPU."""
    head = (torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {})
    storage = b"(U\x07storagectorch\nFloatStorage\nU\x011U\x06cuda:0I120\nU\x012K\x06K\x1e\x87tQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x01K\x04\x85K\x02\x85tR"
    root = b"\x80\x02ccollections\nOrderedDict\n]](U\x01w" + tensor + b"ea\x85R."
    path.write_bytes(
        b"".join(pickle.dumps(part, 2) for part in head)
        + root
        + pickle.dumps(["1"], 2)
        + GRID.numel().to_bytes(8, "little")
        + GRID.numpy().tobytes()
    )
    expected = torch.load(path, map_location="cpu", weights_only=False)
    assert expected["w"].tolist() == [7, 9, 11, 13]
    assert_holds(path, expected)
