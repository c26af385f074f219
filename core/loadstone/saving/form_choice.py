"""Which form each low-bit weight is stored in: one of compressed-tensors wherever that is exact."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from loadstone.lazy.computed import Peak
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.region import Region
from loadstone.lowbit.encoding import Encoding
from loadstone.lowbit.grouped import GroupedEncoding
from loadstone.lowbit.scales import FLOATS, Scales
from loadstone.lowbit.serialization import encoding_to_json
from loadstone.lowbit.symmetric import SymmetricInt
from loadstone.saving import forms
from loadstone.saving.forms import Form

_SCANNED_ELEMENTS = 1 << 20


def stored_encoding(encoding: Encoding) -> tuple[Encoding, bool]:
    """The encoding that a folder states for a weight, and whether a ``group_index`` is left out.

    A subclass that only rounds in its own way is stated as its base, so no reader needs its plugin.
    """
    kind = type(encoding)
    for base in (SymmetricInt, GroupedEncoding):
        same = (kind.decode, kind.canonical) == (base.decode, base.canonical)
        if isinstance(encoding, base) and same:
            fields = {each.name: getattr(encoding, each.name) for each in dataclasses.fields(base)}
            act_order = fields.pop("group_index", None) is not None
            return base(**fields), act_order
    return encoding, False


def description_of(encoding: Encoding) -> dict[str, Any] | None:
    """What a folder must record to give an encoding back. It raises if nothing can."""
    stated, _ = stored_encoding(encoding)
    return None if type(stated) is SymmetricInt else encoding_to_json(stated)


def choose_forms(weights: Mapping[str, Encoded]) -> dict[str, Form]:
    """Weights of one encoding get one form, since readers need that of the weights they fuse."""
    names = defaultdict(list)
    for name, weight in weights.items():
        names[stored_encoding(weight.encoding)].append(name)
    chosen = {}
    for (encoding, act_order), alike in names.items():
        kind = _choose(encoding, act_order, [weights[name] for name in alike])
        chosen.update(dict.fromkeys(alike, kind(encoding, act_order)))
    return {name: chosen[name] for name in weights}


def outer_scale_of(weight: Encoded) -> object:
    """The bytes of a whole NVFP4 weight's scale, or the peak from which that is yet to come."""
    if weight.is_pending:
        return next(node for node in weight.walk() if isinstance(node, Peak))
    _, rows = next(_scan(weight, "outer_scale"))
    return rows[0].view(torch.uint8).tolist()


def _choose(encoding: Encoding, act_order: bool, weights: Sequence[Encoded]) -> type[Form]:
    if type(encoding) is SymmetricInt:
        return forms.PackQuantized
    if type(encoding) is not GroupedEncoding:
        return Form
    bits, size, dtype = encoding.bits, encoding.group_size, encoding.scales.dtype

    def equals(model: GroupedEncoding) -> bool:
        return dataclasses.replace(model, scheme=encoding.scheme) == encoding

    if dtype in FLOATS:
        plain = GroupedEncoding("", bits, size, Scales(dtype))
        if equals(dataclasses.replace(plain, zero_point=1 << (bits - 1))):
            return forms.PackQuantized
        if equals(dataclasses.replace(plain, zero_point="stored")):
            fit = all(_zero_points_fit(weight, bits) for weight in weights)
            return forms.PackQuantized if fit else Form
        if not act_order and equals(GroupedEncoding.fp8(size, dtype)):
            square = size and all(_has_block_scales(weight, size) for weight in weights)
            return forms.BlockFloatQuantized if square else forms.FloatQuantized
    # The 4-bit floats are stored without a shape, so their rows must be whole groups.
    if act_order or any(weight.shape[-1] % (size or 1) for weight in weights):
        return Form
    if equals(GroupedEncoding.mxfp4()):
        return forms.Mxfp4
    if equals(GroupedEncoding.nvfp4()) and all(map(_has_one_outer_scale, weights)):
        return forms.Nvfp4
    return Form


def _zero_points_fit(weight: Encoded, bits: int) -> bool:
    """The field is a whole byte, and the library gives a zero point only the bits of a code."""
    if weight.is_pending or bits == 8:
        return True
    return all(int(rows.max()) < 1 << bits for _, rows in _scan(weight, "zero_point"))


def _has_block_scales(weight: Encoded, size: int) -> bool:
    return not weight.is_pending and _repeats(weight, "scale", size)


def _has_one_outer_scale(weight: Encoded) -> bool:
    if weight.is_pending:  # Counting the peaks spares reading the weight to find them.
        return sum(isinstance(node, Peak) for node in weight.walk()) == 1
    return _repeats(weight, "outer_scale", weight.shape[-2])


def _repeats(weight: Encoded, key: str, count: int) -> bool:
    """Whether each run of `count` rows of a field has the same bytes in all its rows."""
    before = None
    for start, rows in _scan(weight, key):
        data = rows.flatten().view(torch.uint8).view(len(rows), -1)
        previous = torch.cat([data[:1] if before is None else before, data[:-1]])
        within_run = torch.arange(start, start + len(rows), device="cpu") % count != 0
        if (data != previous)[within_run].any():
            return False
        before = data[-1:]
    return True


def _scan(weight: Encoded, key: str) -> Iterator[tuple[int, torch.Tensor]]:
    """The first row and the values of each block of the field that is stored under `key`."""
    *stack, rows, columns = weight.shape
    packing = weight.encoding.canonical(rows, columns)
    stored = dict(zip(packing.specs(), weight.tensors_of(packing), strict=False))
    field = stored[key] if stored else weight.fields[f"{key}s"]
    width = field.shape[-1]
    step = max(1, _SCANNED_ELEMENTS // width)
    for *matrix, start in itertools.product(*map(range, stack), range(0, rows, step)):
        bounds = *((at, at + 1) for at in matrix), (start, min(start + step, rows)), (0, width)
        values = field.read(Region(bounds)).reshape(-1, width)
        yield start, values.clone(memory_format=torch.contiguous_format)
