"""Layers that are cut on their own, and look whole to the code around them."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn
from transformers.pytorch_utils import Conv1D

from loadstone import Param
from loadstone_tp.inference.cuts import Unsplittable
from loadstone_tp.inference.recording import Trace
from loadstone_tp.split import Held, Split, even_edges

_PLAIN = (nn.Linear.forward, nn.Embedding.forward, Conv1D.forward)
# What a class may do around a look-up or a product, if ranks can still join their results.
_AROUND = {True: ("embedding", "mul", "div", "_to_copy"), False: ("product", "add", "clone")}


def owners(model: nn.Module, weight: str) -> dict[str, nn.Module]:
    """The modules that hold this parameter, which are several if it is tied."""
    tensor = model.get_parameter(weight)
    return {
        name: module
        for name, module in model.named_modules()
        if any(each is tensor for each in module._parameters.values())
    }


def cut_alone(
    split: Split,
    model: nn.Module,
    params: Mapping[str, Param],
    trace: Trace | None,
    name: str,
    size: int,
    across_inputs: bool = False,
) -> None:
    """Cut a weight by its outputs, which are then gathered, or else across its inputs."""
    param, modules = params[name], owners(model, name)
    for path, module in modules.items():
        _check_layer(path, module, name, trace, across_inputs)
    flipped = any(isinstance(module, Conv1D) for module in modules.values())
    if flipped and len(modules) > 1:
        raise Unsplittable("it is tied")
    dim = int(across_inputs != flipped)
    unit = param.encoding.column_unit if across_inputs and param.encoding else 1
    edges = even_edges(param.shape[dim], size, unit)
    if edges[-2] == edges[-1]:
        raise Unsplittable("it has fewer rows than there are ranks")
    names = {id(tensor): each for each, tensor in model.named_parameters()}
    biases = {
        names[id(b)] for m in modules.values() if (b := m._parameters.get("bias")) is not None
    }
    if {name, *biases} & {*split.held, *split.summed}:
        raise Unsplittable("a block uses it")
    if trace is not None:
        users = (op for each in (name, *biases) for op in trace.users[each])
        if stray := [op.call.module for op in users if op.call.module not in modules]:
            raise Unsplittable(f"{stray[0] or 'the model'} uses it directly")

    split.held[name] = held = Held.between("row" if across_inputs else "column", dim, edges)
    for bias in biases:
        first = Held.once(params[bias].shape, size)
        split.held[bias] = first if across_inputs else Held.between("column", 0, edges)
    for path, module in modules.items():
        if isinstance(module, nn.Embedding):
            split.embeddings[path] = name
        else:
            (split.scatters if across_inputs else split.gathers)[path] = name
        if flipped and not across_inputs:
            split.attributes[path] = {"nf": [held.size(rank) for rank in range(size)]}


def _check_layer(
    path: str, module: nn.Module, weight: str, trace: Trace | None, across_inputs: bool
) -> None:
    looks_up = isinstance(module, nn.Embedding)
    if not isinstance(module, nn.Linear | Conv1D) and (across_inputs or not looks_up):
        raise Unsplittable(f"{path} is no linear layer")
    if isinstance(module, nn.Embedding) and (
        module.max_norm or module.sparse or module.scale_grad_by_freq
    ):
        raise Unsplittable(f"{path} has max_norm, sparse or scale_grad_by_freq set")
    if type(module).forward in _PLAIN:
        return
    calls = {op.call for op in trace.users[weight] if op.call.module == path} if trace else set()
    ops = [op for call in calls if trace for op in trace.ops[call.start : call.stop]]
    others = set(module._parameters) - {"weight", "bias"} or module._modules
    # A class that was never called cannot be seen to be plain, unless a tied one has been.
    unseen = not calls and not (trace and trace.users[weight])
    if others or unseen or any(op.name.removesuffix("_") not in _AROUND[looks_up] for op in ops):
        raise Unsplittable(f"{type(module).__name__} does more than a plain layer")
