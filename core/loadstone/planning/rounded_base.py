"""The weights that an adapter was trained on, when those were rounded as they were loaded."""

from __future__ import annotations

import dataclasses

import torch

from loadstone.base.errors import OptionError
from loadstone.base.request import matches_glob
from loadstone.lazy.encoded import Dequantized, Encoded, columns_last
from loadstone.lazy.tensor import lazy, node_of
from loadstone.lora.adapter import Adapter, Tensors
from loadstone.lora.plan import LoraPlan
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.planner import make_plan


def round_base(
    inputs: LoadInputs, tensors: Tensors, adapter: Adapter, dense: frozenset[str]
) -> Tensors:
    """Plan the load that `adapter` records, and give each of its low-bit weights dequantized.

    `dense` names the weights that the adapter kept from being rounded.
    """
    base = adapter.base
    assert base.quantize is not None
    rounding = dataclasses.replace(
        base.quantize, calibration=None, effort="full", calibration_tokens=None, max_bytes=None
    )
    request = dataclasses.replace(
        inputs.request, quantize=rounding, dequantize=base.dequantize, strategy=None
    )
    as_stored = {
        name: lazy(node.inputs[0])
        for name, tensor in tensors.items()
        if base.dequantize is not True and isinstance(node := node_of(tensor), Dequantized)
        if not matches_glob(name, base.dequantize or ())
    }
    training = dataclasses.replace(
        inputs,
        request=dataclasses.replace(request, world_size=1, rank=0),
        quantizer=inputs.plugins.quantize(request),
        adapted=dataclasses.replace(inputs.adapted, tensors={**tensors, **as_stored}),
        lora=LoraPlan(dense=dense),
    )
    rounded: dict[str, torch.Tensor] = {}
    for job in (job for job in make_plan(training).jobs if job.is_rounded_by_load):
        if base.quantize.calibration is not None:
            raise OptionError(
                f"{adapter.title} was trained on a calibrated base, which it does not carry. Save "
                "that base with the same quantize=, and give its folder as the source, with the "
                "adapter as lora= and dequantize=True."
            )
        source = job.source
        assert isinstance(source, Encoded)
        values = Encoded(source.encoding, source.fields, source.shape, job.param.dtype)
        # Swapping two dims is its own inverse.
        weight = lazy(Dequantized(columns_last(values, job.param.column_dim)))
        rounded |= {slot.name: weight for slot in job.match.slots if slot.name in tensors}
    return {**tensors, **rounded}
