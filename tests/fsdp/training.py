"""Three optimizer steps on several ranks, and the same on one process's joined batch."""

import torch
import torch.distributed as dist
from torch import nn

STEPS = 3
ROWS = 12  # Of a step's batch: 1, 2, 3 and 4 ranks divide it.


def batch(step, index=0, count=1):
    tokens = torch.randint(3, 128, (ROWS, 6), generator=torch.Generator().manual_seed(step))
    own = tokens.chunk(count)[index]
    return {"input_ids": own, "labels": own}


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def sgd(model):
    """Unlike Adam, it would show a gradient that is wrong by a factor."""
    trainable = [each for each in model.parameters() if each.requires_grad]
    return torch.optim.SGD(trainable, lr=0.3, momentum=0.5, weight_decay=0.01, foreach=True)


def train(model, tp=None, optimizer=None, steps=range(STEPS)):
    """Each step's mean loss and gradient norm, and then the outputs for a batch that all share.

    With `tp`, the ranks in a tensor-parallel group, it takes this rank's rows of each batch.
    """
    model.train()
    optimizer = optimizer or sgd(model)
    share = (dist.get_rank() // tp, dist.get_world_size() // tp) if tp else (0, 1)
    losses, norms = [], []
    for step in steps:
        loss = model(**batch(step, *share))[0]
        loss.backward()
        norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 1.5)))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach().float())
    losses = torch.stack(losses)
    if tp:
        dist.all_reduce(losses, dist.ReduceOp.AVG)
    with torch.no_grad():
        logits = model.eval()(**batch(99))[1]
    return {"losses": losses, "norms": torch.stack(norms), "logits": logits}


def assert_same(results, expected):
    for result in results:
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def units(model):
    from torch.distributed.fsdp import FSDPModule

    return [name for name, each in model.named_modules() if name and isinstance(each, FSDPModule)]


def sharded(model):
    return {
        name
        for name, parameter in model.named_parameters()
        if any(each.is_shard() for each in getattr(parameter, "placements", ()))
    }


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 23), nn.Linear(23, 16)
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.shift = nn.Parameter(torch.randn(1, 16))

    def forward(self, hidden):
        return hidden + self.gain * self.down(self.up(hidden).tanh()) + self.shift


class Custom(nn.Module):
    """No transformers model. It has scalars, fewer rows than ranks, and a head to leave whole."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(128, 16)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.quantizer = nn.Linear(16, 128)
        self.spare = nn.Linear(2, 2)

    def get_non_sharded_modules(self):
        return [self.quantizer, "spare"]

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = block(hidden)
        logits = nn.functional.linear(hidden, self.quantizer.weight, self.quantizer.bias)
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits
