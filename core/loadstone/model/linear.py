"""Which parameters are the weights of linear maps, or tables of embeddings."""

from torch import nn
from transformers.pytorch_utils import Conv1D

_EXPERT_WEIGHTS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "weight")


def input_dim(module: nn.Module, attribute: str) -> int | None:
    """The dim of a linear weight that has the input features, or None for other parameters."""
    parameter = module._parameters.get(attribute)
    if parameter is None:
        return None
    if parameter.ndim == 3 and attribute in _EXPERT_WEIGHTS and _holds_experts(module):
        return 1 if _experts_are_transposed(module) else 2
    if attribute != "weight" or parameter.ndim != 2:
        return None
    if isinstance(module, nn.Linear):
        return 1
    return 0 if isinstance(module, Conv1D) else None


def is_embedding(module: nn.Module) -> bool:
    """Whether a module looks rows of its weight up. With ``max_norm``, it also rewrites them."""
    return isinstance(module, nn.Embedding) and module.max_norm is None


def column_dim(module: nn.Module, attribute: str) -> int | None:
    """The dim along which a module can take a weight in groups, or None if it cannot."""
    return 1 if attribute == "weight" and is_embedding(module) else input_dim(module, attribute)


def _holds_experts(module: nn.Module) -> bool:
    return hasattr(module, "is_transposed") or type(module).__name__.endswith("Experts")


def _experts_are_transposed(module: nn.Module) -> bool:
    """Most classes have a flag. In the others, gate_up_proj is twice as wide as down_proj."""
    if hasattr(module, "is_transposed"):
        return bool(module.is_transposed)
    fused, down = (module._parameters.get(name) for name in ("gate_up_proj", "down_proj"))
    return fused is not None and down is not None and fused.shape[2] == 2 * down.shape[1]
