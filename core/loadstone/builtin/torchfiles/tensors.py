"""Lazy tensors, rebuilt from the records of pickled tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from loadstone import CheckpointError, LazyTensor
from loadstone.builtin.torchfiles.containers import Container, View, parse_storage
from loadstone.builtin.torchfiles.records import (
    DTYPES,
    MAX_DIMS,
    TENSORS,
    Call,
    Global,
    damaged,
    is_count,
    parse_dims,
)

_MAX_WRAPPERS = _MAX_ARGS = 8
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
# The other dtypes are quantized, or hold several values in a byte.
_READABLE_DTYPES = {
    name: dtype
    for name, dtype in DTYPES.items()
    if name.startswith(("torch.bool", "torch.bfloat", "torch.float", "torch.complex"))
    or name.endswith((".int8", ".uint8", "int16", ".int32", ".uint32", "int64"))
    if dtype not in (torch.float4_e2m1fn_x2, torch.complex32)
}
_USE_DCP = "Save the model with torch.distributed.checkpoint, or save its full state dict."


def is_tensor_record(value: object) -> bool:
    if isinstance(value, tuple) and value and isinstance(value[0], Call):
        # torch's quantized layers save (weight, bias) as one entry, which must not go unnoticed.
        return value[0].kind == "_rebuild_qtensor"
    return isinstance(value, Call) and value.name in TENSORS


def parse_dtype(value: object, where: str, name: str) -> torch.dtype:
    if not isinstance(value, Global) or value.name not in DTYPES:
        raise damaged(where, f"tensor {name!r} has no dtype")
    if value.name not in _READABLE_DTYPES:
        raise CheckpointError(
            f"{where}: tensor {name!r} has the dtype {value.name}, which cannot be read. "
            "Save it in a plain floating-point or integer dtype."
        )
    return _READABLE_DTYPES[value.name]


def make_empty(shape: tuple[int, ...], dtype: torch.dtype, name: str) -> LazyTensor:
    """A lazy tensor for a shape with no elements."""
    return LazyTensor.from_reader(
        lambda region: torch.empty(region.shape, dtype=dtype, device="cpu"), shape, dtype, name=name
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

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._where}: tensor {self._name!r} {reason}")

    def rebuild(self, value: object) -> LazyTensor:
        self._wrappers += 1
        value = value[0] if isinstance(value, tuple) and value else value
        if not isinstance(value, Call) or self._wrappers > _MAX_WRAPPERS:
            raise self._malformed()
        if value.kind in _UNREADABLE:
            raise self._refusal(_UNREADABLE[value.kind])
        if len(value.args) > _MAX_ARGS:
            raise self._malformed()
        match value.kind, value.args:
            case "_rebuild_tensor", (_, _, _, _):
                return self._rebuild_view(value.args, None, [])
            # The two arguments after the strides are requires_grad and the backward hooks.
            case "_rebuild_tensor_v2", (_, _, _, _, _, _, *flags):
                return self._rebuild_view(value.args, None, flags)
            case "_rebuild_tensor_v3", (_, _, _, _, _, _, Global() as dtype_name, *flags):
                return self._rebuild_view(value.args, dtype_name, flags)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (data, *_):
                return self.rebuild(data)
            case "_rebuild_device_tensor_from_cpu_tensor", (data, dtype, _, _):
                return _as_lazy(self.rebuild(data).to(parse_dtype(dtype, self._where, self._name)))
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (
                Global(function),
                Global(subclass),
                tuple(args),
                state,
            ):
                instance = Call(subclass, args, state)
                if instance.kind == "DTensor":
                    return self._rebuild_dtensor(instance)
                if instance.kind == "ShardedTensor":
                    return self._rebuild_sharded_tensor(instance)
                if instance.kind in ("Tensor", "Parameter", "Buffer"):
                    return self.rebuild(Call(function, args))
                raise self._refusal(f"is a {subclass}. Save it as a plain tensor.")
        raise self._malformed()

    def _rebuild_view(
        self, args: Sequence[object], dtype_name: Global | None, flags: list[object]
    ) -> LazyTensor:
        """Every version's arguments start with the storage, offset, shape and strides."""
        storage = parse_storage(args[0], self._where)
        offset, shape, strides = args[1], parse_dims(args[2]), parse_dims(args[3])
        if not is_count(offset) or shape is None or strides is None or len(shape) != len(strides):
            raise self._malformed()
        dtype = parse_dtype(dtype_name or Global(str(storage.dtype)), self._where, self._name)
        start = stop = 0
        if all(shape):
            last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            start, stop = offset * dtype.itemsize, (offset + last + 1) * dtype.itemsize
        if stop > storage.nbytes:
            raise damaged(self._where, f"tensor {self._name!r} reaches outside its storage")
        view = View(self._name, storage.start + start, storage.start + stop, shape, strides, dtype)
        return self._apply_flags(self._container.tensor(storage, view), flags[0] if flags else None)

    def _apply_flags(self, tensor: LazyTensor, flags: object) -> LazyTensor:
        """torch saves a negated or conjugated view as the original's bytes and a flag."""
        if not isinstance(flags, dict | None):
            raise self._malformed()
        for flag, applies in (flags or {}).items():
            if flag == "conj" and applies is True and tensor.is_complex():
                tensor = _as_lazy(torch.conj_physical(tensor))
            elif flag == "neg" and applies is True and _can_negate(tensor.dtype):
                tensor = _as_lazy(torch.neg(tensor))
            else:
                raise self._refusal("is a special kind of view. Save it after clone().")
        return tensor

    def _rebuild_dtensor(self, tensor: Call) -> LazyTensor:
        """This rank's shard. Rank files are concatenated in order, so other placements fail."""
        match tensor.fields.get("_spec"):
            case Call(fields={"placements": tuple(placements), "mesh": Call() as mesh}) if (
                len(placements) <= MAX_DIMS
            ):
                kinds = [each.kind if isinstance(each, Call) else "?" for each in placements]
            case _:
                raise self._malformed()
        if [kind for kind in kinds if kind != "Replicate"] not in ([], ["Shard"]):
            raise self._refusal(
                f"is a DTensor placed as ({', '.join(kinds)}), and rank files cannot be joined "
                f"unless each holds one plain slice. {_USE_DCP}"
            )
        ranks = mesh.fields.get("_flatten_rank_map", mesh.fields.get("_flatten_mesh_list"))
        first = ranks[:_RANKS_CHECKED] if isinstance(ranks, tuple) else ()
        if not all(is_count(a) and is_count(b) and a < b for a, b in itertools.pairwise(first)):
            raise self._refusal(f"is a DTensor on a mesh whose ranks are not in order. {_USE_DCP}")
        return self.rebuild(tensor.fields.get("_local_tensor"))

    def _rebuild_sharded_tensor(self, tensor: Call) -> LazyTensor:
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
            ) if (
                (shape := parse_dims(size))
                and (chunk := parse_dims(sizes))
                and len(chunk) == len(shape)
            ):
                sharded_dims = [dim for dim in range(len(shape)) if chunk[dim] != shape[dim]] or [0]
            case _:
                raise self._malformed()
        # The offsets are those of this rank's slice, if every rank has an equal one.
        dim = sharded_dims[0]
        expected = tuple(rank * size if each == dim else 0 for each, size in enumerate(chunk))
        match local:
            case [] if len(sharded_dims) == 1 and expected[dim] >= shape[dim]:
                no_rows = (*shape[:dim], 0, *shape[dim + 1 :])
                return make_empty(no_rows, parse_dtype(dtype, self._where, self._name), self._name)
            case [
                Call(fields={"tensor": data, "metadata": Call(fields={"shard_offsets": at})})
            ] if len(sharded_dims) == 1 and parse_dims(at) == expected:
                return self.rebuild(data)
        raise self._refusal(
            f"is a ShardedTensor that is not cut into one equal slice for each rank. {_USE_DCP}"
        )


def _can_negate(dtype: torch.dtype) -> bool:
    return dtype.is_signed and not (dtype.is_floating_point and dtype.itemsize == 1)


def _as_lazy(tensor: torch.Tensor) -> LazyTensor:
    assert isinstance(tensor, LazyTensor)
    return tensor
