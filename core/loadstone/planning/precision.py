"""Which weights are encoded, and why the others stay dense."""

from __future__ import annotations

import functools
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import OptionError
from loadstone.base.quantization import Quantization
from loadstone.base.request import matches_glob
from loadstone.lazy.blocks import Decoded
from loadstone.lazy.encoded import Dequantized, Encoded, as_encoded, holds_encoded
from loadstone.lowbit.encoding import Encoding
from loadstone.model import bridge
from loadstone.model.classes import head_modules
from loadstone.model.linear import column_dim, is_embedding
from loadstone.model.towers import tower_modules
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.matching import Match
from loadstone.planning.schemes import Schemes
from loadstone.plugins.param import Param
from loadstone.plugins.quantizer import Dense

# A router picks experts by small differences between its outputs, and is tiny.
_ROUTERS = ("gate", "router", "shared_expert_gate")


CHANGED_BY_MODEL = "changed by the model"

Choice = Encoding | Dense | None


def choose_encodings(
    inputs: LoadInputs, params: list[Param], matches: list[Match]
) -> tuple[list[Choice], list[str]]:
    """For each parameter its encoding, or why it stays dense, or None if nothing was asked of it;
    and any warning. What is stored low-bit stays as it is unless the options say otherwise."""
    if inputs.resident:
        return _resident_encodings(inputs, params, matches)
    options = inputs.request.quantization
    choices = _requested_encodings(inputs, params, matches)
    changed = []
    for index, (param, match, asked) in enumerate(zip(params, matches, choices, strict=True)):
        source = match.source
        if inputs.lora.dense.intersection([param.name, *param.tied]):
            if isinstance(asked, Encoding) or holds_encoded(source):
                choices[index] = Dense("trained by the adapter")
            continue
        if not holds_encoded(source):
            nodes = list(source.walk())
            if not any(isinstance(node, Decoded | Dequantized) for node in nodes):
                continue
            is_named = inputs.request.dequantize is not True and Dequantized in map(type, nodes)
            if asked is None or is_named:
                choices[index] = Dense("dequantized")
            elif isinstance(asked, Encoding):
                found = (node.encoding.name for node in nodes if isinstance(node, Encoded))
                changed += [f"{name} to {asked.name}" for name in found]
            continue
        stored = as_encoded(source)
        if stored is None or not _can_stay_packed(inputs, match, stored[1]):
            choices[index] = Dense("dequantized")
        elif (
            options is None
            and inputs.prebuilt
            and not getattr(param.module, param.attribute).is_meta
        ):
            choices[index] = Dense("filled in place")
        elif isinstance(asked, Encoding) and not _satisfies(stored[0].encoding, asked, options):
            changed.append(f"{stored[0].encoding.name} to {asked.name}")
        elif asked != Dense("skipped"):
            choices[index] = stored[0].encoding
    if options is not None and not any(isinstance(choice, Encoding) for choice in choices):
        raise OptionError(
            f"quantize={options.scheme!r} would change nothing: {type(inputs.model).__name__} has "
            "no linear layer that can be quantized and is not skipped."
        )
    return choices, _rounded_twice(inputs, changed)


def round_as_quantizers_do(
    inputs: LoadInputs, params: list[Param], matches: list[Match], choices: list[Choice]
) -> list[Match]:
    """The matches, with the sources that quantizers with a rounding of their own give."""
    if (schemes := _rounding_schemes(inputs, params)) is None:
        return matches
    return [
        replace(match, source=schemes.rounded(param, match.source, choice))
        if isinstance(choice, Encoding)
        else match
        for param, match, choice in zip(params, matches, choices, strict=True)
    ]


def _rounding_schemes(inputs: LoadInputs, params: list[Param]) -> Schemes | None:
    """A refresh rounds by the schemes that the live model was loaded with."""
    options = inputs.resident_quantization or inputs.request.quantization
    if options is None or options.calibration is not None:
        return None
    if not inputs.resident:
        return Schemes(inputs, params)
    request = replace(inputs.request, quantize=options)
    # A refresh may fill only adapters, or lack a plugin that the load was given.
    with suppress(OptionError):
        quantizer = inputs.plugins.quantize(request)
        return Schemes(replace(inputs, request=request, quantizer=quantizer), params)
    return None


def _resident_encodings(
    inputs: LoadInputs, params: list[Param], matches: list[Match]
) -> tuple[list[Choice], list[str]]:
    """A live weight keeps its encoding. A source in that one is copied, and any other rounded."""
    choices: list[Choice] = []
    changed = []
    for param, match in zip(params, matches, strict=True):
        encoding, source = inputs.resident[match.slots[0].key].encoding, match.source
        stored = as_encoded(source) if holds_encoded(source) else None
        choices.append(encoding or (Dense("filled in place") if stored else None))
        if encoding is None or (
            stored and (stored[0].encoding, stored[1]) == (encoding, param.column_dim)
        ):
            continue
        if not _can_round(encoding, param.shape[param.column_dim]):
            raise OptionError(
                f"{param.name} is {encoding.name}, which weights can be read as but not rounded "
                f"to, and {inputs.checkpoint.name} has it in another form. Give a source in that "
                "very encoding, or load the model again."
            )
        found = (node.encoding.name for node in source.walk() if isinstance(node, Encoded))
        changed += [f"{name} to {encoding.name}" for name in found]
    return choices, _rounded_twice(inputs, changed)


@functools.lru_cache(maxsize=64)
def _can_round(encoding: Encoding, columns: int) -> bool:
    try:
        encoding.encode(torch.ones(1, columns, dtype=torch.float32, device="cpu"))
    except ValueError:
        return False
    return True


def _rounded_twice(inputs: LoadInputs, changed: list[str]) -> list[str]:
    return [
        f"{inputs.checkpoint.name} is low-bit already, and going from {change} rounds it a second "
        "time. Quantize the original checkpoint for better quality."
        for change in dict.fromkeys(changed)
    ]


def _can_stay_packed(inputs: LoadInputs, match: Match, dim: int) -> bool:
    """Whether every module that uses a weight computes with groups that run along `dim`."""
    # A backend that offloads whole layers takes no embedding, and packs each layer's weight alone.
    if inputs.backend.offloads and (len(match.slots) > 1 or is_embedding(match.slots[0].module)):
        return False
    return all(dim == column_dim(slot.module, slot.attribute) for slot in match.slots)


def _satisfies(stored: Encoding, asked: Encoding, options: Quantization | None) -> bool:
    """``"int4"`` is met by int4 in any groups, unless the group size was given too."""
    if options is not None and options.group_size is not None:
        return stored.name == asked.name
    return stored.name.partition("/")[0] == asked.name.partition("/")[0]


def _requested_encodings(
    inputs: LoadInputs, params: list[Param], matches: list[Match]
) -> list[Choice]:
    options = inputs.request.quantization
    if options is None or inputs.quantizer is None:
        return [None] * len(params)
    for pattern in options.skip:
        if not any(matches_glob(name, [pattern]) for p in params for name in (p.name, *p.tied)):
            raise OptionError(f"Quantization(skip=...) has {pattern!r}, which matches no module.")
    heads, rewritten = head_modules(inputs.model), bridge.rewritten_in_forward(inputs.model)
    towers = set() if options.towers else tower_modules(inputs.model)

    schemes, vocabulary = Schemes(inputs, params), _vocabulary_modules(inputs.model)

    by_default = options.embeddings is None and inputs.quantizer.answer.embeddings
    with_vocabulary = options.quantizes_embeddings or by_default

    def choose(param: Param, match: Match) -> Choice:
        is_named = schemes.is_named(param)
        if param.module in vocabulary and (is_named or with_vocabulary):
            can_pack = len(param.shape) == 2 and _can_stay_packed(inputs, match, param.column_dim)
            if can_pack and not any(
                matches_glob(n, options.skip) for n in (param.name, *param.tied)
            ):
                return schemes.choose(param)
        if param.input_dim is None:
            if param.is_buffer or len(param.shape) < 2:
                return None
            return Dense("embedding" if isinstance(param.module, nn.Embedding) else "not linear")
        if matches_glob(param.name, options.skip):
            return Dense("skipped")
        if param.module in heads and not is_named:
            return Dense("head")
        if param.module in towers and not is_named:
            return Dense("tower")
        if param.tied:
            return Dense("tied")
        if param.dtype.itemsize > inputs.dtype.itemsize:
            return Dense("kept in higher precision")
        if _is_router(param, inputs.model):
            return Dense("router")
        if rewritten(param.name):
            return Dense(CHANGED_BY_MODEL)
        if 0 in param.shape:
            return Dense("empty")
        return schemes.choose(param)

    return [choose(param, match) for param, match in zip(params, matches, strict=True)]


def _vocabulary_modules(model: nn.Module) -> set[nn.Module | None]:
    """The embeddings of tokens, and the output projection."""
    if not isinstance(model, PreTrainedModel):
        return {module for module in model.modules() if is_embedding(module)}
    found: set[nn.Module | None] = {model.get_output_embeddings()}
    with suppress(NotImplementedError):  # A model of sound or images has none.
        found.add(model.get_input_embeddings())
    weights = {id(module._parameters.get("weight")) for module in found if module is not None}
    return found | {m for m in model.modules() if is_embedding(m) and id(m.weight) in weights}


def _is_router(param: Param, model: nn.Module) -> bool:
    parts = param.name.split(".")[:-1]
    for depth, part in enumerate(parts):
        if part in _ROUTERS:
            parent = model.get_submodule(".".join(parts[:depth]))
            if part == "router" or any("expert" in name for name, _ in parent.named_children()):
                return True
    return False
