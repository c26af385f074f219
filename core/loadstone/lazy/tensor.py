"""The tensor that plugins see, and the dispatch that turns torch code into a graph of nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from loadstone.base.errors import CheckpointError
from loadstone.base.readonly import ReadOnlyTensor
from loadstone.files.file import File
from loadstone.lazy.computed import Elementwise, Opaque
from loadstone.lazy.encoded import Encoded, as_encoded
from loadstone.lazy.node import Callback, InMemory, Node
from loadstone.lazy.region import Region
from loadstone.lazy.rules import RULES, meta_like
from loadstone.lazy.stored import Stored
from loadstone.lowbit.encoding import Encoding
from loadstone.lowbit.packed import stored_specs

_MAX_DIMS = 32
_MAX_ELEMENTS = 1 << 48


class LazyTensor(ReadOnlyTensor):
    """A read-only tensor whose values stay in the checkpoint until a region of it is read.

    Ordinary torch code works on it and gives another lazy tensor. Views, concatenations, casts,
    elementwise arithmetic and matrix products pass a region down to their inputs. Any other
    operator is deferred too, but reads its own inputs whole. Only what needs values at once
    (``item()``, ``torch.equal``, a copy into a real tensor or to another device) reads at once.
    """

    _read_only_reason = (
        "A lazy tensor cannot be changed in place. Write `w = w * 2` rather than `w *= 2`, "
        "or call `read()` for an ordinary tensor."
    )
    _node: Node

    @classmethod
    def from_file(
        cls,
        file: File,
        offset: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        name: str,
        strides: Sequence[int] | None = None,
    ) -> LazyTensor:
        """A tensor stored little-endian at a byte `offset`, row-major or with element `strides`.

        Raises:
            CheckpointError: the numbers make no sense, or the tensor passes the end of the file.
        """
        where = f"{file.name}: tensor {name!r}"
        _check_shape(where, shape)
        if strides is not None and (len(strides) != len(shape) or not _are_counts(strides)):
            raise CheckpointError(f"{where} has impossible strides. The file is damaged.")
        if not _are_counts([offset]):
            raise CheckpointError(f"{where} has an impossible offset. The file is damaged.")
        node = Stored(file, offset, shape, dtype, strides, name)
        if node.end > file.size:
            raise CheckpointError(
                f"{where} ends at byte {node.end:,}, but the file has {file.size:,}. "
                "It is cut off or damaged: download or copy it again."
            )
        return lazy(node)

    @classmethod
    def from_reader(
        cls,
        read: Callable[[Region], torch.Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        name: str,
        splits: bool = True,
    ) -> LazyTensor:
        """A tensor whose regions come from `read`, which several threads may call at once.

        With ``splits=False``, `read` is only asked for the whole tensor, and the plan counts
        that memory.
        """
        _check_shape(f"Tensor {name!r}", shape)
        return lazy(Callback(shape, dtype, read, name, splits))

    @classmethod
    def from_encoded(
        cls,
        encoding: Encoding,
        fields: Mapping[str, torch.Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> LazyTensor:
        """A weight ``[..., rows, columns]`` that is stored low-bit, from its lazy fields.

        Reading it dequantizes. But as long as steps only move its rows about, a model gets the
        fields themselves, and nothing is quantized again.
        """
        if any(field.shape[:-1] != tuple(shape[:-1]) for field in fields.values()):
            raise ValueError(f"every field needs a row for each row of the shape {list(shape)}")
        return lazy(Encoded(encoding, {k: node_of(t) for k, t in fields.items()}, shape, dtype))

    @classmethod
    def from_canonical(
        cls,
        encoding: Encoding,
        stored: Mapping[str, torch.Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> LazyTensor:
        """`from_encoded`, given the tensors of the encoding's canonical packing.

        They are not unpacked on their way to a packing that `is_canonical`.
        """
        needed = stored_specs(encoding.canonical(*shape[-2:]), tuple(shape[:-2]))
        if {key: (part.shape, part.dtype) for key, part in stored.items()} != needed:
            raise ValueError(f"{encoding.name} of the shape {list(shape)} is stored as {needed}")
        nodes = {key: node_of(stored[key]) for key in needed}
        return lazy(Encoded.of_canonical(encoding, nodes, shape, dtype))

    def read(self, region: Region | None = None) -> torch.Tensor:
        """The values of a region, or of the whole, as a new contiguous CPU tensor."""
        region = Region.whole(self.shape) if region is None else region
        if not region.fits(self.shape):
            raise IndexError(f"Region {region} is outside a tensor of shape {list(self.shape)}.")
        values = self._node.read(region)
        # Only values that came straight from a file are sure to share no tensor's memory.
        if self._node.extent(region) is not None:
            return values.contiguous()
        return values.clone(memory_format=torch.contiguous_format)

    def _values(self) -> torch.Tensor:
        return self.read()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def _dispatch(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name.startswith("new_") or name.endswith("_like"):
            return func(meta_like(args[0]), *args[1:], **{"device": args[0].device, **kwargs})
        if func._schema.is_mutable or torch.device(kwargs.get("device") or "cpu").type != "cpu":
            return _Call(func, args, kwargs).run_eagerly()
        if func in RULES:
            node = RULES[func](*map(_to_nodes, args), **kwargs)
            if node is not None:
                return lazy(node) if isinstance(node, Node) else list(map(lazy, node))
        call = _Call(func, args, kwargs)
        if torch.Tag.pointwise in func.tags and call.returns_one_tensor:
            return lazy(Elementwise(call.function(), call.nodes()))
        return call.defer()


def lazy(node: Node) -> LazyTensor:
    tensor = LazyTensor._shell(node.shape, node.dtype, torch.device("cpu"))
    tensor._node = node
    return tensor


def as_lazy(tensor: torch.Tensor, name: str | None = None) -> LazyTensor:
    return tensor if isinstance(tensor, LazyTensor) else lazy(InMemory(tensor, name))


def node_of(tensor: torch.Tensor) -> Node:
    return tensor._node if isinstance(tensor, LazyTensor) else InMemory(tensor)


def encoding_of(tensor: torch.Tensor) -> Encoding | None:
    """The encoding of a lazy tensor whose rows are low-bit, or are yet to be rounded."""
    found = as_encoded(node_of(tensor))
    return found[0].encoding if found and found[1] == tensor.ndim - 1 else None


def materialize(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor: the very one that a lazy tensor wraps, or else its values."""
    node = node_of(tensor)
    return node.tensor if isinstance(node, InMemory) else as_lazy(tensor).read()


def _to_nodes(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_to_nodes(each) for each in argument]
    return node_of(argument) if isinstance(argument, torch.Tensor) else argument


def _are_counts(numbers: Sequence[object]) -> bool:
    return all(type(number) is int and 0 <= number < 1 << 62 for number in numbers)


def _check_shape(where: str, shape: Sequence[int]) -> None:
    is_valid = len(shape) <= _MAX_DIMS and _are_counts(shape)
    if not is_valid or math.prod(max(size, 1) for size in shape) > _MAX_ELEMENTS:
        raise CheckpointError(f"{where} has an impossible shape. The file is damaged.")


class _Call:
    """One call of an operator, which can be made again with other tensors in the same places."""

    def __init__(self, operator: Any, args: Any, kwargs: Any):
        self.operator = operator
        self.leaves, self.structure = tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.returns_one_tensor = [str(r.type) for r in operator._schema.returns] == ["Tensor"]

    def nodes(self) -> list[Node]:
        return [node_of(tensor) for tensor in self.tensors]

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        replacements = iter(tensors)
        leaves = [next(replacements) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return self.operator(*args, **kwargs)

    def function(self, output: int = 0) -> Callable[[list[torch.Tensor]], torch.Tensor]:
        return lambda tensors: tree_leaves(self.run(tensors))[output]

    def run_eagerly(self) -> Any:
        return self.run([t.read() if isinstance(t, LazyTensor) else t for t in self.tensors])

    def defer(self) -> Any:
        try:
            outputs, structure = tree_flatten(self.run([meta_like(t) for t in self.tensors]))
        except (RuntimeError, NotImplementedError):
            # The result's shape depends on values, or the call is wrong and will fail again.
            return self.run_eagerly()
        if not all(isinstance(output, torch.Tensor) for output in outputs):
            return self.run_eagerly()
        nodes = self.nodes()
        results = [lazy(Opaque(self.function(i), nodes, like)) for i, like in enumerate(outputs)]
        return tree_unflatten(results, structure)
