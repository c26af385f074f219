"""Low-bit weights as compressed-tensors describes them, and which readers can open them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from loadstone.base.units import dtype_name
from loadstone.checksums.manifest import FORMAT_VERSION, NEWEST_VERSION
from loadstone.lazy.encoded import Dequantized, Encoded, as_encoded
from loadstone.lazy.node import Node
from loadstone.lowbit.grouped import GroupedEncoding
from loadstone.lowbit.symmetric import SymmetricInt
from loadstone.model import bridge
from loadstone.saving.engines import Obstacles, find_obstacles
from loadstone.saving.form_choice import choose_forms, description_of, stored_encoding
from loadstone.saving.forms import Form, Mxfp4, Nvfp4
from loadstone.saving.reader_fields import name_layers_for_engines, shut_out


@dataclass(frozen=True)
class StoredTensors:
    """Tensors as a folder stores them.

    Attributes:
        tensors: a low-bit weight among them has one row for each output.
        forms: the form of each low-bit weight.
        config: the ``quantization_config``, if any weight is low-bit.
    """

    tensors: dict[str, Node]
    forms: Mapping[str, Form] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    obstacles: Obstacles = field(default_factory=Obstacles)

    @property
    def version(self) -> int:
        """The oldest version of Loadstone's format that can hold them."""
        return self.config["loadstone"]["format_version"] if self.config else FORMAT_VERSION


def compress(
    tensors: Mapping[str, Node],
    ignored: Mapping[str, Node],
    model: nn.Module,
    low_bit: set[str],
    dtype: str | None,
) -> StoredTensors:
    """`low_bit` has the model's own names for those of its tensors that are encoded."""
    stored, transposed = _with_columns_last(tensors, ignored)
    forms = choose_forms({name: n for name, n in stored.items() if isinstance(n, Encoded)})
    if not forms:
        return StoredTensors(stored)
    config = _quantization_config(forms, transposed)
    config["ignore"] = sorted(_dense_modules(stored, model, low_bit))
    record = config["loadstone"]
    if not isinstance(model, PreTrainedModel):
        return StoredTensors(stored, forms, config)
    own, mixed = {name: stored[name] for name in tensors}, len(config["config_groups"]) > 1
    obstacle = _why_transformers_fails(own, forms, transposed, mixed, model)
    # The library unpacks 4-bit floats to bfloat16, and only unpacking on load casts them.
    casts = dtype != "bfloat16" and any(isinstance(f, Mxfp4 | Nvfp4) for f in forms.values())
    unpacks = obstacle is None and (casts or _needs_unpacking(model, low_bit))
    if unpacks and mixed:
        obstacle = "this model needs its weights unpacked, which it does only by a single scheme"
    embeddings, heads = _embeddings_and_heads(own, model)
    obstacles = find_obstacles(own, forms, transposed, embeddings, heads)
    obstacles = replace(obstacles, transformers=obstacle)
    if obstacles.servers:
        name_layers_for_engines(config, stored, heads)
    shut_out(config, obstacles)
    result = StoredTensors(stored, forms, config, obstacles)
    if obstacle is not None:
        return result
    if unpacks:
        config["dequantize"] = True
    # transformers also unpacks experts on load, in the scales' dtype, which would round them.
    unpacks_on_load = unpacks or any(model.get_parameter(name).ndim > 2 for name in low_bit)
    scale_dtypes = set(map(_scale_dtype, forms.values()))
    if unpacks_on_load and dtype == "float32" and scale_dtypes in ({"bfloat16"}, {"float16"}):
        record["scale_dtype"] = scale_dtypes.pop()
        return replace(result, forms={name: form.widened() for name, form in forms.items()})
    return result


def _with_columns_last(
    tensors: Mapping[str, Node], ignored: Mapping[str, Node]
) -> tuple[dict[str, Node], list[str]]:
    """All that is to be stored, and the names of the low-bit weights that had to be transposed."""
    stored, transposed = {**ignored, **tensors}, []
    encoded = {name: found for name, node in stored.items() if (found := as_encoded(node))}
    used = {stored_encoding(found[0].encoding) for n, found in encoded.items() if n in tensors}
    for name, (weight, dim) in encoded.items():
        stated = stored_encoding(weight.encoding)
        # A further scheme, for tensors that the class ignores, could shut other readers out.
        if stated not in used and not isinstance(stated[0], SymmetricInt):
            stored[name] = Dequantized(stored[name])
            continue
        stored[name] = weight
        if dim != len(weight.shape) - 1:
            transposed.append(name)
    return stored, transposed


def _quantization_config(forms: Mapping[str, Form], transposed: list[str]) -> dict[str, Any]:
    keys = {
        form: json.dumps(
            [form.format, form.arguments(), form.activations(), description_of(form.encoding)]
        )
        for form in dict.fromkeys(forms.values())
    }
    targets = defaultdict(list)
    for name, form in forms.items():
        targets[keys[form]].append(name.removesuffix(".weight"))
    is_first_version = all(type(form.encoding) is SymmetricInt for form in keys)
    groups, encodings = {}, {}
    for index, (key, names) in enumerate(targets.items()):
        format, weights, activations, description = json.loads(key)
        by_name = len(targets) > 1 or format == Form.format
        group = {"targets": sorted(names) if by_name else ["Linear"], "weights": weights}
        if activations is not None:
            group["input_activations"] = activations
        groups[f"group_{index}"] = group if is_first_version else {**group, "format": format}
        if description is not None:
            encodings[f"group_{index}"] = description
    record = {"format_version": FORMAT_VERSION, "transposed": sorted(transposed)}
    if not is_first_version:
        record |= {"format_version": NEWEST_VERSION, "encodings": encodings}
    formats = {form.format for form in keys}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "loadstone": record,
    }


def _scale_dtype(form: Form) -> str:
    if isinstance(form.encoding, SymmetricInt):
        return dtype_name(form.encoding.scale_dtype)
    assert isinstance(form.encoding, GroupedEncoding)
    return dtype_name(form.encoding.scales.dtype)


def _dense_modules(stored: Mapping[str, Node], model: nn.Module, low_bit: set[str]) -> set[str]:
    """Each is listed under the model's name and the stored one, since readers use either."""
    return {name for name in _linear_modules(model) if f"{name}.weight" not in low_bit} | {
        name.removesuffix(".weight")
        for name, node in stored.items()
        if name.endswith(".weight") and len(node.shape) == 2 and not isinstance(node, Encoded)
    }


def _embeddings_and_heads(
    stored: Mapping[str, Node], model: PreTrainedModel
) -> tuple[list[str], list[str]]:
    """The stored names of the low-bit weights of each kind. A tied weight is an embedding."""
    modules, head = dict(model.named_modules()), model.get_output_embeddings()
    owners = {
        name: modules.get(route.target.removesuffix(".weight"))
        for name, route in bridge.route_names(stored, model).items()
        if isinstance(stored[name], Encoded)
    }
    embeddings = [name for name, module in owners.items() if isinstance(module, nn.Embedding)]
    return embeddings, [name for name, module in owners.items() if head and module is head]


def _needs_unpacking(model: PreTrainedModel, low_bit: set[str]) -> bool:
    """By default, transformers unpacks the weights when the whole model is first called.

    That is too late for an initialiser that reads a weight, or a ``generate`` that calls a
    submodule.
    """
    generate = getattr(type(model), "generate", GenerationMixin.generate)
    calls_a_part = model.config.is_encoder_decoder or generate is not GenerationMixin.generate
    return (model.can_generate() and calls_a_part) or bridge.initialiser_reads(model, low_bit)


def _why_transformers_fails(
    stored: Mapping[str, Node],
    forms: Mapping[str, Form],
    transposed: list[str],
    mixed: bool,
    model: PreTrainedModel,
) -> str | None:
    """transformers reads only whole groups, of a Linear or of a single expert."""
    shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
    linear = _linear_modules(model)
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
        elif reason := forms[name].obstacle(node.shape[-1], expert):
            return f"{name} {reason}"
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
