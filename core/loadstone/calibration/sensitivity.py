"""How much a model's outputs change for an error in each weight, from one backward pass.

For errors of variance ``v``, the KL divergence is about ``v * sum(|g|^2 * |x|^2) / 2`` over the
tokens. Here ``x`` is a token's input, and ``g`` is the gradient of its output under labels that are
drawn from the model. The product is taken for each token, since a text's first token often has a
huge gradient and a tiny input, or the reverse.

Calibration removes most of the error that meets the inputs' mean or their few large channels. So
the estimate is mainly made from inputs that are centred, and scaled to their geometric mean.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from loadstone.calibration.batches import Batch, run_batch
from loadstone.calibration.gptq import mean_squares
from loadstone.calibration.heap import Heap
from loadstone.calibration.scratch import scratch_file
from loadstone.calibration.streamed import Weight
from loadstone.lazy.region import Region
from loadstone.lazy.stored import Stored
from loadstone.model.linear import is_embedding
from loadstone.planning.calibration import PROBE_LENGTH, PROBE_TOKENS

_SPILLED_BYTES = 1 << 16
# What the inputs count for as they are, in a geometric mean. It was fitted to the losses that GPTQ
# left in the layers of SmolLM2-1.7B.
_RAW_SHARE = 1 / 8


class _Probe:
    def __init__(self) -> None:
        #: For each use that awaits its gradients, ``|x|^2`` of the raw and the whitened inputs.
        self.norms: dict[Weight, list[torch.Tensor]] = defaultdict(list)
        self.losses: dict[Weight, Any] = defaultdict(lambda: torch.zeros(2, device="cpu"))
        self.lookups: dict[Weight, float] = defaultdict(float)
        self._heap = Heap()

    def forward(self, weight: Weight, matrix: int, inputs: torch.Tensor) -> None:
        self._heap.trim()
        # The mean is shrunk, so that something is left of a single token.
        centred = inputs - inputs.sum(0) / (len(inputs) + 1)
        energy = mean_squares([centred])
        whitened = centred.square_() @ (energy.log().mean().exp() / energy)
        self.norms[weight].append(torch.stack([inputs.norm(dim=1).square(), whitened]))

    def backward(self, weight: Weight, gradients: torch.Tensor) -> None:
        """Uses get their gradients in reverse order, and one that leads to no output gets none."""
        while self.norms[weight]:
            if (norms := self.norms[weight].pop()).shape[1] == len(gradients):
                self.losses[weight] += (norms @ gradients.norm(dim=1).square()).cpu()
                return

    def watch_lookups(self, weight: Weight, module: nn.Module) -> Any:
        def record(gradients: torch.Tensor) -> None:
            self.lookups[weight] += float(gradients.square().sum())

        def hook(module: nn.Module, arguments: Any, rows: torch.Tensor) -> torch.Tensor:
            rows.requires_grad_().register_hook(record)
            return rows.clone()  # The model may change it in place.

        return module.register_forward_hook(hook)

    def sensitivity(self, weight: Weight) -> float:
        raw, whitened = self.losses[weight].tolist()
        return self.lookups[weight] + float(raw**_RAW_SHARE * whitened ** (1 - _RAW_SHARE))


def probe_batches(batches: Sequence[Batch]) -> list[Batch]:
    """A backward pass costs three forward ones, and a few short texts are enough."""
    if any(list(batch.keywords) != ["input_ids"] for batch in batches):
        return list(batches[:2])
    rows = [row[None, :PROBE_LENGTH] for batch in batches for row in batch.keywords["input_ids"]]
    return [Batch.of_ids(row) for row in rows[: PROBE_TOKENS // PROBE_LENGTH]]


def measure_sensitivity(
    model: nn.Module,
    weights: Sequence[Weight],
    batches: Sequence[Batch],
    seed: int,
    advance: Callable[[int], None],
) -> dict[Weight, float]:
    """For each weight, the loss for errors of variance 1 in all of its values, up to a factor."""
    probe, generator, hooks = _Probe(), torch.Generator().manual_seed(seed), []
    for weight in weights:
        weight.observer = probe
        names = (slot.name.rpartition(".")[0] for slot in weight.job.match.slots)
        modules = filter(is_embedding, map(model.get_submodule, names))
        hooks += [probe.watch_lookups(weight, module) for module in dict.fromkeys(modules)]
    # A model of images or sound has no embedding, so its gradients start at its other parameters.
    small = [each.requires_grad_() for each in model.parameters() if each.is_floating_point()]
    for batch in batches:
        with torch.enable_grad(), _spilled_activations():
            outputs = run_batch(model, batch)
            values, gradients = _random_gradient(outputs, generator)
            values.backward(gradients)
        probe.norms.clear()
        advance(1)
    for each in small:
        each.requires_grad_(False).grad = None
    for hook in hooks:
        hook.remove()
    return {weight: probe.sensitivity(weight) for weight in weights}


def _random_gradient(outputs: Any, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs, and a gradient whose mean square is the curvature of the loss in them."""
    logits = getattr(outputs, "logits", None)
    if logits is None or logits.shape[-1] == 1:
        values = next(t for t in tree_leaves(outputs) if torch.is_tensor(t) and t.requires_grad)
        noise = torch.randn(values.shape, generator=generator, device="cpu")
        return values, noise.to(values)
    chances = logits.detach().softmax(-1).flatten(0, -2).cpu()
    labels = torch.multinomial(chances, 1, generator=generator)
    chances.scatter_add_(1, labels, torch.full_like(labels, -1, dtype=chances.dtype))
    return logits, chances.view(logits.shape).to(logits)


@contextmanager
def _spilled_activations() -> Iterator[None]:
    """Autograd keeps the activations of every layer, which go to a file instead."""
    with scratch_file() as file:

        def pack(tensor: torch.Tensor) -> Any:
            is_large = type(tensor) is torch.Tensor and tensor.nbytes > _SPILLED_BYTES
            if not is_large:
                return tensor
            # A kernel's backward pass may rely on the strides that its forward pass gave.
            order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
            return file.append(tensor.permute(order)), order, tensor.device

        def unpack(saved: torch.Tensor | tuple[Stored, list[int], torch.device]) -> torch.Tensor:
            if isinstance(saved, torch.Tensor):
                return saved
            node, order, device = saved
            values = node.read(Region.whole(node.shape)).to(device)
            return values.permute([order.index(dim) for dim in range(len(order))])

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
