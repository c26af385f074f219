"""AWQ checkpoints in AutoAWQ's GEMM and GEMV packings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import loadstone
from loadstone import Checkpoint, Step, StepContext
from loadstone.builtin.quantized.declared import FLOATS, Settings, Tensors
from loadstone.builtin.quantized.parts import read_small, unpacked
from loadstone.builtin.quantized.qweight import Layer, Scheme, has_qweights, read_layers
from loadstone.builtin.quantized.replaced_layers import restore_layers

if TYPE_CHECKING:
    import torch

WIDTHS = (4,)

# In the GEMM packing, a word holds eight outputs. This is the nibble of each.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def _find_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if not has_qweights(checkpoint):
        return None
    for name, methods in (("quant_config.json", (None, "awq")), ("quantize_config.json", ("awq",))):
        if (found := checkpoint.json(name)) is not None and found.get("quant_method") in methods:
            return found
    return None


def _read(stored: Mapping[str, torch.Tensor], context: StepContext) -> Tensors:
    settings = Settings.of(context)
    if settings.values.get("backend") == "llm-awq":
        raise settings.error("backend", "Only AutoAWQ's packings can be read.")
    packings = {"gemm": take_gemm_layer, "gemv": _take_gemv_layer}
    key = settings.spelling("version", "format", "checkpoint_format")
    take_layer = packings[settings.one_of(key, packings, "gemm")]
    has_zero_points = settings.get("zero_point", bool, not settings.get("sym", bool, False))
    scheme = Scheme.parse(settings, WIDTHS, symmetric=not has_zero_points)
    tensors = read_layers(stored, context, lambda module: scheme, take_layer)
    _drop_activation_scales(tensors)
    return tensors


def _drop_activation_scales(tensors: Tensors) -> None:
    """AutoAWQ wraps some activation functions in a division, which may be by ones."""
    names = [f"{stem}.scales" for stem in tensors.stems(".scales")]
    for name, scales in read_small({name: tensors.take(name) for name in names}).items():
        if not (scales == 1).all():
            raise tensors.error(
                f"{name} divides the output of an activation function, which the model's class "
                "cannot do. Load the original, unquantized checkpoint with quantize= instead."
            )


def take_gemm_layer(tensors: Tensors, module: str, scheme: Scheme) -> Layer:
    import torch

    qweight = tensors.take(f"{module}.qweight", ["int32"], (None, None))
    columns, words = qweight.shape
    groups = scheme.groups(columns)
    scales = tensors.take(f"{module}.scales", FLOATS, (groups, words * 8))
    qzeros = tensors.take(f"{module}.qzeros", ["int32"], (groups, words))
    if padding := -columns % 8:
        qweight = torch.nn.functional.pad(qweight, (0, 0, 0, padding))
    (packed,) = loadstone.decode_blocks(qweight.view(-1, 8, words).mT, _transpose, kind="awq")
    (zero_points,) = loadstone.decode_blocks(qzeros.unsqueeze(-1), _unpack_outputs, kind="awq")
    return Layer(scheme, columns, packed.T, scales.T, zero_points.T)


def _unpack_outputs(words: torch.Tensor) -> list[torch.Tensor]:
    import torch

    data = words.flatten().contiguous().view(torch.uint8).view(-1, 4)
    return [loadstone.unpack_bits(data, 4)[:, _NIBBLES]]


def _transpose(tiles: torch.Tensor) -> list[torch.Tensor]:
    """From a word for each of eight inputs to a word for each of eight outputs.

    A tile is an 8 by 8 matrix of nibbles. Swapping its off-diagonal blocks of 4, then of 2, then
    of 1 transposes it without unpacking a word.
    """
    import torch

    words = tiles.T.clone(memory_format=torch.contiguous_format)
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = words.view(-1, 2, size, len(tiles)).unbind(1)
        difference = (upper >> 4 * size).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= difference
        upper ^= difference.bitwise_left_shift_(4 * size)
    return [words[_NIBBLES].T]


def _take_gemv_layer(tensors: Tensors, module: str, scheme: Scheme) -> Layer:
    qweight = tensors.take(f"{module}.qweight", ["int32"], (None, None))
    rows, columns = len(qweight), qweight.shape[1] * 8
    groups = scheme.groups(columns)
    # The scales and zero points of a row are padded to cover a multiple of 1,024 inputs.
    unit = max(1, 128 // (scheme.group_size or 128))
    words = -(-groups // (8 * unit)) * unit
    scales = tensors.take(f"{module}.scales", FLOATS, (rows, words * 8))
    qzeros = tensors.take(f"{module}.qzeros", ["int32"], (rows, words))
    return Layer(scheme, columns, qweight, scales[:, :groups], unpacked(qzeros, 4, groups))


STEPS = [
    Step("read-awq", _read, stage="decode", decodes="awq", find_config=_find_config),
    restore_layers("awq", ".qweight"),
]
