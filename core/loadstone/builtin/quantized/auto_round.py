"""auto-round checkpoints, whose layers are packed as GPTQ's or as AWQ's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from loadstone import Step, StepContext
from loadstone.builtin.quantized import awq, gptq
from loadstone.builtin.quantized.declared import Settings, Tensors
from loadstone.builtin.quantized.qweight import Layer, Scheme, read_layers
from loadstone.builtin.quantized.replaced_layers import restore_layers

if TYPE_CHECKING:
    import torch

_GPTQ_V1 = functools.partial(gptq.take_layer, less_one=True), gptq.WIDTHS
_GPTQ_V2 = functools.partial(gptq.take_layer, less_one=False), gptq.WIDTHS
_AWQ = awq.take_gemm_layer, awq.WIDTHS
_PACKINGS: Mapping[str, tuple[Callable[[Tensors, str, Scheme], Layer], tuple[int, ...]]] = {
    "auto_round:auto_gptq": _GPTQ_V1,
    "auto_round:gptq": _GPTQ_V1,
    "auto": _GPTQ_V1,
    "auto_round": _GPTQ_V2,
    "auto_round:gptqmodel": _GPTQ_V2,
    "auto_round:auto_awq": _AWQ,
    "auto_round:awq": _AWQ,
}
_DENSE_BITS = 16


def _read(tensors: Mapping[str, torch.Tensor], context: StepContext) -> Tensors:
    settings = Settings.of(context)
    settings.refuse(["spinquant_config"], gptq.ROTATED)
    take_layer, widths = _PACKINGS[settings.one_of("packing_format", _PACKINGS, "auto")]
    extra = settings.child("extra_config")
    # A key is a pattern only if it names no layer, or `mlp.gate` would match `mlp.gate_proj`.
    patterns = {
        key: extra.regex(key)
        for key, override in extra.values.items()
        if override and f"{key}.weight" not in tensors and f"{key}.qweight" not in tensors
    }

    def scheme_of(module: str) -> Scheme | None:
        matches = (key for key, pattern in patterns.items() if pattern.search(module))
        key = module if module in extra.values else next(matches, None)
        own = settings if key is None else extra.child(key).over(settings)
        if own.get("bits", int) >= _DENSE_BITS:
            return None
        own.refuse(["rotation_config"], gptq.ROTATED)
        own.one_of("data_type", ("int", "int_sym", "int_asym"), "int")
        if own.get("act_bits", int, _DENSE_BITS) < _DENSE_BITS:
            raise own.error("act_bits", "auto-round packs such layers in a way that is not read.")
        return Scheme.parse(own, widths, symmetric=own.get("sym", bool, True))

    return read_layers(tensors, context, scheme_of, take_layer)


STEPS = [
    Step("read-auto-round", _read, stage="decode", decodes="auto-round"),
    restore_layers("auto-round", ".qweight"),
]
