"""A checkpoint on its way through a layout: decoded, detected, and then adapted to a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.base.errors import CheckpointError
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint
from loadstone.layouts import merge_shards
from loadstone.layouts.steps import Layouts, StepHistory, Tensors, UnsuitedLayout
from loadstone.model.conversions import apply_transformers_conversions
from loadstone.model.slots import tied_slots
from loadstone.plugins.claims import Claim, blame_plugin
from loadstone.plugins.layout import Step, StepContext
from loadstone.plugins.manager import PluginManager


@dataclass(frozen=True)
class ConvertedTensors:
    """Tensors under a model's names, and the steps that made them."""

    tensors: Tensors
    history: StepHistory


class LayoutConverter:
    """Does at once all that needs no model.

    Attributes:
        tensors: the decoded tensors. Of tensor-parallel files, those of the first rank.
        sharding: ``"tp"`` or ``"fsdp"`` for rank files; None for others, and if they do not tell.
    """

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
        self._history = StepHistory()
        self._forced = None if request.layout is None else self.layouts.named(request.layout)
        self.sharding: str | None = None
        self._files: list[Tensors] = [{}]
        if request.weights:
            merge_shards.refuse_flat_parameters(checkpoint)
            self._decoders = self.layouts.decoders(self._quant_method())
            files: Sequence[Tensors] = checkpoint.ranks or [checkpoint]
            if checkpoint.ranks:
                self.sharding = request.checkpoint_sharding or merge_shards.sharding_of(files)
            if self.sharding == "fsdp":
                files = [merge_shards.ShardMerger(checkpoint, files, "fsdp").by_rows()]
            self._files = [self._decode(self._history, each, len(files)) for each in files]
        self.tensors = self._files[0]
        self.layout = self._forced or self.layouts.detect(self.tensors, checkpoint.name)
        # A dict that names a model_type may be a whole config, but never replaces what files tell.
        overrides = request.config if isinstance(request.config, Mapping) else {}
        if self.raw_config is None and "model_type" in overrides and request.weights:
            self.raw_config = self._derived(overrides)

    def _decode(self, history: StepHistory, tensors: Tensors, count: int = 1) -> Tensors:
        scheme = self._scheme() or {}
        context = StepContext(self.checkpoint, ranks=count, quantization_config=scheme)
        return history.run(self._decoders, "decode", tensors, context)

    def _scheme(self) -> Any:
        config = self.raw_config or {}
        with suppress(CheckpointError):  # config= stands in for one that could not be made.
            config = self.checkpoint.config or config
        text = config.get("text_config")
        return config.get("quantization_config") or (
            text.get("quantization_config") if isinstance(text, dict) else None
        )

    def _quant_method(self) -> str | None:
        scheme = self._scheme()
        if not scheme:
            return None
        method = scheme.get("quant_method") if isinstance(scheme, dict) else None
        keys = scheme if isinstance(scheme, dict) else ()
        if method is None and any(key.startswith(("load_in_", "bnb_")) for key in keys):
            method = "bitsandbytes"
        if method not in self.layouts.schemes():
            readable = ", ".join(self.layouts.schemes()) or "none"
            raise CheckpointError(
                f"{self.checkpoint.name} is quantized with {method or 'an unnamed scheme'}, which "
                f"no installed plugin reads (they read: {readable}). "
                "Load the original, unquantized checkpoint with quantize= instead."
            )
        return str(method)

    def _derived(self, overrides: Mapping[str, Any]) -> Mapping[str, Any] | None:
        layout = self.layout.answer
        if layout.derive_config is None:
            return None
        context = StepContext(self.checkpoint, ranks=len(self._files), overrides=overrides)
        with blame_plugin(self.layout.plugin, f"deriving a config for the layout {layout.name!r}"):
            return layout.derive_config(self.tensors, context)

    def derive_config(self, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        raw = self._derived(overrides)
        if raw is None:
            folder = self.checkpoint.folder
            raise CheckpointError(
                f"{self.checkpoint.name} has no config.json, and its files do not tell which model "
                "they are for. Pass config= with a config, a model's id or a path. "
                + (folder.explain_absence() if folder else "")
            )
        return raw

    def adapt(self, config: PreTrainedConfig | None, model: nn.Module | None) -> ConvertedTensors:
        if not self._weights:
            return ConvertedTensors(self.tensors, StepHistory())
        steps = self._steps(config, model)
        context = StepContext(self.checkpoint, config, model)
        if self.sharding == "fsdp":
            history = StepHistory()
            tensors = self._join_fsdp(history, steps, context)
        elif len(self._files) > 1:
            history = self._history.copy()
            tensors = self._join_tp(history, steps, context)
        else:
            history = self._history.copy()
            tensors = history.run(steps, "rank", self.tensors, context)
        for stage in ("model", "final"):
            tensors = history.run(steps, stage, tensors, context)
        return ConvertedTensors(tensors, history)

    def _steps(self, config: PreTrainedConfig | None, model: nn.Module | None) -> list[Claim[Step]]:
        architecture = None if config is None else config.model_type
        try:
            return self.layouts.steps(self.layout.answer.name, architecture)
        except UnsuitedLayout:
            then = self.layout.answer.then
            if then and not self._forced and self._transformers_fills(model):
                return self.layouts.steps(then, architecture)
            # Such as FMS files for an FMS model: the names are already the module's own.
            if model is None or self._forced or isinstance(model, PreTrainedModel):
                raise
            own = model.state_dict(keep_vars=True)
            if 2 * sum(name in own for name in self.tensors) <= len(self.tensors):
                raise
            return self.layouts.general_steps()

    def _transformers_fills(self, model: nn.Module | None) -> bool:
        """Whether the class's own table of names makes all its tensors from these."""
        if not isinstance(model, PreTrainedModel):
            return False
        made = apply_transformers_conversions(self.tensors, model)
        return all(any(slot.name in made for slot in slots) for slots in tied_slots(model))

    def _join_fsdp(
        self, history: StepHistory, steps: Sequence[Claim[Step]], context: StepContext
    ) -> Tensors:
        """Joined again, since only the model tells padding from rows, and buffers from shards."""

        def as_one_file(history: StepHistory, tensors: Tensors) -> Tensors:
            return history.run(steps, "rank", self._decode(history, tensors), context)

        def trial(tensors: Tensors) -> Tensors:
            return StepHistory().run(steps, "model", as_one_file(StepHistory(), tensors), context)

        join = merge_shards.ShardMerger(self.checkpoint, self.checkpoint.ranks, "fsdp")
        joined = join.by_rows() if context.model is None else join.to_fit(context.model, trial)
        history.record("join-fsdp-ranks", {}, joined)
        return as_one_file(history, joined)

    def _join_tp(
        self, history: StepHistory, steps: Sequence[Claim[Step]], context: StepContext
    ) -> Tensors:
        count = len(self._files)
        # Without steps for each rank, the model's shapes settle every cut that the join accepts.
        needs_answer = context.model is None or any(c.answer.stage == "rank" for c in steps)
        if self.sharding is None and needs_answer:
            raise CheckpointError(
                f"The {count} rank files of {self.checkpoint.name} do not show how they were cut. "
                "Check that the last rank is there, and pass checkpoint_sharding='tp' or 'fsdp'."
            )
        if context.model is None:
            raise CheckpointError(
                f"The {count} files of {self.checkpoint.name} are tensor-parallel ranks, which "
                "only a model's shapes can join. Use load, load_into or convert."
            )
        for_rank = replace(context, ranks=count)
        files = [history.run(steps, "rank", each, for_rank) for each in self._files]
        joined = merge_shards.ShardMerger(self.checkpoint, files, "tp").to_fit(
            context.model, lambda tensors: StepHistory().run(steps, "model", tensors, context)
        )
        history.record("join-tp-ranks", {}, joined)
        return joined
