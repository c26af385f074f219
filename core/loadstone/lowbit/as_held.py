"""Letting accelerate's own offloading, such as ``cpu_offload``, put packed parameters back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from loadstone.lowbit.packed import Packed


class AsHeld(Mapping[str, torch.Tensor]):
    """A module's state dict, with each packed weight in the form that its parameters have."""

    def __init__(self, saved: Mapping[str, torch.Tensor], held: Mapping[str, Any]):
        self._saved, self._held = saved, held

    def __getitem__(self, attribute: str) -> torch.Tensor:
        for name, held in self._held.items():
            key = attribute.removeprefix(f"{name}_")
            # Only a state dict has the shape. Without one, accelerate keeps the parameters.
            if key in held.keys and f"{name}_shape" in self._saved:
                packing = held.packing
                canonical = packing.encoding.canonical(packing.rows, packing.columns)
                parts = {each: self._saved[f"{name}_{each}"] for each in canonical.specs()}
                loaded = Packed(canonical, canonical.imported(parts), held.stack)
                return loaded.repacked(packing).stored[key]
        return self._saved[attribute]

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved)

    def __len__(self) -> int:
        return len(self._saved)
