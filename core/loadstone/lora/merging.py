"""Adding an adapter to lazy tensors, in float32 and block by block."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from loadstone.base.errors import CheckpointError
from loadstone.lazy.node import Cost, Node
from loadstone.lazy.region import Region, blocks
from loadstone.lazy.tensor import lazy, node_of
from loadstone.lora import tokens
from loadstone.lora.tensors import Read, is_transposed
from loadstone.lora.ties import Ties
from loadstone.model import bridge
from loadstone.model.slots import untie

Tensors = Mapping[str, torch.Tensor]

_BLOCK_ELEMENTS = 1 << 20


class _Norms(Node):
    """The length of each row or column of a matrix, found in one pass on first use."""

    def __init__(self, matrix: Node, over: int):
        super().__init__([matrix.shape[1 - over]], torch.float32, [matrix])
        self._over = over
        self._lock = threading.Lock()
        self._values: torch.Tensor | None = None

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        with self._lock:
            if self._values is None:
                matrix = self.inputs[0]
                squares = torch.zeros(self.shape, dtype=torch.float64, device="cpu")
                for block in blocks(matrix.shape, _BLOCK_ELEMENTS):
                    sums = matrix.read(block).square().sum(self._over)
                    squares[block.slices[1 - self._over]] += sums
                self._values = squares.sqrt().float()
        return self._values[region.slices]

    def cost(self, region: Region) -> Cost:
        matrix = self.inputs[0]
        return Cost(matrix.cost(Region.whole(matrix.shape)).needed * region.numel // self.shape[0])


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _with_delta(
    current: torch.Tensor,
    base: torch.Tensor,
    layer: nn.Module,
    parts: Mapping[str, torch.Tensor],
    scaling: float,
) -> torch.Tensor:
    """A weight with one more adapter. DoRA takes its norms from `base`, whatever came before."""
    down, up = parts["A"].flatten(1).float(), parts["B"].flatten(1).float() * scaling
    transposed = is_transposed(layer)
    delta = down.T @ up.T if transposed else up @ down
    total = _wide(current.flatten(1)) + delta
    if "magnitude_vector" in parts:
        norms = lazy(_Norms(node_of(_wide(base.flatten(1)) + delta), over=0 if transposed else 1))
        factor = parts["magnitude_vector"].flatten().float() / norms
        total = total * (factor if transposed else factor[:, None])
    return total.view(current.shape)


def merged(
    tensors: Tensors, reads: Sequence[Read], model: nn.Module, ties: Ties
) -> dict[str, torch.Tensor]:
    base, groups = dict(tensors), ties.groups

    def value(name: str) -> torch.Tensor | None:
        return base.get(ties.stored_as(name, base))

    # All that share a tensor change, as when peft writes into it. Where there are values under two
    # tied names both are kept, since they may turn out to differ.
    values = agreed([read.found.values for read in reads])
    for name, tensor in values.items():
        base |= {each: tensor for each in ties.sharing(name) if each in base}
    base |= values
    taken: set[tuple[str, int]] = set()
    for read in reads:
        for module, indices in tokens.declared(read.adapter, model).items():
            rows, name = read.found.deltas.get(module, {}).get("tokens"), f"{module}.weight"
            if rows is None:
                continue
            if twice := [index for index in indices if (module, index) in taken]:
                raise CheckpointError(f"Two adapters train the token {twice[0]} of {module}.")
            taken |= {(module, index) for index in indices}
            where = f"{module} of {read.adapter.label}"
            for each in {slot.name for slot in groups[name]} & set(base):
                base[each] = tokens.with_rows(base[each], rows, indices, where)

    # These belong to one module, so a weight that it shared becomes its own.
    own = agreed([read.found.copies for read in reads])
    for read in reads:
        for module, target in read.survey.targets.items():
            assert target is not None
            layer, parts = model.get_submodule(module), read.found.deltas[module]
            weight, bias = f"{module}.weight", f"{module}.bias"
            start, scaling = value(weight), target.scaling * read.adapter.weight
            # A base that lacks the weight, or has it in another shape, is reported as such later.
            if start is not None and start.shape == groups[weight][0].get().shape:
                own[weight] = _with_delta(own.get(weight, start), start, layer, parts, scaling)
                if "bias" in parts:
                    own[bias] = _wide(own.get(bias, base[bias])) + parts["bias"].float() * scaling
    for name in own:
        if len(groups[name]) > 1:
            base |= {s.name: held for s in groups[name] if (held := value(s.name)) is not None}
    for name, tensor in own.items():
        place = next(slot.place for slot in groups[name] if slot.name == name)
        slots = [slot for slot in groups[name] if slot.place == place]
        base |= dict.fromkeys((slot.name for slot in slots), tensor)
        if len(slots) < len(groups[name]):
            untie(slots)
    # One flag in a config stands for all its ties, so it stays set while any of them holds.
    find, tied = model.state_dict(keep_vars=True).get, bridge.tie_targets(model)
    bridge.forget_ties(model, in_config=not any(find(a) is find(b) for a, b in tied.items()))
    return base


def agreed(mappings: Sequence[Tensors]) -> dict[str, torch.Tensor]:
    """Whole tensors cannot be added up, so adapters that each bring one must bring the same."""
    result: dict[str, torch.Tensor] = {}
    for mapping in mappings:
        for name, tensor in mapping.items():
            if name in result and not torch.equal(result[name].float(), tensor.float()):
                raise CheckpointError(f"Two adapters replace {name} with different values.")
            result[name] = tensor
    return result
