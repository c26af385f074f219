"""A few values of a tensor, by which it is known again, though it may have been cast since."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from loadstone.lazy.encoded import holds_encoded
from loadstone.lazy.tensor import materialize, node_of
from loadstone.model.holding import is_split
from loadstone.model.slots import Slot

Samples = Mapping[str, Sequence[float]]

_VALUES = 16
_TENSORS = 12
_SAME = 1e-5


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """From the middle row, since the first of an embedding may be padding that never trains."""
    row = torch.atleast_1d(tensor)[tuple(size // 2 for size in tensor.shape[:-1])]
    return materialize(row[:_VALUES]).detach().cpu()


def _differs(values: torch.Tensor, sample: Sequence[float], drift: bool) -> bool:
    """`drift` allows for the rounding that merging an adapter and taking it out again leaves."""
    old, new = torch.tensor(sample, dtype=torch.float64, device="cpu"), values.double()
    if old.shape != new.shape:
        return True
    if drift and any(torch.equal(old.to(t).double(), new) for t in (torch.bfloat16, torch.half)):
        return False
    is_rounded = drift or not torch.equal(old.to(values.dtype).double(), old)
    tolerance = max(torch.finfo(values.dtype).eps * is_rounded, _SAME)
    return bool((new - old).norm() > tolerance * old.norm())


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a lazy tensor is a dense matrix, of which a few values are cheap to read."""
    node = node_of(tensor)
    is_matrix = tensor.ndim >= 2 and tensor.numel() > 0 and tensor.is_floating_point()
    return (
        is_matrix and tensor.itemsize > 1 and not holds_encoded(node) and not node.unsplit_bytes()
    )


def one_of_each_kind(tensors: Mapping[str, torch.Tensor], first: Iterable[str]) -> list[str]:
    """Matrices that stand for a checkpoint. Those in `first` stand for their kind."""
    kinds: dict[str, str] = {}
    for name in (*sorted(first), *tensors):
        if len(kinds) < _TENSORS and (kind := re.sub(r"\d+", "", name)) not in kinds:
            kinds |= {kind: name} if name in tensors and _is_plain(tensors[name]) else {}
    return list(kinds.values())


def of_checkpoint(tensors: Mapping[str, torch.Tensor], names: Iterable[str]) -> Samples:
    found = {name: _sample(tensors[name]) for name in names if _is_plain(tensors[name])}
    return {name: values.tolist() for name, values in found.items() if values.isfinite().all()}


def differing_tensors(tensors: Mapping[str, torch.Tensor], samples: Samples) -> list[str]:
    """The tensors of a checkpoint that are not those which were sampled."""
    return [
        name
        for name, sample in samples.items()
        if name in tensors and _is_plain(tensors[name])
        if _differs(_sample(tensors[name]), sample, drift=False)
    ]


def _whole_parameter(slot: Slot) -> torch.Tensor | None:
    tensor = slot.module._parameters.get(slot.attribute)
    if tensor is None or type(tensor.data) is not torch.Tensor or is_split(slot.module):
        return None
    return tensor if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta else None


def of_model(slots: Iterable[Slot]) -> Samples:
    found = {slot.name: _whole_parameter(slot) for slot in slots}
    return {name: _sample(t.data).tolist() for name, t in found.items() if t is not None}


def has_changed(slot: Slot, sample: Sequence[float] | None) -> bool:
    tensor = _whole_parameter(slot)
    return (
        sample is not None and tensor is not None and _differs(_sample(tensor.data), sample, True)
    )
