"""Layouts and their steps: how a checkpoint's names and shapes become the model's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from loadstone.base.errors import PluginError

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig

    from loadstone.checkpoint import Checkpoint

    Tensors = Mapping[str, torch.Tensor]

Stage = Literal["decode", "rank", "model", "final"]


@dataclass(frozen=True)
class StepContext:
    """What a step may consult.

    Attributes:
        checkpoint: the checkpoint as it was opened.
        config: the model's config. None in the ``decode`` stage, and for a model that has none.
        model: the model, usually on the meta device. None in the ``decode`` stage.
        ranks: how many tensor-parallel rank files there are, while the tensors are those of one:
            in the stages ``decode`` and ``rank``, and in `Layout.derive_config`. Otherwise 1.
            The files may turn out to be whole copies.
        overrides: in `Layout.derive_config`, the dict given as ``config=``. The core applies it
            afterwards, so it is the place to ask for what the files cannot tell.
        quantization_config: in the ``decode`` stage, how the checkpoint is quantized, if it is.
        notes: in the ``decode`` stage, a step may append sentences for the plan to show.
    """

    checkpoint: Checkpoint
    config: PreTrainedConfig | None = None
    model: torch.nn.Module | None = None
    ranks: int = 1
    overrides: Mapping[str, Any] = field(default_factory=dict)
    quantization_config: Mapping[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """A named function from one mapping of tensors to another, written in plain torch.

    Attributes:
        name: unique among the steps that run together; the plan shows it.
        apply: gets the whole mapping and returns a new one. A tensor that it leaves out is
            dropped without a warning.
        stage: ``"decode"`` runs before the layout is detected, ``"rank"`` on each rank file
            before they are joined, ``"model"`` on the joined tensors, and ``"final"`` once they
            have the model's names. Within a stage, steps run in the order given.
        architectures: the ``model_type`` values that it is for; empty for all.
        layout: for a step that is answered alone, the layout that it extends; None for all.
        before: for a step that is answered alone, the step that it must precede.
        decodes: the ``quant_method`` of a ``quantization_config`` that this step reads. It then
            runs only for such checkpoints, in any stage.
        find_config: for a format that may be declared elsewhere, such as in a file of its own. If
            no ``quant_method`` is named, it gets the checkpoint and the contents of its config,
            and returns the ``quantization_config`` for this step, or None.
    """

    name: str
    apply: Callable[[Tensors, StepContext], Tensors]
    _: KW_ONLY
    stage: Stage = "model"
    architectures: Sequence[str] = ()
    layout: str | None = None
    before: str | None = None
    decodes: str | None = None
    find_config: Callable[[Checkpoint, Mapping[str, Any]], Mapping[str, Any] | None] | None = None

    def __post_init__(self) -> None:
        if self.stage not in get_args(Stage):
            raise PluginError(f"Step {self.name!r}: stage must be one of {get_args(Stage)}.")
        if isinstance(self.architectures, str):
            object.__setattr__(self, "architectures", (self.architectures,))
        if self.stage == "decode" and (self.layout or self.architectures):
            raise PluginError(
                f"Step {self.name!r} runs before the layout and the architecture are known, "
                "so it cannot be limited to either."
            )


@dataclass(frozen=True)
class Layout:
    """One convention for naming and arranging a model's tensors.

    Attributes:
        name: what ``layout=`` takes.
        detect: whether these names and shapes follow the convention.
        steps: what turns them into the names and shapes of the layout `then`.
        then: the layout whose steps follow; None if these steps end at the model's own names.
        derive_config: the contents of a ``config.json`` for a checkpoint that has none, from
            the tensors and the context. None if the files cannot tell.
        priority: of the layouts that detect a checkpoint, the highest is used.
    """

    name: str
    _: KW_ONLY
    detect: Callable[[Tensors], bool]
    steps: Sequence[Step] = ()
    then: str | None = "hf"
    derive_config: Callable[[Tensors, StepContext], Mapping[str, Any] | None] | None = None
    priority: int = 0
