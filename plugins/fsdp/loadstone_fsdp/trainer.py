"""transformers' ``Trainer`` for a model that has a strategy."""

from __future__ import annotations

import functools
import inspect
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import rotate_checkpoints

import loadstone
from loadstone import CheckpointError, OptionError
from loadstone_fsdp import trainer_checkpoint as checkpoints
from loadstone_fsdp.accelerator import MeshAccelerator, adapt_arguments
from loadstone_fsdp.grad_scaler import GradScaler
from loadstone_fsdp.parallel_dims import ParallelDims, find_parallel_dims
from loadstone_fsdp.process_group import get_cpu_group
from loadstone_fsdp.sharding import reshard
from loadstone_fsdp.trainer_checkpoint import STATE_FOLDER
from loadstone_fsdp.training_state import load_state, restore_trainable, save_state
from loadstone_fsdp.unmanaged_params import check_no_outer_params, route_forward_through_hooks


class Trainer(transformers.Trainer):
    """Trains on the ranks and the device that Loadstone chose, and resumes on any number of ranks.

    It takes the arguments of ``transformers.Trainer``. Each checkpoint is an ordinary model or
    adapter folder, with what `save_state` writes in its subfolder ``state``.
    """

    model: nn.Module

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A class that also derives from one of TRL's trainers gets what ours add to those."""
        if not any(base.__module__.startswith("trl.") for base in cls.__mro__):
            return super().__new__(cls)
        from loadstone_fsdp.trl_support import add_trl_support

        return object.__new__(add_trl_support(cls))

    def __init__(
        self, model: Any = None, args: TrainingArguments | None = None, *rest: Any, **kwargs: Any
    ):
        self._dims = _require_parallel_dims(model)
        given = inspect.signature(super().__init__).bind(model, args, *rest).arguments
        optimizer, _ = (given | kwargs).get("optimizers", (None, None))
        loadstone.adopt_parameters(model, may_replace=optimizer is None)
        if self._dims.dp_axes:
            check_no_outer_params(model)
        args = adapt_arguments(args or TrainingArguments("tmp_trainer"), self._dims)
        self._dims.backend.activate()
        _check_arguments(args, self._dims)
        if self._dims.tp > 1:
            if not args.average_tokens_across_devices:
                raise OptionError(
                    "With tensor parallel, Trainer would multiply the loss by the size of a group "
                    "unless average_tokens_across_devices is True. Leave it at that."
                )
            # Dispatching would give each rank of a tensor-parallel group a different batch.
            args.accelerator_config.dispatch_batches = False  # type: ignore[union-attr]
        #: Where transformers writes while a checkpoint is being saved.
        self._temp_output_dir: Path | None = None
        super().__init__(model, args, *rest, **kwargs)
        checkpoints.recover(Path(self.args.output_dir or ""))

    @property
    def is_distributed_loading_by_transformers(self) -> bool:
        """If this were true, transformers would refuse checkpoints and overwrite plain tensors."""
        return False

    @is_distributed_loading_by_transformers.setter
    def is_distributed_loading_by_transformers(self, value: bool) -> None:
        pass

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise OptionError(
                "accelerate is set up for FSDP or DeepSpeed, which would wrap this model a second "
                "time. Launch with torchrun, or with an accelerate config that has neither."
            )
        self.accelerator.__class__, self.accelerator.dims = MeshAccelerator, self._dims
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        if self.accelerator.scaler is not None or self._dims.param_dtype == torch.float16:
            self.accelerator.scaler = GradScaler(self.model)

    def get_tp_size(self) -> int:
        return self._dims.tp

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The model is on its device already, and offloaded shards must stay on the CPU."""

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        route_forward_through_hooks(model)
        # In this mode accelerate adds autocast and compiles, but neither moves nor wraps.
        prepared: nn.Module = self.accelerator.prepare_model(model, False, evaluation_mode=True)
        vars(prepared)["_is_accelerate_prepared"] = True
        return prepared

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        reshard(self.model)
        return super().create_optimizer(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, but ``True`` passes over a checkpoint that cannot be resumed."""
        output = Path(self.args.output_dir or "")
        checkpoints.recover(output)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.find_last_resumable(output)
        folder = os.fspath(resume_from_checkpoint) if resume_from_checkpoint else None
        return super().train(folder, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Call it on every rank."""
        folder = Path(output_dir or self.args.output_dir or "")
        loadstone.save(self.model, folder, progress=False)
        if _internal_call and self.args.save_only_model and self.args.load_best_model_at_end:
            save_state(self.model, None, folder / STATE_FOLDER)
        if self.args.should_save:
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Let transformers write to a temporary folder, then redo what needs the final path."""
        args, state, output = self.args, self.state, Path(self._get_output_dir(trial))
        folder, best = output / f"checkpoint-{state.global_step}", state.best_model_checkpoint
        with checkpoints.replace(folder, get_cpu_group(self.model)) as new:
            self._temp_output_dir = new.parent
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._temp_output_dir, state.best_model_checkpoint = None, best
            candidate = output / f"checkpoint-{state.best_global_step}"
            if state.best_global_step and (candidate == folder or candidate.exists()):
                state.best_model_checkpoint = str(candidate)
            if args.should_save:
                state.save_to_json(str(new / TRAINER_STATE_NAME))
        if args.push_to_hub:
            self._push_from_checkpoint(str(folder))
        if args.should_save:
            limit, best = args.save_total_limit, state.best_model_checkpoint
            rotate_checkpoints(str(output), limit, best_model_checkpoint=best, use_mtime=True)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._temp_output_dir or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._temp_output_dir is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_state(self.model, self.optimizer, Path(output_dir, STATE_FOLDER))
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are read later, with the optimizer's state."""
        if not checkpoints.is_resumable(Path(resume_from_checkpoint)):
            raise CheckpointError(
                f"Training cannot resume from {resume_from_checkpoint}: it is unfinished, or was "
                "not saved with its optimizer by loadstone_fsdp.Trainer. To start from its "
                "weights, load it with loadstone.load."
            )
        if self.optimizer is None:
            restore_trainable(self.model, Path(resume_from_checkpoint, STATE_FOLDER))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            load_state(self.model, self.optimizer, Path(checkpoint, STATE_FOLDER))
            state = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            assert self.lr_scheduler is not None
            self.lr_scheduler.load_state_dict(state)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        # If only some ranks had a state, dropout would differ within a tensor-parallel group.
        if checkpoint and len([*Path(checkpoint).glob("rng_state*.pth")]) == self.args.world_size:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        load_state(self.model, None, Path(self.state.best_model_checkpoint or "", STATE_FOLDER))


def _require_parallel_dims(model: object) -> ParallelDims:
    dims = find_parallel_dims(model) if isinstance(model, nn.Module) else None
    if dims is None:
        raise OptionError(
            "loadstone_fsdp.Trainer needs a model that was loaded with strategy=, or passed to "
            "loadstone.distribute. For any other, and for model_init, use transformers.Trainer."
        )
    if not dims.dp_axes and dims.dp > 1:
        raise OptionError(
            f"The ranks hold {dims.dp} copies of this model, which would drift apart in training. "
            "Add 'fsdp' or 'ddp' to its strategies."
        )
    if torch.distributed.is_initialized():
        if dims.ranks != tuple(range(torch.distributed.get_world_size())):
            raise OptionError(
                "Trainer needs a mesh of all ranks in their order, with any 'tp' axis last."
            )
    elif len(dims.ranks) > 1:
        raise OptionError("The process group that this model was loaded with has ended.")
    return dims


def _check_arguments(args: TrainingArguments, dims: ParallelDims) -> None:
    for option in ("fsdp", "deepspeed", "parallelism_config"):
        if getattr(args, option, None):
            raise OptionError(
                f"{option}= would wrap this model a second time, since Loadstone has split it "
                "already. Leave it out of TrainingArguments."
            )
    if args.world_size != len(dims.ranks):
        raise OptionError(
            f"accelerate sees {args.world_size} ranks, and the model has {len(dims.ranks)}. "
            "Set LOCAL_RANK on each, as torchrun does."
        )
