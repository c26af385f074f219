"""Merging adapters into the base's lazy tensors, in float32 and block by block."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import nn

from loadstone.base.errors import CheckpointError
from loadstone.execution.sinks import BLOCK_ELEMENTS
from loadstone.lazy.node import Cost, Node
from loadstone.lazy.region import Region, blocks
from loadstone.lazy.tensor import lazy, node_of
from loadstone.lora.adapter import Tensors
from loadstone.lora.factors import InitialDelta, StackProduct
from loadstone.lora.initialisers import rewrites_base
from loadstone.lora.match import tokens
from loadstone.lora.match.targets import LoraTarget, MatchedAdapter, is_transposed
from loadstone.lora.match.ties import TiedWeights
from loadstone.lora.weight_tying import stays_tied
from loadstone.model import bridge
from loadstone.model.slots import untie


class _Norms(Node):
    """The norms of a matrix along `dim`, for DoRA, computed in one pass on first use."""

    def __init__(self, matrix: Node, dim: int):
        super().__init__([matrix.shape[1 - dim]], torch.float32, [matrix])
        self._dim = dim
        self._lock = threading.Lock()
        self._values: torch.Tensor | None = None

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        with self._lock:
            if self._values is None:
                matrix = self.inputs[0]
                squares = torch.zeros(self.shape, dtype=torch.float64, device="cpu")
                for block in blocks(matrix.shape, BLOCK_ELEMENTS):
                    sums = matrix.read(block).square().sum(self._dim)
                    squares[block.slices[1 - self._dim]] += sums
                self._values = squares.sqrt().float()
        return self._values[region.slices]

    def cost(self, region: Region) -> Cost:
        matrix = self.inputs[0]
        return Cost(matrix.cost(Region.whole(matrix.shape)).needed * region.numel // self.shape[0])


def _upcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _add_delta(
    current: torch.Tensor,
    base: torch.Tensor,
    layer: nn.Module,
    parts: Tensors,
    scaling: float,
    initial: torch.Tensor | None,
) -> torch.Tensor:
    """Add one more adapter to a weight. DoRA takes its norms from `base`, not from `current`."""
    down, up = parts["A"].flatten(1).float(), parts["B"].flatten(1).float() * scaling
    transposed = is_transposed(layer)
    delta = down.T @ up.T if transposed else up @ down
    delta = delta if initial is None else delta - initial
    total = _upcast(current.flatten(1)) + delta
    if "magnitude_vector" in parts:
        norms = lazy(_Norms(node_of(_upcast(base.flatten(1)) + delta), dim=0 if transposed else 1))
        factor = parts["magnitude_vector"].flatten().float() / norms
        total = total * (factor if transposed else factor[:, None])
    return total.view(current.shape)


def _initial_delta(
    matched: MatchedAdapter, target: LoraTarget, layer: nn.Module, base: torch.Tensor
) -> torch.Tensor | None:
    """What the adapter's initialiser took out of a weight. It leaves an embedding as it is."""
    config, transposed = matched.adapter.config, is_transposed(layer)
    if not rewrites_base(config) or isinstance(layer, nn.Embedding):
        return None
    by_svd = config.init_lora_weights == "pissa"
    delta = lazy(InitialDelta(node_of(base.T if transposed else base), target.rank, by_svd))
    factor = matched.adapter.weight * (1 if by_svd else target.scaling)
    return (delta.T if transposed else delta) * factor


def _parameter_delta(matched: MatchedAdapter, name: str) -> torch.Tensor:
    target, parts = matched.target_parameters[name], matched.parameter_deltas[name]
    # peft keeps each expert's rows of A together, and interleaves their columns of B.
    down, up = matched.stacked.get(name) or (
        parts["A"].view(target.count, target.rank, -1),
        parts["B"].view(-1, target.rank, target.count).permute(2, 0, 1),
    )
    left, right = (down.mT, up.mT) if target.transposed else (up, down)
    product = lazy(StackProduct(node_of(left), node_of(right))).view(target.shape)
    return product * (target.scaling * matched.adapter.weight)


def merge_adapters(
    tensors: Tensors, matches: Sequence[MatchedAdapter], model: nn.Module, ties: TiedWeights
) -> dict[str, torch.Tensor]:
    """The base's tensors with the adapters merged in. Unties the model's weights that diverge."""
    base = dict(tensors)
    # A replacement reaches all the names that share a tensor, as when peft writes into it. A tied
    # name with other values in the checkpoint keeps those.
    replacements = combine_replacements([each.replacements for each in matches])
    for name, tensor in replacements.items():
        base |= {each: tensor for each in ties.names_sharing(name) if each in base}
    base = _merge_tokens(base | replacements, matches, model, ties)

    # These belong to one module, so a weight that it shared becomes its own.
    own = combine_replacements([each.copies for each in matches])
    for matched in matches:
        for module, target in matched.targets.items():
            assert target is not None
            layer, parts = model.get_submodule(module), matched.deltas[module]
            weight, bias = f"{module}.weight", f"{module}.bias"
            start, scaling = ties.find(weight, base), target.scaling * matched.adapter.weight
            # A base that lacks the weight, or has it in another shape, is reported as such later.
            if start is not None and start.shape == ties.slots[weight][0].get().shape:
                current = own.get(weight, start)
                initial = _initial_delta(matched, target, layer, start)
                own[weight] = _add_delta(current, start, layer, parts, scaling, initial)
                if "bias" in parts:
                    own[bias] = _upcast(own.get(bias, base[bias])) + parts["bias"].float() * scaling
        for name, parameter in matched.target_parameters.items():
            if (start := ties.find(name, base)) is not None and start.shape == parameter.shape:
                own[name] = _upcast(own.get(name, start)) + _parameter_delta(matched, name)
    for name in list(own):
        if name in own and stays_tied(name, own, matches, ties):
            equal = {slot.name: own.pop(slot.name) for slot in ties.slots[name]}
            base |= dict.fromkeys(equal, equal[name])
    _untie_changed(base, own, model, ties)
    return base


def _merge_tokens(
    tensors: Tensors, matches: Sequence[MatchedAdapter], model: nn.Module, ties: TiedWeights
) -> dict[str, torch.Tensor]:
    base = dict(tensors)
    taken: set[tuple[str, int]] = set()
    for matched in matches:
        for module, indices in tokens.find_trainable_rows(matched.adapter, model).items():
            rows = matched.deltas.get(module, {}).get("tokens")
            if rows is None:
                continue
            if twice := [index for index in indices if (module, index) in taken]:
                raise CheckpointError(f"Two adapters train the token {twice[0]} of {module}.")
            taken |= {(module, index) for index in indices}
            where = f"{module} of {matched.adapter.label}"
            for name in {slot.name for slot in ties.slots[f"{module}.weight"]} & set(base):
                base[name] = tokens.replace_rows(base[name], rows, indices, where)
    return base


def _untie_changed(
    base: dict[str, torch.Tensor], changed: Tensors, model: nn.Module, ties: TiedWeights
) -> None:
    """Put the changed tensors in `base`, where the modules tied to them keep the old values."""
    for name in changed:
        if len(ties.slots[name]) > 1:
            old = {slot.name: ties.find(slot.name, base) for slot in ties.slots[name]}
            base |= {each: tensor for each, tensor in old.items() if tensor is not None}
    for name, tensor in changed.items():
        key = next(slot.key for slot in ties.slots[name] if slot.name == name)
        slots = [slot for slot in ties.slots[name] if slot.key == key]
        base |= dict.fromkeys((slot.name for slot in slots), tensor)
        if len(slots) < len(ties.slots[name]):
            untie(slots)
    # One flag in a config stands for all its ties, so it stays set while any of them holds.
    state, tied = model.state_dict(keep_vars=True), bridge.tie_targets(model)
    still_tied = any(state.get(a) is state.get(b) for a, b in tied.items())
    bridge.forget_ties(model, in_config=not still_tied)


def combine_replacements(mappings: Sequence[Tensors]) -> dict[str, torch.Tensor]:
    """Replacements cannot be added up, so adapters that replace one tensor must agree on it."""
    result: dict[str, torch.Tensor] = {}
    for mapping in mappings:
        for name, tensor in mapping.items():
            if name in result and not torch.equal(result[name].float(), tensor.float()):
                raise CheckpointError(f"Two adapters replace {name} with different values.")
            result[name] = tensor
    return result
