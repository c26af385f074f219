"""Quantized checkpoints that mlx-lm wrote."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import loadstone
from loadstone import Checkpoint, Step, StepContext
from loadstone.builtin.quantized.declared import FLOATS, Settings, Tensors, forget_config_key
from loadstone.builtin.quantized.parts import packed_weight
from loadstone.builtin.quantized.scales import note_higher_precision

if TYPE_CHECKING:
    import torch

# mlx-lm rewrites the tensors of some families, for example by adding one to their norms, and its
# files do not show that. These it leaves alone, or changes only in ways that are undone here.
_MODEL_TYPES = (
    *("cohere", "cohere2", "deepseek_v2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3_text"),
    *("glm", "glm4", "glm4_moe", "gpt2", "gpt_bigcode", "granite", "helium", "llama", "mistral"),
    *("mixtral", "nemotron", "olmo2", "olmo3", "olmoe", "phi", "phi3", "phimoe", "qwen2"),
    *("qwen2_moe", "qwen3", "qwen3_moe", "seed_oss", "smollm3", "stablelm", "starcoder2"),
)
# The widths that each mode may have, and its default width and group size.
_MODES = {
    "affine": ((2, 3, 4, 5, 6, 8), 4, 64),
    "mxfp4": ((4,), 4, 32),
    "nvfp4": ((4,), 4, 16),
    "mxfp8": ((8,), 8, 32),
}
_CONV1D = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")


def _find_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    import torch

    stated = config.get("quantization")
    if stated is None or all(tensor.dtype != torch.uint32 for tensor in checkpoint.values()):
        return None
    return {key: config.get(key) for key in ("quantization", "model_type", "quantize_activations")}


def _read(stored: Mapping[str, torch.Tensor], context: StepContext) -> Tensors:
    import torch

    tensors = Tensors(stored, context)
    config = Settings(context.quantization_config, f"{tensors.where}: the MLX config")
    model_type, settings = config.get("model_type", str), config.child("quantization")
    if model_type not in _MODEL_TYPES:
        raise config.error(
            "model_type",
            "mlx-lm rewrites the tensors of some families, so only these are read: "
            f"{', '.join(_MODEL_TYPES)}. Load the original checkpoint with quantize= instead.",
        )
    if config.values.get("quantize_activations"):
        note_higher_precision(context)
    packed = [m for m in tensors.stems(".weight") if tensors[f"{m}.weight"].dtype == torch.uint32]
    for module in dict.fromkeys([*packed, *tensors.stems(".scales")]):
        if (override := settings.values.get(module, True)) is False:
            raise tensors.error(f"{module} is quantized, but the config says that it is dense.")
        # What an override leaves out has its mode's default, not the value for the whole model.
        own = settings if override is True else settings.child(module)
        tensors.add(f"{module}.weight", _take_weight(tensors, module, own))
    _join_experts(tensors)
    return _restore_gpt2(tensors, context) if model_type == "gpt2" else tensors


def _take_weight(tensors: Tensors, module: str, settings: Settings) -> torch.Tensor:
    import torch

    mode = settings.one_of("mode", _MODES, "affine")
    widths, bits, size = _MODES[mode]
    bits = settings.one_of("bits", widths, bits)
    if mode == "affine":
        size = settings.positive("group_size", size)
    else:
        settings.one_of("group_size", [size], size)
    if f"{module}.global_scale" in tensors:
        raise tensors.error(f"{module}.global_scale, a scale for each expert, cannot be read.")

    words = tensors.take(name := f"{module}.weight", ["uint32"])
    if words.ndim < 2 or words.shape[-1] * 32 % (bits * size):
        raise tensors.error(
            f"{name} has the shape {list(words.shape)}, which is not rows of whole groups with "
            f"bits={bits} and group_size={size}, as the config has them."
        )
    rows, columns = words.shape[:-1], words.shape[-1] * 32 // bits
    grid = (*rows, columns // size)
    scales = tensors.take(f"{module}.scales", FLOATS if mode == "affine" else ["uint8"], grid)
    parts = {"packed": words.view(torch.int32), "scale": scales}
    if mode == "affine":
        parts["minimum"] = biases = tensors.take(f"{module}.biases", FLOATS, grid)
        kind, minimums = loadstone.Scales(scales.dtype), loadstone.Scales(biases.dtype)
        encoding = loadstone.GroupedEncoding(f"affine{bits}", bits, size, kind, minimums=minimums)
    elif f"{module}.biases" in tensors:
        raise tensors.error(f"{module}.biases has no place in the mode {mode!r}.")
    elif mode == "mxfp4":
        encoding = loadstone.GroupedEncoding.mxfp4()
    elif mode == "nvfp4":
        encoding = loadstone.GroupedEncoding.nvfp4()
        parts["outer_scale"] = torch.ones(*rows, 1, dtype=torch.float32, device="cpu")
    else:
        kind = loadstone.Scales(torch.float8_e8m0fnu)
        encoding = loadstone.GroupedEncoding(mode, bits, size, kind, codebook=torch.float8_e4m3fn)
    return packed_weight(f"{tensors.where}: {name}", encoding, (*rows, columns), parts)


def _join_experts(tensors: Tensors) -> None:
    """mlx-lm stacks experts as transformers does, but keeps their gate and up projections apart."""
    import torch

    names = [f".switch_mlp.{kind}_proj.weight" for kind in ("gate", "up", "down")]
    for block in tensors.stems(*names):
        gate = tensors.take(block + names[0], shape=(None, None, None))
        up = tensors.take(block + names[1], shape=gate.shape)
        tensors.add(f"{block}.experts.gate_up_proj", torch.cat([gate, up], 1))
        tensors.add(f"{block}.experts.down_proj", tensors.take(block + names[2]))


def _restore_gpt2(tensors: Tensors, context: StepContext) -> Tensors:
    """mlx-lm adds a prefix, and transposes every Conv1D, whether or not it quantizes it."""
    restored = {
        name.removeprefix("model."): tensor.mT if _CONV1D.fullmatch(name) else tensor
        for name, tensor in tensors.items()
    }
    return Tensors(restored, context)


def _forget_quantization(
    tensors: Mapping[str, torch.Tensor], context: StepContext
) -> Mapping[str, torch.Tensor]:
    forget_config_key(context, "quantization")
    return tensors


STEPS = [
    Step("read-mlx", _read, stage="decode", decodes="mlx", find_config=_find_config),
    Step("forget-mlx-config", _forget_quantization, stage="final", decodes="mlx"),
]
