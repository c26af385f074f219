"""The attributes of a module, such as its count of heads, that a rank must see smaller."""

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

from loadstone_tp.inference.cuts import Cut

_MAX_CHANGES = 4
_FIRST_TRIALS = 12
_SIZELESS = (nn.Linear.forward, nn.Embedding.forward, Conv1D.forward)
# These only order the trials. The proof decides, whatever an attribute is called.
_LIKELY = re.compile(r"heads|n_head|groups|split|hidden|embed|inner|inter|ffn|all_head|size_per")
_UNLIKELY = re.compile(
    r"head_(\w_)?(dim|size)|layer|window|position|chunk|block|kernel|rank|rot|rope|value_groups"
)


class Size(NamedTuple):
    """An attribute of the modules of one class, in those where it has this value."""

    owner: type
    name: str
    value: int


#: For each size that changes, the ratio of `ratios` by which it does.
Resizing = Mapping[Size, str]


def ratios(cut: Cut) -> dict[str, list[Fraction]]:
    """For each thing that a size may count, each rank's share of it."""
    group = cut.levels[0]
    inputs = [Fraction(stop - start, cut.width) for start, stop in cut.bounds]
    groups = [Fraction(-(-b // group) - a // group, cut.width // group) for a, b in cut.bounds]
    found = {"inputs": inputs, "groups": groups}
    found["inputs of a group"] = [a / b for a, b in zip(inputs, groups, strict=True)]
    for at, held in enumerate(cut.held.values()):
        found[f"weight {at}"] = [Fraction(held.size(r), held.length) for r in range(len(inputs))]
    return found


@functools.cache
def _names_read(kind: type) -> frozenset[str]:
    """The attribute names in a class's code, but for the code that builds it."""
    pending: list[object] = [
        member
        for base in kind.__mro__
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


def _sizes_of(module: nn.Module) -> Iterator[Size]:
    """All its own, which functions outside its class may read, and those read from its config."""
    kind: type = type(module)
    config = vars(module).get("config")
    if type(module).forward not in _SIZELESS:
        yield from (Size(kind, name, v) for name, v in vars(module).items() if type(v) is int)
    fields, aliases = getattr(config, "__dict__", {}), getattr(config, "attribute_map", {})
    for name in sorted(_names_read(kind)) if fields else ():
        if type(value := fields.get(aliases.get(name, name))) is int:
            yield Size(kind, f"config.{name}", value)


def modules_of(cut: Cut) -> list[str]:
    """Those whose code handles what is cut: each that runs an operator, and that one's caller."""
    calls = (call for op in cut.ops for call in itertools.islice(op.call.outwards(), 2))
    return list(dict.fromkeys(call.module for call in calls))


def resized(
    cut: Cut, resizing: Resizing, modules: Mapping[str, nn.Module]
) -> dict[str, dict[str, Sequence[int]]]:
    """As `Split.attributes`."""
    result: dict[str, dict[str, Sequence[int]]] = {}
    shares = ratios(cut) if resizing else {}
    for name in modules_of(cut):
        module, held = modules[name], cut.held.get(f"{name}.weight")
        if isinstance(module, Conv1D) and held is not None and held.dim == 1:
            result[name] = {"nf": [held.size(rank) for rank in range(len(held.ranks))]}
        for size in _sizes_of(module) if resizing else ():
            if size in resizing:
                values = [int(size.value * share) for share in shares[resizing[size]]]
                result.setdefault(name, {})[size.name] = values
    return result


def trials(cut: Cut, known: Resizing, modules: Mapping[str, nn.Module]) -> Iterator[Resizing]:
    """Ways to go on from what is known, the likeliest first."""
    shares, options = ratios(cut), {}
    for size in dict.fromkeys(s for name in modules_of(cut) for s in _sizes_of(modules[name])):
        distinct: dict[tuple[Fraction, ...], str] = {}
        for kind in sorted(shares, key=lambda kind: not _counts(size, kind, cut)):
            values = tuple(size.value * share for share in shares[kind])
            if all(v.denominator == 1 for v in values) and set(values) != {size.value}:
                distinct.setdefault(values, kind)
        if kinds := [kind for kind in distinct.values() if kind != known.get(size)]:
            options[size] = kinds

    def cost(changes: Sequence[tuple[Size, str]]) -> int:
        return sum(1 + _doubt(size) + 2 * options[size].index(kind) for size, kind in changes)

    pairs = sorted(((s, kind) for s in options for kind in options[s]), key=lambda p: cost([p]))
    counts = range(1, _MAX_CHANGES + 1)
    combined = [each for count in counts for each in itertools.combinations(pairs[:16], count)]
    few = [dict(each) for each in sorted(combined, key=cost) if len(dict(each)) == len(each)]
    # Some code keeps more counts than a search could go through: then all, or all but one.
    many = {s: kinds[0] for s, kinds in options.items() if not _UNLIKELY.search(s.name)}
    most = [{s: kind for s, kind in many.items() if s != spared} for spared in (None, *many)]
    for changes in (*few[:_FIRST_TRIALS], *most, *few[_FIRST_TRIALS:]):
        yield {**known, **changes}


def _doubt(size: Size) -> int:
    """Functions for attention read the count of heads that share keys, outside any class."""
    read = size.name.removeprefix("config.") in _names_read(size.owner) or "groups" in size.name
    return 2 * (not _LIKELY.search(size.name)) + 3 * (not read)


def _counts(size: Size, kind: str, cut: Cut) -> bool:
    """Whether a size has the very value of the thing that it would count."""
    group, head = cut.levels[0], cut.levels[-1]
    values = {"inputs": (cut.width, cut.width // head), "inputs of a group": (group // head,)}
    values["groups"] = cut.width // group, cut.width // group * head
    return size.value in values.get(kind, ())
