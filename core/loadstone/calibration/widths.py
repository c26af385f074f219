"""Spending ``max_bytes``: the encoding of each module that loses the least in all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loadstone.calibration.streamed import Weight
from loadstone.lowbit.encoding import Encoding
from loadstone.planning.fused import fused_name
from loadstone.planning.widths import WidthChoices, encoded_bytes

_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class _Option:
    """One encoding for each of some modules that must have the same scheme."""

    encodings: dict[str, Encoding]
    size: int
    loss: float


def choose_widths(
    choices: WidthChoices, sensitivities: Mapping[Weight, float]
) -> dict[str, Encoding]:
    """From the smallest model, take the step that saves the most loss per byte, while any fits."""
    fused = defaultdict(list)
    for weight in sensitivities:
        if weight.name in choices.encodings:
            fused[fused_name(weight.name)].append(weight)
    ladders = [_options(weights, choices, sensitivities) for weights in fused.values()]
    taken = [min(ladder, key=lambda option: (option.size, option.loss)) for ladder in ladders]
    room = choices.room - sum(option.size for option in taken)
    while steps := [
        ((now.loss - option.loss) / max(option.size - now.size, 1), index, place)
        for index, (now, ladder) in enumerate(zip(taken, ladders, strict=True))
        for place, option in enumerate(ladder)
        if option.loss < now.loss and option.size - now.size <= room
    ]:
        _, index, place = max(steps)
        room -= ladders[index][place].size - taken[index].size
        taken[index] = ladders[index][place]
    return {name: encoding for option in taken for name, encoding in option.encodings.items()}


def _options(
    weights: Sequence[Weight], choices: WidthChoices, sensitivities: Mapping[Weight, float]
) -> list[_Option]:
    variances = [_error_variances(weight, choices.encodings[weight.name]) for weight in weights]
    # A weight that the data never reached is taken for a typical one, not for a useless one.
    measured = sorted(each for each in sensitivities.values() if each > 0) or [1.0]
    factors = [sensitivities[weight] or measured[len(measured) // 2] for weight in weights]
    return [
        _Option(
            encodings := {each.name: choices.encodings[each.name][index] for each in weights},
            sum(encoded_bytes(each.job.param, encodings[each.name]) for each in weights),
            sum(factor * each[index] for factor, each in zip(factors, variances, strict=True)),
        )
        for index in range(len(variances[0]))
    ]


def _error_variances(weight: Weight, encodings: Sequence[Encoding]) -> list[float]:
    rows = weight.read(0, range(0, weight.rows, -(-weight.rows // _SAMPLED_ROWS)))
    return [float((each.decode(each.encode(rows)) - rows).square().mean()) for each in encodings]
