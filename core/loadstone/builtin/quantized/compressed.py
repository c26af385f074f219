"""Checkpoints in the formats of compressed-tensors, which include the folders of Loadstone."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any

from loadstone import Checkpoint, CheckpointError, Step, StepContext
from loadstone.builtin.quantized import scales
from loadstone.builtin.quantized.canonical import take_canonical
from loadstone.builtin.quantized.compressed_config import CANONICAL, Config, Scheme
from loadstone.builtin.quantized.compressed_weights import SUFFIXES, Misfit, make_weight
from loadstone.builtin.quantized.declared import forget_config_key
from loadstone.builtin.quantized.parts import read_small
from loadstone.builtin.quantized.replaced_layers import stack_experts

if TYPE_CHECKING:
    import torch

    from loadstone import Encoding

    Tensors = Mapping[str, torch.Tensor]

# Early releases wrote their config under this key, and vLLM still looks there.
_OLD_KEY = "compression_config"


def _find_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    stated = config.get(_OLD_KEY)
    is_quantized = any(name.endswith(".weight_scale") for name in checkpoint)
    return stated if isinstance(stated, dict) and is_quantized else None


def _unpack(tensors: Tensors, context: StepContext) -> Tensors:
    where = context.checkpoint.name
    config = Config(context.quantization_config, where)
    canonical = _find_canonical(tensors, config, where)
    others = (name for name in _find_weights(tensors, config) if not _is_part(name, canonical))
    names = list(dict.fromkeys([*canonical, *others]))
    for name in config.record.transposed:
        # If a wrong name were ignored, a square weight would load transposed with no error.
        if name not in names:
            raise CheckpointError(f"{where} lacks {name}, which its config lists as transposed.")
    for name in names:
        _check_parts(name, tensors, where)
    described = (name + suffix for name in names for suffix in ("_shape", "_g_idx"))
    result = {**tensors, **read_small({n: tensors[n] for n in described if n in tensors})}

    for name in names:
        if name in canonical:
            weight = take_canonical(name, where, result, canonical[name])
        else:
            parts = {end: result.pop(name + end) for end in SUFFIXES if name + end in result}
            weight = _fit_a_scheme(name, where, parts, config)
        result[name] = weight.mT if name in config.record.transposed else weight
    if config.activations:  # A group may quantize the inputs of a module, and not its weight.
        names += [name for name in result if name.endswith(".weight")]
    return scales.without_activation_scales(
        result, names, context, activations=config.activations, cache=config.cache
    )


def _find_canonical(tensors: Tensors, config: Config, where: str) -> dict[str, Encoding]:
    found = {}
    for target, scheme in sorted(config.named.items()):
        if scheme.format == CANONICAL and scheme.encoding is not None:
            name = target if f"{target}_shape" in tensors else f"{target}.weight"
            if f"{name}_shape" not in tensors:
                raise CheckpointError(f"{where} lacks {name}_shape, a part of a low-bit weight.")
            found[name] = scheme.encoding
    return found


def _is_part(name: str, weights: Container[str]) -> bool:
    """A plugin's encoding may give its tensors any suffix."""
    return any(name[:at] in weights for at, letter in enumerate(name) if letter == "_")


def _find_weights(tensors: Tensors, config: Config) -> list[str]:
    """Any part gives a weight away, so that an error can name the parts that it lacks."""
    import torch

    found = []
    for name, tensor in tensors.items():
        stem, _, suffix = name.rpartition("_")
        is_codes = scales.is_fp8(tensor) or tensor.dtype == torch.int8
        is_shape = suffix == "shape" and f"{stem}_scale" in tensors
        if suffix == "packed" or is_shape or name.endswith(".weight_scale"):
            found.append(stem)
        elif is_codes and (name.endswith(".weight") or f"{name}_scale" in tensors):
            found.append(name)
    if config.is_ours:  # It lists every dense matrix, whatever its dtype and its neighbours.
        return [n for n in found if n not in tensors or not config.ignores(_module_of(n))]
    return found


def _module_of(name: str) -> str:
    return name.removesuffix(".weight")


def _check_parts(name: str, tensors: Tensors, where: str) -> None:
    if name in tensors and f"{name}_packed" in tensors:
        raise CheckpointError(f"{where} has both {name} and {name}_packed. Keep only one.")
    shape, index = tensors.get(f"{name}_shape"), tensors.get(f"{name}_g_idx")
    if shape is not None and (shape.shape not in ((2,), (3,)) or not _is_integer(shape)):
        raise CheckpointError(f"{where}: {name}_shape is not the shape of a weight.")
    if index is not None and (index.ndim != 1 or not _is_integer(index)):
        raise CheckpointError(f"{where}: {name}_g_idx is not one group for each column.")


def _is_integer(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex()


def _fit_a_scheme(
    name: str, where: str, parts: dict[str, torch.Tensor], config: Config
) -> torch.Tensor:
    """The first scheme that names the weight and fits it, or else the only one that fits."""
    import torch

    if config.record.scale_dtype and "_scale" in parts and parts["_scale"].dtype == torch.float32:
        parts["_scale"] = parts["_scale"].to(getattr(torch, config.record.scale_dtype))
    if not config.is_ours and config.ignores(_module_of(name)):
        raise CheckpointError(f"{where}: {name} is quantized, but the config lists it in ignore.")
    named = config.schemes_for(_module_of(name))
    fitting: dict[tuple[int, ...], torch.Tensor] = {}
    reasons = []
    for scheme in named or config.other_schemes():
        try:
            weight = make_weight(name, f"{where}: {name}", parts, scheme)
        except Misfit as error:
            reasons.append(str(error))
            continue
        if named:
            return weight
        fitting.setdefault(_meaning(scheme, *weight.shape[-2:]), weight)
    if len(fitting) > 1:
        raise CheckpointError(f"{where}: {name} fits several schemes. Name it in one's targets.")
    if not fitting:
        reason = ", or ".join(dict.fromkeys(reasons)) or "none is for weights"
        raise CheckpointError(f"{where}: {name} fits no scheme in the config: {reason}.")
    return fitting.popitem()[1]


def _meaning(scheme: Scheme, rows: int, columns: int) -> tuple[int, ...]:
    """Schemes that fit the same tensors give the same values if they agree in this."""
    return scheme.bits, min(scheme.rows or rows, rows), min(scheme.columns or columns, columns)


def _restore(tensors: Tensors, context: StepContext) -> Tensors:
    forget_config_key(context, _OLD_KEY)
    result = dict(tensors)
    if context.model is not None:
        stack_experts(result, context.model)
    return result


_METHOD = "compressed-tensors"
STEPS = [
    Step("unpack-low-bit", _unpack, stage="decode", decodes=_METHOD, find_config=_find_config),
    Step("restore-layers", _restore, stage="final", decodes=_METHOD),
]
