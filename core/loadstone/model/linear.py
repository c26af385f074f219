"""Which parameters are the weights of linear maps."""

from torch import nn
from transformers.pytorch_utils import Conv1D


def input_dim(module: nn.Module, attribute: str) -> int | None:
    """The dim of a parameter that the inputs meet, or None if it is no linear weight."""
    parameter = module._parameters.get(attribute)
    if attribute != "weight" or parameter is None or parameter.ndim != 2:
        return None
    if isinstance(module, nn.Linear):
        return 1
    return 0 if isinstance(module, Conv1D) else None


def has_plain_forward(kind: type[nn.Module]) -> bool:
    """Whether a class computes its weight's linear map, adds its bias, and does nothing else."""
    return kind.forward in (nn.Linear.forward, Conv1D.forward)
