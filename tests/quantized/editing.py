"""Changing a copy of a tool's checkpoint, and comparing a model with what the tool decodes."""

import json
import shutil

import torch
from safetensors.torch import load_file

from tests.models import edit_json, edit_weights
from tests.quantized.expected import CHECKPOINTS, digests


def edited(name, tmp_path, tensors=None, **settings):
    """`tensors` changes the dict of tensors, and `settings` go into the quantization's config."""
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    key = "quantization" if "quantization" in config else "quantization_config"
    edit_json(folder / "config.json", **{key: config[key] | settings})
    if tensors is not None:
        edit_weights(folder, tensors)
    return folder


def assert_decodes_as(model, name):
    expected = json.loads((CHECKPOINTS / name / "expected.json").read_text())["digests"]
    found = {}
    for key in expected:
        path, _, attribute = key.rpartition(".")
        found[key] = getattr(model.get_submodule(path), attribute).detach().clone()
    if not (values := CHECKPOINTS / name / "decoded.tensors").exists():
        assert digests(found) == expected
        return
    # LLM.int8 multiplies a code by its row's peak and then by 1/127, and Loadstone multiplies it
    # by their quotient. Between them, they round five times by up to 2**-24.
    torch.testing.assert_close(found, load_file(values), rtol=5 * 2**-24, atol=0)
