"""What GPTQ, AWQ and auto-round share: layers of ``qweight``, ``qzeros`` and ``scales``."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import loadstone
from loadstone import Checkpoint, CheckpointError, StepContext
from loadstone.builtin.quantized.declared import Settings, Tensors
from loadstone.builtin.quantized.parts import checked_group_index, packed_weight, read_small

if TYPE_CHECKING:
    import torch

_PARTS = (".qweight", ".qzeros", ".g_idx")


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None
    symmetric: bool
    act_order: bool = False

    @classmethod
    def parse(cls, settings: Settings, widths: Collection[int], *, symmetric: bool) -> Scheme:
        bits = settings.one_of(settings.spelling("bits", "w_bit", "wbits"), widths)
        key = settings.spelling("group_size", "q_group_size")
        size = None if settings.get(key, int) == -1 else settings.positive(key)
        return cls(bits, size, symmetric, settings.get("desc_act", bool, False))

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def groups(self, columns: int) -> int:
        return -(-columns // (self.group_size or columns))


@dataclass(frozen=True)
class Layer:
    """A layer's lazy tensors with one row for each output. Only the codes are still packed."""

    scheme: Scheme
    columns: int
    packed: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor
    group_index: torch.Tensor | None = None


def has_qweights(checkpoint: Checkpoint) -> bool:
    """A tool's config file may be left in a folder whose weights are dense."""
    return any(name.endswith(".qweight") for name in checkpoint)


def read_layers(
    stored: Mapping[str, torch.Tensor],
    context: StepContext,
    scheme_of: Callable[[str], Scheme | None],
    take_layer: Callable[[Tensors, str, Scheme], Layer],
) -> Tensors:
    """Replace each layer's parts with its weight. `scheme_of` gives None for a dense layer."""
    tensors, layers = Tensors(stored, context), {}
    for module in tensors.stems(*_PARTS):
        if (scheme := scheme_of(module)) is None:
            raise tensors.error(f"{module} is quantized, but the config says that it is dense.")
        layers[module] = take_layer(tensors, module, scheme)
    tensors.require_any(layers, "qweight")

    samples = {layer.scheme: module for module, layer in reversed(layers.items())}
    symmetric = {
        scheme
        for scheme, module in samples.items()
        if scheme.symmetric and _is_symmetric(f"{tensors.where}: {module}", layers[module])
    }
    indices = read_small(
        {
            module: each.group_index
            for module, each in layers.items()
            if each.group_index is not None
        }
    )
    for module, layer in layers.items():
        label, is_symmetric = f"{tensors.where}: {module}", layer.scheme in symmetric
        weight = _make_weight(label, layer, is_symmetric, indices.pop(module, None))
        tensors.add(f"{module}.weight", weight)
    return tensors


def _is_symmetric(label: str, sample: Layer) -> bool:
    """Some exports say symmetric by default. Their zero points are then kept as stored."""
    low, high = map(int, read_small({label: sample.zero_points})[label].aminmax())
    if low == high and abs(low - sample.scheme.middle) == 1:
        raise CheckpointError(
            f"{label}.qzeros reads as {low}, and symmetric weights have {sample.scheme.middle}. "
            "The config names the wrong format: 'gptq' stores zero points less one, and "
            "'gptq_v2' does not. Correct its checkpoint_format or packing_format."
        )
    return low == high == sample.scheme.middle


def _make_weight(
    label: str, layer: Layer, symmetric: bool, index: torch.Tensor | None
) -> torch.Tensor:
    scheme, groups = layer.scheme, layer.scales.shape[1]
    order = None
    # Some exports fill it with zeros if the groups are in order, and exllama reads it so.
    if index is not None and index.any():
        order = checked_group_index(f"{label}.g_idx", index, layer.columns, groups)
    encoding = loadstone.GroupedEncoding.integer(
        scheme.bits, scheme.group_size, layer.scales.dtype, symmetric=symmetric, group_index=order
    )
    parts = {"packed": layer.packed, "scale": layer.scales, "zero_point": layer.zero_points}
    if symmetric:
        parts = {"packed": layer.packed, "scale": _scales_if_symmetric(label, layer)}
    return packed_weight(f"{label}.qweight", encoding, (len(layer.scales), layer.columns), parts)


def _scales_if_symmetric(label: str, layer: Layer) -> torch.Tensor:
    """The scales, which fail to be read unless their zero points are those of the sample."""
    import torch

    middle = layer.scheme.middle

    def check(pairs: torch.Tensor) -> list[torch.Tensor]:
        if pairs[:, 1].any():
            raise CheckpointError(
                f"{label}.qzeros holds zero points other than {middle}, although the config says "
                "that the weights are symmetric. Set sym to false, or zero_point to true."
            )
        return [pairs[:, :1].contiguous()]

    offsets = (layer.zero_points - middle).to(layer.scales.dtype)
    pairs = torch.stack([layer.scales, offsets], -1)
    return loadstone.decode_blocks(pairs, check, kind="scales")[0]
