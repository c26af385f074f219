"""FP8 checkpoints, whose weights are multiplied by their scales as they are read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from loadstone import CheckpointError, Step, StepContext

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]

_DEFAULT_BLOCK = (128, 128)
_E8M0_BIAS = 127

# These replace `weight` in a name. Models have parameters called `scale` too, so these count
# only beside a quantized weight.
_MODULE_SCALES = ("scale", "qscale_weight")
# Only a kernel that multiplies in FP8 needs these.
_ACTIVATION_SCALES = ("input_scale", "activation_scale", "qscale_act")


def _dequantize(tensors: Tensors, context: StepContext) -> Tensors:
    where, block = context.checkpoint.name, _parse_block_size(context)
    scales = {name: found for name in tensors if (found := _find_scales(name, tensors))}
    consumed = {scale for found in scales.values() for scale in found}
    for name in scales:
        stem = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
        consumed.update(stem + suffix for suffix in _ACTIVATION_SCALES)

    decoded = {name: tensor for name, tensor in tensors.items() if name not in consumed}
    for name, weight in decoded.items():
        found = scales.get(name, [])
        if not found and not _is_fp8(weight):
            continue
        if not found:
            raise CheckpointError(
                f"{where}: {name} is FP8, but has no scale such as {name}_scale_inv. "
                "The checkpoint is incomplete: download or export it again."
            )
        if len(found) > 1:
            raise CheckpointError(f"{where}: {name} has the scales {found}. Keep only one.")
        if not _is_fp8(weight):
            raise CheckpointError(
                f"{where}: {name} has the scale {found[0]}, but is {weight.dtype} rather than FP8. "
                "If it is already dequantized, remove the scale. Packed FP4 cannot be read."
            )
        scale = _decode_scale(tensors[found[0]], f"{where}: {found[0]}")
        product = _apply_scale(weight, scale, block)
        if product is None:
            raise CheckpointError(
                f"{where}: {found[0]} has shape {list(scale.shape)}, but {name} of shape "
                f"{list(weight.shape)} needs one scale in all, one for each row, or "
                f"{list(_block_grid(weight, block))} for blocks of {list(block)}. "
                "Check weight_block_size in the checkpoint's config.json."
            )
        decoded[name] = product
    return decoded


def _parse_block_size(context: StepContext) -> tuple[int, int]:
    block = context.quantization_config.get("weight_block_size")
    if block is None:
        return _DEFAULT_BLOCK
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not is_pair or not all(type(size) is int and size > 0 for size in block):
        raise CheckpointError(
            f"The weight_block_size of {context.checkpoint.name} is {block!r}. "
            "It must be two positive integers, such as [128, 128]."
        )
    return block[0], block[1]


def _is_fp8(tensor: torch.Tensor) -> bool:
    return str(tensor.dtype).startswith(("torch.float8_e4m3", "torch.float8_e5m2"))


def _find_scales(name: str, tensors: Tensors) -> list[str]:
    quantized, is_weight = tensors[name].dtype.itemsize == 1, name.endswith("weight")
    # Despite its name, `scale_inv` multiplies like the rest.
    names = [f"{name}_scale_inv"]
    if quantized or is_weight:
        names.append(f"{name}_scale")
    if quantized and is_weight:
        names += [name.removesuffix("weight") + suffix for suffix in _MODULE_SCALES]
    return [each for each in names if each in tensors]


def _decode_scale(scale: torch.Tensor, label: str) -> torch.Tensor:
    import torch

    if scale.dtype == torch.uint8:  # E8M0 exponents, from a writer that lacks that dtype.
        return (scale.float() - _E8M0_BIAS).exp2()
    if not scale.dtype.is_floating_point:
        raise CheckpointError(f"{label} is {scale.dtype}. A scale is a float or an E8M0 byte.")
    return scale.float()


def _block_grid(weight: torch.Tensor, block: tuple[int, int]) -> tuple[int, ...]:
    """The shape of a weight's block scales. Blocks at the far edges may be partly filled."""
    if weight.ndim < 2:
        return ()
    *stack, rows, columns = weight.shape
    return (*stack, -(-rows // block[0]), -(-columns // block[1]))


def _apply_scale(
    weight: torch.Tensor, scale: torch.Tensor, block: tuple[int, int]
) -> torch.Tensor | None:
    """The weight in float32, or None if the scale's shape does not say what it applies to."""
    if scale.numel() == 1:
        return weight.float() * scale.reshape(())
    if scale.shape == _block_grid(weight, block):
        rows, columns = weight.shape[-2:]
        scale = _repeat_interleave(scale, -2, block[0], rows)
        if columns % block[1]:
            return weight.float() * _repeat_interleave(scale, -1, block[1], columns)
        # Broadcasting along each block's columns saves writing a scale for every element.
        grouped = weight.float().reshape(*scale.shape, block[1])
        return (grouped * scale.unsqueeze(-1)).flatten(-2)
    if scale.ndim == 1:  # One for each row, or for each expert of a stack.
        scale = scale.reshape(-1, *[1] * (weight.ndim - 1))
    if scale.ndim == weight.ndim and all(
        size in (1, full) for size, full in zip(scale.shape, weight.shape, strict=True)
    ):
        return weight.float() * scale
    return None


def _repeat_interleave(scale: torch.Tensor, dim: int, times: int, length: int) -> torch.Tensor:
    """``repeat_interleave`` cut to `length`, as views, so that a region reads only its scales."""
    dim, times = dim % scale.ndim, min(times, length)
    spread = scale.unsqueeze(dim + 1).expand(
        *scale.shape[: dim + 1], times, *scale.shape[dim + 1 :]
    )
    flat = spread.flatten(dim, dim + 1)
    return flat if flat.shape[dim] == length else flat.narrow(dim, 0, length)


STEPS = [Step("dequantize-fp8", _dequantize, stage="decode", decodes="fp8")]
