"""From the stand-in for a pickled tensor to a lazy tensor."""

from __future__ import annotations

import itertools

import torch

from loadstone import CheckpointError, LazyTensor
from loadstone.builtin.torchfiles.containers import Container, View, storage_of
from loadstone.builtin.torchfiles.standins import (
    DTYPES,
    MAX_DIMS,
    TENSORS,
    Call,
    Global,
    counts,
    damaged,
    is_count,
)

_MAX_WRAPPERS = 8
_RANKS_CHECKED = 256
_UNREADABLE = {
    "_rebuild_qtensor": "is quantized by torch. Save it after dequantize().",
    "_rebuild_sparse_tensor": "is sparse. Save it after to_dense().",
    "_rebuild_sparse_csr_tensor": "is sparse. Save it after to_dense().",
    "_rebuild_nested_tensor": "is a nested tensor. Save its parts.",
    "_rebuild_meta_tensor_no_storage": "was on the meta device, so its values were not saved.",
    "_rebuild_device_tensor_from_numpy": "was saved from an XLA device. Save it after cpu().",
    "_rebuild_xla_tensor": "was saved from an XLA device. Save it after cpu().",
}
# The rest are quantized, or hold several values in a byte.
_READABLE_DTYPES = {
    name: dtype
    for name, dtype in DTYPES.items()
    if name.startswith(("torch.bool", "torch.bfloat", "torch.float", "torch.complex"))
    or name.endswith((".int8", ".uint8", "int16", ".int32", ".uint32", "int64"))
    if dtype not in (torch.float4_e2m1fn_x2, torch.complex32)
}
_USE_DCP = "Save the model with torch.distributed.checkpoint, or save its full state dict."


def is_tensor(value: object) -> bool:
    if isinstance(value, tuple) and value and isinstance(value[0], Call):
        # torch's quantized layers save (weight, bias) as one entry, which must not go unnoticed.
        return value[0].kind == "_rebuild_qtensor"
    return isinstance(value, Call) and value.name in TENSORS


def dtype_of(value: object, where: str, name: str) -> torch.dtype:
    if not isinstance(value, Global) or value.name not in DTYPES:
        raise damaged(where, f"tensor {name!r} has no dtype")
    if value.name not in _READABLE_DTYPES:
        raise CheckpointError(
            f"{where}: tensor {name!r} has the dtype {value.name}, which cannot be read. "
            "Save it in a plain floating-point or integer dtype."
        )
    return _READABLE_DTYPES[value.name]


def empty(shape: tuple[int, ...], dtype: torch.dtype, name: str) -> LazyTensor:
    """A lazy tensor for a shape with no elements."""
    return LazyTensor.from_reader(
        lambda part: torch.empty(part.shape, dtype=dtype, device="cpu"), shape, dtype, name=name
    )


class Rebuilder:
    """Does for one named tensor what torch's ``_rebuild_*`` functions would."""

    def __init__(self, container: Container, name: str):
        self._container = container
        self._where = container.where
        self._name = name
        self._wrappers = 0

    def _malformed(self) -> CheckpointError:
        return damaged(self._where, f"the record of tensor {self._name!r} is malformed")

    def _refused(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._where}: tensor {self._name!r} {reason}")

    def rebuild(self, value: object) -> LazyTensor:
        self._wrappers += 1
        value = value[0] if isinstance(value, tuple) and value else value
        if not isinstance(value, Call) or self._wrappers > _MAX_WRAPPERS:
            raise self._malformed()
        if value.kind in _UNREADABLE:
            raise self._refused(_UNREADABLE[value.kind])
        match value.kind, value.args if len(value.args) <= 8 else ():
            case "_rebuild_tensor", (*view,):
                return self._view(view, None, [])
            case "_rebuild_tensor_v2", (storage, offset, shape, strides, _, _, *marks):
                return self._view([storage, offset, shape, strides], None, marks)
            case "_rebuild_tensor_v3", (
                storage,
                offset,
                shape,
                strides,
                _,
                _,
                Global() as d,
                *marks,
            ):
                return self._view([storage, offset, shape, strides], d, marks)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (data, *_):
                return self.rebuild(data)
            case "_rebuild_device_tensor_from_cpu_tensor", (data, dtype, _, _):
                return _lazy(self.rebuild(data).to(dtype_of(dtype, self._where, self._name)))
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (
                Global(function),
                Global(subclass),
                tuple(args),
                state,
            ):
                instance = Call(subclass, args, state)
                if instance.kind == "DTensor":
                    return self._dtensor(instance)
                if instance.kind == "ShardedTensor":
                    return self._sharded_tensor(instance)
                if instance.kind in ("Tensor", "Parameter", "Buffer"):
                    return self.rebuild(Call(function, args))
                raise self._refused(f"is a {subclass}. Save it as a plain tensor.")
        raise self._malformed()

    def _view(self, args: list[object], stated: Global | None, marks: list[object]) -> LazyTensor:
        if len(args) != 4:
            raise self._malformed()
        storage = storage_of(args[0], self._where)
        offset, shape, strides = args[1], counts(args[2]), counts(args[3])
        if not is_count(offset) or shape is None or strides is None or len(shape) != len(strides):
            raise self._malformed()
        dtype = dtype_of(stated or Global(str(storage.dtype)), self._where, self._name)
        start = stop = 0
        if all(shape):
            last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            start, stop = offset * dtype.itemsize, (offset + last + 1) * dtype.itemsize
        if stop > storage.nbytes:
            raise damaged(self._where, f"tensor {self._name!r} reaches outside its storage")
        view = View(self._name, storage.start + start, storage.start + stop, shape, strides, dtype)
        return self._marked(self._container.tensor(storage, view), marks[0] if marks else None)

    def _marked(self, tensor: LazyTensor, marks: object) -> LazyTensor:
        """torch saves a negated or conjugated view as the original's bytes and a mark."""
        if not isinstance(marks, dict | None):
            raise self._malformed()
        for mark, applies in (marks or {}).items():
            if mark == "conj" and applies is True and tensor.is_complex():
                tensor = _lazy(torch.conj_physical(tensor))
            elif mark == "neg" and applies is True and _negates(tensor.dtype):
                tensor = _lazy(torch.neg(tensor))
            else:
                raise self._refused("is a special kind of view. Save it after clone().")
        return tensor

    def _dtensor(self, tensor: Call) -> LazyTensor:
        """This rank's part. Rank files are joined in order, so only such cuts may pass."""
        match tensor.fields.get("_spec"):
            case Call(fields={"placements": tuple(placements), "mesh": Call() as mesh}) if (
                len(placements) <= MAX_DIMS
            ):
                kinds = [each.kind if isinstance(each, Call) else "?" for each in placements]
            case _:
                raise self._malformed()
        if [kind for kind in kinds if kind != "Replicate"] not in ([], ["Shard"]):
            raise self._refused(
                f"is a DTensor placed as ({', '.join(kinds)}), and rank files cannot be joined "
                f"unless each holds one plain slice. {_USE_DCP}"
            )
        ranks = mesh.fields.get("_flatten_rank_map", mesh.fields.get("_flatten_mesh_list"))
        first = ranks[:_RANKS_CHECKED] if isinstance(ranks, tuple) else ()
        if not all(is_count(a) and is_count(b) and a < b for a, b in itertools.pairwise(first)):
            raise self._refused(f"is a DTensor on a mesh whose ranks are not in order. {_USE_DCP}")
        return self.rebuild(tensor.fields.get("_local_tensor"))

    def _sharded_tensor(self, tensor: Call) -> LazyTensor:
        match tensor.state:
            case (
                list(local),
                Call(
                    fields={
                        "shards_metadata": [Call(fields={"shard_sizes": sizes}), *_],
                        "size": size,
                        "tensor_properties": Call(state=(dtype, *_)),
                    }
                ),
                Call(fields={"local_rank": int(rank)}),
                *_,
            ) if (shape := counts(size)) and (chunk := counts(sizes)) and len(chunk) == len(shape):
                cut = [dim for dim in range(len(shape)) if chunk[dim] != shape[dim]] or [0]
            case _:
                raise self._malformed()
        expected = tuple(rank * chunk[dim] * (dim == cut[0]) for dim in range(len(shape)))
        match local if len(cut) == 1 else None:
            case [] if expected[cut[0]] >= shape[cut[0]]:
                nothing = tuple(0 if dim == cut[0] else size for dim, size in enumerate(shape))
                return empty(nothing, dtype_of(dtype, self._where, self._name), self._name)
            case [
                Call(fields={"tensor": data, "metadata": Call(fields={"shard_offsets": at})})
            ] if counts(at) == expected:
                return self.rebuild(data)
        raise self._refused(
            f"is a ShardedTensor that is not cut into one equal slice for each rank. {_USE_DCP}"
        )


def _negates(dtype: torch.dtype) -> bool:
    return dtype.is_signed and not (dtype.is_floating_point and dtype.itemsize == 1)


def _lazy(tensor: torch.Tensor) -> LazyTensor:
    assert isinstance(tensor, LazyTensor)
    return tensor
