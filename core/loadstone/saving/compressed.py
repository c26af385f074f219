"""Low-bit weights as compressed-tensors describes them, and whether transformers reads them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from loadstone.base.errors import LoadstoneError
from loadstone.base.units import dtype_name
from loadstone.checksums.manifest import FORMAT_VERSION
from loadstone.lazy.encoded import Encoded, as_encoded
from loadstone.lazy.node import Node
from loadstone.lowbit.symmetric import SymmetricInt
from loadstone.model import bridge


@dataclass(frozen=True)
class StoredTensors:
    """Tensors as a folder stores them.

    Attributes:
        tensors: a low-bit weight among them has one row for each output.
        config: the ``quantization_config``, if any weight is low-bit.
        obstacle: why transformers cannot open the folder, if it cannot.
        scale_dtype: what the scales are widened to, if they are.
    """

    tensors: dict[str, Node]
    config: dict[str, Any] | None = None
    obstacle: str | None = None
    scale_dtype: torch.dtype | None = None


def compress(
    tensors: Mapping[str, Node],
    ignored: Mapping[str, Node],
    model: nn.Module,
    low_bit: set[str],
    dtype: str | None,
) -> StoredTensors:
    """`low_bit` has the model's own names for those of its tensors that are encoded."""
    stored, transposed = {**ignored, **tensors}, []
    for name, node in stored.items():
        if found := as_encoded(node):
            stored[name] = found[0]
            if found[1] != len(node.shape) - 1:
                transposed.append(name)
    groups, scale_dtypes = _config_groups(stored)
    if not groups:
        return StoredTensors(stored)
    record = {"format_version": FORMAT_VERSION, "transposed": sorted(transposed)}
    config: dict[str, Any] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted(_dense_modules(stored, model, low_bit)),
        "loadstone": record,
    }
    if not isinstance(model, PreTrainedModel):
        return StoredTensors(stored, config)
    obstacle = _why_transformers_fails({name: stored[name] for name in tensors}, transposed, model)
    unpacks = obstacle is None and _needs_unpacking(model, low_bit)
    if unpacks and len(groups) > 1:
        obstacle = "this class needs its weights unpacked, which it does only by a single scheme"
    if obstacle is not None:
        # transformers would run with random or wrong weights, and this field makes it refuse.
        groups["group_0"]["only_loadstone_reads_this"] = True
        return StoredTensors(stored, config, obstacle)
    if unpacks:
        config["dequantize"] = True
    # transformers also unpacks experts on load, in the scales' dtype, which would round them.
    unpacks_on_load = unpacks or any(model.get_parameter(name).ndim > 2 for name in low_bit)
    if unpacks_on_load and dtype == "float32" and scale_dtypes in ({"bfloat16"}, {"float16"}):
        record["scale_dtype"] = scale_dtypes.pop()
        return StoredTensors(stored, config, scale_dtype=torch.float32)
    return StoredTensors(stored, config)


def _config_groups(stored: Mapping[str, Node]) -> tuple[dict[str, dict[str, Any]], set[str]]:
    """The ``config_groups``, and the dtypes of the scales."""
    targets: dict[tuple[int, int | None], list[str]] = defaultdict(list)
    scale_dtypes = set()
    for name, node in stored.items():
        if isinstance(node, Encoded):
            if not isinstance(encoding := node.encoding, SymmetricInt):
                raise LoadstoneError(f"{name} is {encoding.name}, which has no file format.")
            targets[encoding.bits, encoding.group_size].append(name.removesuffix(".weight"))
            scale_dtypes.add(dtype_name(encoding.scale_dtype))
    groups = {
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
    return groups, scale_dtypes


def _dense_modules(stored: Mapping[str, Node], model: nn.Module, low_bit: set[str]) -> set[str]:
    """Each is listed under the model's name and the stored one, since readers use either."""
    return {name for name in _linear_modules(model) if f"{name}.weight" not in low_bit} | {
        name.removesuffix(".weight")
        for name, node in stored.items()
        if name.endswith(".weight") and len(node.shape) == 2 and not isinstance(node, Encoded)
    }


def _needs_unpacking(model: PreTrainedModel, low_bit: set[str]) -> bool:
    """By default, transformers unpacks the weights when the whole model is first called.

    That is too late for an initialiser that reads a weight, or a ``generate`` that calls a
    submodule.
    """
    generate = getattr(type(model), "generate", GenerationMixin.generate)
    calls_a_part = model.config.is_encoder_decoder or generate is not GenerationMixin.generate
    return (model.can_generate() and calls_a_part) or bridge.initialiser_reads(model, low_bit)


def _why_transformers_fails(
    stored: Mapping[str, Node], transposed: list[str], model: PreTrainedModel
) -> str | None:
    """transformers reads only whole groups, of a Linear or of a single expert."""
    encodings = {node.encoding.name for node in stored.values() if isinstance(node, Encoded)}
    shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
    linear, mixed = _linear_modules(model), len(encodings) > 1
    for name, route in bridge.route_names(stored, model).items():
        node = stored[name]
        expert = route.converter is not None and len(shapes.get(route.target, ())) == 3
        plain = name.endswith(".weight") and len(node.shape) == 2
        if not isinstance(node, Encoded):
            if route.converter is not None and bridge.converts_weights(route.converter):
                return (
                    f"it converts {name} as it loads, and takes that dense weight for a packed one"
                )
        elif len(node.shape) > 2:
            return f"{name} is a stack of experts, and it reads packed experts only one by one"
        elif name in transposed:
            return f"{name} is a transposed weight, as in a Conv1D"
        elif node.shape[-1] % node.encoding.column_unit:
            return f"the {node.shape[-1]} inputs of {name} are not whole groups"
        elif not plain or (route.converter is not None and not expert):
            return f"it splits or fuses {name} as it loads, which it cannot do to a packed weight"
        elif not expert and route.target.removesuffix(".weight") not in linear:
            return f"{name} is not the weight of a Linear"
        elif mixed and (expert or route.target != name):
            # Several schemes are told apart by their targets, which are the stored names.
            return f"it renames {name}, and so cannot tell which of the schemes that has"
    if split := bridge.find_split_weight(model):
        return f"its table for this class splits {split}, which it cannot do in a low-bit folder"
    return None


def _linear_modules(model: nn.Module) -> set[str]:
    return {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
