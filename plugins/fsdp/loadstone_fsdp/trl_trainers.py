"""TRL's trainers for a model that Loadstone loaded, with a strategy or without."""

from __future__ import annotations

from typing import Any

from torch import nn

from loadstone_fsdp.parallel_dims import find_parallel_dims
from loadstone_fsdp.trainer import Trainer
from loadstone_fsdp.trl_support import DPO, GRPO, SFT, with_base


class _ForAnyStrategy:
    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        """A model that has a strategy needs `Trainer` beneath TRL's class."""
        models = (each for each in (kwargs.get("model"), *args) if isinstance(each, nn.Module))
        model = next(models, None)
        has_strategy = model is not None and find_parallel_dims(model) is not None
        return object.__new__(with_base(cls, Trainer) if has_strategy else cls)


class SFTTrainer(_ForAnyStrategy, SFT):
    """``trl.SFTTrainer``, with the same arguments, for a model of any precision and strategy."""


class DPOTrainer(_ForAnyStrategy, DPO):
    """``trl.DPOTrainer``, with the same arguments, for a model of any precision and strategy.

    Unless you give a `ref_model`, the reference is the policy as it was passed in.
    """


class GRPOTrainer(_ForAnyStrategy, GRPO):
    """``trl.GRPOTrainer``, with the same arguments, for a model of any precision and strategy.

    With ``beta > 0``, the reference is the policy as it was passed in.
    """
