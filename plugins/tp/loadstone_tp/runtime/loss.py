"""Vocabulary-parallel cross-entropy: each rank upcasts and exponentiates only its own logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from loadstone_tp.runtime.collectives import TPGroup, reduce_from_tp


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor, tp: TPGroup) -> torch.Tensor:
    """The loss of each token. `logits` is this rank's shard, and `labels` are relative to it."""
    logits = logits.float()
    highest = tp.all_reduce_(logits.detach().amax(-1), dist.ReduceOp.MAX)
    shifted = logits - highest.unsqueeze(-1)
    remote = (labels < 0) | (labels >= logits.shape[-1])
    picked = shifted.gather(-1, labels.masked_fill(remote, 0).unsqueeze(-1)).squeeze(-1)
    partial = torch.stack([shifted.exp().sum(-1), picked.masked_fill(remote, 0)])
    total, target = reduce_from_tp(partial, tp)
    losses: torch.Tensor = total.log() - target
    return losses


def make_causal_loss(sizes: Sequence[int], tp: TPGroup) -> Callable[..., torch.Tensor]:
    """Make a replacement for transformers' ``ForCausalLMLoss``, with the same arguments."""

    def loss(
        logits: torch.Tensor,
        labels: torch.Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: torch.Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets = shift_labels.reshape(-1).to(logits.device)
        ignored = targets == ignore_index
        valid = ignored | ((targets >= 0) & (targets < sum(sizes)))
        torch._assert_async(valid.all(), "A label is outside the vocabulary.")
        local = tp.local_shard(logits.reshape(len(targets), sum(sizes)), sizes)
        losses = _cross_entropy(local, targets - sum(sizes[: tp.rank]), tp).masked_fill(ignored, 0)
        count = (~ignored).sum() if num_items_in_batch is None else num_items_in_batch
        return losses.sum() / torch.as_tensor(count, device=losses.device)

    return loss
