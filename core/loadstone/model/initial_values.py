"""Initial values, from the model class's own initialisers.

Constructors, ``reset_parameters`` and ``_init_weights`` all have a hand in those values, so the
only faithful way to get them is to build the model again with just the wanted parameters real.
That is done in batches which depend on the model alone, so that every rank gets the same values.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import nn

from loadstone.base.errors import OptionError
from loadstone.lazy.node import InMemory, Node
from loadstone.lazy.region import Region
from loadstone.model.build import BuiltModel, ModelSpec, seeded
from loadstone.model.slots import Slot

_MIN_BATCH_BYTES = 32 << 20
_MAX_BATCHES = 64


def _seed_for(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])


class _Batch:
    """The tensors that one build initialises. Each is handed out once and then freed."""

    def __init__(self, spec: ModelSpec, seed: int):
        self.spec = spec
        self.seed = seed
        self.names: list[str] = []
        self.real: dict[int, tuple[int, ...]] = {}
        self.nbytes = 0
        self._values: dict[str, torch.Tensor] = {}

    def take(self, name: str) -> torch.Tensor:
        if name not in self._values:
            seed = _seed_for(self.seed, self.names[0])
            self._values = self._pick(self.spec.build(seed, self.real).model)
            if any(value.is_meta for value in self._values.values()):
                # A value is copied or derived from other parameters, as under weight norm.
                self._values = self._pick(self.spec.build(seed, all_real=True).model)
        return self._values.pop(name)

    def _pick(self, model: nn.Module) -> dict[str, torch.Tensor]:
        return {name: attrgetter(name)(model).detach() for name in self.names}


class _InitialValue(Node):
    """One tensor of a batch. The batch is built when the first of its tensors is read."""

    splits = False

    def __init__(self, like: torch.Tensor, batch: _Batch, key: str):
        super().__init__(like.shape, like.dtype)
        self.batch = batch
        self.key = key

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        return self.batch.take(self.key)[region.slices]

    def held_bytes(self) -> int:
        return self.batch.nbytes


def initial_values(
    built: BuiltModel, spec: ModelSpec, seed: int, slots: Sequence[Slot]
) -> dict[str, Node]:
    limit = max(_MIN_BATCH_BYTES, sum(slot.get().nbytes for slot in slots) // _MAX_BATCHES)
    batch = _Batch(spec, seed)
    nodes: dict[str, Node] = {}
    for slot in slots:
        tensor = slot.get()
        if batch.names and batch.nbytes + tensor.nbytes > limit:
            batch = _Batch(spec, seed)
        batch.names.append(slot.name)
        batch.nbytes += tensor.nbytes
        if isinstance(tensor, nn.Parameter) and tensor in built.order:
            batch.real[built.order[tensor]] = tuple(tensor.shape)
        nodes[slot.name] = _InitialValue(tensor, batch, slot.name)
    return nodes


def prebuilt_values(seed: int, slots: Sequence[Slot]) -> dict[str, Node]:
    """The values of a module that the caller built. ``reset_parameters`` fills meta tensors."""
    return {
        slot.name: InMemory(_reset_parameter(slot, seed) if slot.get().is_meta else slot.get())
        for slot in slots
    }


def _reset_parameter(slot: Slot, seed: int) -> torch.Tensor:
    reset = getattr(type(slot.module), "reset_parameters", None)
    if reset is None:
        raise OptionError(
            f"{slot.name} is on the meta device, and {type(slot.module).__name__} has no "
            "reset_parameters to initialise it with. Give it real values before loading."
        )
    clone = copy.deepcopy(slot.module).to_empty(device="cpu", recurse=False)
    with seeded(_seed_for(seed, slot.name)):
        reset(clone)
    return Slot(slot.name, clone, slot.attribute).get()
