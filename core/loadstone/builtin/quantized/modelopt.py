"""FP8 and NVFP4 checkpoints from NVIDIA's Model Optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import loadstone
from loadstone import Checkpoint, CheckpointError, Step, StepContext
from loadstone.builtin.quantized import scales
from loadstone.builtin.quantized.fp8 import fp8_weight
from loadstone.builtin.quantized.parts import packed_weight

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]
    #: The config of a whole model or of one module, with its ``quant_algo`` and ``group_size``.
    Scheme = Mapping[str, Any]

_CONFIG_FILE = "hf_quant_config.json"
_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")
_WEIGHT_ONLY = ("W4A16_NVFP4", "FP8_PB_WO")
_NVFP4_GROUP_SIZE, _MX_GROUP_SIZE, _BLOCK_SIZE = 16, 32, 128


def _find_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Scheme | None:
    """Older releases name no ``quant_method``, or write only a file of their own."""
    stated = config.get("quantization_config")
    if isinstance(stated, dict) and "quant_algo" in stated:
        return stated
    return checkpoint.folder.json(_CONFIG_FILE) if checkpoint.folder else None


def _parse_schemes(config: Scheme, where: str) -> dict[str, Scheme]:
    """The scheme of each module and of those within it. The empty name stands for the model."""
    schemes: object = {"": config} if config.get("quant_algo") is not None else {}
    if config.get("quant_algo") == "MIXED_PRECISION":
        schemes = config.get("quantized_layers")
    if not isinstance(schemes, dict) or not all(isinstance(s, dict) for s in schemes.values()):
        raise CheckpointError(f"The quantized_layers of {where} must give each module's scheme.")
    for scheme in schemes.values():
        algorithm, size = scheme.get("quant_algo"), scheme.get("group_size")
        if algorithm not in (*_FP8, *_NVFP4):
            raise CheckpointError(
                f"{where} is a ModelOpt checkpoint with the quant_algo {algorithm!r}. Loadstone "
                f"reads {', '.join((*_FP8, *_NVFP4))}: load the original model with quantize=."
            )
        is_count = size is None or (type(size) is int and size > 0)
        if not is_count or (algorithm in _NVFP4 and size not in (None, _NVFP4_GROUP_SIZE)):
            raise CheckpointError(f"{where} has {algorithm} with the group_size {size!r}.")
    return schemes


def _scheme_of(name: str, schemes: Mapping[str, Scheme]) -> Scheme | None:
    while name and name not in schemes:
        name = name.rpartition(".")[0]
    return schemes.get(name)


def _refuse_excluded(weights: list[str], config: Scheme, where: str) -> None:
    key = "exclude_modules" if "exclude_modules" in config else "ignore"
    globs = config.get(key) or []
    if not isinstance(globs, list) or not all(isinstance(each, str) for each in globs):
        raise CheckpointError(f"The {key} of {where} must be a list of module names.")
    plain = {each for each in globs if "*" not in each}
    wild = set(globs) - plain
    for name in weights:
        module = name.rpartition(".")[0]
        if module in plain or any(fnmatchcase(module, each) for each in wild):
            raise CheckpointError(f"{where}: {name} is quantized, but the config has it in {key}.")


def _unpack(tensors: Tensors, context: StepContext) -> Tensors:
    import torch

    where, config = context.checkpoint.name, context.quantization_config
    if isinstance(nested := config.get("quantization"), dict):
        config = nested
    schemes, result, weights = _parse_schemes(config, where), dict(tensors), []
    for name, codes in tensors.items():
        if name.endswith(".pre_quant_scale"):
            raise CheckpointError(f"{where} has {name}, and Loadstone does not rescale inputs.")
        # A stack of experts is a parameter of its own name, and is [experts, inputs, outputs].
        is_stack = codes.ndim == 3 and not name.endswith(".weight")
        scale = f"{name}_weight_scale" if is_stack else f"{name}_scale"
        is_codes = scales.is_fp8(codes) or codes.dtype == torch.uint8
        is_weight = name.endswith(".weight") or (is_stack and not name.endswith("_scale"))
        if not is_weight or not (is_codes or scale in tensors):
            continue
        if (scheme := _scheme_of(name, schemes)) is None:
            raise CheckpointError(f"{where}: {name} is quantized, and has no quant_algo.")
        is_fp4 = scheme["quant_algo"] in _NVFP4
        for part in (scale, f"{scale}_2")[: 1 + is_fp4]:
            if part not in tensors:
                raise CheckpointError(f"{where} lacks {part}, a part of a low-bit weight.")
        if codes.ndim < 2 or not is_codes or is_fp4 == scales.is_fp8(codes):
            raise CheckpointError(
                f"{where}: {name} is {codes.dtype} {list(codes.shape)}, which is not the "
                f"{scheme['quant_algo']} of the config."
            )
        rows, numbers = codes.mT if is_stack else codes, result.pop(scale)
        if is_fp4:
            weight = _nvfp4(where, name, rows, scale, numbers, result.pop(f"{scale}_2"))
        else:
            weight = _fp8(where, name, rows, scale, numbers, scheme)
        result[name] = weight.mT if is_stack else weight
        weights.append(name)
    _refuse_excluded(weights, config, where)

    activations = any(each["quant_algo"] not in _WEIGHT_ONLY for each in schemes.values())
    cache = bool(config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme"))
    if cache:  # An affine cache subtracts these from its keys and values, and adds them back.
        offsets = (".k_proj.k_bias", ".v_proj.v_bias")
        result = {name: tensor for name, tensor in result.items() if not name.endswith(offsets)}
    return scales.without_activation_scales(
        result, weights, context, activations=activations, cache=cache
    )


def _fp8(
    where: str,
    name: str,
    codes: torch.Tensor,
    scale_name: str,
    scale: torch.Tensor,
    scheme: Scheme,
) -> torch.Tensor:
    algorithm, size = scheme["quant_algo"], scheme.get("group_size") or _BLOCK_SIZE
    block = (1, _MX_GROUP_SIZE) if algorithm == "MXFP8" else (size, size)
    spread: torch.Tensor | None = None
    if algorithm == "FP8":
        spread = scales.for_each_row(scale, codes.shape)
    elif algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
        spread = scale.unsqueeze(-1) if scale.shape == codes.shape[:-1] else None
    elif codes.ndim == 2:  # Blocks have the scales [rows, 1, columns, 1].
        grid = scale.squeeze((1, 3)) if scale.ndim == 4 else scale
        spread = grid if grid.shape == scales.block_grid(codes.shape, block) else None
    if spread is None:
        raise CheckpointError(
            f"{where}: {scale_name} has the shape {list(scale.shape)}, which {algorithm} does not "
            f"give a weight of the shape {list(codes.shape)}."
        )
    return fp8_weight(where, name, codes, scale_name, spread, block)


def _nvfp4(
    where: str,
    name: str,
    codes: torch.Tensor,
    scale_name: str,
    scale: torch.Tensor,
    second_scale: torch.Tensor,
) -> torch.Tensor:
    import torch

    shape = *codes.shape[:-1], 2 * codes.shape[-1]
    outer = scales.for_each_row(second_scale, shape)
    if outer is None or not outer.is_floating_point():
        raise CheckpointError(f"{where}: {scale_name}_2 is not one float for each matrix.")
    if scale.dtype != torch.float8_e4m3fn or scale.ndim != codes.ndim:
        raise CheckpointError(
            f"{where}: {scale_name} is {scale.dtype} {list(scale.shape)}, and NVFP4 has an FP8 "
            f"scale for every {_NVFP4_GROUP_SIZE} inputs."
        )
    is_stack = not name.endswith(".weight")
    stored = {"packed": codes, "scale": scale.mT if is_stack else scale, "outer_scale": outer}
    encoding = loadstone.GroupedEncoding.nvfp4(divides=False)
    return packed_weight(f"{where}: {name}", encoding, shape, stored)


STEPS = [
    Step("unpack-modelopt", _unpack, stage="decode", decodes="modelopt", find_config=_find_config)
]
