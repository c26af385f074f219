"""A parameter as plugins see it while a plan is made."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig

    from loadstone.lowbit.encoding import Encoding


@dataclass(frozen=True)
class Param:
    """A parameter or a saved buffer of the model, before anything wraps or renames it.

    Attributes:
        name: its dotted name. That of an attached adapter's parameter is within the ``PeftModel``.
        shape: its whole shape.
        dtype: the dtype that it has when dense.
        module: the module that owns it.
        attribute: its name within that module.
        tied: its other names, if it is shared.
        is_buffer: whether it is a buffer.
        input_dim: if it is the weight of a linear map, the dim that the inputs meet: 1 for
            ``nn.Linear``, 0 for GPT-2's ``Conv1D``, 1 or 2 for stacked experts. Otherwise None.
        encoding: how it is to be stored if it is low-bit. None while quantizers are being asked.
        is_head: whether it is the weight of the output projection, or is tied to that.
        layer: the index of its layer and the number of layers, if a ``ModuleList`` holds it.
        config: that of the innermost transformers model that holds it, if any does.

    Only quantizers are given `is_head`, `layer` and `config`.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    module: torch.nn.Module
    attribute: str
    tied: tuple[str, ...] = ()
    is_buffer: bool = False
    input_dim: int | None = None
    encoding: Encoding | None = None
    is_head: bool = False
    layer: tuple[int, int] | None = None
    config: PreTrainedConfig | None = field(default=None, repr=False, compare=False)

    @property
    def column_dim(self) -> int:
        """The dim along which an encoding's groups run: the inputs, or an embedding's features."""
        return len(self.shape) - 1 if self.input_dim is None else self.input_dim
