"""FP8 checkpoints, with a scale for each block, row, column or tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import loadstone
from loadstone import CheckpointError, Step, StepContext
from loadstone.builtin.quantized.parts import packed_weight
from loadstone.builtin.quantized.scales import (
    block_grid,
    float_scale,
    is_fp8,
    repeat_rows,
    without_activation_scales,
)

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]

_DEFAULT_BLOCK = (128, 128)

# These replace `weight` in a name. Models have parameters called `scale` too, so these count
# only beside a quantized weight.
_MODULE_SCALES = ("scale", "qscale_weight")


def _unpack(tensors: Tensors, context: StepContext) -> Tensors:
    where, block = context.checkpoint.name, _parse_block_size(context)
    scales = {name: found for name in tensors if (found := _find_scales(name, tensors))}
    consumed = {scale for found in scales.values() for scale in found}
    decoded = {name: tensor for name, tensor in tensors.items() if name not in consumed}
    for name, weight in decoded.items():
        found = scales.get(name, [])
        if not found and not is_fp8(weight):
            continue
        if not found:
            raise CheckpointError(
                f"{where}: {name} is FP8, but has no scale such as {name}_scale_inv. "
                "The checkpoint is incomplete: download or export it again."
            )
        if len(found) > 1:
            raise CheckpointError(f"{where}: {name} has the scales {found}. Keep only one.")
        if not is_fp8(weight):
            raise CheckpointError(
                f"{where}: {name} has the scale {found[0]}, but is {weight.dtype} rather than FP8. "
                "If it is already dequantized, remove the scale. Packed FP4 cannot be read."
            )
        decoded[name] = fp8_weight(where, name, weight, found[0], tensors[found[0]], block)
    cache = bool(context.quantization_config.get("kv_cache_scheme"))
    return without_activation_scales(decoded, scales, context, activations=True, cache=cache)


def _unpack_fbgemm(tensors: Tensors, context: StepContext) -> Tensors:
    """Its stacks are ``[experts, inputs, outputs]``, with a scale for each output in any shape."""
    stacks = [name for name, tensor in tensors.items() if tensor.ndim == 3 and is_fp8(tensor)]
    scales = {name: tensors[name] for stack in stacks if (name := f"{stack}_scale") in tensors}
    by_column = {name: t.mT for name, t in scales.items() if t.ndim == 3 and t.shape[2] == 1}
    return _unpack({**tensors, **by_column}, context)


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


def _find_scales(name: str, tensors: Tensors) -> list[str]:
    quantized, is_weight = tensors[name].dtype.itemsize == 1, name.endswith("weight")
    # Despite its name, `scale_inv` multiplies like the rest.
    names = [f"{name}_scale_inv"]
    if quantized or is_weight:
        names.append(f"{name}_scale")
    if quantized and is_weight:
        names += [name.removesuffix("weight") + suffix for suffix in _MODULE_SCALES]
    return [each for each in names if each in tensors]


def fp8_weight(
    where: str,
    name: str,
    weight: torch.Tensor,
    scale_name: str,
    scale: torch.Tensor,
    block: tuple[int, int],
) -> torch.Tensor:
    """The shape of `scale` says what it applies to. The weight stays packed if an encoding fits."""
    scale, label = float_scale(scale, f"{where}: {scale_name}"), f"{where}: {name}"
    if weight.ndim > 1 and scale.shape == block_grid(weight.shape, block):
        return _grouped(label, weight, repeat_rows(scale, block[0], weight.shape[-2]), block[1])
    spread = scale
    if scale.numel() == 1 or scale.ndim == 1:  # One in all, for each row, or for each expert.
        spread = scale.reshape(-1, *[1] * (weight.ndim - 1))
    if spread.ndim != weight.ndim or any(
        size not in (1, full) for size, full in zip(spread.shape, weight.shape, strict=True)
    ):
        raise CheckpointError(
            f"{where}: {scale_name} has shape {list(scale.shape)}, but {name} of shape "
            f"{list(weight.shape)} needs one scale in all, one for each row, or "
            f"{list(block_grid(weight.shape, block))} for blocks of {list(block)}. "
            "Check the block size in the checkpoint's config."
        )
    if weight.ndim > 1 and spread.shape[-1] == 1:
        return _grouped(label, weight, spread.expand(*weight.shape[:-1], 1), None)
    if weight.ndim > 1 and spread.shape[-2] == 1:
        return _grouped(label, weight.mT, spread.mT.expand(*weight.mT.shape[:-1], 1), None).mT
    return weight.float() * spread.float()


def _grouped(
    label: str, weight: torch.Tensor, scale: torch.Tensor, group_size: int | None
) -> torch.Tensor:
    """`scale` has a row for each row of the weight."""
    import torch

    if weight.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        encoding = loadstone.GroupedEncoding.fp8(group_size, scale.dtype, weight.dtype)
        return packed_weight(label, encoding, weight.shape, {"packed": weight, "scale": scale})
    # No encoding has AMD's variants of FP8.
    columns = weight.shape[-1]
    return weight.float() * repeat_rows(scale.mT, group_size or columns, columns).mT.float()


STEPS = [
    Step("unpack-fp8", _unpack, stage="decode", decodes="fp8"),
    Step("unpack-fbgemm-fp8", _unpack_fbgemm, stage="decode", decodes="fbgemm_fp8"),
]
