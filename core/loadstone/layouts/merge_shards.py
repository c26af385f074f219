"""Merging the files that ranks saved, each of which has one shard of every tensor."""

from __future__ import annotations

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import torch
from torch import nn

from loadstone.base.errors import CheckpointError, join_names
from loadstone.checkpoint import Checkpoint
from loadstone.layouts.full_shapes import FullShape, find_fused, infer_full_shapes, try_cat
from loadstone.layouts.steps import Tensors
from loadstone.lazy.node import Node, Parts
from loadstone.lazy.region import Region, blocks
from loadstone.lazy.tensor import lazy, node_of

Sharding = Literal["tp", "fsdp"]

_NORM = re.compile(r"(norm|(\b|_)ln)[^.]*\.(weight|gamma|scale)$", re.IGNORECASE)
_FLAT = re.compile(r"(^|[.:])_?flat_param(_\d+)?$")
# This covers all of a norm or a bias, and part of a matrix. Replicas are not worth reading in full.
_SAMPLE_ELEMENTS = 1 << 16


def refuse_flat_parameters(checkpoint: Checkpoint) -> None:
    if flat := [name for name in checkpoint if "flat_param" in name and _FLAT.search(name)]:
        raise CheckpointError(
            f"{checkpoint.name} holds FSDP's flat parameters ({join_names(flat, 2)}), which do not "
            "record the names and shapes inside them. Save it again from FSDP with a full or a "
            "sharded state dict."
        )


def detect_sharding(files: Sequence[Tensors]) -> Sharding | None:
    """Tensor parallelism leaves a norm as long as the matrices are wide, and FSDP shards it."""
    norms = [len(t) for name, t in files[0].items() if t.ndim == 1 and _NORM.search(name)]
    if not norms:
        return None
    length = max(norms)
    widths = Counter(tensor.shape[1] for tensor in files[0].values() if tensor.ndim == 2)
    tp_votes = widths[length]
    fsdp_votes = sum(count for width, count in widths.items() if -(-width // len(files)) == length)
    if tp_votes == fsdp_votes:
        return None
    return "tp" if tp_votes > fsdp_votes else "fsdp"


class ShardMerger:
    """Makes one lazy tensor of each name's shards."""

    def __init__(self, checkpoint: Checkpoint, files: Sequence[Tensors], sharding: Sharding):
        self._where = checkpoint.name
        self._world_size = len(files)
        self._sharding = sharding
        self._shards: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._file_names: dict[str, list[str]] = defaultdict(list)
        file_names = checkpoint.files or [f"rank {rank}" for rank in range(len(files))]
        nonempty = {name for file in files for name, shard in file.items() if shard.numel()}
        for file_name, file in zip(file_names, files, strict=True):
            for name, shard in file.items():
                # A rank with no rows may have saved an empty tensor of any shape.
                if shard.numel() or (name not in nonempty and name not in self._shards):
                    self._shards[name].append(shard)
                    self._file_names[name].append(file_name)
        self._shard_dims: dict[str, int] = {}
        self._too_short: list[str] = []

    def merge_rows(self) -> Tensors:
        """Merge every tensor on dim 0, which is all that can be done without a model."""
        return {name: self._cat(name, 0) for name in self._shards}

    def merge_for(self, model: nn.Module, run_steps: Callable[[Tensors], Tensors]) -> Tensors:
        """Merge so that the steps give the model's shapes. The plan reports what does not fit."""
        state_dict = model.state_dict(keep_vars=True)
        shapes = {n: FullShape.of(n, state_dict) for n in self._shards if n in state_dict}
        merged = {name: self._merge(name, full) for name, full in shapes.items()}
        others = {name: shards for name, shards in self._shards.items() if name not in shapes}
        ndim = max((shards[0].ndim for shards in others.values()), default=0)
        dims = range(1 if self._sharding == "fsdp" else ndim)
        shapes |= infer_full_shapes(others, merged, state_dict, dims, run_steps)
        for name, shards in others.items():
            if name in shapes:
                merged[name] = self._merge(name, shapes[name])
            else:
                merged[name] = self._cat(name, 0) if self._sharding == "fsdp" else shards[0]
        self._check(model, shapes, merged)
        return {name: merged[name] for name in self._shards}

    def _check(self, model: nn.Module, shapes: Mapping[str, FullShape], merged: Tensors) -> None:
        if not shapes and self._sharding == "tp":
            raise CheckpointError(
                f"{type(model).__name__} has no place for the tensors of {self._where} "
                f"({join_names(self._shards, 3)}), so its rank files cannot be merged. "
                "Check the config, model_class and layout."
            )
        if len(self._too_short) > len(self._shard_dims):
            name, *others = self._too_short
            raise CheckpointError(
                f"The {self._world_size} rank files of {self._where} make {name} "
                f"{list(merged[name].shape)}, and the model needs {list(shapes[name].shape)}; "
                f"{len(others)} more tensors fall short. The last rank's file is missing, "
                "or the config is another model's."
            )
        if self._sharding == "tp" and (fused := find_fused(self._shard_dims, shapes, model)):
            raise CheckpointError(
                f"The rank files of {self._where} cut {join_names(fused, 2)}, which fuse several "
                "projections, and do not say how each rank arranged them. If each holds the next "
                "rows of every tensor, pass checkpoint_sharding='fsdp'. Otherwise add a step of "
                "the stage 'rank' that unfuses them."
            )

    def _cat(self, name: str, dim: int) -> torch.Tensor:
        shards = self._shards[name]
        merged = shards[0] if all(not shard.ndim for shard in shards) else try_cat(shards, dim)
        if merged is None:
            shapes = (f"{list(shard.shape)} in {file}" for shard, file in self._with_files(name))
            raise CheckpointError(
                f"The shards of {name} in {self._where} cannot be merged on dim {dim}: "
                f"{join_names(shapes, 4)}. Check checkpoint_sharding, and that the files are of "
                "one save."
            )
        return merged

    def _with_files(self, name: str) -> list[tuple[torch.Tensor, str]]:
        return list(zip(self._shards[name], self._file_names[name], strict=True))

    def _merge(self, name: str, full: FullShape) -> torch.Tensor:
        shards, shape = self._shards[name], full.shape
        if all(shard.shape == shape for shard in shards):
            return self._first_replica(name, 0, len(shards)) if full.is_parameter else shards[0]
        dims = [0]
        if self._sharding == "tp":
            comparable = [shard.shape for shard in shards if shard.ndim == len(shape)]
            dims = [d for d, size in enumerate(shape) if any(s[d] != size for s in comparable)]
        if len(dims) != 1 or not shape:
            return shards[0] if shards[0].shape != shape else self._cat(name, 0)
        dim, merged = dims[0], self._cat(name, dims[0])
        if merged.ndim != len(shape):
            return merged
        size, total, shard_size = shape[dim], merged.shape[dim], shards[0].shape[dim]
        if total < size:
            self._too_short.append(name)
            return merged
        self._shard_dims[name] = dim
        if total == size or any(shard.shape != shards[0].shape for shard in shards):
            return merged
        if self._sharding == "fsdp":
            is_padded = shard_size == -(-size // len(shards))
            return self._drop_padding(name, merged, size) if is_padded else merged
        if not size or size % shard_size or total % size:
            return merged
        # With fewer KV heads than ranks, neighbouring ranks hold the same head.
        repeats = total // size
        starts = range(0, len(shards), repeats)
        return torch.cat([self._first_replica(name, start, repeats) for start in starts], dim)

    def _first_replica(self, name: str, start: int, count: int) -> torch.Tensor:
        """The first of `count` shards, which is compared with the others when it is read."""
        (first, first_file), *others = self._with_files(name)[start : start + count]
        # Zeros stand in for a row-parallel layer's bias, and pad a tensor of one row under FSDP.
        is_padded = self._sharding == "fsdp" and first.shape[:1] == (1,)
        may_be_zero = is_padded or (name.endswith("bias") and count == len(self._shards[name]))

        def check() -> None:
            expected = _read_sample(first)
            samples = [(_read_sample(shard), file) for shard, file in others]
            if may_be_zero and not any(values.any() for values, _ in samples):
                return
            for values, file in samples:
                if not torch.equal(values, expected):
                    raise CheckpointError(
                        f"{name} should be the same in {first_file} and {file} of {self._where}, "
                        "but its values differ. The files are of different saves, or were cut in "
                        "a way that needs a step of the stage 'rank'."
                    )

        return lazy(_Checked(node_of(first), check)) if others else first

    def _drop_padding(self, name: str, merged: torch.Tensor, rows: int) -> torch.Tensor:
        def check() -> None:
            if _read_sample(merged[rows:]).any():
                raise CheckpointError(
                    f"{name} has {len(merged)} rows in {self._where} and {rows} in the model, and "
                    "the extra rows are not padding, since they are not zero. Check the config."
                )

        return lazy(_Checked(node_of(merged[:rows]), check))


class _Checked(Node):
    """The values of `source`. The first read calls `check`, so that planning reads no weights."""

    def __init__(self, source: Node, check: Callable[[], None]):
        super().__init__(source.shape, source.dtype, [source])
        self._check = check
        self._passed = False
        self._lock = threading.Lock()

    def parts(self, region: Region) -> Parts:
        return [(self.inputs[0], region)]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        with self._lock:
            if not self._passed:
                self._check()
                self._passed = True
        return parts[0]


def _read_sample(tensor: torch.Tensor) -> torch.Tensor:
    """The first values of a tensor that is not empty, in a dtype that can be compared."""
    values = node_of(tensor).read(next(blocks(tensor.shape, _SAMPLE_ELEMENTS)))
    return values.double().nan_to_num() if values.is_floating_point() else values
