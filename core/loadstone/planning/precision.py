"""Which weights are encoded, and why the others stay dense."""

from __future__ import annotations

from torch import nn
from transformers import PreTrainedModel

from loadstone.errors import OptionError, PluginError
from loadstone.lowbit.encoding import Encoding
from loadstone.param import Param
from loadstone.planning.draft import Draft
from loadstone.plugins.claims import blaming
from loadstone.quantizer import Dense
from loadstone.request import matches

# A router picks experts by small differences between its outputs, and is tiny.
_ROUTERS = ("gate", "router", "shared_expert_gate")


def choose_encodings(draft: Draft, params: list[Param]) -> list[Encoding | Dense | None]:
    """For each parameter: its encoding, the reason that it stays dense, or None if not asked."""
    options, claim = draft.request.quantization, draft.quantizer
    if options is None or claim is None:
        return [None] * len(params)
    for pattern in options.skip:
        if not any(matches(name, [pattern]) for p in params for name in (p.name, *p.tied)):
            raise OptionError(f"Quantization(skip=...) has {pattern!r}, which matches no module.")
    heads = _heads(draft.model)

    def choose(param: Param) -> Encoding | Dense | None:
        if param.input_dim is None:
            if param.is_buffer or len(param.shape) < 2:
                return None
            return Dense("embedding" if isinstance(param.module, nn.Embedding) else "not linear")
        if matches(param.name, options.skip):
            return Dense("skipped")
        if param.module in heads:
            return Dense("head")
        if param.tied:
            return Dense("tied")
        if param.dtype.itemsize > draft.dtype.itemsize:
            return Dense("kept in higher precision")
        if _is_router(param, draft.model):
            return Dense("router")
        if 0 in param.shape:
            return Dense("empty")
        with blaming(claim.plugin, f"choosing an encoding for {param.name}"):
            answer = claim.answer.encoding(param, options, draft.backend)
        if not isinstance(answer, Encoding | Dense):
            raise PluginError(f"Plugin {claim.plugin} gave {answer!r} as an encoding.")
        return answer

    choices = [choose(param) for param in params]
    if not any(isinstance(choice, Encoding) for choice in choices):
        raise OptionError(
            f"quantize={options.scheme!r} would change nothing: {type(draft.model).__name__} has "
            "no linear layer that can be quantized and is not skipped."
        )
    return choices


def _heads(model: nn.Module) -> set[nn.Module]:
    """The output projection, and what a task class puts on top of its base model."""
    if not isinstance(model, PreTrainedModel):
        return set()
    heads = {head for head in [model.get_output_embeddings()] if isinstance(head, nn.Module)}
    for child in model.children() if model.base_model is not model else ():
        modules = list(child.modules())
        if not any(isinstance(module, PreTrainedModel) for module in modules):
            heads.update(modules)
    return heads


def _is_router(param: Param, model: nn.Module) -> bool:
    parts = param.name.split(".")[:-1]
    for depth, part in enumerate(parts):
        if part in _ROUTERS:
            parent = model.get_submodule(".".join(parts[:depth]))
            if part == "router" or any("expert" in name for name, _ in parent.named_children()):
                return True
    return False
