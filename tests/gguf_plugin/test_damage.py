"""Files that are damaged, or that hold what cannot be loaded."""

import random
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import loadstone
from loadstone import CheckpointError
from tests.gguf_plugin.writing import tensors_of, write
from tests.models import assert_identical

HUGE = struct.pack("<Q", 1 << 60)
UP = b"blk.0.ffn_up.weight"


def _after(data, marker, skip, new):
    at = data.index(marker) + len(marker) + skip
    return data[:at] + new + data[at + len(new) :]


# After a tensor's name come its dims (4 bytes), its shape (16), its type (4) and its offset (8).
EDITS = {
    "is empty": lambda d: b"",
    "Git LFS pointer": lambda d: b"version https://git-lfs.github.com/spec/v1\n",
    "not a GGUF file": lambda d: b"PK\3\4" + d[4:],
    "came before GGUF": lambda d: b"tjgg" + d[4:],
    "version 1 of GGUF": lambda d: _after(d, b"GGUF", 0, b"\1"),
    "version 4 of GGUF": lambda d: _after(d, b"GGUF", 0, b"\4"),
    "claims 1,152,.* tensors": lambda d: _after(d, b"GGUF", 4, HUGE),
    "claims 1,152,.* keys": lambda d: _after(d, b"GGUF", 12, HUGE),
    "header reaches to byte 1,152,": lambda d: _after(d, b"GGUF", 20, HUGE),
    "'general.tags' claims 1,152,.* items": lambda d: _after(d, b"general.tags", 8, HUGE),
    "'general.tags' has the unknown type 99": lambda d: _after(d, b"general.tags", 0, b"c"),
    "arrays within arrays": lambda d: _after(d, b"general.tags", 4, struct.pack("<IQ", 9, 1) * 9),
    "the key 'general.name' twice": lambda d: d.replace(b"general.tags", b"general.name"),
    "ffn_up.weight' twice": lambda d: d.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"),
    "claims 200 dims": lambda d: _after(d, UP, 0, b"\xc8"),
    "no Q8_0 tensor has the shape": lambda d: _after(d, UP, 4, b"\x41"),
    "ffn_up.weight' overlaps": lambda d: _after(d, UP, 12, HUGE),
    "has the type 31, which": lambda d: _after(d, UP, 20, b"\x1f"),
    "is not aligned": lambda d: _after(d, UP, 24, b"\1"),
    "ffn_up.weight' ends at byte 1,152,": lambda d: _after(d, UP, 24, HUGE),
    "has 500 bytes, but its header.*cut off": lambda d: d[:500],
    "'output.weight' ends at.*cut off": lambda d: d[:-100],
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory, tiny_llama):
    path = tmp_path_factory.mktemp("sound") / "x.gguf"
    return write(path, tiny_llama, Type.Q8_0, {"general.tags": ["a", "b"]}).read_bytes()


@pytest.mark.parametrize("message", EDITS)
def test_damage_is_named(tmp_path, sound, message):
    (tmp_path / "x.gguf").write_bytes(EDITS[message](sound))
    with pytest.raises(CheckpointError, match=f"x.gguf.*{message}"):
        loadstone.plan(tmp_path / "x.gguf")


def test_no_changed_header_byte_escapes_as_another_error(tmp_path, sound):
    path, generator, refused = tmp_path / "x.gguf", random.Random(0), 0
    plugins = loadstone.PluginManager()
    for _ in range(150):
        data = bytearray(sound)
        data[generator.randrange(sound.index(UP))] = generator.choice([0, 1, 9, 127, 255])
        path.write_bytes(data)
        try:
            assert loadstone.open_checkpoint(path, plugins=plugins).config["model_type"] == "llama"
        except CheckpointError:
            refused += 1
    assert 50 < refused < 150


def test_a_big_endian_file(tmp_path, tiny_llama):
    path = write(tmp_path / "x.gguf", tiny_llama, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(CheckpointError, match="big-endian.*gguf-convert-endian"):
        loadstone.plan(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "falcon"}, "architecture 'falcon'.*llama, qwen2"),
        ({"general.type": "adapter"}, "GGUF 'adapter' file.*peft adapter"),
        ({"llama.block_count": 4_000_000_000}, "claims 4,000,000,000 layers"),
        ({"llama.attention.key_length": 4_000_000_000}, "4 heads of size 4,000,000,000"),
        ({"llama.attention.head_count": 0}, "0 as its llama.attention.head_count"),
        (
            {"llama.attention.head_count_kv": [2, 4]},
            r"\[2, 4\] as its llama.attention.head_count_kv",
        ),
        ({"llama.attention.layer_norm_rms_epsilon": None}, "lacks llama.attention.layer_norm_rms"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.rope.freq_base": float("nan")}, "nan as its llama.rope.freq_base"),
        ({"llama.rope.dimension_count": 8}, "8 as its llama.rope.dimension_count"),
        ({"llama.rope.scaling.type": "novel"}, "'novel' as its llama.rope.scaling.type"),
        ({"llama.rope.scaling.alpha": 2.0}, "llama.rope.scaling.alpha"),
        ({"rope_freqs.weight": np.zeros(8, np.float32)}, "should hold 8 numbers above zero"),
        ({"blk.1.attn_v.weight": None}, "Missing: model.layers.1.self_attn.v_proj.weight"),
        (
            {"blk.1.attn_k.weight": np.ones((7, 64), np.float32)},
            r"attn_k.weight\) has shape \[7, 64\]",
        ),
        ({"blk.1.attn_v.scale": np.ones(1, np.float32)}, "scales whole tensors"),
        ({"blk.1.attn_v.weight": (np.zeros((32, 80), np.uint8), Type.Q8_1)}, "is Q8_1, which"),
    ],
)
def test_what_cannot_be_loaded_is_refused(tmp_path, tiny_llama, changes, message):
    where = "keys" if next(iter(changes)).startswith(("general", "llama")) else "tensors"
    with pytest.raises(CheckpointError, match=message):
        loadstone.plan(write(tmp_path / "x.gguf", tiny_llama, **{where: changes}))


def test_a_file_of_metadata_alone(tmp_path, tiny_llama):
    path = write(tmp_path / "x.gguf", tiny_llama, tensors=dict.fromkeys(tensors_of(tiny_llama)))
    with pytest.raises(CheckpointError, match="no tensors at all"):
        loadstone.plan(path)


def test_a_given_config_stands_in_for_one_that_cannot_be_made(tmp_path, tiny_llama):
    keys = {"llama.rope.scaling.type": "novel", "general.alignment": 256}
    path = write(tmp_path / "x.gguf", tiny_llama, keys=keys)
    assert_identical(loadstone.load(path, config=tiny_llama.config), tiny_llama)
