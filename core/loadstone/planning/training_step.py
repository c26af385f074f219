"""One forward and backward pass of a model of shape tensors, as transformers' Trainer makes it."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from loadstone.base.errors import OptionError
from loadstone.base.training import Training


def set_up_step(model: nn.Module, step: Training) -> None:
    """`model` is the one inside any wrapper."""
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel) or model.main_input_name != "input_ids":
        raise OptionError(
            f"train= needs a transformers model that reads tokens, and {name} is none."
        )
    # Flash and flex attention need real memory, and keep the same tensors as fused sdpa does.
    if model.config._attn_implementation not in ("eager", "sdpa"):
        model.set_attn_implementation("sdpa")
    if step.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise OptionError(f"{name} does not support gradient checkpointing.")
        # Older releases of transformers have only the second name, which newer ones deprecate.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


@contextmanager
def training_modes(on_cpu: bool) -> Iterator[None]:
    with (
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
        nullcontext() if on_cpu else _AcceleratorKernels(),
    ):
        yield


def forward(wrapped: nn.Module, model: nn.Module, step: Training) -> torch.Tensor:
    """The loss, or the mean of the first output if there is none. Other outputs are dropped."""
    dtype = getattr(torch, step.autocast or "bfloat16")
    with torch.autocast("cpu", dtype, enabled=step.autocast is not None):
        first: torch.Tensor = wrapped.train()(**_batch(model, step))[0]
        return first.mean()


def backward(loss: torch.Tensor) -> None:
    # Given a tensor, this would turn the function mode off while layers are run again.
    torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])


def _batch(model: Any, step: Training) -> dict[str, Any]:
    """Sequences without padding, which end as a classifier may need them to."""
    accepted = inspect.signature(model.forward).parameters
    ids = torch.full((step.batch_size, step.sequence_length), 3, device="cpu")
    if isinstance(end := getattr(model.config, "eos_token_id", None), int):
        ids = F.pad(ids[:, 1:], (0, 1), value=end)
    batch: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if type(model).__name__.endswith("ForSequenceClassification"):
        dtype = torch.float32 if model.config.num_labels == 1 else torch.int64
        batch["labels"] = ids.new_zeros(step.batch_size, dtype=dtype)
    elif "labels" in accepted:
        batch["labels"] = torch.zeros_like(ids)
    elif "decoder_input_ids" in accepted:
        batch["decoder_input_ids"] = ids
    return batch | ({"use_cache": False} if "use_cache" in accepted else {})


class _AcceleratorKernels(TorchFunctionMode):
    """Unlike the CPU, accelerators fuse attention with dropout, and keep masks as bytes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            named = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
            tensors = [named[name] for name in ("query", "key", "value")]
            if torch.is_autocast_enabled("cpu"):
                tensors = [each.to(torch.get_autocast_dtype("cpu")) for each in tensors]
            mask = named.get("attn_mask")
            bias = None if mask is None else mask.to(tensors[0].dtype)
            return _FusedAttention.apply(*tensors, bias)  # type: ignore[no-untyped-call]
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, bias: Any) -> Any:
        *batch, heads, tokens, _ = query.shape
        first = query[..., :1].transpose(-2, -3).expand(*batch, tokens, heads, value.shape[-1])
        output = first.clone(memory_format=torch.contiguous_format).transpose(-2, -3)
        log_sum_exp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in pairs)
