"""GPTQ checkpoints, as GPTQModel, AutoGPTQ and Optimum write them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from loadstone import Checkpoint, Step, StepContext
from loadstone.builtin.quantized.declared import FLOATS, Settings, Tensors
from loadstone.builtin.quantized.parts import unpacked
from loadstone.builtin.quantized.qweight import Layer, Scheme, has_qweights, read_layers
from loadstone.builtin.quantized.replaced_layers import restore_layers
from loadstone.builtin.quantized.scales import note_higher_precision

if TYPE_CHECKING:
    import torch

WIDTHS = (2, 3, 4, 8)
ROTATED = "Such a model rotates its activations as it runs, which Loadstone does not do."

_FORMATS = ("gptq", "gptq_v2")
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def _find_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    found = checkpoint.json("quantize_config.json") if has_qweights(checkpoint) else None
    return found if found is not None and found.get("quant_method") in (None, "gptq") else None


def _read(tensors: Mapping[str, torch.Tensor], context: StepContext) -> Tensors:
    settings = _in_order_written(Settings.of(context), context.checkpoint)
    settings.refuse(["is_marlin_format"], "Weights that were repacked for Marlin cannot be read.")
    settings.refuse(["rotation"], ROTATED)
    form = settings.one_of(settings.spelling("checkpoint_format", "format"), _FORMATS, "gptq")
    if settings.one_of("format", _FORMATS, form) != form:
        raise settings.error("format", f"That contradicts its checkpoint_format, {form!r}.")
    if settings.values.get("activation"):
        note_higher_precision(context)
    take = functools.partial(take_layer, less_one=form == "gptq")
    return read_layers(tensors, context, _parse_schemes(settings), take)


def _in_order_written(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """transformers sorts the patterns of ``dynamic``, and GPTQModel's own file does not."""
    if dynamic := settings.get("dynamic", dict, {}):
        own = (checkpoint.json("quantize_config.json") or {}).get("dynamic")
        if own == dynamic:
            return Settings({**settings.values, "dynamic": own}, settings.label)
    return settings


def _parse_scheme(settings: Settings) -> Scheme:
    return Scheme.parse(settings, WIDTHS, symmetric=settings.get("sym", bool, True))


def _parse_schemes(settings: Settings) -> Callable[[str], Scheme | None]:
    """As in GPTQModel, the first pattern of ``dynamic`` to match wins, and exclusions go first."""
    default, dynamic = _parse_scheme(settings), settings.child("dynamic")
    rules = [
        (dynamic.regex(key[2:]), None)
        if key.startswith("-:")
        else (dynamic.regex(key.removeprefix("+:")), dynamic.child(key).over(settings))
        for key in sorted(dynamic.values, key=lambda key: not key.startswith("-:"))
    ]

    def scheme_of(module: str) -> Scheme | None:
        for pattern, override in rules:
            if pattern.match(module):
                return None if override is None else _parse_scheme(override)
        return default

    return scheme_of


def take_layer(tensors: Tensors, module: str, scheme: Scheme, *, less_one: bool) -> Layer:
    """Transposed, ``qweight`` is the canonical stream of bits, so its codes are never unpacked."""
    qweight = tensors.take(f"{module}.qweight", ["int32"], (None, None))
    bits, (words, rows) = scheme.bits, qweight.shape
    columns, index = words * 32 // bits, None
    if f"{module}.g_idx" in tensors or (scheme.act_order and scheme.groups(columns) > 1):
        index = tensors.take(f"{module}.g_idx", ["int32", "int64"], (None,))
        if -(-len(index) * bits // 32) != words:
            raise tensors.error(
                f"{module}.g_idx has {len(index)} inputs, but with bits={bits} in the config, "
                f"{module}.qweight has {columns}."
            )
        columns = len(index)
    groups = scheme.groups(columns)
    scales = tensors.take(f"{module}.scales", FLOATS, (groups, rows))
    qzeros = tensors.take(f"{module}.qzeros", ["int32"], (groups, -(-rows * bits // 32)))
    if not less_one:
        zero_points = unpacked(qzeros, bits, rows)
    elif bits == 3:
        zero_points = (unpacked(qzeros, bits, rows) + 1).bitwise_and(7)
    else:
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        zero_points = unpacked(qzeros + _ONE_IN_EACH_FIELD[bits], bits, rows)
    return Layer(scheme, columns, qweight.T, scales.T, zero_points.T, index)


STEPS = [
    Step("read-gptq", _read, stage="decode", decodes="gptq", find_config=_find_config),
    restore_layers("gptq", ".qweight"),
]
