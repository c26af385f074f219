"""The strategy's options. Plugin discovery imports this module, so it must not import torch."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from loadstone import LoadRequest, OptionError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from loadstone import Param

#: The planner's style for each of transformers' styles.
STYLES = {
    "colwise": "column",
    "packed_colwise": "column",
    "rowwise": "row",
    "packed_rowwise": "row",
    "colwise_gather_output": "gather",
    "rowwise_split_input": "scatter",
    "embedding_rowwise": "embedding",
    "replicate": "replicate",
    "replicated_with_grad_allreduce": "replicate",
}


@dataclass(frozen=True, kw_only=True)
class TensorParallel:
    """Tensor parallel, for when ``strategy="tp"`` is not enough.

    Attributes:
        size: how many neighbouring ranks share one copy of the model; by default all.
        plan: a style, such as ``"colwise"`` or ``"rowwise"``, for each glob of modules. Only what
            it names is split. By default the model's own plan is used, and the rest is inferred.
        mesh: your own ranks: a process group, or a ``DeviceMesh`` with one axis or with one named
            ``"tp"``.
        example_inputs: a tensor, a tuple or a dict of arguments to trace the model with. Models of
            transformers that take text, images or sound need none.
        split_head: whether each rank holds only its own tokens' rows of the head, and of an
            embedding that is tied to it. That saves memory, but code that computes with the head's
            weight itself, as TRL and fused losses do, would see only those rows.
    """

    name: ClassVar[str] = "tp"

    size: int | None = None
    plan: Mapping[str, str] | None = None
    mesh: DeviceMesh | ProcessGroup | None = field(default=None, repr=False)
    example_inputs: Any = field(default=None, repr=False)
    split_head: bool = False

    def __post_init__(self) -> None:
        if self.size is not None and (type(self.size) is not int or self.size < 1):
            raise OptionError(f"size must be a number of ranks, not {self.size!r}.")
        if not isinstance(self.split_head, bool):
            raise OptionError(f"split_head must be True or False, not {self.split_head!r}.")
        if self.split_head and self.plan is not None:
            raise OptionError("Only what a plan names is split. Name the head in it instead.")
        if not isinstance(self.plan, Mapping | None):
            raise OptionError("plan must be a dict from globs of modules to styles.")
        for pattern, style in (self.plan or {}).items():
            if not isinstance(pattern, str) or not isinstance(style, str) or style not in STYLES:
                raise OptionError(
                    f"The plan gives {pattern!r} the style {style!r}. The styles: "
                    f"{', '.join(STYLES)}."
                )
        if (group := self.process_group()) is not None and self.size not in (None, group.size()):
            raise OptionError(f"size is {self.size}, but the mesh has {group.size()} such ranks.")

    def process_group(self) -> ProcessGroup | None:
        """The process group that `mesh` stands for."""
        if self.mesh is None:
            return None
        from torch.distributed import ProcessGroup
        from torch.distributed.device_mesh import DeviceMesh

        if isinstance(self.mesh, ProcessGroup):
            return self.mesh
        if isinstance(self.mesh, DeviceMesh) and self.mesh.get_coordinate() is not None:
            if self.mesh.ndim == 1:
                return self.mesh.get_group()
            if "tp" in (self.mesh.mesh_dim_names or ()):
                return self.mesh.get_group("tp")
        raise OptionError(
            "mesh must hold this rank, and be a process group, or a DeviceMesh with one axis or "
            "with an axis named 'tp'."
        )

    def rank_and_size(self, request: LoadRequest) -> tuple[int, int]:
        """This rank's index in its tensor-parallel group, and the size of that group."""
        if (group := self.process_group()) is not None:
            return group.rank(), group.size()
        size = self.size or request.world_size
        if request.world_size % size:
            raise OptionError(
                f"TensorParallel(size={size}) needs a multiple of {size} ranks, and there are "
                f"{request.world_size}. Launch them with `torchrun --nproc-per-node {size}`."
            )
        return request.rank % size, size


def find_options(request: LoadRequest) -> TensorParallel | None:
    asked = [s for s in request.strategies if s == "tp" or isinstance(s, TensorParallel)]
    if len(asked) > 1:
        raise OptionError("strategy= names tensor parallel more than once.")
    if not asked:
        return None
    return asked[0] if isinstance(asked[0], TensorParallel) else TensorParallel()


def match_styles(plan: Mapping[str, str], params: Mapping[str, Param]) -> dict[str, str]:
    """The style of each matrix that a plan names, or whose module it names. The last match wins."""
    return {
        name: STYLES[style]
        for pattern, style in plan.items()
        if style in STYLES
        for name, param in params.items()
        if len(param.shape) >= 2 and _matches(pattern, name, *param.tied)
    }


def check_patterns(patterns: Iterable[str], params: Mapping[str, Param]) -> None:
    for pattern in patterns:
        if not any(_matches(pattern, name, *param.tied) for name, param in params.items()):
            raise OptionError(f"The tensor-parallel plan has {pattern!r}, which matches no module.")


def _matches(pattern: str, *names: str) -> bool:
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)
