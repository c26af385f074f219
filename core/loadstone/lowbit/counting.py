"""Counting a low-bit model's parameters as those of the dense model."""

from __future__ import annotations

from torch import nn

from loadstone.lowbit.module import LowBit


class ParameterCount:
    """Stands in for a model's ``num_parameters``, which would count packed words.

    It shares the model's tables. Holding the model would make a cycle, and delay its freeing.
    """

    def __init__(self, model: nn.Module):
        self._tables = {"_modules": model._modules, "_parameters": model._parameters}

    def __call__(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        model = nn.Module()
        vars(model).update(self._tables)
        total, left_out = 0, set()
        for module in model.modules():
            if exclude_embeddings and isinstance(module, nn.Embedding):
                left_out.add(id(module.weight))
            if isinstance(module, LowBit):
                left_out |= {
                    id(p) for k, p in module._parameters.items() if module.weight_behind(k)
                }
                if not only_trainable:
                    total += sum(held.elements for held in module._held.values())
        counted = (p for p in model.parameters() if p.requires_grad or not only_trainable)
        return total + sum(p.numel() for p in counted if id(p) not in left_out)
