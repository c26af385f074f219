"""Cross-entropy for which each rank widens and exponentiates only its own tokens' logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from loadstone_tp.running.collectives import Ranks, leave


def cross_entropy(
    own: torch.Tensor, labels: torch.Tensor, start: int, ignored: torch.Tensor, ranks: Ranks
) -> torch.Tensor:
    """The loss of each token, or 0 if `ignored`. `own` has the logits from column `start` on."""
    own = own.float()
    highest = ranks.reduce_(own.detach().amax(-1), dist.ReduceOp.MAX)
    shifted = own - highest.unsqueeze(-1)
    places = labels - start
    foreign = (places < 0) | (places >= own.shape[-1]) | ignored
    picked = shifted.gather(-1, places.masked_fill(foreign, 0).unsqueeze(-1)).squeeze(-1)
    total, target = leave(
        torch.stack([shifted.exp().sum(-1), picked.masked_fill(foreign, 0)]), ranks
    )
    losses: torch.Tensor = total.log() - target
    return losses.masked_fill(ignored, 0)


def causal_loss(sizes: Sequence[int], ranks: Ranks) -> Callable[..., torch.Tensor]:
    """In place of transformers' loss for causal models, with its arguments."""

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
        known = ignored | ((targets >= 0) & (targets < sum(sizes)))
        torch._assert_async(known.all(), "A label is outside the vocabulary.")
        own = ranks.own(logits.reshape(len(targets), sum(sizes)), sizes)
        total = cross_entropy(own, targets, sum(sizes[: ranks.rank]), ignored, ranks).sum()
        count = (~ignored).sum() if num_items_in_batch is None else num_items_in_batch
        return total / torch.as_tensor(count, device=total.device)

    return loss
