"""The module names in an adapter's config, renamed as its tensors were.

A field may hold suffixes or patterns, which cannot be renamed as text. Each is matched against the
old names, and if it would match other modules today, their full names replace it.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import nn

from loadstone.lora.keys import strip_wrappers

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
TARGET_FILTERS = ("exclude_modules", "layers_to_transform", "layers_pattern")


def rename_config(config: Any, renames: Mapping[str, str], model: nn.Module) -> Any:
    """`renames` has today's name for each module that the adapter has tensors for."""
    if all(old == new for old, new in renames.items()):
        return config
    config = copy.deepcopy(config)
    present = [name for name, _ in model.named_modules() if name]
    old_names = _extend_to_all_layers(renames, present)
    try:
        targets = _rename_targets(config, old_names, present)
        parameters = getattr(config, "target_parameters", None) or ()
        selected = {
            f"{new}.{attribute}": f"{old}.{attribute}"
            for new, old in old_names.items()
            for attribute in {each.rpartition(".")[2] for each in parameters}
            if _is_selected(f"{old}.{attribute}", parameters)
        }
        for key in ("rank_pattern", "alpha_pattern"):
            if pattern := getattr(config, key, None):
                setattr(config, key, _rename_patterns(pattern, targets | selected))
        if chosen := getattr(config, "feedforward_modules", None):
            config.feedforward_modules = {n for n, o in targets.items() if _is_selected(o, chosen)}
    except re.error:
        return config  # peft reports the pattern when it meets it.
    if saved := getattr(config, "modules_to_save", None):
        config.modules_to_save = [new for each in saved for new in _rename_suffix(each, old_names)]
    if isinstance(rows := getattr(config, "trainable_token_indices", None), Mapping):
        config.trainable_token_indices = {
            new: rows[old] for old in rows for new in _rename_suffix(old, old_names)
        }
    if selected:
        config.target_parameters = sorted(selected)
    return config


def _extend_to_all_layers(modules: Mapping[str, str], present: Iterable[str]) -> dict[str, str]:
    """The old name of each module, also in the layers for which the adapter has no tensors."""
    templates = {
        _NUMBER.sub("0", new): old
        for old, new in modules.items()
        if _NUMBER.findall(old) == _NUMBER.findall(new)
    }
    old_names = {}
    for name in present:
        if (old := templates.get(_NUMBER.sub("0", name))) is not None:
            pieces = zip(_NUMBER.split(old), [*_NUMBER.findall(name), ""], strict=True)
            old_names[name] = "".join(piece + number for piece, number in pieces)
    return old_names | {new: old for old, new in modules.items()}


def _test_both_names(test: Callable[[str], object], name: str) -> bool:
    """Test with and without wrappers, which may have been applied before the adapter or after."""
    return bool(test(name) or test(strip_wrappers(name)))


def _is_selected(name: str, selector: str | Collection[str]) -> bool:
    if isinstance(selector, str):
        return _test_both_names(re.compile(selector).fullmatch, name)
    return _test_both_names(
        lambda each: f".{each}".endswith(tuple(f".{c}" for c in selector)), name
    )


def _rename_targets(
    config: Any, old_names: Mapping[str, str], present: Iterable[str]
) -> dict[str, str]:
    """Update ``target_modules``. Returns the old name of each module that may have a delta."""
    from peft.tuners.tuners_utils import check_target_module_exists

    def matches(name: str) -> bool:
        found = check_target_module_exists(config, name)
        return found is True or isinstance(found, re.Match)

    if getattr(config, "target_modules", None) in (None, "all-linear"):
        return dict(old_names)
    # A config may have been updated by hand to today's names.
    targets = {new: old for new, old in old_names.items() if _test_both_names(matches, old)}
    targets = targets or {new: new for new in old_names if matches(new)}
    if targets and set(targets) != set(filter(matches, present)):
        config.target_modules = set(targets)
        for name in TARGET_FILTERS:
            if hasattr(config, name):
                setattr(config, name, None)
    return targets


def _rename_patterns(patterns: Mapping[str, Any], targets: Mapping[str, str]) -> dict[str, Any]:
    def key_for(name: str) -> str | None:
        keys = (k for k in patterns if _test_both_names(re.compile(rf"(.*\.)?({k})$").match, name))
        return next(keys, None)

    if all(key_for(old) == key_for(new) for new, old in targets.items()):
        return dict(patterns)
    keys = {new: key_for(old) for new, old in targets.items()}
    return {f"^{new}": patterns[key] for new, key in keys.items() if key is not None}


def _rename_suffix(suffix: str, old_names: Mapping[str, str]) -> list[str]:
    """Today's names of the modules that had this suffix, and have tensors in or under them."""
    found: dict[str, None] = {}
    for new, old in old_names.items():
        for name in (old, strip_wrappers(old)):
            _, is_in, below = f".{name}.".partition(f".{suffix}.")
            if not is_in:
                continue
            above, is_kept, _ = f".{new}.".partition(f".{suffix}.")
            if f"{new}.".endswith(f".{below}"):
                found[f"{new}.".removesuffix(f".{below}")] = None
            else:  # Its children were renamed or moved.
                found[f"{above}.{suffix}".lstrip(".") if is_kept else new] = None
            break
    return list(found) or [suffix]
