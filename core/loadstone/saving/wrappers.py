"""A model without the wrappers that compile it, replicate it or checkpoint its activations."""

from __future__ import annotations

from torch import nn
from transformers import PreTrainedModel

from loadstone.model.slots import tied_slots

_INNER = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")


def unwrapped(model: nn.Module) -> nn.Module:
    """The same tensors under the names of the plain model, which is left as it is.

    Only the modules above a wrapper are new objects.
    """
    inner = None if isinstance(model, PreTrainedModel) else model._modules.get("module")
    if inner is not None and len(tied_slots(model)) == len(tied_slots(inner)):
        return unwrapped(inner)
    return _plain(model)


def _plain(module: nn.Module) -> nn.Module:
    replicates = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name in ("module",) if replicates else _INNER:
        if (inner := module._modules.get(name)) is not None:
            return _plain(inner)
    children = {n: c if c is None else _plain(c) for n, c in module._modules.items()}
    if all(child is module._modules[name] for name, child in children.items()):
        return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=children)
    return twin
