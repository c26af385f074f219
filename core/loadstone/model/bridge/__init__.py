"""The one package that touches transformers' private names. It patches nothing.

This file sets the attributes by which transformers and peft know a low-bit or sharded model. Their
values are pickled with the model as ``loadstone.model.bridge._Quantizer`` and so on, so the
classes and functions behind them must keep their names and stay in this file.
"""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from loadstone.base.errors import LoadstoneError
from loadstone.lowbit.module import ParameterCount
from loadstone.model.bridge.construction import class_from_auto as class_from_auto
from loadstone.model.bridge.construction import commit_of as commit_of
from loadstone.model.bridge.construction import configs_being_built as configs_being_built
from loadstone.model.bridge.construction import construct as construct
from loadstone.model.bridge.construction import decode_config as decode_config
from loadstone.model.bridge.construction import initialiser_reads as initialiser_reads
from loadstone.model.bridge.construction import is_auto_class as is_auto_class
from loadstone.model.bridge.construction import mark_loaded as mark_loaded
from loadstone.model.bridge.construction import recompute_buffers as recompute_buffers
from loadstone.model.bridge.construction import set_generation_config as set_generation_config
from loadstone.model.bridge.conversions import Conversion as Conversion
from loadstone.model.bridge.conversions import convert as convert
from loadstone.model.bridge.conversions import converts_weights as converts_weights
from loadstone.model.bridge.conversions import find_split_weight as find_split_weight
from loadstone.model.bridge.conversions import revert_conversions as revert_conversions
from loadstone.model.bridge.conversions import route_names as route_names
from loadstone.model.bridge.tables import harmless_if_unused as harmless_if_unused
from loadstone.model.bridge.tables import is_never_saved as is_never_saved
from loadstone.model.bridge.tables import kept_in_fp32 as kept_in_fp32
from loadstone.model.bridge.tables import optional_in_checkpoints as optional_in_checkpoints
from loadstone.model.bridge.tables import rewritten_in_forward as rewritten_in_forward
from loadstone.model.bridge.tables import tie_targets as tie_targets
from loadstone.model.bridge.tables import unread_in_inference as unread_in_inference
from loadstone.model.holding import is_dtensor, is_sharded

# Newer releases of Trainer neither move nor wrap a model that has this flag.
_DISTRIBUTED_FLAG = "is_distributed_loading_by_transformers"


def forget_ties(model: nn.Module, in_config: bool = False) -> None:
    """Drop the ties that no longer hold, so that ``tie_weights()`` cannot overwrite a weight.

    With `in_config`, a config that then has nothing left to tie says so too.
    """
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            find = module.get_parameter_or_buffer
            ties = {a: b for a, b in module.all_tied_weights_keys.items() if find(a) is find(b)}
            if ties != module.all_tied_weights_keys:
                module.all_tied_weights_keys = ties
                remaining = functools.partial(_remaining_ties, dict(ties))
                vars(module)["get_expanded_tied_weights_keys"] = remaining
                if in_config and not ties:
                    module.config.tie_word_embeddings = False


def _remaining_ties(ties: Mapping[str, str], all_submodels: bool = False) -> dict[str, str]:
    """What ``tie_weights()`` ties again. The class's own table stays, since peft reads it."""
    return dict(ties)


def mark_quantized(model: nn.Module, low_bit: Collection[nn.Module]) -> None:
    """Mark each model of any library within `model` that holds one of the `low_bit` modules."""
    if not low_bit:
        return
    for module in model.modules():
        cls = type(module)
        counts, saves = hasattr(cls, "num_parameters"), hasattr(cls, "save_pretrained")
        if not (counts or saves) or not any(each in low_bit for each in module.modules()):
            continue
        if counts and callable(inspect.getattr_static(cls, "num_parameters")):
            vars(module)["num_parameters"] = ParameterCount(module)
        if isinstance(module, PreTrainedModel):
            method: Any = SimpleNamespace(quant_method="loadstone")
            vars(module).update(hf_quantizer=_Quantizer(method), is_quantized=True)
            # peft takes this to mean "low-bit". The 4-bit flag would also import bitsandbytes.
            vars(module).update(is_loaded_in_8bit=True)
            _declare_packed_ties(module)
        elif saves and not hasattr(cls, "get_base_model"):  # peft saves only adapters.
            vars(module).setdefault("save_pretrained", _refuse_low_bit)


def unmark_quantized(model: nn.Module) -> None:
    """The inverse of `mark_quantized`, for a model whose weights have all been made dense."""
    for module in model.modules():
        own = vars(module)
        if isinstance(own.get("num_parameters"), ParameterCount):
            del own["num_parameters"]
        if own.get("save_pretrained") is _refuse_low_bit:
            del own["save_pretrained"]
        if isinstance(module, PreTrainedModel) and isinstance(own.get("hf_quantizer"), _Quantizer):
            for name in ("hf_quantizer", "is_quantized", "is_loaded_in_8bit"):
                own.pop(name, None)
            dense = dict(module.named_parameters(remove_duplicate=False))
            if any(name not in dense for name in own.get("_tied_weights_keys") or ()):
                ties = own["_tied_weights_keys"].items()
                own["_tied_weights_keys"] = {a: b for a, b in ties if not _is_part(a, dense)}
                remaining = functools.partial(_remaining_ties, dict(module.all_tied_weights_keys))
                own["get_expanded_tied_weights_keys"] = remaining


def _is_part(name: str, weights: Collection[str]) -> bool:
    return name not in weights and any(name.startswith(f"{each}_") for each in weights)


def _declare_packed_ties(model: PreTrainedModel) -> None:
    """Tied packed weights share their parts, and ``tie_weights()`` could not assign the weights."""
    dense = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    ties = {name: other for name, other in tie_targets(model).items() if other in dense}
    if ties == tie_targets(model):
        return
    vars(model)["get_expanded_tied_weights_keys"] = functools.partial(_remaining_ties, ties)
    # peft finds the layers that are tied to an embedding by the names of its parameters.
    parts = {
        name + part.removeprefix(other): part
        for name, other in tie_targets(model).items()
        for part in dense
        if name not in ties and part.startswith(f"{other}_")
    }
    vars(model)["_tied_weights_keys"] = {**(model._tied_weights_keys or {}), **parts}


class _Quantizer(HfQuantizer):
    """What ``Trainer``, ``generate`` and ``save_pretrained`` ask of a quantized model."""

    is_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[None, dict[str, str]]:
        if not getattr(model, "_hf_peft_config_loaded", False):
            _refuse_low_bit()
        return None, {}  # Only the adapter is being saved.


def _refuse_low_bit(*args: object, **options: object) -> NoReturn:
    raise LoadstoneError(
        "save_pretrained cannot write a low-bit model. Use loadstone.save(model, folder)."
    )


def mark_sharded(model: nn.Module) -> None:
    """Keep transformers and peft from saving one rank's shards as if they were the model."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module).setdefault("save_pretrained", _refuse_saving)
    _refuse_ddp(model)


def mark_data_parallel(model: nn.Module, save: Callable[[nn.Module, str], None]) -> None:
    """Keep DDP and ``Trainer`` from wrapping a model. `save` gathers and writes its shards."""
    _refuse_ddp(model)
    if any(map(is_sharded, model.modules())) or not hasattr(PreTrainedModel, _DISTRIBUTED_FLAG):
        return
    # On a transformers model the flag is a property, which reads the private name.
    vars(model).update({_DISTRIBUTED_FLAG: True, f"_{_DISTRIBUTED_FLAG}": True})
    for parameter in model.parameters():
        parameter._replicated_grad_hook_registered = True  # type: ignore[attr-defined]
    dtensor: Any = next(filter(is_dtensor, model.parameters()), None)
    if dtensor is None:
        return
    if hasattr(type(model), "save_pretrained"):
        vars(model)["save_pretrained"] = functools.partial(_save_on_all_ranks, model, save)
    if isinstance(config := getattr(model, "config", None), PreTrainedConfig):
        from transformers.distributed.configuration_utils import DistributedConfig

        *replicas, shards = dtensor.device_mesh.shape
        sizes = {"fsdp_size": shards, "dp_replicate_size": math.prod(replicas)}
        config.distributed_config = DistributedConfig(**sizes)


def _refuse_saving(*args: object, **options: object) -> None:
    raise LoadstoneError(
        "This rank holds only a part of the model, which is all that save_pretrained would write. "
        "Call loadstone.save(model, folder) on every rank."
    )


def _save_on_all_ranks(
    model: nn.Module,
    save: Callable[[nn.Module, str], None],
    folder: str,
    *args: object,
    **options: object,
) -> None:
    """``Trainer`` calls ``save_pretrained`` on every rank, and passes ``is_main_process``."""
    if "is_main_process" not in options or options.get("state_dict") is not None:
        _refuse_saving()
    save(model, folder)


def _refuse_ddp(model: nn.Module) -> None:
    vars(model)["_ddp_params_and_buffers_to_ignore"] = _NoSecondWrap()


class _NoSecondWrap:
    """Raises when ``DistributedDataParallel`` reads the names to ignore, which it does first."""

    def __iter__(self) -> NoReturn:
        raise LoadstoneError(
            "This model has a strategy already, and DistributedDataParallel would wrap it a second "
            "time. Train it as it is, or with loadstone_fsdp's Trainer or Accelerator. For "
            "several copies of a tensor-parallel model, add 'ddp' to its strategies."
        )
