"""What a strategy answers: the part of a parameter that a rank holds, and changes to the model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal, get_args

from loadstone.errors import PluginError

if TYPE_CHECKING:
    import torch

    from loadstone.lazy.region import Region

ChangeStage = Literal["tensor_parallel", "lora", "checkpointing", "fsdp", "loaded"]


@dataclass(frozen=True)
class Shard:
    """The part of a parameter that this rank holds.

    Attributes:
        region: the part, within the parameter or within `view` of it.
        view: rearranges the whole lazy tensor first, in plain torch: to pad heads, repeat them,
            or regroup fused parts, so that each rank's share is one box.
        place: turns the loaded part into what the module holds, such as a ``DTensor``.
    """

    region: Region
    _: KW_ONLY
    view: Callable[[torch.Tensor], torch.Tensor] | None = None
    place: Callable[[torch.Tensor], torch.Tensor] | None = None


@dataclass(frozen=True)
class ModelChange:
    """A change to the module tree.

    Attributes:
        name: what the plan shows.
        apply: changes the model in place and returns None, or returns a wrapper around it.
            It may move and rename modules, but a module that owns parameters must survive.
        stage: changes run in the order ``"tensor_parallel"``, ``"lora"``, ``"checkpointing"``,
            ``"fsdp"``, all on the meta device, and ``"loaded"`` once the weights are in.
        strategy: the name, as ``strategy=`` takes it, of the strategy that this delivers.
    """

    name: str
    apply: Callable[[torch.nn.Module], torch.nn.Module | None]
    _: KW_ONLY
    stage: ChangeStage
    strategy: str | None = None

    def __post_init__(self) -> None:
        if self.stage not in get_args(ChangeStage):
            raise PluginError(f"Change {self.name!r}: stage must be in {get_args(ChangeStage)}.")
