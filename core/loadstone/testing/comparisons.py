"""Comparing a loaded model with the one that it came from."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

import loadstone

# As shares of the expected norm: float32 sums in another order, and bfloat16 activations.
EXACT, HALF = 1e-4, 0.03


def require(condition: object, message: str) -> None:
    """Unlike ``assert``, this survives ``python -O``."""
    __tracebackhide__ = True
    if not condition:
        raise AssertionError(message)


def inputs_for(model: Any, row: int | None = None) -> dict[str, torch.Tensor]:
    """Two rows of tokens, or the one with a number."""
    rows = torch.tensor([[0, 1] if row is None else [row]]).T
    tokens = 3 + (torch.arange(1, 13) ** 2 * (7 + rows) + rows) % (model.config.vocab_size - 3)
    names = ["input_ids", *["decoder_input_ids"] * model.config.is_encoder_decoder]
    return dict.fromkeys(names, tokens)


def forward(model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    device = next(model.parameters()).device
    return model(**{name: each.to(device) for name, each in inputs.items()})[0].float().cpu()  # type: ignore[no-any-return]


def logits(model: Any) -> torch.Tensor:
    with torch.no_grad():
        return forward(model, inputs_for(model))


def require_close(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float, what: str
) -> None:
    __tracebackhide__ = True
    require(
        actual.shape == expected.shape,
        f"{what}: the shape is {list(actual.shape)}, not {list(expected.shape)}.",
    )
    error, size = (actual.cpu().double() - expected.double()).norm(), expected.double().norm()
    require(
        error <= tolerance * size,
        f"{what}: off by {error / size:.2%}, and at most {tolerance:.2%} is allowed.",
    )


def require_equal(
    actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor], what: str
) -> None:
    __tracebackhide__ = True
    unmatched = sorted(actual.keys() ^ expected.keys())
    require(not unmatched, f"{what}: only one side has {', '.join(unmatched)}.")
    for name, tensor in actual.items():
        wanted = expected[name]
        found, needed = (f"{each.dtype} {list(each.shape)}" for each in (tensor, wanted))
        require(found == needed, f"{what}: {name} is {found}, not {needed}.")
        require(torch.equal(tensor.cpu(), wanted.cpu()), f"{what}: {name} has other values.")


def weights_of(loaded: Any, like: Any) -> dict[str, torch.Tensor]:
    """The tensors that a dense model has, as a loaded one computes with them."""
    found = {}
    for name in like.state_dict():
        path, _, attribute = name.rpartition(".")
        found[name] = getattr(loaded.get_submodule(path), attribute).detach().clone().cpu()
    return found


def with_weights_of(loaded: Any, like: Any) -> Any:
    """A dense copy of `like` that holds a loaded model's dequantized weights."""
    dense = copy.deepcopy(like)
    dense.load_state_dict(weights_of(loaded, like))
    return dense


def require_same_model(loaded: Any, model: Any) -> None:
    __tracebackhide__ = True
    found, needed = type(loaded).__name__, type(model).__name__
    require(found == needed, f"The model is a {found}, not a {needed}.")
    require_equal(weights_of(loaded, model), model.state_dict(), "The loaded weights")
    low_bit = any(entry.encoding for entry in loadstone.report(loaded).entries)
    what = "The weights are right, so check the config. The logits"
    require_close(logits(loaded), logits(model), HALF if low_bit else EXACT, what)
