"""The layout run backwards: a model's tensors with llama.cpp's names and row order."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch

from loadstone import OptionError
from loadstone_gguf.layout import QUERY_OR_KEY
from loadstone_gguf.names import FAMILIES, Family, translate

#: By architecture, the biases that llama.cpp adds. All add those of q, k and v.
_BIASES = {"llama": r"blk\.\d+\.(attn_([qkv]|output)|ffn_(gate|up|down))\.bias", "phi2": ".*"}
_QKV_BIAS = r"blk\.\d+\.attn_[qkv]+\.bias"
# llama.cpp never ties the head of the first architectures, and always that of the second.
_OWN_HEAD, _TIED_HEAD = ("qwen2moe", "phi2"), ("gemma", "gemma2")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def find_family(model: Any) -> Family:
    family = FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))
    kind = type(model)
    # Remote code may give another model one of these names.
    is_stock = kind.__module__.startswith("transformers.")
    if family is None or family.model_class != kind.__name__ or not is_stock:
        known = ", ".join(each.model_class for each in FAMILIES.values())
        raise OptionError(
            f"{kind.__name__} cannot be written as GGUF. Only these classes of transformers can: "
            f"{known}. Write a folder instead."
        )
    return family


def check_shapes(tensors: Mapping[str, torch.Tensor], model: Any) -> None:
    """llama.cpp builds the model from the config, which an edit may have left out of date."""
    config = copy.deepcopy(model.config)
    # The file takes its vocabulary's size and its ties from the tensors.
    config.vocab_size, config.pad_token_id = len(tensors[_EMBEDDING]), None
    config.tie_word_embeddings = _HEAD not in tensors
    with torch.device("meta"):
        expected = {name: list(p.shape) for name, p in type(model)(config).named_parameters()}
    # A bias that the config does not tell of is applied, or is refused with the names.
    found = {n: list(t.shape) for n, t in tensors.items() if n in expected or t.ndim > 1}
    for name in expected | found:
        if found.get(name) != expected.get(name):
            raise OptionError(
                f"{name} is {found.get(name, 'missing or shared with another layer')}, where the "
                f"config has {expected.get(name, 'no such tensor')}, so llama.cpp could not load "
                "the file. Make model.config describe the model, with all layers alike."
            )


def stored_tensors(
    tensors: Mapping[str, torch.Tensor], family: Family, config: Any
) -> dict[str, torch.Tensor]:
    names = {own: stored for stored, own in family.names.items()}
    heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads}
    result = {}
    for own, tensor in tensors.items():
        name = translate(own, names)
        _check_tensor(own, name, family.architecture)
        if family.interleaved and (match := QUERY_OR_KEY.fullmatch(name)):
            rows = torch.arange(len(tensor), device="cpu").view(heads[match[1]], 2, -1)
            tensor = tensor.index_select(0, rows.mT.flatten())
        if family.norms_plus_one and name.endswith("norm.weight"):
            tensor = tensor.float() + 1
        if "_gate_up_exps" in name:
            for half, part in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                result[name.replace("gate_up", half)] = part
        else:
            result[name] = tensor
    if family.architecture in _OWN_HEAD:
        result.setdefault("output.weight", result["token_embd.weight"])
    return result


def _check_tensor(own: str, name: str, architecture: str) -> None:
    if name == "output.weight" and architecture in _TIED_HEAD:
        raise OptionError(
            f"llama.cpp's {architecture} always takes the embedding as its head, and this model "
            f"has its own {own}, as with tie_word_embeddings=False. Write a folder instead."
        )
    biases = _BIASES.get(architecture, _QKV_BIAS)
    if name == own or (name.endswith(".bias") and not re.fullmatch(biases, name)):
        raise OptionError(
            f"llama.cpp's {architecture} has no tensor for {own}. Write a folder instead."
        )


def must_be_float32(name: str, tensor: torch.Tensor) -> bool:
    """llama.cpp computes with norms, biases and routers in no other type."""
    return tensor.ndim == 1 or ".ffn_gate_inp" in name
