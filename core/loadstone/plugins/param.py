"""A parameter as plugins see it while a plan is made."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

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

    @property
    def column_dim(self) -> int:
        """The dim along which an encoding's groups run: the inputs, or an embedding's features."""
        return len(self.shape) - 1 if self.input_dim is None else self.input_dim
