"""transformers' ``Trainer`` for a model that has a strategy."""

from __future__ import annotations

import json
import os
import re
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
from loadstone_fsdp.accelerator import GridAccelerator, on_grid
from loadstone_fsdp.grid import Grid, grid_of, host_group, laid_out
from loadstone_fsdp.latecomers import refusal
from loadstone_fsdp.scaling import GradScaler
from loadstone_fsdp.sharding import reshard
from loadstone_fsdp.staging import recover, staged
from loadstone_fsdp.state import load_state, save_state, thaw_optimized
from loadstone_fsdp.storage import INDEX

_STATE = "state"


class Trainer(transformers.Trainer):
    """Trains on the ranks and the device that Loadstone chose, and resumes on any number of ranks.

    It takes the arguments of ``transformers.Trainer``. Each checkpoint is an ordinary model or
    adapter folder, with what `save_state` writes in its subfolder ``state``.
    """

    def __init__(
        self, model: Any = None, args: TrainingArguments | None = None, *rest: Any, **options: Any
    ):
        self._grid = _grid_for(model)
        if self._grid.axes:
            _refuse_unaveraged(model)
        args = on_grid(args or TrainingArguments("tmp_trainer"), self._grid)
        self._grid.backend.activate()
        _refuse_second_wrap(args, self._grid)
        if self._grid.tp > 1:
            if not args.average_tokens_across_devices:
                raise OptionError(
                    "With tensor parallel, Trainer would multiply the loss by the size of a group "
                    "unless average_tokens_across_devices is True. Leave it at that."
                )
            # One rank would deal out a different batch to each.
            args.accelerator_config.dispatch_batches = False  # type: ignore[union-attr]
        self._aside: Path | None = None
        super().__init__(model, args, *rest, **options)
        recover(Path(self.args.output_dir or ""))

    @property
    def is_distributed_loading_by_transformers(self) -> bool:
        """If true, checkpoints are refused, and parameters that are no DTensor are overwritten."""
        return False

    @is_distributed_loading_by_transformers.setter
    def is_distributed_loading_by_transformers(self, value: bool) -> None:
        pass

    @property
    def _network(self) -> nn.Module:
        assert self.model is not None
        return self.model

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise OptionError(
                "accelerate is set up for FSDP or DeepSpeed, which would wrap this model a second "
                "time. Launch with torchrun, or with an accelerate config that has neither."
            )
        self.accelerator.__class__, self.accelerator.grid = GridAccelerator, self._grid
        self.gather_function = self._gather_for_metrics
        if self.accelerator.scaler is not None or self._grid.param_dtype == torch.float16:
            self.accelerator.scaler = GradScaler(self._network)

    def _gather_for_metrics(self, data: Any) -> Any:
        return self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)

    def get_tp_size(self) -> int:
        return self._grid.tp

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """It is there already, but for shards that are offloaded on purpose."""

    def _wrap_model(self, model: nn.Module, *args: Any, **options: Any) -> nn.Module:
        # In this mode accelerate adds autocast and compiles, but neither moves nor wraps.
        prepared: nn.Module = self.accelerator.prepare_model(model, False, evaluation_mode=True)
        vars(prepared)["_is_accelerate_prepared"] = True
        return prepared

    def create_optimizer(self, *args: Any, **options: Any) -> Any:
        reshard(self._network)
        return super().create_optimizer(*args, **options)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        """As in transformers, but ``True`` passes over a checkpoint that cannot be resumed."""
        recover(Path(self.args.output_dir or ""))
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_finished(Path(self.args.output_dir or ""))
        folder = os.fspath(resume_from_checkpoint) if resume_from_checkpoint else None
        return super().train(folder, *args, **options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Call it on every rank."""
        folder = Path(output_dir or self.args.output_dir or "")
        loadstone.save(self._network, folder, progress=False)
        if _internal_call and self.args.save_only_model and self.args.load_best_model_at_end:
            save_state(self._network, None, folder / _STATE)
        if self.args.should_save:
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """transformers writes aside. What it does by a checkpoint's path is done again here."""
        args, state, output = self.args, self.state, Path(self._get_output_dir(trial))
        folder, best = output / f"checkpoint-{state.global_step}", state.best_model_checkpoint
        with staged(folder, host_group(self._network)) as new:
            self._aside = new.parent
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._aside, state.best_model_checkpoint = None, best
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
        return str(self._aside or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._aside is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_state(self._network, self.optimizer, Path(output_dir, _STATE))
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are read later, with the optimizer's state."""
        if not _is_finished(Path(resume_from_checkpoint)):
            raise CheckpointError(
                f"Training cannot resume from {resume_from_checkpoint}: it is unfinished, or was "
                "not saved with its optimizer by loadstone_fsdp.Trainer. To start from its "
                "weights, load it with loadstone.load."
            )
        if self.optimizer is None:
            thaw_optimized(self._network, Path(resume_from_checkpoint, _STATE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            load_state(self._network, self.optimizer, Path(checkpoint, _STATE))
            state = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            assert self.lr_scheduler is not None
            self.lr_scheduler.load_state_dict(state)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        # With only some restored, the ranks of a tensor-parallel group would drop out differently.
        if checkpoint and len([*Path(checkpoint).glob("rng_state*.pth")]) == self.args.world_size:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        load_state(self._network, None, Path(self.state.best_model_checkpoint or "", _STATE))


def _grid_for(model: object) -> Grid:
    grid = grid_of(model) if isinstance(model, nn.Module) else None
    if grid is None:
        raise OptionError(
            "loadstone_fsdp.Trainer needs a model that was loaded with strategy=, or passed to "
            "loadstone.distribute. For any other, and for model_init, use transformers.Trainer."
        )
    if not grid.axes and len(grid.ranks) > grid.tp:
        raise OptionError(
            f"The ranks hold {len(grid.ranks) // grid.tp} copies of this model, which would drift "
            "apart in training. Add 'fsdp' or 'ddp' to its strategies."
        )
    if torch.distributed.is_initialized():
        if grid.ranks != tuple(range(torch.distributed.get_world_size())):
            raise OptionError(
                "Trainer needs a mesh of all ranks in their order, with any 'tp' axis last."
            )
    elif len(grid.ranks) > 1:
        raise OptionError("The process group that this model was loaded with has ended.")
    return grid


def _refuse_unaveraged(model: nn.Module) -> None:
    """Such as a head or a prompt in a module around the one that has the strategy."""
    inside = {each for part in laid_out(model) for each in part.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in inside:
            raise refusal(name)


def _refuse_second_wrap(args: TrainingArguments, grid: Grid) -> None:
    for option in ("fsdp", "deepspeed", "parallelism_config"):
        if getattr(args, option, None):
            raise OptionError(
                f"{option}= would wrap this model a second time, since Loadstone has split it "
                "already. Leave it out of TrainingArguments."
            )
    if args.world_size != len(grid.ranks):
        raise OptionError(
            f"accelerate sees {args.world_size} ranks, and the model has {len(grid.ranks)}. "
            "Set LOCAL_RANK on each, as torchrun does."
        )


def _is_finished(folder: Path) -> bool:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return (folder / _STATE / INDEX).is_file() and (folder / SCHEDULER_NAME).is_file()


def _last_finished(output: Path) -> Path:
    steps = {
        int(found[1]): folder
        for folder in output.glob("checkpoint-*")
        if (found := re.fullmatch(r"checkpoint-(\d+)", folder.name)) and _is_finished(folder)
    }
    if not steps:
        raise CheckpointError(f"{output} has no finished checkpoint with an optimizer's state.")
    return steps[max(steps)]
