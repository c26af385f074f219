"""One encoding of each structure, and random weights in them."""

import numpy as np
import torch

from loadstone import GroupedEncoding, Scales

F16 = torch.float16
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
SCHEMES = ["int2", "int3", "int6", "asym_int4", "asym_int8", "nf4", "fp8", "mxfp4", "nvfp4"]


def _two_level(name, bits, group, dtype, scale_bits=8, **options):
    scales = Scales(dtype, outer=F16, bits=scale_bits)
    minimums = scales if dtype == torch.uint8 else None
    return GroupedEncoding(name, bits, group, scales, minimums=minimums, outer_size=256, **options)


def _act_order(bits, symmetric):
    def make(columns, expert=0):
        index = np.random.default_rng(columns + expert).permutation(columns) // 64
        return GroupedEncoding.integer(bits, 64, F16, symmetric=symmetric, group_index=index)

    return make


def _fixed(encoding):
    return lambda columns, expert=0: encoding


#: Each makes the encoding for a number of columns. Act-order differs from expert to expert.
ENCODINGS = {
    "int2": _fixed(GroupedEncoding.integer(2, 32)),
    "int3": _fixed(GroupedEncoding.integer(3, 128, F16)),
    "asym_int4": _fixed(GroupedEncoding.integer(4, 128, F16, symmetric=False)),
    "asym_int8_row": _fixed(GroupedEncoding.integer(8, None, torch.float32, symmetric=False)),
    "act_order": _act_order(4, True),
    "asym_act_order": _act_order(3, False),
    "nf4": _fixed(GroupedEncoding.nf4()),
    "fp8_row": _fixed(GroupedEncoding.fp8(None)),
    "fp8_block": _fixed(GroupedEncoding.fp8(128, torch.float32)),
    "mxfp4": _fixed(GroupedEncoding.mxfp4()),
    "nvfp4": _fixed(GroupedEncoding.nvfp4()),
    "nvfp4_multiplied": _fixed(GroupedEncoding.nvfp4(divides=False)),
    "minimum": _fixed(GroupedEncoding("affine5", 5, 64, Scales(F16), minimums=Scales(F16))),
    "q2_k": _fixed(_two_level("q2_k", 2, 16, torch.uint8, scale_bits=4)),
    "q4_k": _fixed(_two_level("q4_k", 4, 32, torch.uint8)),
    "q6_k": _fixed(_two_level("q6_k", 6, 16, torch.int8, zero_point=32)),
    "iq4_xs": _fixed(_two_level("iq4_xs", 4, 32, torch.int8, codebook=tuple(map(float, IQ4)))),
}


def random_fields(encoding, rows, columns, seed=0):
    """Fields of a weight whose values are at most about 0.1."""
    generator, fields = torch.Generator().manual_seed(seed), {}
    book = encoding.codebook
    largest = max(map(abs, book)) if isinstance(book, tuple) else 8 if book else 1 << encoding.bits
    kinds = {"scales": encoding.scales, "minimums": encoding.minimums}
    for each in encoding.canonical(rows, columns).fields:
        noise = torch.rand(rows, each.count, generator=generator)
        kind = kinds.get(each.name.removeprefix("outer_"))
        size = -0.05 if "minimums" in each.name else 0.1 / largest
        if each.name == "codes" and isinstance(book, torch.dtype):
            values = ((noise - 0.5) * 16).to(book).view(torch.uint8)
        elif kind is None:
            values = noise * (1 << encoding.bits)
        elif each.name.startswith("outer_"):
            noise = noise if encoding.outer_size else noise[:1].expand(rows, 1)
            values = ((noise + 0.5) * size / 15) ** (-1 if kind.divides else 1)
        elif kind.outer is None:
            values = ((noise + 0.5) * size).to(kind.dtype).view(each.dtype)
        else:
            values = (noise * 15 - 7 * (kind.dtype == torch.int8)).to(kind.dtype).view(each.dtype)
        fields[each.name] = values.to(each.dtype).contiguous()
    return fields


def reference_values(encoding, fields):
    """The formula of the manual, one element at a time, in NumPy."""
    codes = fields["codes"]
    places = np.arange(codes.shape[1]) + encoding.offset
    groups = places // (encoding.group_size or 1 << 30)
    if encoding.group_index is not None:
        groups = np.frombuffer(encoding.group_index, np.int32)[places]

    def numbers(name, kind):
        values = fields[name].view(kind.dtype).float().numpy()[:, groups]
        if kind.outer is None:
            return values
        outer = (
            fields[f"outer_{name}"].float().numpy()[:, places // (encoding.outer_size or 1 << 30)]
        )
        return values / outer if kind.divides else values * outer

    if isinstance(encoding.codebook, tuple):
        values = np.array(encoding.codebook, np.float32)[codes.numpy()]
    else:
        values = codes.view(encoding.codebook or torch.uint8).float().numpy()
    stored = encoding.zero_point == "stored"
    zeros = fields["zero_points"].numpy()[:, groups] if stored else encoding.zero_point
    values = numbers("scales", encoding.scales) * (values - zeros)
    if encoding.minimums:
        values = values + numbers("minimums", encoding.minimums)
    return torch.from_numpy(np.ascontiguousarray(values))
