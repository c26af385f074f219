"""A plan of styles, the user's or the model's own, and what it says of each weight."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping

from torch import nn

from loadstone import OptionError, Param
from loadstone_tp.inference.examples import outermost
from loadstone_tp.options import STYLES


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def styles_of(plan: Mapping[str, str], params: Mapping[str, Param]) -> dict[str, str]:
    """The style of each matrix that a plan names, itself or by a module around it. Last wins."""
    matrices = [name for name, param in params.items() if len(param.shape) >= 2]
    return {
        name: STYLES[style]
        for pattern, style in plan.items()
        if style in STYLES
        for name in matrices
        if any(_matches(each, pattern) for each in (name, *params[name].tied))
    }


def own_plan(model: nn.Module) -> Mapping[str, str]:
    return getattr(outermost(model), "tp_plan", None) or {}


def check_patterns(plan: Iterable[str], params: Mapping[str, Param]) -> None:
    names = [name for key, param in params.items() for name in (key, *param.tied)]
    for pattern in plan:
        if not any(_matches(name, pattern) for name in names):
            raise OptionError(f"The tensor-parallel plan has {pattern!r}, which matches no module.")
