"""Converting one checkpoint: decode it, detect its layout, merge its shards and run the steps."""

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
from loadstone.layouts.key_mapping import rename_keys
from loadstone.layouts.merge_shards import ShardMerger, detect_sharding, refuse_flat_parameters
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
    """The constructor does all that needs no model, and `convert` does the rest for a given model.

    Attributes:
        tensors: the decoded tensors. For tensor-parallel files, these are the first rank's.
        sharding: ``"tp"`` or ``"fsdp"`` for rank files; None for others, and if they do not tell.
        notes: what the decoding steps have to say in the plan.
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
        self._reads_weights, self._key_mapping = request.weights, request.key_mapping
        self.notes: tuple[str, ...] = ()
        self._decode_history = StepHistory()
        self._forced_layout = None if request.layout is None else self.layouts.find(request.layout)
        self.sharding: str | None = None
        self._files: list[Tensors] = [{}]
        if request.weights:
            refuse_flat_parameters(checkpoint)
            self._quantization = self._find_quantization_config()
            self._decoders = self.layouts.decode_steps(self._quantization.get("quant_method"))
            files: Sequence[Tensors] = checkpoint.ranks or [checkpoint]
            if checkpoint.ranks:
                self.sharding = request.checkpoint_sharding or detect_sharding(files)
            if self.sharding == "fsdp":
                files = [ShardMerger(checkpoint, files, "fsdp").merge_rows()]
            self._files = [self._decode(self._decode_history, each, len(files)) for each in files]
        self.tensors = self._files[0]
        self.layout = self._forced_layout or self.layouts.detect(self.tensors, checkpoint.name)
        # A dict that names a model_type may be a whole config, but never replaces what files tell.
        overrides = request.config if isinstance(request.config, Mapping) else {}
        if self.raw_config is None and "model_type" in overrides and request.weights:
            self.raw_config = self._try_derive_config(overrides)

    def _decode(self, history: StepHistory, tensors: Tensors, ranks: int = 1) -> Tensors:
        context = StepContext(self.checkpoint, ranks=ranks, quantization_config=self._quantization)
        tensors = history.run(self._decoders, "decode", tensors, context)
        self.notes = tuple(dict.fromkeys([*self.notes, *context.notes]))
        if self._key_mapping:
            tensors, before = rename_keys(tensors, self._key_mapping), tensors
            history.record("key-mapping", before, tensors)
        return tensors

    def _find_quantization_config(self) -> Mapping[str, Any]:
        """How the checkpoint is quantized, by a method that some step reads. Empty if it is not."""
        config = self.raw_config or {}
        with suppress(CheckpointError):  # config= replaces a config that cannot be read.
            config = self.checkpoint.config or config
        text = config.get("text_config")
        stated = config.get("quantization_config") or (
            text.get("quantization_config") if isinstance(text, dict) else None
        )
        found: Mapping[str, Any] = stated if isinstance(stated, dict) else {}
        if not found.get("quant_method"):
            found = self.layouts.find_quantization_config(self.checkpoint, config) or found
        if (stated or found) and (method := found.get("quant_method")) not in (
            readable := self.layouts.quant_methods()
        ):
            raise CheckpointError(
                f"{self.checkpoint.name} is quantized with {method or 'an unnamed scheme'}, which "
                f"no installed plugin reads (they read: {', '.join(readable) or 'none'}). "
                "Load the original, unquantized checkpoint with quantize= instead."
            )
        return found

    def _try_derive_config(self, overrides: Mapping[str, Any]) -> Mapping[str, Any] | None:
        layout = self.layout.answer
        if layout.derive_config is None:
            return None
        context = StepContext(self.checkpoint, ranks=len(self._files), overrides=overrides)
        with blame_plugin(self.layout.plugin, f"deriving a config for the layout {layout.name!r}"):
            return layout.derive_config(self.tensors, context)

    def derive_config(self, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        raw = self._try_derive_config(overrides)
        if raw is None:
            folder = self.checkpoint.folder
            raise CheckpointError(
                f"{self.checkpoint.name} has no config.json, and its files do not tell which model "
                "they are for. Pass config= with a config, a model's id or a path. "
                + (folder.explain_absence() if folder else "")
            )
        return raw

    def convert(self, config: PreTrainedConfig | None, model: nn.Module | None) -> ConvertedTensors:
        if not self._reads_weights:
            return ConvertedTensors(self.tensors, StepHistory())
        steps = self._steps(config, model)
        context = StepContext(self.checkpoint, config, model)
        history = StepHistory() if self.sharding == "fsdp" else self._decode_history.copy()
        if self.sharding == "fsdp":
            tensors = self._merge_fsdp(history, steps, context)
        elif len(self._files) > 1:
            tensors = self._merge_tp(history, steps, context)
        else:
            tensors = history.run(steps, "rank", self.tensors, context)
        for stage in ("model", "final"):
            tensors = history.run(steps, stage, tensors, context)
        return ConvertedTensors(tensors, history)

    def _steps(self, config: PreTrainedConfig | None, model: nn.Module | None) -> list[Claim[Step]]:
        architecture = None if config is None else config.model_type
        method = self._quantization.get("quant_method")
        try:
            return self.layouts.steps_for(self.layout.answer.name, architecture, method)
        except UnsuitedLayout:
            then = self.layout.answer.then
            if then and not self._forced_layout and self._transformers_can_convert(model):
                return self.layouts.steps_for(then, architecture, method)
            # Another library's model may have most of these names already, as one of FMS does.
            if model is None or self._forced_layout or isinstance(model, PreTrainedModel):
                raise
            state_dict = model.state_dict(keep_vars=True)
            if 2 * sum(name in state_dict for name in self.tensors) <= len(self.tensors):
                raise
            return self.layouts.steps_for(None, None, method)

    def _transformers_can_convert(self, model: nn.Module | None) -> bool:
        """Whether transformers' own conversions make all of the model's tensors from these."""
        if not isinstance(model, PreTrainedModel):
            return False
        converted = apply_transformers_conversions(self.tensors, model)
        return all(any(slot.name in converted for slot in slots) for slots in tied_slots(model))

    def _merge_fsdp(
        self, history: StepHistory, steps: Sequence[Claim[Step]], context: StepContext
    ) -> Tensors:
        """Merge again, since only the model tells padding from rows, and replicas from shards."""

        def run_rank_steps(history: StepHistory, tensors: Tensors) -> Tensors:
            return history.run(steps, "rank", self._decode(history, tensors), context)

        def dry_run(tensors: Tensors) -> Tensors:
            scratch = StepHistory()
            return scratch.run(steps, "model", run_rank_steps(scratch, tensors), context)

        merger, model = ShardMerger(self.checkpoint, self.checkpoint.ranks, "fsdp"), context.model
        merged = merger.merge_rows() if model is None else merger.merge_for(model, dry_run)
        history.record("join-fsdp-ranks", {}, merged)
        return run_rank_steps(history, merged)

    def _merge_tp(
        self, history: StepHistory, steps: Sequence[Claim[Step]], context: StepContext
    ) -> Tensors:
        ranks = len(self._files)
        # Unless steps run on each rank's file, the model's shapes settle how to merge.
        needs_sharding = context.model is None or any(c.answer.stage == "rank" for c in steps)
        if self.sharding is None and needs_sharding:
            raise CheckpointError(
                f"The {ranks} rank files of {self.checkpoint.name} do not show how they were cut. "
                "Check that the last rank is there, and pass checkpoint_sharding='tp' or 'fsdp'."
            )
        if context.model is None:
            raise CheckpointError(
                f"The {ranks} files of {self.checkpoint.name} are tensor-parallel ranks, which "
                "only a model's shapes can merge. Use load, load_into or convert."
            )
        rank_context = replace(context, ranks=ranks)
        files = [history.run(steps, "rank", each, rank_context) for each in self._files]
        merged = ShardMerger(self.checkpoint, files, "tp").merge_for(
            context.model, lambda tensors: StepHistory().run(steps, "model", tensors, context)
        )
        history.record("join-tp-ranks", {}, merged)
        return merged
