"""A lazy tensor that is, or is to become, low-bit, and how it stays so under views."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from loadstone.base.errors import CheckpointError
from loadstone.lazy.node import InMemory, Node, Parts
from loadstone.lazy.region import Region
from loadstone.lazy.reshape import Reshape
from loadstone.lazy.views import Concatenate, Crop, Expand, Permute, Take
from loadstone.lowbit.encoding import Encoding, Fields, Packing
from loadstone.lowbit.packed import stored_bytes
from loadstone.lowbit.stack import StackEncoding, members_of, stackable, take_matrices

# A weight that has yet to be encoded has one field, its dense values, under this key.
_DENSE = ""
# If its encoding needs that, a second field has the weight's largest magnitude in each row.
_PEAK = "^"
# This prefix marks the tensors of the canonical packing, which replace the fields that they hold.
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
        if isinstance(encoding, StackEncoding) and self.shape[:-2] != (len(encoding.members),):
            raise CheckpointError(
                f"{', '.join(self.leaf_names())} has the shape {list(shape)}, but its encoding "
                f"describes {len(encoding.members)} matrices."
            )
        self.encoding = encoding
        self.fields = dict(fields)

    @classmethod
    def of_dense(cls, encoding: Encoding, values: Node, peak: Node | None = None) -> Encoded:
        """`values` are yet to be encoded. `peak` is the whole weight's, if that is needed."""
        fields = {_DENSE: values}
        if peak is not None:
            fields[_PEAK] = Expand(peak, (*values.shape[:-1], 1))
        return cls(encoding, fields, values.shape, values.dtype)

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
    def nbytes(self) -> int:
        """Its size when packed."""
        return stored_bytes(self.encoding.canonical(*self.shape[-2:]), self.shape[:-2])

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
        if _PEAK in self.fields:
            return self.encoding.encode_with_peak(*parts)
        if self.is_pending:
            return self.encoding.encode(parts[0])
        if stored := self._canonical_parts(parts):
            rows = len(parts[0])
            return self.encoding.canonical(rows, self.shape[-1]).read(stored, 0, rows)
        return dict(zip(self.fields, parts, strict=True))

    def skips_fields(self, packing: Packing) -> bool:
        """Whether `store` goes straight to this packing's bytes."""
        stored = all(key.startswith(_CANONICAL) for key in self.fields)
        # `store` slices the tensors by rows, which a flat or padded layout does not allow.
        by_rows = all(shape[:1] == (packing.rows,) for shape, _ in packing.specs().values())
        return (stored or list(self.fields) == [_DENSE]) and packing.is_canonical and by_rows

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
        rows = {key: tensor[start : start + len(parts[0])] for key, tensor in stored.items()}
        if self.is_pending:
            self.encoding.encode_canonical(parts[0], rows)
        for key, part in self._canonical_parts(parts).items():
            rows[key].copy_(part)

    def _canonical_parts(self, parts: Sequence[torch.Tensor]) -> Fields:
        pairs = zip(self.fields, parts, strict=True)
        return {key[1:]: part.contiguous() for key, part in pairs if key.startswith(_CANONICAL)}

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        rows = math.prod(region.shape[:-1])
        encoding = take_matrices(self.encoding, range(*region.bounds[0]))
        values = encoding.decode(self.fields_from([p.reshape(rows, -1) for p in parts]))
        return values[:, region.slices[-1]].to(self.dtype).reshape(region.shape)


_FieldsOf = Callable[[Encoded], Mapping[str, Node]]


@dataclass(frozen=True)
class _FieldViews:
    """Fields with one view applied to each. `dim` has their columns, whose counts may differ."""

    fields: Mapping[str, Node]
    dim: int

    def map(self, view: Callable[[Node], Node]) -> _FieldViews:
        return replace(self, fields={key: view(node) for key, node in self.fields.items()})


class Dequantized(Crop):
    """The values of a tensor, which then counts as dense although it is stored low-bit."""

    def __init__(self, source: Node):
        super().__init__(source, Region.whole(source.shape))


def holds_encoded(node: Node) -> bool:
    found = node.walk(into=lambda each: not isinstance(each, Dequantized))
    return any(isinstance(each, Encoded) for each in found)


def columns_last(node: Node, dim: int) -> Node:
    dims = [*(each for each in range(len(node.shape)) if each != dim), dim]
    return node if dim == len(dims) - 1 else Permute(node, dims)


def as_encoded(node: Node) -> tuple[Encoded, int] | None:
    """Turn a view of encoded tensors into one encoded tensor, with the dim of its columns.

    That is possible wherever the views keep each row whole, as stacking experts and permuting
    heads do. The result has its columns last.
    """
    sources: list[Encoded] = []

    def fields_of(source: Encoded) -> Mapping[str, Node]:
        sources.append(source)
        return source.fields

    views = _view_fields(node, fields_of)
    if views is None or len(node.shape) < 2:
        return None
    if (encoding := _view_encoding(node, sources)) is None:
        return None
    dim = views.dim
    fields = views.map(lambda field: columns_last(field, dim)).fields
    return Encoded(encoding, fields, columns_last(node, dim).shape, node.dtype), dim


def _view_encoding(node: Node, sources: Sequence[Encoded]) -> Encoding | None:
    """The encoding of a view of `sources`, unless one of its matrices would mix several.

    Where they differ, each row gets the number of its encoding, as a field that the views move.
    """
    first = sources[0]
    given = [each for source in sources for each in members_of(source.encoding)]
    if all(each == given[0] for each in given):
        return given[0]
    canonical = all(key.startswith(_CANONICAL) for key in first.fields)
    if not (encodings := stackable(given, first.shape[-1], canonical)):
        return None
    # Rows of padding get 0, and fit any encoding.
    numbers = {each: number for number, each in enumerate(dict.fromkeys(encodings), 1)}
    number_of = {old: numbers[new] for old, new in zip(given, encodings, strict=True)}

    def numbered(source: Encoded) -> Mapping[str, Node]:
        own = [number_of[each] for each in members_of(source.encoding)]
        column = torch.tensor(own, dtype=torch.int32, device="cpu").view(-1, 1, 1).squeeze(0)
        return {"": Expand(InMemory(column), (*source.shape[:-1], 1))}

    views = _view_fields(node, numbered)
    assert views is not None
    field = columns_last(views.fields[""], views.dim)
    rows = field.read(Region.whole(field.shape)).squeeze(-1)
    if not rows.numel():
        return encodings[0]
    matrices, distinct = rows.amax(-1, keepdim=True), list(numbers)
    if ((rows != matrices) & (rows != 0)).any():
        return None
    picked: list[int] = matrices.flatten().tolist()
    members = tuple(distinct[number - 1] for number in picked)
    if len(set(members)) == 1:
        return members[0]
    return StackEncoding(members) if len(node.shape) == 3 else None


def _view_fields(node: Node, fields_of: _FieldsOf) -> _FieldViews | None:
    if isinstance(node, Encoded):
        return _FieldViews(fields_of(node), len(node.shape) - 1)
    is_view = isinstance(node, Permute | Crop | Take | Reshape | Concatenate)
    if not is_view or isinstance(node, Dequantized):
        return None
    if isinstance(node, Concatenate):
        return _concatenate(node, fields_of)
    inner = _view_fields(node.inputs[0], fields_of)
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
        case Reshape() if (new := node.result_dim(dim)) is not None:
            before, after = node.shape[:new], node.shape[new + 1 :]
            moved = inner.map(lambda f: Reshape(f, (*before, f.shape[dim], *after)))
            return replace(moved, dim=new)
    return None


def _concatenate(node: Concatenate, fields_of: _FieldsOf) -> _FieldViews | None:
    found = {each: _view_fields(each, fields_of) for each in node.inputs if not _is_padding(each)}
    views = [each for each in found.values() if each is not None]
    signatures = [
        (
            each.dim,
            [(key, field.dtype, field.shape[each.dim]) for key, field in each.fields.items()],
        )
        for each in views
    ]
    if not views or signatures.count(signatures[0]) < len(found) or views[0].dim == node.dim:
        return None

    def field_of(source: Node, key: str) -> Node:
        if (view := found.get(source)) is not None:
            return view.fields[key]
        like = views[0].fields[key]
        zero = InMemory(torch.zeros((), dtype=like.dtype, device="cpu"))
        rows = Region.whole(like.shape).along(node.dim, 0, source.shape[node.dim])
        return Expand(zero, rows.shape)

    joined = {
        key: Concatenate([field_of(source, key) for source in node.inputs], node.dim)
        for key in views[0].fields
    }
    return replace(views[0], fields=joined)


def _is_padding(node: Node) -> bool:
    """Rows of zeros, as a shard may have. Their fields are zeros too, since their scales are."""
    fill = node.inputs[0] if isinstance(node, Expand) else None
    return isinstance(fill, InMemory) and not fill.tensor.any()
