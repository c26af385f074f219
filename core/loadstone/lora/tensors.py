"""An adapter's saved tensors, sorted by what they do and under the model's names."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import CheckpointError, join_names
from loadstone.lora import tokens
from loadstone.lora.adapter import Adapter
from loadstone.lora.survey import Survey
from loadstone.model.linear import input_dim

_DELTA = re.compile(
    r"(?P<module>.+)\.(?:lora_(?:embedding_)?(?P<part>A|B|magnitude_vector)(?:\.default)?"
    r"(?:\.weight|(?P<bias>\.bias))?|token_adapter\.trainable_tokens_(?P<tokens>delta))"
)
PEFT_WRAPPERS = re.compile(r"\.(token_adapter\.)?(base_layer|original_module)(?=\.)")
_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


@dataclass
class Sorted:
    """An adapter's tensors.

    Attributes:
        deltas: for each module its ``A`` and ``B``, and any ``bias``, ``magnitude_vector`` and
            ``tokens``.
        values: whole tensors that replace the base's, by name.
        copies: whole tensors of the modules that the adapter has its own copy of, by name.
        others: the keys that are none of these.
    """

    deltas: dict[str, dict[str, torch.Tensor]] = field(default_factory=lambda: defaultdict(dict))
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    copies: dict[str, torch.Tensor] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)


def prefix_of(adapter: Adapter) -> str:
    return "base_model." if adapter.config.is_prompt_learning else "base_model.model."


def plain_name(path: str) -> str:
    """The name of the base's tensor that an adapter's tensor changes, given its key's path."""
    delta = _DELTA.fullmatch(path)
    return f"{delta['module']}.weight" if delta else _COPY.sub("", PEFT_WRAPPERS.sub("", path))


def sort_tensors(adapter: Adapter, model: nn.Module, copied: set[str]) -> Sorted:
    found, known = Sorted(), set(model.state_dict(keep_vars=True))
    for key, tensor in adapter.tensors.items():
        path = key.removeprefix(prefix_of(adapter))
        name = plain_name(path)
        if name not in known:
            found.others.append(key)
        elif delta := _DELTA.fullmatch(path):
            part = "tokens" if delta["tokens"] else "bias" if delta["bias"] else delta["part"]
            found.deltas[delta["module"]][part] = tensor
        elif any(name.startswith(f"{each}.") for each in copied) and not PEFT_WRAPPERS.search(path):
            found.copies[name] = tensor
        else:
            found.values[name] = tensor
    return found


def check_carried(adapter: Adapter, found: Sorted, model: nn.Module) -> None:
    """What no source has must come with the adapter, under one of its tied names at least."""
    state = model.state_dict(keep_vars=True)
    held = {id(state[name]) for name in (*found.values, *found.copies)}
    if absent := [n for n in adapter.base.carried if n in state and id(state[n]) not in held]:
        raise CheckpointError(
            f"T{adapter.label[1:]} lacks {join_names(absent, 4)}, which had other values in "
            "training than in its base. Save it again with loadstone.save, on every rank."
        )


def check_complete(adapter: Adapter, found: Sorted, survey: Survey, model: nn.Module) -> None:
    """A plain LoRA must have exactly the tensors that its config calls for, in the right shapes."""
    config, label = adapter.config, f"T{adapter.label[1:]}"
    rows, passed_on = tokens.declared(adapter, model), tokens.followers(adapter, model)
    strays = [
        f"{module}.trainable_tokens_delta" if part == "tokens" else f"{module}.lora_{part}"
        for module, parts in found.deltas.items()
        for part in parts
        if module not in ({*rows, *passed_on} if part == "tokens" else survey.targets)
    ]
    if unused := [*found.others, *strays]:
        raise CheckpointError(
            f"{label} has tensors that match no targeted module of {type(model).__name__}: "
            f"{join_names(unused, 4)}. Check that this is its base model, and the model_class."
        )
    needed = {"A", "B"} | ({"magnitude_vector"} if config.use_dora else set())
    needed |= {"bias"} if config.lora_bias else set()
    for module, target in survey.targets.items():
        parts = {k: v for k, v in found.deltas.get(module, {}).items() if k != "tokens"}
        if wrong := sorted(needed ^ set(parts)):
            fault = "lacks" if wrong[0] in needed else "has, against its config,"
            raise CheckpointError(f"{label} {fault} {module}.lora_{wrong[0]}.")
        assert target is not None
        layer = model.get_submodule(module)
        outputs, inputs = sides(layer)
        sizes = {"A": (target.rank, inputs), "B": (outputs, target.rank)}
        for part, tensor in parts.items():
            expected: tuple[int, ...] = sizes.get(part, (outputs,))
            flat = tensor.flatten(1) if part in sizes and tensor.ndim > 1 else tensor.flatten()
            if flat.shape != expected:
                raise CheckpointError(
                    f"{label} has {module}.lora_{part} of shape {list(tensor.shape)}, and this "
                    f"model and its config need {list(expected)}."
                )
    for module in sorted(set(rows) - passed_on):
        if "tokens" not in found.deltas.get(module, {}):
            raise CheckpointError(
                f"{label} lacks the rows of {module} that trainable_token_indices calls for."
            )
    if biases := _absent_biases(config.bias, found, survey, model):
        raise CheckpointError(
            f"{label} lacks {join_names(biases, 4)}, which bias={config.bias!r} calls for. To keep "
            'the biases of the base, set "bias" to "none" in its config.'
        )
    own = (name for name in model.state_dict(keep_vars=True) if name not in found.copies)
    if absent := [n for n in own if any(n.startswith(f"{m}.") for m in survey.copied)]:
        raise CheckpointError(
            f"{label} lacks {join_names(absent)}, which modules_to_save calls for."
        )
    for name, tensor in (found.values | found.copies).items():
        expected = tuple(_tensor_of(model, name).shape)
        if tensor.shape != expected:
            raise CheckpointError(
                f"{label} has {name} of shape {list(tensor.shape)}, and the model needs "
                f"{list(expected)}."
            )


def _absent_biases(trained: str, found: Sorted, survey: Survey, model: nn.Module) -> list[str]:
    if trained == "none":
        return []
    # The adapter may have been trained without this model's head.
    body = model.base_model if isinstance(model, PreTrainedModel) else model
    layers = body.modules() if trained == "all" else map(model.get_submodule, survey.targets)
    needed = {id(layer._parameters.get("bias")) for layer in layers}
    needed -= {id(_tensor_of(model, name)) for name in (*found.values, *found.copies)}
    return [name for name, parameter in model.named_parameters() if id(parameter) in needed]


def _tensor_of(model: nn.Module, name: str) -> torch.Tensor:
    module, _, attribute = name.rpartition(".")
    tensor: torch.Tensor = getattr(model.get_submodule(module), attribute)
    return tensor


def is_transposed(layer: nn.Module) -> bool:
    """Whether a layer's weight has its inputs first."""
    return isinstance(layer, nn.Embedding) or input_dim(layer, "weight") == 0


def sides(layer: nn.Module) -> tuple[int, int]:
    """A weight as a matrix: its outputs and its inputs."""
    weight = _tensor_of(layer, "weight")
    rows, columns = weight.shape[0], weight[0].numel()
    return (columns, rows) if is_transposed(layer) else (rows, columns)


@dataclass(frozen=True)
class Read:
    """An adapter, what it does to a model, and its tensors."""

    adapter: Adapter
    survey: Survey
    found: Sorted
