"""The FSDP unit of each parameter, within the limits of ``fully_shard``."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from loadstone import Param
from loadstone_fsdp.options import FSDP
from loadstone_fsdp.wrap_policy import matches_glob, select_units, select_unsharded

#: A module and the name of one of its parameters. It outlasts the parameter, which loads replace.
Slot = tuple[nn.Module, str]
#: The units around a slot, outermost first.
_Ancestors = tuple[nn.Module, ...]


@dataclass(frozen=True)
class UnitAssignment:
    """The unit of each sharded parameter, and for each other one the reason why it has none.

    The reason is empty if the user asked for the parameter to be unsharded.
    """

    units: Mapping[Slot, nn.Module]
    unsharded: Mapping[Slot, str]

    def find_unit(self, module: nn.Module, name: str) -> nn.Module | None:
        """The tensors that store a low-bit weight, such as ``weight_scale``, have its unit."""
        while name and (module, name) not in self.unsharded:
            if (module, name) in self.units:
                return self.units[module, name]
            name = name.rpartition("_")[0]
        return None

    def walk(self, root: nn.Module) -> Iterator[tuple[nn.Parameter, nn.Module | None]]:
        """Each parameter within a module, with its unit."""
        for param, slot, _ in walk_slots(root):
            yield param, self.find_unit(*slot)


def assign_units(
    model: nn.Module, params: Sequence[Param], options: FSDP, freeze: Sequence[str]
) -> UnitAssignment:
    infos = {getattr(info.module, info.attribute): info for info in params if not info.is_buffer}
    unsharded = dict.fromkeys(select_unsharded(model, options), "")
    for param, info in infos.items():
        if not info.shape or 0 in info.shape:
            unsharded.setdefault(param, "it has no rows")
    if hasattr(type(model), "get_prompt_embedding_to_save") and "prompt_encoder" in model._modules:
        for param in model.get_submodule("prompt_encoder").parameters():
            unsharded.setdefault(param, "peft computes the prompt on the one rank that saves it")

    slots = list(walk_slots(model, {model} | select_units(model, options)))
    uses: dict[nn.Parameter, list[_Ancestors]] = defaultdict(list)
    for param, _, ancestors in slots:
        if param in infos and param not in unsharded:
            uses[param].append(ancestors)
    # A tied parameter goes to a unit around all its uses, and a unit left with nothing is dropped.
    unit_of = {param: _lowest_common_ancestor(ancestors) for param, ancestors in uses.items()}
    for param in _find_minority_dtypes(unit_of, infos, freeze):
        module = infos[param].module
        is_untied = all(len(uses.get(each, ())) == 1 for each in module.parameters())
        has_one_dtype = len({infos[each].dtype for each in module.parameters()}) == 1
        if is_untied and has_one_dtype and _is_called_linear(module, model):
            unit_of[param] = module
            uses[param] = [(*uses[param][0], module)]
        else:
            unsharded[param] = "its dtype is not that of its unit"
            del unit_of[param]
    units = {model, *unit_of.values()}
    for param, unit in list(unit_of.items()):
        # `fully_shard` does not look for parameters inside other units.
        nearest = ([each for each in ancestors if each in units][-1] for ancestors in uses[param])
        if unit not in nearest:
            unsharded[param] = "several units share it"
            del unit_of[param]
    return UnitAssignment(
        {slot: unit_of[param] for param, slot, _ in slots if param in unit_of},
        {slot: unsharded[param] for param, slot, _ in slots if param in unsharded},
    )


def walk_slots(
    module: nn.Module, units: Container[nn.Module] = (), ancestors: _Ancestors = ()
) -> Iterator[tuple[nn.Parameter, Slot, _Ancestors]]:
    """Every use of a parameter, with the `units` that are around it."""
    if module in units:
        ancestors = (*ancestors, module)
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        yield param, (module, name), ancestors
    for child in module.children():
        yield from walk_slots(child, units, ancestors)


def _lowest_common_ancestor(uses: Sequence[_Ancestors]) -> nn.Module:
    return next(unit for unit in reversed(uses[0]) if all(unit in use for use in uses))


def _is_called_linear(module: nn.Module, model: nn.Module) -> bool:
    """``nn.MultiheadAttention`` reads the weights of its ``out_proj`` and never calls it."""
    attentions = (each for each in model.modules() if isinstance(each, nn.MultiheadAttention))
    return isinstance(module, nn.Linear) and all(each.out_proj is not module for each in attentions)


def _find_minority_dtypes(
    unit_of: Mapping[nn.Parameter, nn.Module],
    infos: Mapping[nn.Parameter, Param],
    freeze: Sequence[str],
) -> list[nn.Parameter]:
    """The trainable parameters that lack their unit's commonest dtype. A unit may have only one."""

    def is_trainable(param: nn.Parameter) -> bool:
        names = (infos[param].name, *infos[param].tied)
        frozen = any(matches_glob(name, glob) for name in names for glob in freeze)
        return param.requires_grad and infos[param].encoding is None and not frozen

    trainable = list(filter(is_trainable, unit_of))
    sizes: dict[nn.Module, Counter[object]] = defaultdict(Counter)
    for param in trainable:
        sizes[unit_of[param]][infos[param].dtype] += param.numel()
    return [p for p in trainable if infos[p].dtype != sizes[unit_of[p]].most_common(1)[0][0]]
