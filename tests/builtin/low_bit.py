"""Comparing a quantized checkpoint with the weights that its own tool decodes."""

import json

import torch
import transformers
from safetensors.torch import load_file

import loadstone
from tests.folders import encodings
from tests.models import outputs, reference
from tests.rounding import assert_close


def weight_of(model, name):
    module, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(module), attribute)


def dense_twin(folder, decoded):
    """transformers' model of a folder, with `decoded` in place of its low-bit weights."""
    fields = json.loads((folder / "config.json").read_text())
    fields.pop("quantization_config", None)
    kind = getattr(transformers, fields["architectures"][0])
    stored = load_file(folder / "model.safetensors")
    stems = tuple(name.removesuffix("weight") for name in decoded)
    dense = {n: t for n, t in stored.items() if not n.startswith(stems) or n.endswith("bias")}
    model, info = reference(
        None,
        kind,
        config=kind.config_class.from_dict(fields),
        state_dict=dense | decoded,
        output_loading_info=True,
    )
    assert not info["missing_keys"]
    return model


def assert_loads_as(folder, expected, low_bit_count):
    """The same weights and logits, still packed, and in at most 1.15 times the stored bytes."""
    model = loadstone.load(folder, device="cpu")
    assert len(encodings(model)) == low_bit_count
    assert not loadstone.report(model).unused
    for name, values in expected.named_parameters():
        assert torch.equal(weight_of(model, name), values), name
    assert_close(outputs(model), outputs(expected))
    stored = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert sum(parameter.nbytes for parameter in model.parameters()) <= 1.15 * stored
    return model
