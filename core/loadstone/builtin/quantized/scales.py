"""Scales that several rows share, and the scales of activations, which no weight needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from loadstone import CheckpointError, StepContext

if TYPE_CHECKING:
    import torch

_ACTIVATION_PARTS = (
    *(f"{at}_{p}" for at in ("input", "output") for p in ("scale", "zero_point", "global_scale")),
    "activation_scale",
    "qscale_act",
    "input_scale_ub",
)
_CACHE_PARTS = (
    *(f"{at}_{part}" for at in "qkv" for part in ("scale", "zero_point", "global_scale")),
    "kv_scale",
    "prob_scale",
)


def is_fp8(tensor: torch.Tensor) -> bool:
    return str(tensor.dtype).startswith(("torch.float8_e4m3", "torch.float8_e5m2"))


def float_scale(scale: torch.Tensor, label: str) -> torch.Tensor:
    """A scale in the narrowest dtype of an encoding's that holds it."""
    import torch

    if scale.dtype == torch.uint8:  # E8M0 exponents, from a writer that lacks that dtype.
        scale = scale.view(torch.float8_e8m0fnu)
    if not scale.dtype.is_floating_point:
        raise CheckpointError(f"{label} is {scale.dtype}. A scale is a float or an E8M0 byte.")
    return scale.to({1: torch.bfloat16, 8: torch.float32}.get(scale.itemsize, scale.dtype))


def block_grid(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """The shape of a weight's block scales. Blocks at the far edges may be partly filled."""
    if len(shape) < 2:
        return ()
    *stack, rows, columns = shape
    return (*stack, -(-rows // block[0]), -(-columns // block[1]))


def repeat_rows(scale: torch.Tensor, times: int, rows: int) -> torch.Tensor:
    """``repeat_interleave`` cut to `rows`, as views, so that a region reads only its scales."""
    if (times := min(times, rows)) <= 1:
        return scale
    spread = scale.unsqueeze(-2).expand(*scale.shape[:-1], times, scale.shape[-1]).flatten(-3, -2)
    return spread if spread.shape[-2] == rows else spread.narrow(-2, 0, rows)


def for_each_row(scale: torch.Tensor, shape: Sequence[int]) -> torch.Tensor | None:
    """One number for a weight, or for each matrix of a stack, as a column. Otherwise None."""
    *stack, rows, _ = shape
    if scale.numel() == 1:
        return scale.reshape(()).expand(*stack, rows, 1)
    if scale.shape not in ((*stack,), (*stack, 1), (*stack, 1, 1)):
        return None
    return scale.reshape(*stack, 1, 1).expand(*stack, rows, 1)


def note_higher_precision(context: StepContext, what: str = "activations") -> None:
    context.notes.append(
        f"The checkpoint also quantizes {what}, which this model keeps in its own, higher "
        "precision. Only the weights are low-bit."
    )


def without_activation_scales(
    tensors: Mapping[str, torch.Tensor],
    weights: Iterable[str],
    context: StepContext,
    *,
    activations: bool,
    cache: bool,
) -> dict[str, torch.Tensor]:
    """Drop what only a low-bit matmul or cache needs, and say in the plan that neither is used.

    Models have parameters of such names too. So an activation's scale counts only beside one of
    `weights`, and the cache's only if the config quantizes the cache.
    """
    stems = (n.removesuffix("weight") if n.endswith("weight") else f"{n}_" for n in weights)
    dropped = {stem + part for stem in stems for part in _ACTIVATION_PARTS} & tensors.keys()
    found = ["activations"] * (activations or bool(dropped)) + ["the key-value cache"] * cache
    if found:
        note_higher_precision(context, " and ".join(found))
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name not in dropped and not (cache and name.rpartition(".")[2] in _CACHE_PARTS)
    }
