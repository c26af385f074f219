"""Folders of format version 1 load for good, and a newer version is refused.

`format_v1/` holds what `convert` wrote for two models with the weights of `values`. Never write it
again: if a change makes these tests fail, that change breaks the folders that people have.
"""

import json
import math
import shutil
import zlib
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import loadstone
from loadstone import CheckpointError
from tests.folders import encodings
from tests.models import edit_json

KEPT = Path(__file__).parent / "format_v1"
# For each folder its class, and how many low-bit weights it has, in which encoding.
FOLDERS = {
    "llama-int4": (transformers.LlamaForCausalLM, 7, "int4/g32"),
    "gpt2-int8": (transformers.GPT2LMHeadModel, 4, "int8/row"),
}


def values(name, shape):
    """Small integers times powers of two, which no processor and neither scheme has to round."""
    count = torch.arange(math.prod(shape)).view(shape)
    mixed = count * 7 + count // 32 + zlib.crc32(name.encode()) % 251
    if ".c_" in name and len(shape) == 2:  # A Conv1D, whose columns are the outputs.
        codes = mixed % 255 - 127
        codes[0] = 127
        return codes / 2 ** (8 + torch.arange(shape[1]) % 3)
    return (mixed % 16 - 8) / (-2) ** (4 + count // 32 % 3)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_version_1_folder_loads_exactly(name):
    kind, count, encoding = FOLDERS[name]
    model = loadstone.load(KEPT / name, device="cpu")
    assert type(model) is kind
    assert list(encodings(model).values()) == [encoding] * count
    for key, parameter in kind(model.config).named_parameters():
        module, _, attribute = key.rpartition(".")
        found = getattr(model.get_submodule(module), attribute)
        assert found.dtype == torch.bfloat16
        assert torch.equal(found, values(key, parameter.shape).bfloat16()), key


@pytest.mark.parametrize("name", FOLDERS)
def test_what_is_written_today_is_still_version_1(tmp_path, name):
    loadstone.save(loadstone.load(KEPT / name), tmp_path)
    ours, kept = (load_file(each / "model.safetensors") for each in (tmp_path, KEPT / name))
    torch.testing.assert_close(ours, kept, rtol=0, atol=0)
    ours, kept = (json.loads((f / "config.json").read_text()) for f in (tmp_path, KEPT / name))
    assert ours["quantization_config"] == kept["quantization_config"]
    assert json.loads((tmp_path / "loadstone.json").read_text())["format_version"] == 1


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(KEPT / "gpt2-int8", tmp_path / "copy")


def edit_record(folder, **changes):
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme["loadstone"] |= changes
    edit_json(folder / "config.json", quantization_config=scheme)


@pytest.mark.parametrize("function", [loadstone.load, loadstone.plan])
@pytest.mark.parametrize("where", ["loadstone.json", "config.json"])
def test_a_newer_version_is_refused(folder, where, function):
    if where == "config.json":
        (folder / "loadstone.json").unlink()
        edit_record(folder, format_version=3)
    else:
        edit_json(folder / where, format_version=3)
    with pytest.raises(CheckpointError, match="version 3.*up to version 2.*Upgrade Loadstone"):
        function(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"format_version": "1"},
        {"format_version": 0},
        {"transposed": None},
        {"transposed": ["transformer.h.0.attn.c_porj.weight"]},
    ],
    ids=str,
)
def test_a_damaged_record_is_refused(folder, changes):
    edit_record(folder, **changes)
    with pytest.raises(CheckpointError, match="damaged|c_porj.*transposed"):
        loadstone.load(folder)
