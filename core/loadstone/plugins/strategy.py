"""What a strategy answers: the part of a parameter that a rank holds, and changes to the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal, get_args

from loadstone.base.errors import PluginError

if TYPE_CHECKING:
    import torch

    from loadstone.lazy.region import Region

ChangeStage = Literal["lora", "tensor_parallel", "checkpointing", "fsdp", "loaded"]


@dataclass(frozen=True)
class Shard:
    """The part of a parameter that this rank holds. It is plain data, which `save` inverts.

    Attributes:
        region: the part.
        spans: if given, what is held along `dim`, in place of the region's range there: ranges of
            the parameter, joined in this order. A number among them stands for that many zeros.
        gathered: whether the module gets the other ranks' parts back before it computes, as under
            FSDP. It then keeps its shape while changes are applied, and a low-bit weight stays
            canonical and may be cut only by its first stored dim. Otherwise the module has the
            shard's shape from the start.
        place: given the loaded values and the empty tensor that the changes left in their place,
            returns what the module is to hold, such as a ``DTensor``. For a low-bit weight it is
            called for each stored tensor.
        offloaded: whether the part is loaded into the CPU's memory, whatever the device.
        note: what the plan shows beside the parameter.
    """

    region: Region
    _: KW_ONLY
    dim: int = 0
    spans: Sequence[range | int] | None = None
    gathered: bool = False
    place: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    offloaded: bool = False
    note: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.spans is None:
            return self.region.shape
        size = sum(len(span) if isinstance(span, range) else span for span in self.spans)
        return self.region.along(self.dim, 0, size).shape


@dataclass(frozen=True)
class ModelChange:
    """A change to the module tree.

    Attributes:
        name: what the plan shows.
        apply: changes the model in place and returns None, or returns a wrapper around it.
            It may move and rename modules, but a module that owns parameters must survive.
        stage: changes run in the order ``"lora"``, ``"tensor_parallel"``, ``"checkpointing"``,
            ``"fsdp"``, all on the meta device, and ``"loaded"`` once the weights are in.
        strategy: the name, as ``strategy=`` takes it, of the strategy that this delivers.
        notes: sentences for the plan, such as why a block stays whole. All ranks give the same.
        simulate: stands in for `apply` when `plan` estimates a training step, with no process
            group, on a model whose tensors have shapes and no values. Those that the step makes
            count as activations. It also gets a function ``hold(nbytes)``, whose result counts as
            that many gathered bytes for as long as it is referred to.
    """

    name: str
    apply: Callable[[torch.nn.Module], torch.nn.Module | None]
    _: KW_ONLY
    stage: ChangeStage
    strategy: str | None = None
    notes: Sequence[str] = ()
    simulate: Callable[[torch.nn.Module, Callable[[int], object]], None] | None = None

    def __post_init__(self) -> None:
        if self.stage not in get_args(ChangeStage):
            raise PluginError(f"Change {self.name!r}: stage must be in {get_args(ChangeStage)}.")
