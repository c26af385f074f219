"""The embedding and the head, each cut by its tokens."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedModel

from loadstone import Param
from loadstone_tp.inference.examples import outermost
from loadstone_tp.inference.recording import Trace
from loadstone_tp.inference.rules import is_pointwise
from loadstone_tp.inference.single import owners


def vocabulary_of(model: nn.Module, params: Mapping[str, Param]) -> list[str]:
    """The embedding and the head, if this very module is a model of transformers."""
    if not isinstance(model, PreTrainedModel):
        return []
    try:
        modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (NotImplementedError, AttributeError):
        return []
    tensors = [getattr(module, "weight", None) for module in modules]
    return [
        name
        for name, param in params.items()
        if len(param.shape) == 2
        and any(getattr(param.module, param.attribute) is tensor for tensor in tensors)
    ]


def head_of(model: nn.Module, params: Mapping[str, Param]) -> tuple[str | None, set[str]]:
    """The name of a transformers model's head, and those of all that it holds, tied or adapted."""
    inner = outermost(model)
    head = inner.get_output_embeddings() if isinstance(inner, PreTrainedModel) else None
    path = next((name for name, module in model.named_modules() if module is head), None)
    if head is None or path is None:
        return None, set()
    own = {id(each) for each in head.parameters()}
    return path, {n for n, p in params.items() if id(getattr(p.module, p.attribute)) in own}


def head_for_loss(model: nn.Module, trace: Trace, gathers: Mapping[str, str]) -> str | None:
    """The head, if each logit comes from its own column of the head's result.

    Nothing else that takes a gradient may go into it, since a rank has only its own columns'.
    """
    inner = outermost(model)
    head = inner.get_output_embeddings() if isinstance(inner, PreTrainedModel) else None
    for name, weight in gathers.items():
        if owners(model, weight).get(name) is head and trace.users[weight]:
            last = trace.users[weight][-1]
            after = [op for op in trace.ops[last.call.stop :] if op.example is last.example]
            reads = {ref.storage for op in after for ref in op.reads}
            own = {
                ref.storage
                for op in (*trace.ops[last.index : last.call.stop], *after)
                for ref in op.writes
            }
            if all(map(is_pointwise, after)) and reads & trace.carrying <= own:
                return name
    return None
