"""The names, the config and the other files that make saved tensors a Hugging Face folder."""

from __future__ import annotations

import copy
import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.errors import LoadstoneError
from loadstone.files.manifest import FORMAT_VERSION
from loadstone.lazy.encoded import Encoded, as_encoded, holds_encoded
from loadstone.lazy.node import Node
from loadstone.lazy.tensor import lazy, node_of
from loadstone.lowbit.symmetric import SymmetricInt
from loadstone.model import bridge
from loadstone.model.conversions import apply_transformers_conversions
from loadstone.model.foreign import saved_settings
from loadstone.model.overrides import generation_config_to_save
from loadstone.model.remote import PACKAGE_PREFIX


def published_names(nodes: Mapping[str, Node], model: nn.Module) -> dict[str, Node]:
    """Tensors as this architecture's checkpoints have them, such as one for each expert.

    The model's own names serve if those would not load back, or would cut a low-bit row.
    """
    if isinstance(model, PreTrainedModel):
        try:
            reverted = bridge.as_published({name: lazy(n) for name, n in nodes.items()}, model)
            back = apply_transformers_conversions(reverted, model)
        except (LoadstoneError, LookupError, NotImplementedError, RuntimeError, ValueError):
            return dict(nodes)
        published = {name: node_of(tensor) for name, tensor in reverted.items()}
        same = {n: tuple(t.shape) for n, t in back.items()} == {
            n: x.shape for n, x in nodes.items()
        }
        if same and all(_still_encoded(node) for node in published.values()):
            return published
    return dict(nodes)


def _still_encoded(node: Node) -> bool:
    found = as_encoded(node)
    return not holds_encoded(node) if found is None else found[1] >= len(node.shape) - 2


def as_stored(nodes: Mapping[str, Node]) -> tuple[dict[str, Node], list[str]]:
    """Low-bit weights with one row for each output, and the names of those turned for that."""
    stored, transposed = dict(nodes), []
    for name, node in nodes.items():
        if found := as_encoded(node):
            stored[name] = found[0]
            transposed += [name] * (found[1] != len(node.shape) - 1)
    return stored, transposed


def quantization_config(
    stored: Mapping[str, Node], transposed: list[str], model: nn.Module, low_bit: set[str]
) -> dict[str, Any] | None:
    """compressed-tensors' description. `low_bit` holds the model's names for those weights."""
    targets: dict[tuple[int, int | None], list[str]] = defaultdict(list)
    for name, node in stored.items():
        if isinstance(node, Encoded):
            if not isinstance(node.encoding, SymmetricInt):
                raise LoadstoneError(f"{name} is {node.encoding.name}, which has no file format.")
            targets[node.encoding.bits, node.encoding.group_size].append(
                name.removesuffix(".weight")
            )
    if not targets:
        return None
    linear = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    dense = {name for name in linear if f"{name}.weight" not in low_bit} | {
        name.removesuffix(".weight")
        for name, node in stored.items()
        if name.endswith(".weight") and len(node.shape) == 2 and not isinstance(node, Encoded)
    }
    groups: dict[str, dict[str, Any]] = {
        f"group_{index}": {
            "targets": sorted(names) if len(targets) > 1 else ["Linear"],
            "weights": {
                "type": "int",
                "num_bits": bits,
                "symmetric": True,
                "strategy": "group" if group_size else "channel",
                "group_size": group_size,
            },
        }
        for index, ((bits, group_size), names) in enumerate(targets.items())
    }
    if transposed or _misleads_transformers(stored, model, linear):
        # transformers would run with random or wrong weights, and this field makes it refuse.
        groups["group_0"]["only_loadstone_reads_this"] = True
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted(dense),
        "loadstone": {"format_version": FORMAT_VERSION, "transposed": sorted(transposed)},
    }


def _misleads_transformers(stored: Mapping[str, Node], model: nn.Module, linear: set[str]) -> bool:
    """Whether there is more than it reads: whole groups, for a Linear or for a single expert."""
    if not isinstance(model, PreTrainedModel):
        return False
    mixed = len({node.encoding.name for node in stored.values() if isinstance(node, Encoded)}) > 1
    shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
    for name, route in bridge.route(stored, model).items():
        node = stored[name]
        expert = route.converter is not None and len(shapes.get(route.target, ())) == 3
        if not isinstance(node, Encoded):
            if expert and name.endswith(".weight") and len(node.shape) == 2:
                return True  # It takes every expert of a low-bit folder for a packed one.
            continue
        if route.converter is None:
            # Several schemes are told apart by their targets, which are the stored names.
            known = route.target.removesuffix(".weight") in linear
            known &= not mixed or route.target == name
        else:
            known = expert and not mixed
        plain = name.endswith(".weight") and len(node.shape) == 2
        if not known or not plain or node.shape[-1] % node.encoding.column_unit:
            return True
    return False


def _own_dtype(model: PreTrainedModel) -> torch.dtype:
    """`model.dtype` is the first parameter's, which may be one that is kept in float32."""
    dtypes = [p.dtype for p in model.parameters() if p.is_floating_point() and not p.is_meta]
    stated = model.config.dtype
    return (
        stated
        if isinstance(stated, torch.dtype) and stated in dtypes
        else [*dtypes, model.dtype][0]
    )


def model_config(model: nn.Module, dtype: torch.dtype | None) -> dict[str, Any]:
    if not isinstance(model, PreTrainedModel):
        return saved_settings(model)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype or _own_dtype(model)
    described: dict[str, Any] = json.loads(config.to_json_string())
    described.pop("transformers_weights", None)
    return described


def model_files(model: nn.Module) -> dict[str, bytes]:
    """The generation config, and the code of a class that came with its checkpoint."""
    files = {}
    if isinstance(model, PreTrainedModel) and model.can_generate():
        generation = generation_config_to_save(model)
        files["generation_config.json"] = generation.to_json_string().encode()
    package = type(model).__module__.partition(".")[0]
    if package.startswith(PACKAGE_PREFIX):
        root = Path(sys.modules[package].__path__[0])
        files |= {p.relative_to(root).as_posix(): p.read_bytes() for p in root.rglob("*.py")}
    return files
