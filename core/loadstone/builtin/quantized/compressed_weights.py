"""One weight of a compressed-tensors checkpoint, from its tensors and its scheme."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import loadstone
from loadstone import CheckpointError
from loadstone.builtin.quantized import scales
from loadstone.builtin.quantized.compressed_config import NVFP4, Scheme
from loadstone.builtin.quantized.parts import checked_group_index, packed_weight, unpacked

if TYPE_CHECKING:
    import torch

    from loadstone import Encoding

    #: A weight's tensors, by the suffixes of their names.
    Parts = Mapping[str, torch.Tensor]

SUFFIXES = ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx", "_global_scale")


class Misfit(Exception):
    """A weight's tensors are not those of a scheme. The message completes a sentence about it."""


def make_weight(name: str, label: str, parts: Parts, scheme: Scheme) -> torch.Tensor:
    """The shape, the group index and a symmetric scheme's zero points must have been read."""
    shape = _checked_shape(name, parts, scheme)
    if scheme.kind == "int":
        encoding, stored = _integers(name, label, parts, scheme, shape)
    elif scheme.bits == 4:
        encoding, stored = _fp4(name, parts, scheme, shape)
    else:
        encoding, stored = _fp8(name, label, parts, scheme, shape)
    if (saved := scheme.encoding) is not None:
        encoding = _under_saved_name(encoding, saved, label)
    return packed_weight(label, encoding, shape, stored)


def _under_saved_name(found: Encoding, saved: Encoding, label: str) -> Encoding:
    """Another format's encoding, such as GGUF's q5_0, differs from the library's only in name."""
    grouped = loadstone.GroupedEncoding
    if isinstance(found, loadstone.SymmetricInt):
        kind, zero = loadstone.Scales(found.scale_dtype), 1 << (found.bits - 1)
        found = grouped("", found.bits, found.group_size, kind, zero_point=zero)
    if isinstance(found, grouped) and isinstance(saved, grouped):
        named = dataclasses.replace(found, scheme=saved.scheme)
        if dataclasses.replace(named, group_index=None) == saved:
            return named
    raise CheckpointError(f"{label} is not the {saved.name} that the config records for it.")


def _checked_shape(name: str, parts: Parts, scheme: Scheme) -> list[int]:
    is_packed, is_int = scheme.format.endswith("pack-quantized"), scheme.kind == "int"
    needed = {
        "_packed" if is_packed else "": True,
        "_scale": True,
        "_shape": is_packed and is_int,
        "_zero_point": not scheme.symmetric,
        "_g_idx": scheme.act_order,
        "_global_scale": scheme.format == NVFP4,
    }
    for suffix, is_needed in needed.items():
        if is_needed and suffix not in parts:
            raise Misfit(f"it lacks {name}{suffix}")
    if "_global_scale" in parts and scheme.format != NVFP4:
        raise Misfit(f"{scheme.format} has no place for {name}_global_scale")
    if "_g_idx" in parts and not scheme.act_order and not _is_in_order(parts["_g_idx"], scheme):
        raise Misfit(f"{name}_g_idx reorders columns, and the config has no such actorder")
    # Early releases of the library stored the zeros of a symmetric scheme.
    zeros = parts.get("_zero_point") if scheme.symmetric else None
    if zeros is not None and (zeros.shape != parts["_scale"].shape or zeros.float().any().item()):
        raise Misfit(f"it has {name}_zero_point, and the config says that it is symmetric")
    codes = parts["_packed" if is_packed else ""]
    shape = list(codes.shape)
    if is_packed:
        shape = parts["_shape"].tolist() if is_int else [*shape[:-1], 2 * sum(shape[-1:])]
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise Misfit(f"its shape is {shape}")
    return shape


def _is_in_order(index: torch.Tensor, scheme: Scheme) -> bool:
    """The library fills an index with -1 until calibration sets it."""
    groups = index.flatten().tolist()
    in_order = [at // (scheme.columns or len(groups)) for at in range(len(groups))]
    return groups == in_order or set(groups) == {-1}


def _require(name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    if tensor.dtype != dtype or tensor.shape != tuple(shape):
        raise Misfit(f"{name} is {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(shape)}")


def _spread(name: str, numbers: torch.Tensor, scheme: Scheme, shape: list[int]) -> torch.Tensor:
    """Scales or zero points, with a row for each row of the weight."""
    rows, columns = shape[-2:]
    grid = scales.block_grid(shape, (scheme.rows or rows, scheme.columns or columns))
    if numbers.shape == grid:
        return scales.repeat_rows(numbers, scheme.rows or rows, rows)
    if scheme.rows is None and (column := scales.for_each_row(numbers, shape)) is not None:
        return column
    if scheme.columns is None and numbers.shape == grid[:-1]:
        return numbers.unsqueeze(-1)
    raise Misfit(f"{name} has the shape {list(numbers.shape)}, not {list(grid)}")


def _integers(
    name: str, label: str, parts: Parts, scheme: Scheme, shape: list[int]
) -> tuple[Encoding, Parts]:
    import torch

    *rows, columns = shape
    if scheme.format == "pack-quantized":
        packed = parts["_packed"]
        _require(f"{name}_packed", packed, torch.int32, [*rows, -(-columns * scheme.bits // 32)])
    else:
        _require(name, parts[""], torch.int8, shape)
        packed = _pack(label, parts[""], scheme.bits)
    scale = parts["_scale"]
    if scale.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise Misfit(f"{name}_scale is {scale.dtype}")
    stored = {"packed": packed, "scale": _spread(f"{name}_scale", scale, scheme, shape)}
    if not scheme.symmetric:
        stored["zero_point"] = _zero_points(f"{name}_zero_point", parts, scheme, shape)
    index = None
    if scheme.act_order:
        groups = stored["scale"].shape[-1]
        index = checked_group_index(f"{label}_g_idx", parts["_g_idx"], columns, groups)
    encoding = loadstone.GroupedEncoding.integer(
        scheme.bits, scheme.columns, scale.dtype, symmetric=scheme.symmetric, group_index=index
    )
    return encoding, stored


def _pack(label: str, codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Signed codes that have a byte each, as a stream of offset ones."""
    import torch

    data = codes.view(torch.uint8) + (1 << (bits - 1))
    if bits == 8:
        return data

    def pack(rows: torch.Tensor) -> list[torch.Tensor]:
        if rows.max() >= 1 << bits:
            raise CheckpointError(f"{label} has codes of more than the config's {bits} bits.")
        return [loadstone.pack_bits(rows, bits)]

    return loadstone.decode_blocks(data.unsqueeze(-2), pack, kind=f"int{bits}")[0]


def _zero_points(name: str, parts: Parts, scheme: Scheme, shape: list[int]) -> torch.Tensor:
    import torch

    zeros, (*stack, rows, _) = parts["_zero_point"], shape
    if zeros.dtype == torch.int8:
        return _spread(name, zeros.view(torch.uint8) + (1 << (scheme.bits - 1)), scheme, shape)
    if scheme.rows != 1:
        raise Misfit(f"{name} is {zeros.dtype}, not torch.int8")
    groups = -(-shape[-1] // (scheme.columns or shape[-1]))
    _require(name, zeros, torch.int32, [*stack, -(-rows * scheme.bits // 32), groups])
    return unpacked(zeros.mT, scheme.bits, rows).mT


def _fp8(
    name: str, label: str, parts: Parts, scheme: Scheme, shape: list[int]
) -> tuple[Encoding, Parts]:
    import torch

    _require(name, parts[""], torch.float8_e4m3fn, shape)
    scale = scales.float_scale(parts["_scale"], f"{label}_scale")
    stored = {"packed": parts[""], "scale": _spread(f"{name}_scale", scale, scheme, shape)}
    return loadstone.GroupedEncoding.fp8(scheme.columns, scale.dtype), stored


def _fp4(name: str, parts: Parts, scheme: Scheme, shape: list[int]) -> tuple[Encoding, Parts]:
    import torch

    stored = {"packed": parts["_packed"], "scale": parts["_scale"]}
    grid = scales.block_grid(shape, (1, scheme.columns or 1))
    _require(f"{name}_packed", stored["packed"], torch.uint8, stored["packed"].shape)
    if scheme.format != NVFP4:
        _require(f"{name}_scale", stored["scale"], torch.uint8, grid)
        return loadstone.GroupedEncoding.mxfp4(), stored
    _require(f"{name}_scale", stored["scale"], torch.float8_e4m3fn, grid)
    outer = scales.for_each_row(parts["_global_scale"], shape)
    if outer is None or not outer.is_floating_point():
        raise Misfit(f"{name}_global_scale is not one float for each matrix")
    return loadstone.GroupedEncoding.nvfp4(), {**stored, "outer_scale": outer}
