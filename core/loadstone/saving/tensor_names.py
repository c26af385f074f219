"""The names under which tensors are saved, which are their source's where it had them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import LoadstoneError
from loadstone.lazy.encoded import as_encoded, holds_encoded
from loadstone.lazy.node import Node
from loadstone.lazy.tensor import lazy, node_of
from loadstone.model import bridge
from loadstone.model.conversions import apply_transformers_conversions

Nodes = Mapping[str, Node]
Routes = Mapping[str, bridge.Conversion]


def to_checkpoint_names(
    tensors: Mapping[tuple[str, ...], Node], model: nn.Module, source: Sequence[str], once: bool
) -> dict[str, Node]:
    """Convert tensors, given under all of their tied names in `model`, to a checkpoint's names.

    They take the names in `source`, or else those of the architecture's checkpoints, such as one
    for each expert. They keep the model's names if neither would load back, or would cut a low-bit
    row. Tied tensors are stored `once`, or else as often as the source has them.
    """
    routes = bridge.route_names(source, model) if isinstance(model, PreTrainedModel) else {}
    in_source = {route.target for route in routes.values()}
    nodes = {
        name: node
        for names, node in tensors.items()
        for name in _names_to_store(names, model, in_source, once)
    }
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name in nodes.keys() - in_source - trained:
        if in_source and bridge.is_never_saved(model, name):
            del nodes[name]
    for known in (routes, {}) if routes else ({},):
        if isinstance(model, PreTrainedModel) and (named := _try_rename(nodes, model, known)):
            return named
    return nodes


def drop_claimed(extra: Nodes, model: nn.Module) -> dict[str, Node]:
    """Drop the ignored tensors that a load would take for the model's, which may have grown."""
    if not extra:
        return {}
    own = model.state_dict(keep_vars=True)
    routes = bridge.route_names(extra, model) if isinstance(model, PreTrainedModel) else {}
    return {n: node for n, node in extra.items() if (routes[n].target if routes else n) not in own}


def find_stacks(names: Collection[str], model: nn.Module) -> list[list[str]]:
    """The saved tensors that a load joins into one, such as a layer's experts, in their order."""
    stacks = defaultdict(list)
    routes = bridge.route_names(names, model) if isinstance(model, PreTrainedModel) else {}
    for name, route in routes.items():
        if route.converter is not None:
            stacks[route.target].append(name)
    return list(stacks.values())


def _names_to_store(
    names: Sequence[str], model: nn.Module, in_source: set[str], once: bool
) -> list[str]:
    """One name is enough for tensors that the class ties again."""
    ties = bridge.tie_targets(model)
    needed = [name for name in names if ties.get(name) not in names]
    stored = sorted(in_source.intersection(names), key=lambda name: (name not in needed, name))
    if not stored or len(needed) != 1:
        return needed
    return stored[:1] if once else stored


def _try_rename(nodes: Nodes, model: PreTrainedModel, routes: Routes) -> dict[str, Node] | None:
    """The tensors under a checkpoint's names, or None if they would not load back as they are."""
    # Other readers take low-bit experts only one by one, however the source had the dense ones.
    renamed = {
        route.target: name
        for name, route in routes.items()
        if route.converter is None and (node := nodes.get(route.target)) is not None
        if len(node.shape) < 3 or not holds_encoded(node)
    }
    try:
        rest = {name: lazy(node) for name, node in nodes.items() if name not in renamed}
        reverted = bridge.revert_conversions(rest, model)
        spelling = _name_pieces(reverted, model, routes)
        named = {name: nodes[own] for own, name in renamed.items()}
        named |= {spelling.get(name, name): node_of(tensor) for name, tensor in reverted.items()}
        reloaded = apply_transformers_conversions({n: lazy(t) for n, t in named.items()}, model)
    except (LoadstoneError, LookupError, NotImplementedError, RuntimeError, ValueError):
        return None
    originals = set(nodes.values())
    round_trips = reloaded.keys() == nodes.keys() and all(
        node is nodes[name]
        if (node := node_of(tensor)) in originals
        else node.shape == nodes[name].shape
        for name, tensor in reloaded.items()
    )
    # Readers decide once for a whole checkpoint whether its names have the base model's prefix.
    prefix = f"{model.base_model_prefix}."
    lacks_prefix = any(own == prefix + name for own, name in renamed.items())
    mixed = lacks_prefix and any(name not in routes for name in named)
    return named if round_trips and not mixed and all(map(_is_storable, named.values())) else None


def _name_pieces(names: Collection[str], model: PreTrainedModel, source: Routes) -> dict[str, str]:
    """The source's name for each piece of a fused tensor."""

    def pieces(routes: Routes) -> dict[tuple[str, str | None], list[str]]:
        found = defaultdict(list)
        for name, route in routes.items():
            if route.converter is not None:
                found[route.target, route.pattern].append(name)
        return found

    source_pieces = pieces(source)
    return {
        name: other
        for place, own in pieces(bridge.route_names(names, model) if source_pieces else {}).items()
        if len(source_pieces.get(place, ())) == len(own)
        for name, other in zip(own, source_pieces[place], strict=True)
    }


def _is_storable(node: Node) -> bool:
    """A low-bit weight must still be one encoded matrix, or a stack of them, after conversion."""
    found = as_encoded(node)
    return not holds_encoded(node) if found is None else found[1] >= len(node.shape) - 2
