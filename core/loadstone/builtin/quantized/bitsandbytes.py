"""bitsandbytes checkpoints: NF4, FP4 and LLM.int8."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import loadstone
from loadstone import Checkpoint, Step, StepContext, parse_json
from loadstone.builtin.quantized.declared import FLOATS, Settings, Tensors
from loadstone.builtin.quantized.parts import packed_weight, read_small
from loadstone.builtin.quantized.replaced_layers import restore_layers
from loadstone.builtin.quantized.scales import note_higher_precision, repeat_rows

if TYPE_CHECKING:
    import torch

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_MAX_STATE_BYTES = 1 << 16
# With smaller groups, the codes and their float32 scales would save little over a dense weight.
MIN_GROUP = 8


def _find_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Configs from before transformers had other methods name none."""
    stated = config.get("quantization_config")
    if isinstance(stated, dict) and any(key.startswith(("load_in_", "bnb_")) for key in stated):
        return stated
    return None


def _read(stored: Mapping[str, torch.Tensor], context: StepContext) -> Tensors:
    tensors, settings = Tensors(stored, context), Settings.of(context)
    four_bit, eight_bit = tensors.stems(*_STATES, ".quant_map"), tensors.stems(".SCB")
    for key, other, found in (
        ("load_in_4bit", "load_in_8bit", eight_bit),
        ("load_in_8bit", "load_in_4bit", four_bit),
    ):
        if settings.get(key, bool, False) and found:
            raise settings.error(key, f"But {found[0]} is stored as for {other}.")
    _read_4bit(tensors, four_bit)
    _read_8bit(tensors, eight_bit)
    for name in tensors.stems(".weight"):
        if not tensors[f"{name}.weight"].is_floating_point():
            raise tensors.error(f"{name}.weight is quantized, but has no SCB and no quant_state.")
    tensors.require_any(four_bit + eight_bit, "SCB and no quant_state")
    if eight_bit:
        note_higher_precision(context, "activations (LLM.int8)")
    return tensors


def _read_8bit(tensors: Tensors, modules: list[str]) -> None:
    import torch

    names = [name for module in modules if (name := f"{module}.weight_format") in tensors]
    for name, value in read_small({name: tensors.take(name) for name in names}).items():
        if value.any():
            raise tensors.error(f"{name} is {value.tolist()}. Only 0, row-major, can be read.")
    encoding = loadstone.GroupedEncoding.integer(8, None, torch.float32)
    for module in modules:
        codes = tensors.take(name := f"{module}.weight", ["int8"], (None, None))
        peaks = tensors.take(f"{module}.SCB", FLOATS, codes.shape[:1])
        parts = {"packed": codes.view(torch.uint8) + 128, "scale": peaks.float()[:, None] / 127}
        tensors.add(name, packed_weight(f"{tensors.where}: {name}", encoding, codes.shape, parts))


def _read_4bit(tensors: Tensors, names: list[str]) -> None:
    small = {}
    for name in names:
        key = next((name + end for end in _STATES if name + end in tensors), name + _STATES[0])
        small[f"{name}.quant_state"] = text = tensors.take(key, ["uint8"], (None,))
        if len(text) > _MAX_STATE_BYTES:
            raise tensors.error(f"{key} has {len(text):,} bytes, too many for its few settings.")
        small[f"{name}.quant_map"] = tensors.take(f"{name}.quant_map", FLOATS, (16,))
        if (key := f"{name}.nested_quant_map") in tensors or f"{name}.nested_absmax" in tensors:
            small[key] = tensors.take(key, FLOATS, (256,))
    small = read_small(small)
    for name in names:
        label = f"{tensors.where}: {name}.quant_state"
        state = Settings(parse_json(small[f"{name}.quant_state"].numpy().tobytes(), label), label)
        shape = state.get("shape", list)
        if len(shape) < 2 or not all(type(size) is int and size > 0 for size in shape):
            raise state.error("shape", "That is not the shape of a weight.")
        data = _take_codes(tensors, name, math.prod(shape))
        blocks = -(-math.prod(shape) // state.positive("blocksize"))
        scales = _take_scales(tensors, name, state, blocks, small.get(f"{name}.nested_quant_map"))
        codebook = small[f"{name}.quant_map"].float()
        if not codebook.isfinite().all():
            raise tensors.error(f"{name}.quant_map holds NaN or infinity.")
        tensors.add(name, _make_weight(state, data, scales, codebook))


def _take_codes(tensors: Tensors, name: str, count: int) -> torch.Tensor:
    """Flat bytes. The stored dtype is only a label, which lets FSDP flatten them with others."""
    import torch

    stored, size = tensors.take(name), -(-count // 2)
    if not size <= stored.nbytes < size + stored.itemsize:
        raise tensors.error(
            f"{name} has {stored.nbytes:,} bytes, and the shape in its quant_state needs {size:,}."
        )
    return stored.flatten().view(torch.uint8)[:size]


def _take_scales(
    tensors: Tensors, name: str, state: Settings, blocks: int, table: torch.Tensor | None
) -> torch.Tensor:
    """One float32 for each block. Under double quantization, they are codes of `table`."""
    if table is None:
        return tensors.take(f"{name}.absmax", FLOATS, (blocks,)).float()
    codes = tensors.take(f"{name}.absmax", ["uint8"], (blocks,))
    size, offset = state.positive("nested_blocksize"), state.get("nested_offset", float)
    outer = tensors.take(f"{name}.nested_absmax", FLOATS, (-(-blocks // size),))
    (values,) = loadstone.decode_blocks(
        codes[:, None], lambda each: [table.float()[each.int()]], kind="nested absmax"
    )
    return values * repeat(outer.float(), size, blocks) + offset


def repeat(numbers: torch.Tensor, times: int, length: int) -> torch.Tensor:
    return repeat_rows(numbers[:, None], times, length)[:, 0]


def _make_weight(
    state: Settings, data: torch.Tensor, scales: torch.Tensor, codebook: torch.Tensor
) -> torch.Tensor:
    """Blocks run on from row to row, so a group is the largest run that lies within both."""
    import torch

    shape, block = state.get("shape", list), state.positive("blocksize")
    scheme = state.one_of("quant_type", ("nf4", "fp4"))
    count, group = math.prod(shape), math.gcd(shape[-1], block)
    if group < MIN_GROUP or shape[-1] % 2:

        def look_up(pairs: torch.Tensor) -> list[torch.Tensor]:
            return [codebook[torch.cat([pairs >> 4, pairs & 15], 1).int()]]

        (values,) = loadstone.decode_blocks(data[:, None], look_up, kind=scheme)
        return (values[:count] * repeat(scales, block, count)).view(shape)

    encoding = loadstone.GroupedEncoding(
        scheme, 4, group, loadstone.Scales(torch.float32), codebook=tuple(codebook.tolist())
    )
    # bitsandbytes puts the first of two codes in the high half of their byte.
    data = data.view(*shape[:-1], -1)
    parts = {
        "packed": data.bitwise_right_shift(4).add(data, alpha=16),
        "scale": repeat(scales, block // group, count // group).view(*shape[:-1], -1),
    }
    return packed_weight(state.label, encoding, shape, parts)


STEPS = [
    Step(
        "read-bitsandbytes", _read, stage="decode", decodes="bitsandbytes", find_config=_find_config
    ),
    restore_layers("bitsandbytes", ".SCB", ".weight.quant_map"),
]
