"""Low-bit checkpoints in compressed-tensors' ``pack-quantized`` form, which Loadstone saves too."""

from __future__ import annotations

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import loadstone
from loadstone import CheckpointError, Step, StepContext

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]

_FORMAT_VERSION = 1
_SUFFIXES = ("_packed", "_scale", "_shape")
_MAX_WORKERS = 16
_NO_SCHEME = "no scheme for its weights in config_groups"


@dataclass(frozen=True)
class _Scheme:
    bits: int
    group_size: int | None


def _unsupported(where: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is a compressed-tensors checkpoint with {what}. Only symmetric int4 and int8 "
        "weights in the pack-quantized format can be read: load the original with quantize=."
    )


def _parse_schemes(config: Mapping[str, Any], where: str) -> dict[_Scheme, list[Any]]:
    """Each scheme in the config, with its targets."""
    if config.get("format") != "pack-quantized":
        raise _unsupported(where, f"the format {config.get('format')!r}")
    for key in ("kv_cache_scheme", "transform_config"):
        if config.get(key):
            raise _unsupported(where, f"a {key}")
    sparsity = config.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise _unsupported(where, "sparse compression")
    groups = config.get("config_groups")
    if not isinstance(groups, dict) or not groups:
        raise _unsupported(where, _NO_SCHEME)
    schemes: dict[_Scheme, list[Any]] = {}
    for group in groups.values():
        if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
            raise _unsupported(where, _NO_SCHEME)
        if group.get("input_activations") or group.get("output_activations"):
            raise _unsupported(where, "quantized activations")
        if weights.get("symmetric", True) is not True:
            raise _unsupported(where, "asymmetric weights")
        if weights.get("actorder") in ("group", "dynamic", True):
            raise _unsupported(where, "columns reordered by activation")
        bits, size = weights.get("num_bits", 8), weights.get("group_size")
        if weights.get("type", "int") != "int" or type(bits) is not int or bits not in (4, 8):
            raise _unsupported(where, f"{weights.get('type', 'int')}{bits} weights")
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        strategy = weights.get("strategy") or implied
        if strategy != "channel" and (strategy != "group" or type(size) is not int or size < 1):
            raise _unsupported(where, f"scales by {strategy} and the group size {size!r}")
        targets = group.get("targets")
        scheme = _Scheme(bits, size if strategy == "group" else None)
        schemes.setdefault(scheme, []).extend(targets if isinstance(targets, list) else [])
    return schemes


def _parse_transposed(config: Mapping[str, Any], where: str) -> list[Any]:
    """The weights that Loadstone transposed, to store one row for each output."""
    match config.get("loadstone"):
        case None:
            return []
        case {"format_version": int(version)} if version > _FORMAT_VERSION:
            raise CheckpointError(
                f"{where} was saved in version {version} of Loadstone's format, and this release "
                f"reads up to version {_FORMAT_VERSION}. Upgrade Loadstone."
            )
        case {"format_version": 1, "transposed": list(names)}:
            return names
    raise CheckpointError(f"The quantization_config of {where} has a damaged 'loadstone' entry.")


def _unpack(tensors: Tensors, context: StepContext) -> Tensors:
    where, config = context.checkpoint.name, context.quantization_config
    transposed, schemes = _parse_transposed(config, where), _parse_schemes(config, where)
    weights = [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]
    weights += [
        name.removesuffix("_shape")
        for name in tensors
        if name.endswith("_shape") and f"{name.removesuffix('_shape')}_scale" in tensors
    ]
    weights = list(dict.fromkeys(weights))
    for name in weights:
        _check_parts(name, tensors, where)
    for name in transposed:
        # If a wrong name were ignored, a square weight would load transposed with no error.
        if name not in weights:
            raise CheckpointError(f"{where} lacks {name}, which its config lists as transposed.")
    # Each true shape is a tiny tensor of its own, and on the Hub a request of its own.
    with ThreadPoolExecutor(_MAX_WORKERS) as pool:
        shapes = list(pool.map(lambda name: tensors[f"{name}_shape"].tolist(), weights))

    result = dict(tensors)
    for name, shape in zip(weights, shapes, strict=True):
        packed, scale, _ = (result.pop(name + suffix) for suffix in _SUFFIXES)
        weight = _make_weight(name, shape, packed, _restore_dtype(scale, config), schemes, where)
        result[name] = weight.mT if name in transposed else weight
    return result


def _restore_dtype(scale: torch.Tensor, config: Mapping[str, Any]) -> torch.Tensor:
    """The scales as the model had them, if Loadstone widened them for the sake of transformers."""
    match config.get("loadstone"):
        case {"scale_dtype": "bfloat16"}:
            return scale.bfloat16()
        case {"scale_dtype": "float16"}:
            return scale.half()
    return scale


def _check_parts(name: str, tensors: Tensors, where: str) -> None:
    for suffix in _SUFFIXES:
        if name + suffix not in tensors:
            raise CheckpointError(f"{where} lacks {name}{suffix}, a part of a low-bit weight.")
    if name in tensors:
        raise CheckpointError(f"{where} has both {name} and {name}_packed. Keep only one.")
    for suffix in ("_g_idx", "_zero_point", "_global_scale"):
        if name + suffix in tensors:
            raise _unsupported(where, name + suffix)
    shape = tensors[f"{name}_shape"]
    if shape.shape not in ((2,), (3,)) or shape.is_floating_point() or shape.is_complex():
        raise CheckpointError(f"{where}: {name}_shape is not the shape of a weight.")


def _make_weight(
    name: str,
    shape: list[int],
    packed: torch.Tensor,
    scale: torch.Tensor,
    schemes: Mapping[_Scheme, list[Any]],
    where: str,
) -> torch.Tensor:
    import torch

    *rows, columns = shape
    matches = [
        scheme
        for scheme in schemes
        if min(shape) > 0
        and packed.shape == (*rows, math.ceil(columns * scheme.bits / 32))
        and scale.shape == (*rows, math.ceil(columns / (scheme.group_size or columns)))
    ]
    if len(matches) > 1:
        module = name.removesuffix(".weight")
        matches = [scheme for scheme in matches if module in schemes[scheme]] or matches
    floats = (torch.bfloat16, torch.float16, torch.float32)
    if not matches or packed.dtype != torch.int32 or scale.dtype not in floats:
        raise CheckpointError(
            f"{where}: {name} of shape {shape} is stored as {packed.dtype} {list(packed.shape)} "
            f"with {scale.dtype} scales {list(scale.shape)}, which fits no scheme in the config."
        )
    if len({(each.bits, min(each.group_size or columns, columns)) for each in matches}) > 1:
        raise CheckpointError(f"{where}: {name} fits several schemes. Name it in one's targets.")
    encoding = loadstone.SymmetricInt(matches[0].bits, matches[0].group_size, scale.dtype)
    packing = encoding.canonical(rows[-1], columns)
    stored = packing.imported({"packed": packed, "scale": scale})
    return loadstone.LazyTensor.from_canonical(encoding, stored, shape, torch.float32)


STEPS = [Step("unpack-low-bit", _unpack, stage="decode", decodes="compressed-tensors")]
