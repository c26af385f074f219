"""Checks that a saved adapter has the tensors that its config and the model call for."""

from __future__ import annotations

from operator import attrgetter

from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import CheckpointError, join_names
from loadstone.lora.match import tokens
from loadstone.lora.match.targets import MatchedAdapter, is_transposed


def check_carried(matched: MatchedAdapter, model: nn.Module) -> None:
    """An adapter must carry each tensor that its source lacks, under one of its tied names."""
    adapter, state = matched.adapter, model.state_dict(keep_vars=True)
    present = {id(state[name]) for name in matched.full_tensors}
    if absent := [n for n in adapter.base.carried if n in state and id(state[n]) not in present]:
        raise CheckpointError(
            f"{adapter.title} lacks {join_names(absent, 4)}, which had other values in "
            "training than in its base. Save it again with loadstone.save, on every rank."
        )


def check_complete(matched: MatchedAdapter, model: nn.Module) -> None:
    """A plain LoRA must have exactly the tensors that its config calls for, in the right shapes."""
    config, label = matched.adapter.config, matched.adapter.title
    rows = tokens.find_trainable_rows(matched.adapter, model)
    followers = tokens.find_tied_followers(matched.adapter, model)
    strays = [
        f"{module}.trainable_tokens_delta" if part == "tokens" else f"{module}.lora_{part}"
        for module, parts in matched.deltas.items()
        for part in parts
        if module not in ({*rows, *followers} if part == "tokens" else matched.targets)
    ]
    if unused := [*matched.unexpected, *strays]:
        raise CheckpointError(
            f"{label} has tensors that match no targeted module of {type(model).__name__}: "
            f"{join_names(unused, 4)}. Check that this is its base model, and the model_class."
        )
    needed = {"A", "B"} | ({"magnitude_vector"} if config.use_dora else set())
    needed |= {"bias"} if config.lora_bias else set()
    for module, target in matched.targets.items():
        parts = {k: v for k, v in matched.deltas.get(module, {}).items() if k != "tokens"}
        if wrong := sorted(needed ^ set(parts)):
            fault = "lacks" if wrong[0] in needed else "has, against its config,"
            raise CheckpointError(f"{label} {fault} {module}.lora_{wrong[0]}.")
        assert target is not None
        weight = attrgetter(f"{module}.weight")(model)
        outputs, inputs = len(weight), weight[0].numel()  # This flattens a convolution's kernel.
        if is_transposed(model.get_submodule(module)):
            outputs, inputs = inputs, outputs
        sizes = {"A": (target.rank, inputs), "B": (outputs, target.rank)}
        for part, tensor in parts.items():
            expected: tuple[int, ...] = sizes.get(part, (outputs,))
            flat = tensor.flatten(1) if part in sizes and tensor.ndim > 1 else tensor.flatten()
            if flat.shape != expected:
                raise CheckpointError(
                    f"{label} has {module}.lora_{part} of shape {list(tensor.shape)}, and this "
                    f"model and its config need {list(expected)}."
                )
    _check_parameter_deltas(matched)
    for module in sorted(set(rows) - followers):
        if "tokens" not in matched.deltas.get(module, {}):
            raise CheckpointError(
                f"{label} lacks the rows of {module} that trainable_token_indices calls for."
            )
    if biases := _find_missing_biases(matched, model):
        raise CheckpointError(
            f"{label} lacks {join_names(biases, 4)}, which bias={config.bias!r} calls for. To keep "
            'the biases of the base, set "bias" to "none" in its config.'
        )
    copied = filter(matched.is_copied, model.state_dict(keep_vars=True))
    if absent := [name for name in copied if name not in matched.copies]:
        raise CheckpointError(
            f"{label} lacks {join_names(absent)}, which modules_to_save calls for."
        )
    for name, tensor in matched.full_tensors.items():
        expected = tuple(attrgetter(name)(model).shape)
        if tensor.shape != expected:
            raise CheckpointError(
                f"{label} has {name} of shape {list(tensor.shape)}, and the model needs "
                f"{list(expected)}."
            )


def _check_parameter_deltas(matched: MatchedAdapter) -> None:
    label = matched.adapter.title
    for name, target in matched.target_parameters.items():
        parts, shapes = matched.parameter_deltas.get(name, {}), target.factor_shapes
        if wrong := sorted(shapes.keys() ^ parts.keys()):
            fault = "lacks" if wrong[0] in shapes else "has, against its config,"
            raise CheckpointError(f"{label} {fault} {target.wrapper}.lora_{wrong[0]}, for {name}.")
        for part, expected in shapes.items():
            if parts[part].shape != expected:
                raise CheckpointError(
                    f"{label} has a lora_{part} of shape {list(parts[part].shape)} for {name}, "
                    f"and this model and its config need {list(expected)}."
                )


def _find_missing_biases(matched: MatchedAdapter, model: nn.Module) -> list[str]:
    trained = matched.adapter.config.bias
    if trained == "none":
        return []
    # The adapter may have been trained without this model's head.
    body = model.base_model if isinstance(model, PreTrainedModel) else model
    layers = body.modules() if trained == "all" else map(model.get_submodule, matched.targets)
    needed = {id(layer._parameters.get("bias")) for layer in layers}
    needed -= {id(attrgetter(name)(model)) for name in matched.full_tensors}
    return [name for name, parameter in model.named_parameters() if id(parameter) in needed]
