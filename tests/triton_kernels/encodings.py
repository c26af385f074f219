"""An encoding for each branch of the Triton decoder, and random weights in them."""

from dataclasses import replace

import torch

from loadstone import GroupedEncoding, Scales, SymmetricInt
from loadstone.devices.probes import _random_fields
from loadstone.lowbit.packed import Packed

_SIX_BITS = Scales(torch.uint8, outer=torch.float16, bits=6)
_SCATTERED = [column * 37 % 400 // 32 for column in range(400)]
_K_QUANT = GroupedEncoding("q5_k", 5, 32, _SIX_BITS, minimums=_SIX_BITS, outer_size=256)
_BYTES = Scales(torch.int8, outer=torch.float16)

ENCODINGS = {
    "int4": SymmetricInt(4, 32),
    "int4, odd groups": SymmetricInt(4, 24, torch.float16),
    "int8": SymmetricInt(8, None, torch.float32),
    **{f"asym_int{n}": GroupedEncoding.integer(n, 256, symmetric=False) for n in (2, 3, 7, 8)},
    "nf4": GroupedEncoding.nf4(),
    "mxfp4": GroupedEncoding.mxfp4(),
    "nvfp4": GroupedEncoding.nvfp4(),
    "fp8": GroupedEncoding.fp8(128),
    "fp8_e5m2": GroupedEncoding.fp8(None, dtype=torch.float8_e5m2),
    "q4_1": GroupedEncoding("q4_1", 4, 32, Scales(torch.float16), minimums=Scales(torch.float16)),
    "q5_k": _K_QUANT,
    "q5_k, cut": replace(_K_QUANT, offset=200),
    "q6_k": GroupedEncoding("q6_k", 6, 16, _BYTES, zero_point=32, outer_size=256),
    "act-order, cut": GroupedEncoding.integer(
        4, 32, symmetric=False, group_index=_SCATTERED
    ).starting_at(70),
}


def random_weight(packing):
    """The packed weight, and its values as torch decodes them."""
    fields = _random_fields(packing.encoding, packing.rows, packing.columns)
    generator = torch.Generator().manual_seed(0)
    for name in ("scales", "minimums"):
        if getattr(packing.encoding, name, None) == _SIX_BITS:
            fields[name].random_(64, generator=generator)
    packed = Packed.empty(packing, "cpu")
    packing.write(packed.stored, 0, fields)
    return packed, packing.encoding.decode(fields)


def random_stack(packing, matrices):
    """The same for a stack of different matrices."""
    tall = packing.encoding.canonical(matrices * packing.rows, packing.columns)
    packed, weight = random_weight(tall)
    stored = {key: part.unflatten(0, (matrices, -1)) for key, part in packed.stored.items()}
    return Packed(packing, stored, (matrices,)), weight.unflatten(0, (matrices, -1))
