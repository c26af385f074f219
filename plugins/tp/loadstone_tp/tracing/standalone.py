"""Layers that are sharded on their own, and look unsharded to the code around them."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn
from transformers.pytorch_utils import Conv1D

from loadstone import Param
from loadstone_tp.hf_model import PLAIN_FORWARDS, find_param_names
from loadstone_tp.plan import ParamSharding, TPPlan, split_evenly
from loadstone_tp.tracing.groups import Unshardable
from loadstone_tp.tracing.rules import find_rule, pointwise
from loadstone_tp.tracing.trace import Trace

# A subclass may run these operators, and the ranks can still combine their results.
_EMBEDDING_OPS = ("embedding", "mul", "div", "_to_copy")
_LINEAR_OPS = ("weight_matmul", "add", "clone")


def shard_standalone(
    plan: TPPlan,
    model: nn.Module,
    params: Mapping[str, Param],
    trace: Trace | None,
    name: str,
    size: int,
    rowwise: bool,
) -> None:
    """Add a weight to the plan: row-parallel, or else sharded by its outputs or its tokens."""
    param, tensor = params[name], model.get_parameter(name)
    layers = {  # A tied weight has several.
        path: module
        for path, module in model.named_modules()
        if any(each is tensor for each in module._parameters.values())
    }
    for path, layer in layers.items():
        _check_layer(path, layer, name, trace, rowwise)
    transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    if transposed and len(layers) > 1:
        raise Unshardable("it is tied")
    dim = int(rowwise != transposed)
    unit = param.encoding.column_unit if rowwise and param.encoding else 1
    bounds = split_evenly(param.shape[dim], size, unit)
    sharding = ParamSharding.contiguous("row" if rowwise else "column", dim, bounds)
    if not sharding.sizes[-1]:
        raise Unshardable("it has fewer rows than there are ranks")
    biases = find_param_names([layer._parameters.get("bias") for layer in layers.values()], params)
    if {name, *biases} & {*plan.shardings, *plan.partial_grads}:
        raise Unshardable("a block uses it")
    if trace is not None:
        users = (op.call.module for each in (name, *biases) for op in trace.users[each])
        if outside := [user for user in users if user not in layers]:
            raise Unshardable(f"{outside[0] or 'the model'} uses it directly")

    plan.shardings[name] = sharding
    for bias in biases:
        if rowwise:
            plan.shardings[bias] = ParamSharding.on_first_rank(params[bias].shape, size)
        else:
            plan.shardings[bias] = ParamSharding.contiguous("column", 0, bounds)
    for path, layer in layers.items():
        if isinstance(layer, nn.Embedding):
            plan.embeddings[path] = name
        else:
            (plan.scatter_inputs if rowwise else plan.gather_outputs)[path] = name
        if transposed and not rowwise:
            plan.local_sizes[path] = {"nf": sharding.sizes}


def _check_layer(
    path: str, layer: nn.Module, weight: str, trace: Trace | None, rowwise: bool
) -> None:
    is_embedding = isinstance(layer, nn.Embedding)
    if not isinstance(layer, nn.Linear | Conv1D) and (rowwise or not is_embedding):
        raise Unshardable(f"{path} is no linear layer")
    if is_embedding and (layer.max_norm or layer.sparse or layer.scale_grad_by_freq):
        raise Unshardable(f"{path} has max_norm, sparse or scale_grad_by_freq set")
    if type(layer).forward in PLAIN_FORWARDS:
        return
    # Only a trace that used the weight, here or in a tied layer, can show that a subclass is plain.
    has_more = set(layer._parameters) - {"weight", "bias"} or layer._modules
    if trace is not None and trace.users[weight] and not has_more:
        calls = {op.call for op in trace.users[weight] if op.call.module == path}
        names = {op.name.removesuffix("_") for call in calls for op in trace.ops_in(call)}
        if names.issubset(_EMBEDDING_OPS if is_embedding else _LINEAR_OPS):
            return
    raise Unshardable(f"{type(layer).__name__} does more than a plain layer")


def supports_loss_parallel(trace: Trace, head_weight: str) -> bool:
    """Whether each logit is computed from one output feature of the LM head alone.

    No other tensor with a gradient may enter, since a rank would compute only a part of that.
    """
    if not trace.users[head_weight]:
        return False
    head = trace.users[head_weight][-1]
    after = [op for op in trace.ops[head.call.stop :] if op.example is head.example]
    reads = {ref.storage for op in after for ref in op.reads} & trace.requires_grad
    ops = trace.ops[head.index : head.call.stop] + after
    written = {ref.storage for op in ops for ref in op.writes}
    return reads <= written and all(find_rule(op) is pointwise for op in after)
