"""What TRL's trainers need in order to train a low-bit or sharded model."""

from __future__ import annotations

import copy
import functools
import hashlib
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import is_peft_model
from torch import nn

import loadstone
from loadstone_fsdp.parallel_dims import find_parallel_dims
from loadstone_fsdp.process_group import get_cpu_group
from loadstone_fsdp.reference_model import InitialPolicy, SyncInitialPolicy, exact_activations
from loadstone_fsdp.sharding import to_local
from loadstone_fsdp.trl_checks import check_generation_batch, check_options

try:
    import trl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("These trainers need TRL: pip install trl", name="trl") from error

_LOW_BIT_FLAG = "is_loaded_in_8bit"


class _Adapted:
    """What the three trainers share. It comes just before TRL's class among the bases."""

    args: Any
    model: Any
    ref_model: Any

    def __init__(self, *args: Any, **kwargs: Any):
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        model = given["model"]
        if not isinstance(model, nn.Module):  # TRL loads a name itself.
            super().__init__(**given)
            return
        check_options(model, given.get("args"), given)
        loadstone.adopt_parameters(model, may_replace=not any(given.get("optimizers", ())))
        with _hide_low_bit_flag(model), self._around_init(given):
            super().__init__(**given)

    @contextmanager
    def _around_init(self, given: dict[str, Any]) -> Iterator[None]:
        """It may change `given`, the arguments that TRL's constructor gets."""
        yield

    @contextmanager
    def _own_reference(self, given: dict[str, Any], **hidden: Any) -> Iterator[InitialPolicy]:
        """Show TRL the `hidden` values of some options, with which it makes no reference itself."""
        reference, args = InitialPolicy(given["model"]), given.get("args")
        hidden = {} if args is None else {**hidden, "sync_ref_model": False}
        if args is not None:
            given["args"] = copy.copy(args)
            vars(given["args"]).update(hidden)
        yield reference
        vars(self.args).update({name: getattr(args, name) for name in hidden})
        self.ref_model = reference
        reference.capture()  # Resuming will overwrite the policy's values.
        if self.args.sync_ref_model:
            self.add_callback(SyncInitialPolicy(reference))  # type: ignore[attr-defined]


class SFT(_Adapted, trl.SFTTrainer):
    pass


class DPO(_Adapted, trl.DPOTrainer):
    @contextmanager
    def _around_init(self, given: dict[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            if getattr(given.get("args"), "precompute_ref_log_probs", False):
                for model in (given["model"], given.get("ref_model")):
                    if model is not None and find_parallel_dims(model) is not None:
                        stack.enter_context(_digest_as_state_dict(model))
            elif given.get("ref_model") is None and not _has_adapter(given):
                given["ref_model"] = stack.enter_context(self._own_reference(given))
            yield

    def compute_ref_log_probs(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with exact_activations(model):
            return super().compute_ref_log_probs(model, *args, **kwargs)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with exact_activations(self.model, self.ref_model):
            return super().compute_loss(*args, **kwargs)


class GRPO(_Adapted, trl.GRPOTrainer):
    @contextmanager
    def _around_init(self, given: dict[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            if getattr(given.get("args"), "beta", 0) and not _has_adapter(given):
                stack.enter_context(self._own_reference(given, beta=0.0))
            yield
        self.beta = self.args.beta
        check_generation_batch(self.args)

    @property
    def _tp_size(self) -> int:
        """TRL would look for it in accelerate's config, which knows nothing of the strategy."""
        return self._dims.tp if hasattr(self, "_dims") else self._trl_tp_size

    @_tp_size.setter
    def _tp_size(self, size: int) -> None:
        self._trl_tp_size = size

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with exact_activations(model):
            return super()._get_per_token_logps_and_entropies(model, *args, **kwargs)


def add_trl_support(cls: type) -> type:
    """A subclass of one of TRL's trainers, with the class of this module put just before TRL's."""
    for ours in (SFT, DPO, GRPO):
        if issubclass(cls, ours.__bases__[-1]):
            return with_base(cls, ours)
    return cls


@functools.cache
def with_base(cls: type, base: type) -> type:
    """`cls`, or a subclass under the same name that derives from `base` too."""
    if issubclass(cls, base):
        return cls
    return type(cls.__name__, (cls, base), {"__module__": cls.__module__})


def _has_adapter(given: dict[str, Any]) -> bool:
    return given.get("peft_config") is not None or bool(is_peft_model(given["model"]))


@contextmanager
def _hide_low_bit_flag(model: nn.Module) -> Iterator[None]:
    """On seeing the flag TRL casts what trains to bfloat16, in a way that corrupts a shard."""
    flagged = [module for module in model.modules() if vars(module).get(_LOW_BIT_FLAG)]
    for module in flagged:
        vars(module)[_LOW_BIT_FLAG] = False
    try:
        yield
    finally:
        for module in flagged:
            vars(module)[_LOW_BIT_FLAG] = True


@contextmanager
def _digest_as_state_dict(model: nn.Module) -> Iterator[None]:
    """TRL names its cache of log-probabilities by a hash of the state dict, which has shards."""

    def state_dict(*, destination: Any = None, prefix: str = "", **_: Any) -> Any:
        digest = hashlib.sha256()
        for tensor in (*model.parameters(), *model.buffers()):
            digest.update(to_local(tensor).flatten().cpu().view(torch.uint8).numpy().data)
        digests: list[Any] = [digest.digest()]
        if (group := get_cpu_group(model)) is not None:
            digests *= group.size()
            dist.all_gather_object(digests, digest.digest(), group)
        destination = {} if destination is None else destination
        destination[f"{prefix}digest"] = torch.tensor([list(each) for each in digests])
        return destination

    vars(model)["state_dict"] = state_dict
    try:
        yield
    finally:
        del vars(model)["state_dict"]
