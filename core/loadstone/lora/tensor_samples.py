"""A few values of each tensor, by which a model is recognised even after a cast."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from loadstone.lazy.encoded import holds_encoded
from loadstone.lazy.tensor import materialize, node_of
from loadstone.lora.adapter import Tensors
from loadstone.model.holding import is_sharded
from loadstone.model.slots import Slot

Samples = Mapping[str, Sequence[float]]

_SAMPLED_VALUES = 16
_SAMPLED_TENSORS = 12
_TOLERANCE = 1e-5


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Sample the middle row, since an embedding's first may be padding that never trains."""
    row = torch.atleast_1d(tensor)[tuple(size // 2 for size in tensor.shape[:-1])]
    return materialize(row[:_SAMPLED_VALUES]).detach().cpu()


def _differs(values: torch.Tensor, sample: Sequence[float], drift_ok: bool) -> bool:
    """Merging an adapter and unmerging it leaves rounding errors, which count as drift."""
    old, new = torch.tensor(sample, dtype=torch.float64, device="cpu"), values.double()
    if old.shape != new.shape:
        return True
    if drift_ok and any(torch.equal(old.to(t).double(), new) for t in (torch.bfloat16, torch.half)):
        return False
    is_rounded = drift_ok or not torch.equal(old.to(values.dtype).double(), old)
    tolerance = max(torch.finfo(values.dtype).eps, _TOLERANCE) if is_rounded else _TOLERANCE
    return bool((new - old).norm() > tolerance * old.norm())


def _is_dense_matrix(tensor: torch.Tensor) -> bool:
    """Whether a lazy tensor is a dense matrix, of which a few values are cheap to read."""
    node = node_of(tensor)
    is_matrix = tensor.ndim >= 2 and tensor.numel() > 0
    is_dense = tensor.is_floating_point() and tensor.itemsize > 1 and not holds_encoded(node)
    return is_matrix and is_dense and not node.unsplit_bytes()


def pick_tensors(tensors: Tensors, preferred: Iterable[str] = ()) -> list[str]:
    """Choose one matrix of each kind, such as one ``q_proj``, to stand for a checkpoint."""
    by_kind: dict[str, str] = {}
    for name in (*sorted(preferred), *tensors):
        if len(by_kind) == _SAMPLED_TENSORS:
            break
        kind = re.sub(r"\d+", "", name)
        if kind not in by_kind and _is_dense_matrix(tensors[name]):
            by_kind[kind] = name
    return list(by_kind.values())


def sample_checkpoint(tensors: Tensors, names: Iterable[str]) -> Samples:
    found = {name: _sample(tensors[name]) for name in names if _is_dense_matrix(tensors[name])}
    return {name: values.tolist() for name, values in found.items() if values.isfinite().all()}


def find_differing(tensors: Tensors, samples: Samples) -> list[str]:
    """The tensors of a checkpoint that are not those which were sampled."""
    return [
        name
        for name, sample in samples.items()
        if name in tensors and _is_dense_matrix(tensors[name])
        if _differs(_sample(tensors[name]), sample, drift_ok=False)
    ]


def _full_parameter(slot: Slot) -> torch.Tensor | None:
    tensor = slot.module._parameters.get(slot.attribute)
    if tensor is None or type(tensor.data) is not torch.Tensor or is_sharded(slot.module):
        return None
    return tensor if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta else None


def sample_model(slots: Iterable[Slot]) -> Samples:
    found = {slot.name: _full_parameter(slot) for slot in slots}
    return {name: _sample(t.data).tolist() for name, t in found.items() if t is not None}


def has_changed(slot: Slot, sample: Sequence[float] | None) -> bool:
    tensor = _full_parameter(slot)
    if sample is None or tensor is None:
        return False
    return _differs(_sample(tensor.data), sample, drift_ok=True)
