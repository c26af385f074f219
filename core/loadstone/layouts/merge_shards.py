"""Joining the files that ranks saved, each with its own piece of every tensor."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import torch
from torch import nn

from loadstone.base.errors import CheckpointError, join_names
from loadstone.checkpoint import Checkpoint
from loadstone.layouts import full_shapes
from loadstone.layouts.full_shapes import FullShape, concatenated
from loadstone.layouts.replicas import checked, sample
from loadstone.layouts.steps import Tensors

Sharding = Literal["tp", "fsdp"]

_NORM = re.compile(r"(norm|(\b|_)ln)[^.]*\.(weight|gamma|scale)$", re.IGNORECASE)
_FLAT = re.compile(r"(^|[.:])_?flat_param(_\d+)?$")


def refuse_flat_parameters(checkpoint: Checkpoint) -> None:
    if flat := [name for name in checkpoint if "flat_param" in name and _FLAT.search(name)]:
        raise CheckpointError(
            f"{checkpoint.name} holds FSDP's flat parameters ({join_names(flat, 2)}), which do not "
            "record the names and shapes inside them. Save it again from FSDP with a full or a "
            "sharded state dict."
        )


def sharding_of(files: Sequence[Tensors]) -> Sharding | None:
    """Tensor parallelism leaves a norm as long as the matrices are wide, and FSDP cuts it."""
    first = files[0]
    norms = [
        len(tensor) for name, tensor in first.items() if tensor.ndim == 1 and _NORM.search(name)
    ]
    if not norms:
        return None
    length = max(norms)
    widths = Counter(tensor.shape[1] for tensor in first.values() if tensor.ndim == 2)
    whole = widths[length]
    cut = sum(count for width, count in widths.items() if -(-width // len(files)) == length)
    return None if whole == cut else "tp" if whole > cut else "fsdp"


class ShardMerger:
    """Makes one lazy tensor of each name's pieces."""

    def __init__(self, checkpoint: Checkpoint, files: Sequence[Tensors], sharding: Sharding):
        self._where = checkpoint.name
        self._count = len(files)
        self._sharding = sharding
        self._pieces: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._homes: dict[str, list[str]] = defaultdict(list)
        labels = checkpoint.files or [f"rank {rank}" for rank in range(len(files))]
        filled = {name for file in files for name, piece in file.items() if piece.numel()}
        for label, file in zip(labels, files, strict=True):
            for name, piece in file.items():
                # A rank with no rows may have saved an empty tensor of any shape.
                if piece.numel() or (name not in filled and name not in self._pieces):
                    self._pieces[name].append(piece)
                    self._homes[name].append(label)
        self._cuts: dict[str, int] = {}
        self._short: list[str] = []

    def by_rows(self) -> dict[str, torch.Tensor]:
        """Everything joined on dim 0, which is all that can be done without a model."""
        return {name: self._along(name, 0) for name in self._pieces}

    def to_fit(
        self, model: nn.Module, steps: Callable[[Tensors], Tensors]
    ) -> dict[str, torch.Tensor]:
        """Joined so that `steps` give the model's shapes. A misfit is left for the plan to name."""
        own = model.state_dict(keep_vars=True)
        known = full_shapes.placed(self._pieces, own)
        joined = {name: self._join(name, whole) for name, whole in known.items()}
        others = {name: each for name, each in self._pieces.items() if name not in known}
        most = max((each[0].ndim for each in others.values()), default=0)
        dims = range(1 if self._sharding == "fsdp" else most)
        known |= full_shapes.by_trial(others, joined, own, dims, steps)
        for name, each in others.items():
            if name in known:
                joined[name] = self._join(name, known[name])
            else:
                joined[name] = self._along(name, 0) if self._sharding == "fsdp" else each[0]
        self._check(model, known, joined)
        return {name: joined[name] for name in self._pieces}

    def _check(self, model: nn.Module, known: Mapping[str, FullShape], joined: Tensors) -> None:
        if not known and self._sharding == "tp":
            raise CheckpointError(
                f"{type(model).__name__} has no place for the tensors of {self._where} "
                f"({join_names(self._pieces, 3)}), so its rank files cannot be joined. "
                "Check the config, model_class and layout."
            )
        if len(self._short) > len(self._cuts):
            name = self._short[0]
            raise CheckpointError(
                f"The {self._count} rank files of {self._where} make {name} "
                f"{list(joined[name].shape)}, and the model needs {list(known[name].shape)}; "
                f"{len(self._short) - 1} more tensors fall short. The last rank's file is missing, "
                "or the config is another model's."
            )
        if self._sharding == "tp" and (fused := full_shapes.fused(self._cuts, known, model)):
            raise CheckpointError(
                f"The rank files of {self._where} cut {join_names(fused, 2)}, which fuse several "
                "projections, and do not say how each rank arranged them. If each holds the next "
                "rows of every tensor, pass checkpoint_sharding='fsdp'. Otherwise add a step of "
                "the stage 'rank' that unfuses them."
            )

    def _along(self, name: str, dim: int) -> torch.Tensor:
        pieces = self._pieces[name]
        joined = pieces[0] if all(not p.ndim for p in pieces) else concatenated(pieces, dim)
        if joined is None:
            shapes = (f"{list(p.shape)} in {home}" for p, home in self._with_homes(name))
            raise CheckpointError(
                f"The pieces of {name} in {self._where} cannot be joined on dim {dim}: "
                f"{join_names(shapes, 4)}. Check checkpoint_sharding, and that the files are of "
                "one save."
            )
        return joined

    def _with_homes(self, name: str) -> list[tuple[torch.Tensor, str]]:
        return list(zip(self._pieces[name], self._homes[name], strict=True))

    def _join(self, name: str, whole: FullShape) -> torch.Tensor:
        pieces, shape = self._pieces[name], whole.shape
        if all(piece.shape == shape for piece in pieces):
            return self._replicated(name, 0, len(pieces)) if whole.learned else pieces[0]
        dims = [0]
        if self._sharding == "tp":
            alike = [piece.shape for piece in pieces if piece.ndim == len(shape)]
            dims = [d for d, size in enumerate(shape) if any(s[d] != size for s in alike)]
        if len(dims) != 1 or not shape:
            return pieces[0] if pieces[0].shape != shape else self._along(name, 0)
        dim, joined = dims[0], self._along(name, dims[0])
        if joined.ndim != len(shape):
            return joined
        size, total, share = shape[dim], joined.shape[dim], pieces[0].shape[dim]
        even = all(piece.shape == pieces[0].shape for piece in pieces)
        if total < size:
            self._short.append(name)
            return joined
        self._cuts[name] = dim
        if total == size or not even:
            return joined
        if self._sharding == "fsdp":
            return (
                self._unpadded(name, joined, size) if share == -(-size // len(pieces)) else joined
            )
        if not size or size % share or total % size:
            return joined
        # Fewer KV heads than ranks: neighbouring ranks hold the same one.
        repeats = total // size
        starts = range(0, len(pieces), repeats)
        return torch.cat([self._replicated(name, at, repeats) for at in starts], dim)

    def _replicated(self, name: str, start: int, count: int) -> torch.Tensor:
        (first, first_home), *others = self._with_homes(name)[start : start + count]
        # Zeros stand in for a row-split layer's bias, and pad a tensor of one row under FSDP.
        padded = self._sharding == "fsdp" and first.shape[:1] == (1,)
        may_be_zero = padded or (name.endswith("bias") and count == len(self._pieces[name]))

        def check() -> None:
            expected = sample(first)
            samples = [(sample(piece), home) for piece, home in others]
            if may_be_zero and not any(values.any() for values, _ in samples):
                return
            for values, home in samples:
                if not torch.equal(values, expected):
                    raise CheckpointError(
                        f"{name} should be the same in {first_home} and {home} of {self._where}, "
                        "but its values differ. The files are of different saves, or were cut in "
                        "a way that needs a step of the stage 'rank'."
                    )

        return checked(first, check) if others else first

    def _unpadded(self, name: str, joined: torch.Tensor, rows: int) -> torch.Tensor:
        def check() -> None:
            if sample(joined[rows:]).any():
                raise CheckpointError(
                    f"{name} has {len(joined)} rows in {self._where} and {rows} in the model, and "
                    "the extra rows are not padding, since they are not zero. Check the config."
                )

        return checked(joined[:rows], check)
