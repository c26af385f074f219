"""A lazy tensor that is, or is to become, low-bit, and how that survives views."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from loadstone.lazy.node import Node, Parts
from loadstone.lazy.region import Region
from loadstone.lazy.reshape import Reshape
from loadstone.lazy.views import Concatenate, Crop, Permute, Take
from loadstone.lowbit.encoding import Encoding, Fields, Packing

# The only field of a weight that has yet to be encoded: its dense values.
_DENSE = ""
# Marks the tensors of the canonical packing, which stand in for the fields that they hold.
_CANONICAL = "/"


class Encoded(Node):
    """Matrices ``[..., rows, columns]`` given by an encoding's fields. Reading it dequantizes."""

    def __init__(
        self,
        encoding: Encoding,
        fields: Mapping[str, Node],
        shape: Sequence[int],
        dtype: torch.dtype,
    ):
        super().__init__(shape, dtype, list(fields.values()))
        self.encoding = encoding
        self.fields = dict(fields)

    @classmethod
    def of_dense(cls, encoding: Encoding, values: Node) -> Encoded:
        return cls(encoding, {_DENSE: values}, values.shape, values.dtype)

    @classmethod
    def of_canonical(
        cls,
        encoding: Encoding,
        stored: Mapping[str, Node],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> Encoded:
        return cls(encoding, {_CANONICAL + key: node for key, node in stored.items()}, shape, dtype)

    @property
    def is_pending(self) -> bool:
        """Whether its input is dense values that have yet to be encoded."""
        return _DENSE in self.fields

    def with_inputs(self, inputs: Sequence[Node]) -> Encoded:
        fields = dict(zip(self.fields, inputs, strict=True))
        return Encoded(self.encoding, fields, self.shape, self.dtype)

    def parts(self, region: Region) -> Parts:
        return [(node, region.along(-1, 0, node.shape[-1])) for node in self.inputs]

    def fields_from(self, parts: Sequence[torch.Tensor]) -> Fields:
        """The fields of some rows, from the same rows of each input."""
        if self.is_pending:
            return self.encoding.encode(parts[0])
        if stored := self._canonical(parts):
            rows = len(parts[0])
            return self.encoding.canonical(rows, self.shape[-1]).read(stored, 0, rows)
        return dict(zip(self.fields, parts, strict=True))

    def skips_fields(self, packing: Packing) -> bool:
        """Whether `store` goes straight to this packing's bytes."""
        stored = all(key.startswith(_CANONICAL) for key in self.fields)
        # `store` cuts the tensors by rows, which a flat or padded layout does not allow.
        by_rows = all(shape[:1] == (packing.rows,) for shape, _ in packing.specs().values())
        return (stored or self.is_pending) and packing.is_canonical and by_rows

    def tensors_of(self, packing: Packing) -> list[Node]:
        """A packing's tensors in the order of its specs, if the inputs are just those."""
        if self.is_pending or packing.columns != self.shape[-1] or not self.skips_fields(packing):
            return []
        return [self.fields[_CANONICAL + key] for key in packing.specs()]

    def store(
        self, parts: Sequence[torch.Tensor], packing: Packing, stored: Fields, start: int
    ) -> None:
        """Write the rows of `parts` to a packing's tensors, by way of fields only if it must."""
        if not self.skips_fields(packing):
            packing.write(stored, start, self.fields_from(parts))
            return
        rows = {key: whole[start : start + len(parts[0])] for key, whole in stored.items()}
        if self.is_pending:
            self.encoding.encode_canonical(parts[0], rows)
        for key, part in self._canonical(parts).items():
            rows[key].copy_(part)

    def _canonical(self, parts: Sequence[torch.Tensor]) -> Fields:
        pairs = zip(self.fields, parts, strict=True)
        return {key[1:]: part.contiguous() for key, part in pairs if key.startswith(_CANONICAL)}

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        rows = math.prod(region.shape[:-1])
        values = self.encoding.decode(self.fields_from([p.reshape(rows, -1) for p in parts]))
        return values[:, region.slices[-1]].to(self.dtype).reshape(region.shape)


@dataclass(frozen=True)
class _Lifted:
    """Fields with a view applied to each. Along `dim` they have their own lengths."""

    encoding: Encoding
    fields: Mapping[str, Node]
    dim: int

    def map(self, view: Callable[[Node], Node]) -> _Lifted:
        return replace(self, fields={key: view(node) for key, node in self.fields.items()})


def holds_encoded(node: Node) -> bool:
    return any(isinstance(each, Encoded) for each in node.walk())


def columns_last(node: Node, dim: int) -> Node:
    dims = [*(each for each in range(len(node.shape)) if each != dim), dim]
    return node if dim == len(dims) - 1 else Permute(node, dims)


def as_encoded(node: Node) -> tuple[Encoded, int] | None:
    """A view of encoded tensors as one that is itself encoded, and the dim that its columns are.

    That is possible wherever the views keep each row whole, as stacking experts and permuting
    heads do. The result has its columns last.
    """
    lifted = _lift(node)
    if lifted is None or len(node.shape) < 2:
        return None
    dim = lifted.dim
    fields = lifted.map(lambda field: columns_last(field, dim)).fields
    return Encoded(lifted.encoding, fields, columns_last(node, dim).shape, node.dtype), dim


def _lift(node: Node) -> _Lifted | None:
    if isinstance(node, Encoded):
        return _Lifted(node.encoding, node.fields, len(node.shape) - 1)
    if not isinstance(node, Permute | Crop | Take | Reshape | Concatenate):
        return None
    inner = _lift(node.inputs[0])
    if inner is None:
        return None
    dim = inner.dim
    match node:
        case Permute():
            return replace(inner.map(lambda f: Permute(f, node.dims)), dim=node.dims.index(dim))
        case Crop() if node.shape[dim] == node.inputs[0].shape[dim]:
            return inner.map(lambda f: Crop(f, node.window.along(dim, 0, f.shape[dim])))
        case Take() if node.dim != dim:
            return inner.map(lambda f: Take(f, node.dim, node.index))
        case Reshape() if (new := node.place_of(dim)) is not None:
            before, after = node.shape[:new], node.shape[new + 1 :]
            moved = inner.map(lambda f: Reshape(f, (*before, f.shape[dim], *after)))
            return replace(moved, dim=new)
        case Concatenate() if node.dim != dim:
            return _joined([inner, *map(_lift, node.inputs[1:])], node.dim)
    return None


def _joined(pieces: list[_Lifted | None], dim: int) -> _Lifted | None:
    lifted = [piece for piece in pieces if piece is not None]
    kinds = [(piece.encoding, piece.dim, list(piece.fields)) for piece in lifted]
    if kinds.count(kinds[0]) < len(pieces):
        return None
    keys = lifted[0].fields
    return replace(
        lifted[0], fields={k: Concatenate([p.fields[k] for p in lifted], dim) for k in keys}
    )
