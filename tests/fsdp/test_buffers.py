"""Buffers under each strategy, against PyTorch's DistributedDataParallel."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from loadstone_fsdp import DDP, HSDP
from torch import nn

import loadstone
from tests.fsdp.training import batch, sgd
from tests.models import tiny


class Tracking(nn.Module):
    """Its outputs depend on buffers of several kinds, which its batches change."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
        self.register_buffer("seen", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("mean", torch.zeros(2, 4)[0], persistent=False)

    def forward(self, inputs):
        outputs = self.blocks(inputs - self.mean) + self.seen
        if self.training:
            self.mean = 0.5 * (self.mean + inputs.mean(0))
            self.seen[dist.get_rank() % 3] = True
        return outputs


def history(model, defers):
    """Every output and buffer, through accumulation, two passes for one loss, and evaluation."""
    generator, optimizer, seen = torch.Generator().manual_seed(dist.get_rank()), sgd(model), []

    def forward():
        outputs = model(torch.randn(8, 4, generator=generator) + dist.get_rank())
        seen.append([each.detach().clone() for each in (outputs, *model.buffers())])
        return outputs.tanh().mean()

    for _ in range(2):
        model.train()
        with model.no_sync() if defers else contextlib.nullcontext():
            forward().backward()
        (forward() + forward()).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model.eval()
            forward()
    return seen


@pytest.mark.parametrize(
    ("strategy", "size"),
    [("ddp", 3), ("fsdp", 2), (HSDP(shard_size=2), 4), (DDP(broadcast_buffers=False), 2)],
    ids=["ddp", "fsdp", "hsdp", "off"],
)
def test_outputs_and_buffers_equal_those_of_torchs_ddp_at_every_pass(ranks, strategy, size):
    def check():
        ours = loadstone.distribute(Tracking(), strategy)
        broadcasts = getattr(strategy, "broadcast_buffers", True)
        theirs = nn.parallel.DistributedDataParallel(Tracking(), broadcast_buffers=broadcasts)
        found = history(ours, defers := hasattr(ours, "no_sync"))
        # The DDP of torch 2.11 trips autograd's check for changed tensors, which copies avoid.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
            expected = history(theirs, defers)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)

    ranks(size).run(check)


def test_a_cache_may_differ_in_size_and_a_saved_buffer_may_not(ranks):
    def check():
        model, own = loadstone.distribute(Tracking(), "ddp"), torch.ones(1 + dist.get_rank())
        model.register_buffer("cache", own.clone(), persistent=False)
        model.register_buffer("positions", torch.arange(3).expand(2, 3))
        model(torch.randn(8, 4)).sum().backward()
        with torch.inference_mode():
            answer = model.eval()(torch.ones(1, 4)).tolist()
        assert torch.equal(model.cache, own)
        model.register_buffer("queue", own)
        model(torch.randn(8, 4)).sum().backward()
        with pytest.raises(loadstone.RankError, match="queue has different sizes"):
            model(torch.randn(8, 4))
        return answer

    first, second = ranks(2).run(check)
    assert first == second


def test_one_rank_alone_can_evaluate_a_model_whose_buffers_are_only_computed(ranks):
    def check():
        model = loadstone.distribute(tiny(), "ddp")
        model(**batch(0)).loss.backward()
        with torch.no_grad():
            return dist.get_rank() == 0 and model(**batch(1)).loss.isfinite().item()

    assert ranks(2).run(check) == [True, False]
