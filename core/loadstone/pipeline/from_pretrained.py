"""Running the pipeline from within the ``from_pretrained`` of a class that overrides it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from loadstone.base.errors import OptionError
from loadstone.model.from_pretrained import call_from_pretrained
from loadstone.pipeline.destination import Result
from loadstone.planning.inputs import LoadInputs


def through_from_pretrained(
    inputs: LoadInputs, run: Callable[[Mapping[str, Any]], Result]
) -> Result:
    """The class's call of ``super().from_pretrained`` leads to `run`, with the options it sets."""
    results: list[Result] = []

    def load(changes: Mapping[str, Any]) -> nn.Module:
        results.append(run(changes))
        return results[-1].unwrapped

    returned = call_from_pretrained(inputs.model, inputs.checkpoint, inputs.request, load)
    result = results.pop()
    if returned is result.unwrapped:
        return result
    if result.model is not result.unwrapped:
        raise OptionError(
            f"{type(result.unwrapped).__name__}.from_pretrained wraps the model, and so would "
            "these options. Load it with no strategy and no attached adapter."
        )
    return dataclasses.replace(result, model=returned)
