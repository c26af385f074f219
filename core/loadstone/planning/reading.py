"""A checkpoint on its way through a layout: decoded, detected, and then adapted to a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from loadstone.checkpoint import Checkpoint
from loadstone.errors import CheckpointError
from loadstone.layout import StepContext
from loadstone.planning.adapting import History, Layouts, Tensors
from loadstone.plugins.claims import blaming
from loadstone.plugins.manager import PluginManager
from loadstone.request import LoadRequest


@dataclass(frozen=True)
class Adapted:
    """Tensors under a model's names, and the steps that made them."""

    tensors: Tensors
    history: History


class Reading:
    """Does at once all that needs no model."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        request: LoadRequest,
        plugins: PluginManager,
        given_config: Mapping[str, Any] | None = None,
    ):
        self.checkpoint = checkpoint
        self.raw_config = checkpoint.config if given_config is None else given_config
        self.layouts = Layouts(plugins.adapt_state_dict(checkpoint, request))
        self._weights = request.weights
        self._history = History()
        self.tensors: Tensors = {}
        forced = None if request.layout is None else self.layouts.named(request.layout)
        if request.weights:
            decoders = self.layouts.decoders(self._quant_method())
            self.tensors = self._history.run(
                decoders, "decode", checkpoint, StepContext(checkpoint)
            )
        self.layout = forced or self.layouts.detect(self.tensors, checkpoint.name)

    def _quant_method(self) -> str | None:
        config = self.checkpoint.config or self.raw_config or {}
        text = config.get("text_config")
        scheme = config.get("quantization_config") or (
            text.get("quantization_config") if isinstance(text, dict) else None
        )
        if not scheme:
            return None
        method = scheme.get("quant_method") if isinstance(scheme, dict) else None
        if method is None and isinstance(scheme, dict):
            if any(key.startswith(("load_in_", "bnb_")) for key in scheme):
                method = "bitsandbytes"
        if method not in self.layouts.schemes():
            raise CheckpointError(
                f"{self.checkpoint.name} is quantized with {method or 'an unnamed scheme'}, which no "
                f"installed plugin reads (they read: {', '.join(self.layouts.schemes()) or 'none'}). "
                "Load the original, unquantized checkpoint with quantize= instead."
            )
        return str(method)

    def derive_config(self, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        layout, raw = self.layout.answer, None
        if layout.derive_config is not None:
            with blaming(self.layout.plugin, f"deriving a config for the layout {layout.name!r}"):
                raw = layout.derive_config(self.tensors, StepContext(self.checkpoint))
        if raw is None:
            folder = self.checkpoint.folder
            raise CheckpointError(
                f"{self.checkpoint.name} has no config.json, and its files do not tell which model "
                "they are for. Pass config= with a config, a model's id or a path. "
                + (folder.explain_absence() if folder else "")
            )
        return raw

    def adapt(self, config: PreTrainedConfig | None, model: nn.Module | None) -> Adapted:
        history, tensors = self._history.copy(), self.tensors
        if self._weights:
            steps = self.layouts.steps(self.layout.answer.name, config and config.model_type)
            context = StepContext(self.checkpoint, config, model)
            for stage in ("rank", "model", "final"):
                tensors = history.run(steps, stage, tensors, context)
        return Adapted(tensors, history)
