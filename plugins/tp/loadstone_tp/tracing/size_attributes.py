"""The search for the attributes, such as ``num_heads``, that must shrink to a rank's shard."""

from __future__ import annotations

import functools
import itertools
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from loadstone_tp.hf_model import PLAIN_FORWARDS
from loadstone_tp.plan import LocalSizes
from loadstone_tp.tracing.groups import ColRowGroup

_MAX_CHANGES = 4
_FIRST_GUESSES = 12
# These patterns only order the guesses. The verifier decides, whatever an attribute is called.
_LIKELY = re.compile(r"heads|n_head|groups|split|hidden|embed|inner|inter|ffn|all_head|size_per")
_UNLIKELY = re.compile(
    r"head_(\w_)?(dim|size)|layer|window|position|chunk|block|kernel|rank|rot|rope|value_groups"
)


class SizeAttribute(NamedTuple):
    """An integer attribute of those modules of one class in which it has this value."""

    owner: type
    name: str
    value: int


#: For each attribute that shrinks, the quantity that it counts, which is a key of `_shares`.
Guess = Mapping[SizeAttribute, str]


def find_modules(group: ColRowGroup) -> list[str]:
    """The modules whose code sees the shards: each that runs an operator, and its caller."""
    return list(dict.fromkeys(call.module for op in group.ops for call in op.call.stack[:2]))


def apply_guess(group: ColRowGroup, guess: Guess, modules: Mapping[str, nn.Module]) -> LocalSizes:
    result: LocalSizes = {}
    shares = _shares(group)
    for name in find_modules(group):
        module, sharding = modules[name], group.shardings.get(f"{name}.weight")
        if isinstance(module, Conv1D) and sharding is not None and sharding.dim == 1:
            result[name] = {"nf": sharding.sizes}
        for size in _find_attributes(module):
            if size in guess:
                values = [int(size.value * share) for share in shares[guess[size]]]
                result.setdefault(name, {})[size.name] = values
    return result


def make_guesses(
    group: ColRowGroup, known: Guess, modules: Mapping[str, nn.Module]
) -> Iterator[Guess]:
    """Yield the ways to extend what is known, the likeliest first."""
    shares, options = _shares(group), {}
    attributes = (size for name in find_modules(group) for size in _find_attributes(modules[name]))
    for size in dict.fromkeys(attributes):
        distinct: dict[tuple[Fraction, ...], str] = {}
        for quantity in sorted(shares, key=lambda each: not _equals(size, each, group)):
            values = tuple(size.value * share for share in shares[quantity])
            if all(v.denominator == 1 for v in values) and set(values) != {size.value}:
                distinct.setdefault(values, quantity)
        if quantities := [each for each in distinct.values() if each != known.get(size)]:
            options[size] = quantities

    def cost(changes: Sequence[tuple[SizeAttribute, str]]) -> int:
        return sum(1 + _penalty(size) + 2 * options[size].index(each) for size, each in changes)

    singles = sorted(((s, each) for s in options for each in options[s]), key=lambda c: cost([c]))
    counts = range(1, _MAX_CHANGES + 1)
    combined = [each for count in counts for each in itertools.combinations(singles[:16], count)]
    small = [dict(each) for each in sorted(combined, key=cost) if len(dict(each)) == len(each)]
    # Some modules have too many sizes to search. For those, try all of them, and all but one.
    every = {size: options[size][0] for size in options if not _UNLIKELY.search(size.name)}
    large = [{s: every[s] for s in every if s != left_out} for left_out in (None, *every)]
    for changes in (*small[:_FIRST_GUESSES], *large, *small[_FIRST_GUESSES:]):
        yield {**known, **changes}


def _shares(group: ColRowGroup) -> dict[str, list[Fraction]]:
    """For each quantity that an attribute may count, each rank's share of it."""
    unit, width = group.units[0], group.width
    features = [Fraction(stop - start, width) for start, stop in group.bounds]
    kv_heads = [Fraction(-(-b // unit) - a // unit, width // unit) for a, b in group.bounds]
    shares = {"features": features, "kv heads": kv_heads}
    shares["heads per kv head"] = [a / b for a, b in zip(features, kv_heads, strict=True)]
    for index, sharding in enumerate(group.shardings.values()):
        shares[f"weight {index}"] = [Fraction(size, sharding.length) for size in sharding.sizes]
    return shares


def _equals(size: SizeAttribute, quantity: str, group: ColRowGroup) -> bool:
    """Whether an attribute has the value of a quantity, counted in features or in heads."""
    unit, head_dim, width = group.units[0], group.units[-1], group.width
    values = {"features": (width, width // head_dim), "heads per kv head": (unit // head_dim,)}
    values["kv heads"] = width // unit, width // unit * head_dim
    return size.value in values.get(quantity, ())


def _penalty(size: SizeAttribute) -> int:
    """No class mentions ``num_key_value_groups``, but transformers' attention functions read it."""
    read = size.name.removeprefix("config.") in _names_read_by(size.owner) or "groups" in size.name
    return (0 if _LIKELY.search(size.name) else 2) + (0 if read else 3)


def _find_attributes(module: nn.Module) -> Iterator[SizeAttribute]:
    """Yield all the module's own integers, and those of its config that its class reads."""
    cls: type = type(module)
    config = vars(module).get("config")
    if type(module).forward not in PLAIN_FORWARDS:
        for name, value in vars(module).items():
            if type(value) is int:
                yield SizeAttribute(cls, name, value)
    if fields := getattr(config, "__dict__", {}):
        aliases = getattr(config, "attribute_map", {})
        for name in sorted(_names_read_by(cls)):
            if type(value := fields.get(aliases.get(name, name))) is int:
                yield SizeAttribute(cls, f"config.{name}", value)


@functools.cache
def _names_read_by(cls: type) -> frozenset[str]:
    """The attribute names in the bytecode of a class, apart from the methods that build it."""
    pending: list[object] = [
        member
        for base in cls.__mro__
        if base not in nn.Module.__mro__
        for name, member in vars(base).items()
        if name not in ("__init__", "extra_repr", "reset_parameters")
    ]
    names: set[str] = set()
    while pending:
        item = pending.pop()
        if isinstance(item, types.CodeType):
            names.update(item.co_names)
            pending += item.co_consts
        elif isinstance(item, types.FunctionType):
            pending += [item.__code__, getattr(item, "__wrapped__", None)]
        elif isinstance(item, property):
            pending.append(item.fget)
    return frozenset(names)
