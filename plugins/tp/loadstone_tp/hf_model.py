"""What the plugin asks of a transformers model. Only this module uses its private names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.pytorch_utils import Conv1D

from loadstone import Param

#: The names under which models take and return their cache.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
#: A layer with one of these is only a matmul or a look-up, and holds no count of heads.
PLAIN_FORWARDS = (nn.Linear.forward, nn.Embedding.forward, Conv1D.forward)


def unwrap(model: nn.Module) -> Any:
    """The outermost transformers model within any wrappers, or else the model itself."""
    return next((m for m in model.modules() if isinstance(m, PreTrainedModel)), model)


def uses_flex_attention(model: nn.Module) -> bool:
    configs = (each.config for each in model.modules() if isinstance(each, PreTrainedModel))
    return any(config._attn_implementation == "flex_attention" for config in configs)


def has_causal_loss(model: Any) -> bool:
    # A model with no loss type logs a warning when it is asked for its loss function.
    return bool(getattr(model, "loss_type", None)) and model.loss_function is ForCausalLMLoss


def find_vocabulary_weights(module: nn.Module, params: Mapping[str, Param]) -> list[str]:
    """The weights of the embedding and the LM head, if `module` itself is a transformers model."""
    if not isinstance(module, PreTrainedModel):
        return []
    try:
        layers = [module.get_input_embeddings(), module.get_output_embeddings()]
    except (NotImplementedError, AttributeError):
        return []
    names = find_param_names([getattr(layer, "weight", None) for layer in layers], params)
    return [name for name in names if len(params[name].shape) == 2]


def find_lm_head(model: nn.Module) -> str | None:
    inner = unwrap(model)
    head = inner.get_output_embeddings() if isinstance(inner, PreTrainedModel) else None
    return next((name for name, module in model.named_modules() if module is head), None)


def find_param_names(tensors: Iterable[object], params: Mapping[str, Param]) -> list[str]:
    ids = {id(tensor) for tensor in tensors}
    return [name for name, p in params.items() if id(getattr(p.module, p.attribute)) in ids]
