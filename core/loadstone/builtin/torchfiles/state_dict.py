"""The model's state dict, found among everything else that a training script saved."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from loadstone import CheckpointError, File, LazyTensor
from loadstone.builtin.torchfiles.containers import open_container
from loadstone.builtin.torchfiles.records import MAX_TENSORS, check_limit
from loadstone.builtin.torchfiles.tensors import Rebuilder, is_tensor_record

MAX_DEPTH = 32
MAX_NAME = 1_000

_WRAPPER = re.compile(
    r"state_?dict|(model|module|net|network)(_state|_state_?dict|_weights)?|weights|params|app",
    re.IGNORECASE,
)
_TRAINING_STATE = re.compile(
    r"(.*_)?(opt|optim|optimizers?|schedulers?|scaler|rng|callbacks|loops|data_?loader)(_.*)?"
    r"|train_state|random_states?",
    re.IGNORECASE,
)


@dataclass
class _Branch:
    """A dict without the items that lead to no tensor. Several parents may share one."""

    tensors: dict[str, object] = field(default_factory=dict)
    branches: dict[str, _Branch] = field(default_factory=dict)
    count: int = 0
    height: int = 0

    @property
    def is_state_dict(self) -> bool:
        return any("." in name for name in self.tensors)

    def flatten(self, prefix: str = "") -> Iterator[tuple[str, object]]:
        for name, tensor in self.tensors.items():
            yield prefix + name, tensor
        for name, branch in self.branches.items():
            yield from branch.flatten(f"{prefix}{name}.")


def read(file: File) -> dict[str, LazyTensor]:
    """The weights in one file written by ``torch.save``."""
    container = open_container(file)
    weights = find_weights(container.root, is_tensor_record, file.name)
    return {name: Rebuilder(container, name).rebuild(value) for name, value in weights.items()}


def find_weights(
    root: object, is_tensor: Callable[[object], bool], where: str
) -> dict[str, object]:
    """The weights in nested dicts, under the names that the model's state dict gave them."""
    branch = _Pruner(is_tensor, where).prune(root, 0) if isinstance(root, dict) else _Branch()
    if not branch.count:
        raise CheckpointError(
            f"{where} holds no model weights: no dict of named tensors, other than training "
            "state. Give the file that holds the model's state_dict()."
        )
    path = ""
    while keys := _find_candidates(branch):
        if len({id(branch.branches[key]) for key in keys}) > 1:
            shown = ", ".join(repr(path + key) for key in keys[:12])
            raise CheckpointError(
                f"{where} holds {len(keys)} sets of weights, and nothing says which is the "
                f"model's: {shown}. Save the one that you want by itself."
            )
        branch, path = branch.branches[keys[0]], f"{path}{keys[0]}."
    weights: dict[str, object] = {}
    for name, tensor in branch.flatten():
        _check_name(name, where)
        if name in weights:
            raise CheckpointError(f"{where} has two tensors named {name!r}. Keep only one.")
        weights[name] = tensor
    return weights


def _find_candidates(branch: _Branch) -> list[str]:
    """The keys under which the weights may be; none if `branch` itself is the state dict."""
    if branch.is_state_dict:
        return []
    if named := [key for key in branch.branches if _WRAPPER.fullmatch(key)]:
        return named
    if branch.tensors:
        return [key for key, child in branch.branches.items() if child.is_state_dict]
    return list(branch.branches)


def _check_name(name: str, where: str) -> None:
    if len(name) > MAX_NAME:
        raise CheckpointError(f"{where} has a name past the limit of {MAX_NAME:,} characters.")


class _Pruner:
    """Visits each dict once, however often the pickle refers to it."""

    def __init__(self, is_tensor: Callable[[object], bool], where: str):
        self._is_tensor = is_tensor
        self._where = where
        self._seen: dict[int, _Branch] = {}

    def prune(self, node: dict[object, object], depth: int) -> _Branch:
        if id(node) in self._seen:
            return self._seen[id(node)]
        check_limit(self._where, depth, MAX_DEPTH, "levels of nesting")
        # Until this dict is finished, a cycle that leads back to it finds nothing.
        self._seen[id(node)] = _Branch()
        branch = _Branch()
        if "param_groups" in node and "state" in node:  # This is an optimizer's state.
            return branch
        for key, value in node.items():
            if not isinstance(key, str | int):
                continue
            name = str(key)
            if self._is_tensor(value):
                _check_name(name, self._where)
                branch.tensors[name] = value
            elif isinstance(value, dict) and not _TRAINING_STATE.fullmatch(name[:100]):
                child = self.prune(value, depth + 1)
                if child.count:
                    _check_name(name, self._where)
                    branch.branches[name] = child
                    branch.count += child.count
                    branch.height = max(branch.height, child.height + 1)
        branch.count += len(branch.tensors)
        check_limit(self._where, branch.count, MAX_TENSORS, "tensors")
        check_limit(self._where, branch.height, MAX_DEPTH, "levels of nesting")
        self._seen[id(node)] = branch
        return branch
