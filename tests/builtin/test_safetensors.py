import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save, save_file

import loadstone
from loadstone import CheckpointError

SAMPLE = save({"a": torch.ones(2, 3), "b": torch.arange(4)}, {"format": "pt"})
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["F32", "", "I64"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, low, high):
    return {"dtype": "F32", "shape": shape, "data_offsets": [low, high]}


def test_every_dtype_and_odd_shape_reads_as_it_was_written(tmp_path):
    names = "bool uint8 int8 int16 int32 int64 uint16 float16 bfloat16 float64 float8_e4m3fn"
    tensors = {n: torch.arange(6).view(2, 3).to(getattr(torch, n)) for n in names.split()}
    tensors |= {"scalar": torch.tensor(3.0), "empty": torch.ones(0, 4)}
    save_file(tensors, tmp_path / "all.safetensors")
    checkpoint = loadstone.open_checkpoint(tmp_path / "all.safetensors")
    assert checkpoint.keys() == tensors.keys()
    for name, tensor in tensors.items():
        values = checkpoint[name].read()
        assert (values.dtype, values.tolist()) == (tensor.dtype, tensor.tolist())


def test_data_at_an_unaligned_offset_is_copied_not_mapped(tmp_path):
    data = with_header({"weight": entry([1, 2], 0, 8)}, torch.tensor([1.5, 2]).numpy().tobytes())
    assert (len(data) - 8) % 4
    (tmp_path / "model.safetensors").write_bytes(data)
    layer = loadstone.load_into(torch.nn.Linear(2, 1, bias=False, device="meta"), tmp_path)
    assert layer.weight.tolist() == [[1.5, 2]]
    assert layer.weight.data_ptr() % 4 == 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (with_header({"a": entry([2], 0, 8), "b": entry([2], 4, 12)}, bytes(12)), "'b' overlaps"),
        (with_header({"a": entry([2], 8, 16)}, bytes(8)), "'a' ends at byte"),
        (with_header({"a": entry([2], 0, 4)}, bytes(8)), "'a' has 4 bytes"),
        (with_header({"a": entry([-2, -1], 0, 8)}, bytes(8)), "impossible shape"),
        (with_header({"a": entry([0, 1 << 60, 1 << 60], 0, 0)}), "impossible shape"),
        (with_header({"a": entry([1] * 100, 0, 4)}, bytes(4)), "impossible shape"),
        (with_header({"a": entry([2], 0, 8) | {"dtype": "F3"}}, bytes(8)), "unknown dtype 'F3'"),
        ((1 << 50).to_bytes(8, "little") + b"{}", "the limit is 100,000,000"),
    ],
    ids=range(8),
)
def test_a_bad_header_is_refused(tmp_path, data, cause):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(CheckpointError, match=cause):
        loadstone.open_checkpoint(tmp_path)


def test_too_many_tensors_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone.sources.resolve.MAX_TENSORS", 1)
    (tmp_path / "model.safetensors").write_bytes(SAMPLE)
    with pytest.raises(CheckpointError, match="limit of 1 tensors"):
        loadstone.open_checkpoint(tmp_path)


def test_too_many_tensors_are_refused_before_any_is_looked_at(tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone.builtin.safetensors.MAX_TENSORS", 1)
    monkeypatch.setattr("loadstone.sources.weightset.MAX_INDEXED", 1)
    file, index = tmp_path / "s.safetensors", tmp_path / "model.safetensors.index.json"
    file.write_bytes(with_header({name: entry([-1], 0, 8) for name in "ab"}))
    index.write_text(json.dumps({"weight_map": dict.fromkeys("ab", "absent.safetensors")}))
    for source in (file, index):
        with pytest.raises(CheckpointError, match=f"{source.name} is past the limit of 1 tensors"):
            loadstone.open_checkpoint(source)


@st.composite
def damaged(draw, data):
    at = draw(st.integers(0, len(data) - 1))
    return data[:at] + draw(st.binary(max_size=3)) + data[at + draw(st.sampled_from([1, 2, 999])) :]


_ENTRY = st.fixed_dictionaries(
    {
        "dtype": st.just("F32") | JSON,
        "shape": st.just([2]) | JSON,
        "data_offsets": st.just([0, 8]) | JSON,
    }
)
_INDEX = json.dumps({"weight_map": {"a": "s.safetensors", "b": "s.safetensors"}}).encode()


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    st.just(SAMPLE)
    | damaged(SAMPLE)
    | (_ENTRY | JSON).map(lambda e: with_header({"a": e}, bytes(8))),
    st.just(_INDEX) | damaged(_INDEX) | JSON.map(lambda j: json.dumps({"weight_map": j}).encode()),
)
def test_damage_gives_a_checkpoint_error_or_tensors_within_the_file(tmp_path_factory, data, index):
    folder = tmp_path_factory.getbasetemp() / "damaged-safetensors"
    folder.mkdir(exist_ok=True)
    (folder / "s.safetensors").write_bytes(data)
    (folder / "model.safetensors.index.json").write_bytes(index)
    try:
        checkpoint = loadstone.open_checkpoint(folder)
    except CheckpointError as error:
        assert "damaged-safetensors" in str(error)
    else:
        assert sum(tensor.read().nbytes for tensor in checkpoint.values()) < len(data)
