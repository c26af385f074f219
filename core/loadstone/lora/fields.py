"""Renaming the modules in an adapter's config as its tensors were renamed.

A field may hold endings or patterns, which cannot be renamed as text. So each is matched against
the names of training, and if it would now match other modules, it is replaced by their full names.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from loadstone.lora.wrappers import without_wrappers

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_NARROWING = ("exclude_modules", "layers_to_transform", "layers_pattern")


@dataclass
class Renames:
    """The modules that an adapter has tensors for.

    Attributes:
        modules: today's name for each name of training.
        unplaced: those that the model lacks, such as the single experts that peft will stack.
    """

    modules: dict[str, str] = field(default_factory=dict)
    unplaced: set[str] = field(default_factory=set)


def with_names(config: Any, renames: Renames, model: nn.Module) -> Any:
    if all(old == new for old, new in renames.modules.items()):
        return config
    config = copy.deepcopy(config)
    present = [name for name, _ in model.named_modules() if name]
    olds = _in_every_layer(renames.modules, present)
    try:
        targets = _rename_targets(config, olds, present, renames.unplaced)
        parameters = getattr(config, "target_parameters", None) or ()
        attributes = {each.rpartition(".")[2] for each in parameters}
        named = {f"{new}.{a}": f"{old}.{a}" for new, old in olds.items() for a in attributes}
        named = {new: old for new, old in named.items() if _is_among(old, parameters)}
        for name in ("rank_pattern", "alpha_pattern"):
            if patterns := getattr(config, name, None):
                setattr(config, name, _patterns(patterns, targets | named, renames.unplaced))
        if chosen := getattr(config, "feedforward_modules", None):
            config.feedforward_modules = {n for n, o in targets.items() if _is_among(o, chosen)}
    except re.error:
        return config  # peft reports the pattern when it meets it.
    if saved := getattr(config, "modules_to_save", None):
        config.modules_to_save = [new for each in saved for new in _copied(each, olds)]
    if isinstance(rows := getattr(config, "trainable_token_indices", None), Mapping):
        config.trainable_token_indices = {
            new: indices for each, indices in rows.items() for new in _copied(each, olds)
        }
    if named:
        config.target_parameters = sorted(named)
    return config


def _in_every_layer(modules: Mapping[str, str], present: Iterable[str]) -> dict[str, str]:
    """The name of training for each module, also in the layers for which tensors may be missing."""
    like = {
        _NUMBER.sub("0", new): old
        for old, new in modules.items()
        if _NUMBER.findall(old) == _NUMBER.findall(new)
    }
    olds = {}
    for name in present:
        if (old := like.get(_NUMBER.sub("0", name))) is not None:
            pieces = zip(_NUMBER.split(old), [*_NUMBER.findall(name), ""], strict=True)
            olds[name] = "".join(piece + number for piece, number in pieces)
    return olds | {new: old for old, new in modules.items()}


def _either(test: Callable[[str], object], name: str) -> bool:
    """A wrapper may have been put on before the adapter, or after it."""
    return bool(test(name) or test(without_wrappers(name)))


def _is_among(name: str, chosen: str | Collection[str]) -> bool:
    if isinstance(chosen, str):
        return _either(re.compile(chosen).fullmatch, name)
    return _either(lambda each: f".{each}".endswith(tuple(f".{c}" for c in chosen)), name)


def _rename_targets(
    config: Any, olds: Mapping[str, str], present: Iterable[str], unplaced: Iterable[str]
) -> dict[str, str]:
    """Returns the name of training for each module that may have a delta."""
    from peft.tuners.tuners_utils import check_target_module_exists

    def matches(name: str) -> bool:
        found = check_target_module_exists(config, name)
        return found is True or isinstance(found, re.Match)

    if getattr(config, "target_modules", None) in (None, "all-linear"):
        return dict(olds)
    # A config may have been brought up to date by hand.
    targets = {new: old for new, old in olds.items() if _either(matches, old)}
    targets = targets or {new: new for new in olds if matches(new)}
    if targets and set(targets) != set(filter(matches, present)):
        others = {name.rpartition(".")[2] for name in unplaced if _either(matches, name)}
        config.target_modules = {*targets, *others}
        for name in _NARROWING:
            if hasattr(config, name):
                setattr(config, name, None)
    return targets


def _patterns(
    patterns: Mapping[str, Any], targets: Mapping[str, str], unplaced: Iterable[str]
) -> dict[str, Any]:
    def key_for(name: str) -> str | None:
        return next(
            (k for k in patterns if _either(re.compile(rf"(.*\.)?({k})$").match, name)), None
        )

    if all(key_for(old) == key_for(new) for new, old in targets.items()):
        return dict(patterns)
    keys = {new: key_for(old) for new, old in targets.items()}
    others = {key: patterns[key] for key in map(key_for, unplaced) if key is not None}
    return {f"^{new}": patterns[key] for new, key in keys.items() if key is not None} | others


def _copied(ending: str, olds: Mapping[str, str]) -> list[str]:
    """Today's names of the modules that had this ending, and have tensors in or under them."""
    found: dict[str, None] = {}
    for new, old in olds.items():
        for name in (old, without_wrappers(old)):
            _, is_in, below = f".{name}.".partition(f".{ending}.")
            if not is_in:
                continue
            above, is_kept, _ = f".{new}.".partition(f".{ending}.")
            if f"{new}.".endswith(f".{below}"):
                found[f"{new}.".removesuffix(f".{below}")] = None
            else:  # Its parts were renamed or moved.
                found[f"{above}.{ending}".lstrip(".") if is_kept else new] = None
            break
    return list(found) or [ending]
