"""Giving each parameter to one unit, within what ``fully_shard`` can hold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from loadstone import Param
from loadstone_fsdp.choosing import matches, units_of, unsharded_in
from loadstone_fsdp.options import FSDP

#: A module's ``id`` and an attribute. Unlike the module, it does not keep the model alive.
Place = tuple[int, str]
#: The units around a parameter, outermost first.
_Chain = tuple[nn.Module, ...]


@dataclass(frozen=True)
class Owners:
    """For each parameter that is sharded, the ``id`` of its unit; for each other, why it is not.

    The reason is empty if the user asked for that.
    """

    units: Mapping[Place, int]
    whole: Mapping[Place, str]

    def of_stored(self, module: nn.Module, attribute: str) -> int | None:
        """The unit of a parameter, or of the low-bit weight that it is stored as a part of."""
        while attribute and (id(module), attribute) not in self.whole:
            if (unit := self.units.get((id(module), attribute))) is not None:
                return unit
            attribute = attribute.rpartition("_")[0]
        return None


def _slots(
    module: nn.Module, units: set[nn.Module], chain: _Chain = ()
) -> Iterator[tuple[nn.Parameter, Place, _Chain]]:
    chain = (*chain, module) if module in units else chain
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        yield parameter, (id(module), name), chain
    for child in module.children():
        yield from _slots(child, units, chain)


def _innermost(chains: Sequence[_Chain]) -> nn.Module:
    return next(unit for unit in reversed(chains[0]) if all(unit in chain for chain in chains))


def assign(
    model: nn.Module, params: Sequence[Param], options: FSDP, freeze: Sequence[str]
) -> Owners:
    described = {getattr(p.module, p.attribute): p for p in params if not p.is_buffer}
    whole = dict.fromkeys(unsharded_in(model, options), "")
    for parameter, param in described.items():
        if not param.shape or 0 in param.shape:
            whole.setdefault(parameter, "it has no rows")

    slots = list(_slots(model, {model} | units_of(model, options)))
    chains: dict[nn.Parameter, list[_Chain]] = defaultdict(list)
    for parameter, _, chain in slots:
        if parameter in described and parameter not in whole:
            chains[parameter].append(chain)
    # A tied parameter goes to a unit around all its uses, and a unit left with nothing is dropped.
    owners = {parameter: _innermost(each) for parameter, each in chains.items()}
    for parameter in _of_odd_dtype(owners, described, freeze):
        module = described[parameter].module
        is_alone = all(len(chains.get(each, ())) == 1 for each in module.parameters())
        alike = len({described[each].dtype for each in module.parameters()}) == 1
        if isinstance(module, nn.Linear) and is_alone and alike and _is_called(module, model):
            owners[parameter] = module
            chains[parameter] = [(*chains[parameter][0], module)]
        else:
            whole[parameter] = "its dtype is not that of its unit"
            del owners[parameter]
    units = {model, *owners.values()}
    for parameter, unit in list(owners.items()):
        # `fully_shard` does not look for parameters inside other units.
        nearest = ([each for each in chain if each in units][-1] for chain in chains[parameter])
        if unit not in nearest:
            whole[parameter] = "several units share it"
            del owners[parameter]
    return Owners(
        {place: id(owners[parameter]) for parameter, place, _ in slots if parameter in owners},
        {place: whole[parameter] for parameter, place, _ in slots if parameter in whole},
    )


def _is_called(linear: nn.Module, model: nn.Module) -> bool:
    attentions = (each for each in model.modules() if isinstance(each, nn.MultiheadAttention))
    return all(each.out_proj is not linear for each in attentions)


def _of_odd_dtype(
    owners: Mapping[nn.Parameter, nn.Module],
    described: Mapping[nn.Parameter, Param],
    freeze: Sequence[str],
) -> list[nn.Parameter]:
    """The trainable parameters of one unit must have one dtype. These are outweighed in theirs."""

    def trains(parameter: nn.Parameter) -> bool:
        param = described[parameter]
        frozen = any(matches(name, glob) for name in (param.name, *param.tied) for glob in freeze)
        return parameter.requires_grad and param.encoding is None and not frozen

    trainable = list(filter(trains, owners))
    sizes: dict[nn.Module, Counter[object]] = defaultdict(Counter)
    for parameter in trainable:
        sizes[owners[parameter]][described[parameter].dtype] += parameter.numel()
    return [p for p in trainable if described[p].dtype != sizes[owners[p]].most_common(1)[0][0]]
