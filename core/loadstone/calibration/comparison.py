"""How far a model's outputs are from a reference's, which wait in a file meanwhile."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Group
from torch import nn

from loadstone.base.display import facts, table
from loadstone.base.errors import OptionError
from loadstone.base.units import format_bytes
from loadstone.calibration.batches import Batch, run_batch
from loadstone.calibration.scratch import ScratchFile
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region

_SHOWN_LAYERS = 5
_ROWS_AT_ONCE = 128


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """How a model differs from a reference.

    Attributes:
        kl: the mean KL divergence of its predictions from the reference's, in nats.
        top1: the share of predictions in which both have the same most likely token or class.
        perplexity, reference_perplexity: on the text, for causal language models; otherwise None.
        bytes, reference_bytes: the memory that each model's weights take.
        tokens: how many predictions were compared.
        layers: the error that each block adds when it gets the reference's input, as a share of
            its output. The block that loses most comes first.
    """

    kl: float
    top1: float
    perplexity: float | None
    reference_perplexity: float | None
    bytes: int
    reference_bytes: int
    tokens: int
    layers: Mapping[str, float]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __rich__(self) -> Group:
        lines = [
            ("KL", f"{self.kl:.4f}, over {self.tokens:,} predictions"),
            ("Top-1 agreement", f"{self.top1:.1%}"),
            ("Size", f"{format_bytes(self.bytes)}, against {format_bytes(self.reference_bytes)}"),
        ]
        if self.perplexity is not None and self.reference_perplexity is not None:
            both = f"{self.perplexity:.2f}, against {self.reference_perplexity:.2f}"
            lines.insert(2, ("Perplexity", both))
        worst = [(name, f"{error:.1%}") for name, error in self.layers.items()][:_SHOWN_LAYERS]
        layers = [table(("Loses most", "Error"), worst, right=["Error"])] if worst else []
        return Group(facts(lines), *layers)


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of a model's outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")


def _first_tensor(values: Any) -> torch.Tensor | None:
    first = values[0] if isinstance(values, tuple | list) and values else values
    return first if isinstance(first, torch.Tensor) and first.is_floating_point() else None


def _logits(model: nn.Module, batch: Batch) -> torch.Tensor:
    outputs = run_batch(model, batch)
    logits = outputs if isinstance(outputs, torch.Tensor) else getattr(outputs, "logits", None)
    if logits is None:
        raise OptionError(f"{type(model).__name__} gives no logits to compare. Pass model_class=.")
    return logits


def _read(node: Node) -> torch.Tensor:
    return node.read(Region.whole(node.shape))


class Reference:
    """A model's logits for each batch, and what its blocks take and give for the first."""

    def __init__(
        self,
        model: nn.Module,
        batches: Sequence[Batch],
        scratch: ScratchFile,
        advance: Callable[[int], None],
    ):
        self.batches = batches
        self._blocks: dict[str, tuple[Node, Node]] = {}
        self._logits: list[Node] = []
        inputs: dict[str, Node] = {}

        def before(name: str, arguments: Any) -> None:
            if (values := _first_tensor(arguments)) is not None:
                inputs[name] = scratch.append(values)

        def after(name: str, outputs: Any) -> None:
            if name in inputs and (values := _first_tensor(outputs)) is not None:
                self._blocks[name] = inputs[name], scratch.append(values)

        for index, batch in enumerate(batches):
            with _hooked(dict(_blocks(model)) if index == 0 else {}, before, after):
                self._logits.append(scratch.append(_logits(model, batch)))
            advance(1)

    def compare(
        self, model: nn.Module, is_causal: bool, advance: Callable[[int], None]
    ) -> dict[str, Any]:
        """The fields of a `Comparison`, but for the sizes."""
        sums = torch.zeros(6, dtype=torch.float64, device="cpu")
        for batch, stored in zip(self.batches, self._logits, strict=True):
            found, expected = _logits(model, batch).cpu(), _read(stored)
            if found.shape != expected.shape:
                raise OptionError(
                    f"The models give logits of the shapes {list(expected.shape)} and "
                    f"{list(found.shape)}. They must have the same vocabulary."
                )
            kept, labels = _predictions(batch, found.shape[:-1], is_causal)
            flat = found.flatten(0, -2), expected.flatten(0, -2), labels
            for rows in kept.nonzero().flatten().split(_ROWS_AT_ONCE):
                sums += _measure(*(each[rows] for each in flat))
            advance(1)
        count, divergence, agreeing, labelled, *losses = sums.tolist()
        own, reference = (_exp(loss / labelled) if labelled else None for loss in losses)
        return {
            "kl": max(divergence / count, 0.0),
            "top1": agreeing / count,
            "perplexity": own,
            "reference_perplexity": reference,
            "tokens": int(count),
            "layers": self._layer_errors(model),
        }

    def _layer_errors(self, model: nn.Module) -> dict[str, float]:
        errors = {}

        def before(name: str, arguments: Any) -> Any:
            values, node = _first_tensor(arguments), self._blocks[name][0]
            fits = values is not None and values.shape == node.shape
            return (_read(node).to(values), *arguments[1:]) if fits else None

        def after(name: str, outputs: Any) -> None:
            values, expected = _first_tensor(outputs), _read(self._blocks[name][1])
            if values is not None and values.shape == expected.shape:
                gaps = (values.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
                errors[name] = float(gaps.nanmean())

        inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
        if blocks := {name: block for name, block in _blocks(inner) if name in self._blocks}:
            with _hooked(blocks, before, after):
                run_batch(model, self.batches[0])
        return dict(sorted(errors.items(), key=lambda item: -item[1]))


def _hooked(
    blocks: Mapping[str, nn.Module],
    before: Callable[[str, Any], Any],
    after: Callable[[str, Any], None],
) -> ExitStack:
    stack = ExitStack()
    for name, block in blocks.items():
        stack.enter_context(block.register_forward_pre_hook(lambda _, x, n=name: before(n, x)))
        stack.enter_context(block.register_forward_hook(lambda _, x, y, n=name: after(n, y)))
    return stack


def _predictions(
    batch: Batch, shape: torch.Size, is_causal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each prediction, whether it is not of padding, and the next token or else -1."""
    is_seq2seq = "decoder_input_ids" in batch.keywords
    mask = batch.keywords.get("decoder_attention_mask" if is_seq2seq else "attention_mask")
    has_mask = mask is not None and mask.shape == shape
    kept = mask.cpu().bool() if has_mask else torch.ones(shape, dtype=torch.bool, device="cpu")  # type: ignore[union-attr]
    labels = torch.full(shape, -1, device="cpu")
    if is_causal and batch.ids is not None and batch.ids.shape == shape:
        labels[:, :-1] = batch.ids[:, 1:].cpu().masked_fill(~kept[:, 1:], -1)
    return kept.flatten(), labels.flatten()


def _measure(found: torch.Tensor, expected: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    own, reference = found.float().log_softmax(-1), expected.log_softmax(-1)
    terms = (reference.exp() * (reference - own)).masked_fill_(reference == -math.inf, 0)
    losses = [
        F.nll_loss(each, labels, ignore_index=-1, reduction="sum") for each in (own, reference)
    ]
    agreeing = (own.argmax(-1) == reference.argmax(-1)).sum()
    sums: list[Any] = [len(labels), terms.sum(), agreeing, (labels >= 0).sum(), *losses]
    return torch.tensor([float(each) for each in sums], dtype=torch.float64, device="cpu")


def _exp(value: float) -> float:
    return math.exp(min(value, 700))
