"""From the plugins' shards of a parameter to the region of a lazy tensor that this rank keeps."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from loadstone.lazy.node import InMemory, Node
from loadstone.lazy.region import Region
from loadstone.lazy.views import Concatenate, Crop, Expand
from loadstone.lowbit.stack import StackEncoding
from loadstone.model.holding import Holding
from loadstone.planning.inputs import LoadInputs
from loadstone.plugins.claims import blame_plugin
from loadstone.plugins.param import Param
from loadstone.plugins.strategy import Shard


@dataclass(frozen=True)
class ShardSpec:
    """What a rank keeps of one parameter.

    Attributes:
        source: the parameter, or the spans of it joined.
        kept: the region of `source` that the rank keeps.
        shape: that of the parameter as its module computes with it.
        split: the shard that the module computes with, if any.
        gathered: the shard of that which is gathered for computing, if any.
    """

    source: Node
    kept: Region
    shape: tuple[int, ...]
    split: Shard | None = None
    gathered: Shard | None = None

    @property
    def shards(self) -> list[Shard]:
        return [shard for shard in (self.split, self.gathered) if shard is not None]

    def in_whole(self, region: Region, whole: tuple[int, ...]) -> Region:
        """The box within the parameter around a region of `source`."""
        if self.split is None or self.split.spans is None:
            return region
        dim = self.split.dim
        joined = Holding.of(whole, dataclasses.replace(self.split, region=Region.whole(whole)))
        edges = [edge for _, part in joined.within(region).pieces for edge in part.bounds[dim]]
        return region.along(dim, min(edges, default=0), max(edges, default=0))


def shard_spec(inputs: LoadInputs, model: torch.nn.Module, param: Param, source: Node) -> ShardSpec:
    spec = ShardSpec(source, Region.whole(param.shape), param.shape)
    if resident := inputs.resident.get((id(param.module), param.attribute)):
        spec = _split(param, source, resident.split) if resident.split else spec
        return _gathered(param, spec, resident.gathered) if resident.gathered else spec
    split, claim = inputs.plugins._shards(param, param.encoding, model, inputs.request)
    if split is not None:
        with blame_plugin(split.plugin, f"sharding {param.name}"):
            spec = _split(param, source, split.answer)
        if claim is not None:
            left = dataclasses.replace(param, shape=spec.shape)
            _, claim = inputs.plugins._shards(
                left, left.encoding, model, inputs.request, claim.plugin
            )
    if claim is None:
        return spec
    with blame_plugin(claim.plugin, f"sharding {param.name}"):
        return _gathered(param, spec, claim.answer)


def _check_fits(region: Region, shape: tuple[int, ...]) -> None:
    if not region.fits(shape):
        raise ValueError(f"region {region} is outside the shape {list(shape)}")


def _split(param: Param, source: Node, shard: Shard) -> ShardSpec:
    spans, dim, whole = shard.spans, shard.dim, Region.whole(param.shape)
    if spans is not None and any(isinstance(span, range) and span.step != 1 for span in spans):
        raise ValueError("a span has a step")
    if spans is not None and len(spans) == 1 and isinstance(spans[0], range):
        region = shard.region.along(dim, spans[0].start, spans[0].stop)
        shard, spans = dataclasses.replace(shard, region=region, spans=None), None
    kept = shard.region
    _check_fits(kept, param.shape)
    if param.encoding is not None:
        inputs = param.column_dim
        edges = set(kept.bounds[inputs]) - {param.shape[inputs]}
        if any(edge % param.encoding.column_unit for edge in edges):
            raise ValueError(f"region {kept} cuts a group of {param.encoding.name}")
        if dim == inputs and any(isinstance(span, range) for span in spans or ()):
            raise ValueError("the inputs of a low-bit weight can be cut only to one range")
    # No rank would know the order of the others' matrices, which saving needs.
    is_stack = isinstance(param.encoding, StackEncoding)
    if is_stack and (kept.shape[0] != param.shape[0] or (dim == 0 and spans is not None)):
        raise ValueError(
            "experts that each have their own act-order cannot be divided among ranks. Split "
            "their rows or columns, or name them in dequantize=[...]"
        )
    if spans is not None:
        zero = InMemory(torch.zeros((), dtype=source.dtype, device="cpu"))
        parts: list[Node] = []
        for span in spans:
            if isinstance(span, range):
                _check_fits(box := whole.along(dim, span.start, span.stop), param.shape)
                parts.append(Crop(source, box))
            else:
                parts.append(Expand(zero, whole.along(dim, 0, span).shape))
        source = Concatenate(parts, dim)
        kept = kept.along(dim, 0, source.shape[dim])
    return ShardSpec(source, kept, kept.shape, shard)


def _gathered(param: Param, spec: ShardSpec, shard: Shard) -> ShardSpec:
    if shard.spans is not None:
        raise ValueError("a gathered shard has no spans")
    _check_fits(shard.region, spec.shape)
    inputs = param.column_dim if param.encoding else None
    if inputs is not None and shard.region.shape[inputs] != spec.shape[inputs]:
        raise ValueError(f"region {shard.region} cuts the rows of a low-bit weight")
    kept = shard.region.moved(Region.whole(spec.shape), spec.kept)
    return dataclasses.replace(spec, kept=kept, gathered=shard)
