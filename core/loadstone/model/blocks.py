"""The blocks of a model, which a device map does not split and a pager fetches together."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch import nn


def find_blocks(model: nn.Module) -> dict[str, str]:
    """The name of the block of each parameter and buffer, in the model's order.

    A block is a module that the class says not to split, or else one of a list of layers, or else
    a module with no children. A tensor that is in none of those is a block by itself.
    """
    tables = (getattr(module, "_no_split_modules", None) or () for module in model.modules())
    return dict(_walk(model, "", None, {name for table in tables for name in table}, False))


def _walk(
    module: nn.Module, path: str, block: str | None, whole: Collection[str], in_list: bool
) -> Iterator[tuple[str, str]]:
    if block is None:
        is_layer = in_list and not any(type(each).__name__ in whole for each in module.modules())
        is_leaf = not module._modules or "parametrizations" in module._modules
        block = path if is_layer or is_leaf or type(module).__name__ in whole else None
    prefix = f"{path}." if path else ""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            yield prefix + name, prefix + name if block is None else block
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, prefix + name, block, whole, isinstance(module, nn.ModuleList))
