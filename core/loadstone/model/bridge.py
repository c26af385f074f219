"""The one module that touches transformers' private names.

transformers supplies tables (conversions, ties, keys to ignore, modules kept in fp32), and this
module reads them. It patches nothing: it only sets attributes on models that Loadstone built.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import auto_factory
from transformers.quantizers.base import HfQuantizer

from loadstone.base.errors import LoadstoneError
from loadstone.lowbit.counting import ParameterCount
from loadstone.model.holding import is_dtensor, is_split

# Newer releases of Trainer leave the placing and the gradients of such a model to the model.
_SHARDED = "is_distributed_loading_by_transformers"

_FROM_CONFIG = vars(PreTrainedModel)["_from_config"].__func__
_FROM_CONFIG_CODE = inspect.unwrap(_FROM_CONFIG).__code__

# Buffers that older checkpoints saved and that models now compute.
_ONCE_SAVED = (
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.(attn|attention|crossattention)\.(masked_bias|causal_mask)$",
)


def _any_of(patterns: Iterable[str]) -> Callable[[str], bool]:
    compiled = [re.compile(pattern) for pattern in patterns]
    return lambda name: any(pattern.search(name) for pattern in compiled)


def _table(model: nn.Module, name: str) -> Collection[str]:
    return getattr(model, name, None) or ()


def decode_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a ``config.json`` with transformers' spelling of infinities decoded."""
    decoded: dict[str, Any] = PreTrainedConfig._decode_special_floats(copy.deepcopy(dict(raw)))
    return decoded


def commit_of(model: PreTrainedModel) -> str | None:
    """That of the Hub repository from which transformers loaded a model."""
    commit: str | None = getattr(model.config, "_commit_hash", None)
    return commit


def is_auto_class(kind: type) -> bool:
    return issubclass(kind, auto_factory._BaseAutoModelClass)


def class_from_auto(auto: Any, config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    if type(config) not in auto._model_mapping:
        return None
    kind: type[PreTrainedModel] = auto_factory._get_model_class(config, auto._model_mapping)
    return kind


def construct(
    kind: type[PreTrainedModel],
    config: PreTrainedConfig,
    shown_dtype: torch.dtype | None,
    options: Mapping[str, Any],
) -> PreTrainedModel:
    """Build as ``from_config`` does, but leave the process's default dtype alone.

    The constructor finds `shown_dtype` in its config.
    """

    def stand_in(config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
        config.dtype = shown_dtype
        return kind(config, **options)

    build: Any = kind._from_config
    is_stock = build.__func__ is _FROM_CONFIG
    model: PreTrainedModel = build.__func__(
        stand_in if is_stock else kind, config, **{**options, "dtype": None}
    )
    return model


def configs_being_built() -> list[PreTrainedConfig]:
    """The config of each ``from_config`` that this thread is within, outermost first."""
    configs, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code is _FROM_CONFIG_CODE:
            configs.append(frame.f_locals["config"])
        frame = frame.f_back
    return configs[::-1]


def recompute_buffers(model: nn.Module, owner: PreTrainedModel | None = None) -> None:
    """Initialise computed buffers again, under the ordinary default dtype, as transformers does."""
    owner = model if isinstance(model, PreTrainedModel) else owner
    for child in model.children():
        recompute_buffers(child, owner)
    if owner is not None and model._non_persistent_buffers_set:
        with torch.no_grad():
            owner._init_weights(model)


def initialiser_reads(model: PreTrainedModel, weights: Collection[str]) -> bool:
    """Whether ``_init_weights``, which transformers runs on every load, needs one of `weights`."""

    def emptied(tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is not None:
            mark_loaded(tensor := torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        return tensor

    def visit(module: nn.Module, path: str, owner: PreTrainedModel) -> nn.Module:
        twin = object.__new__(type(module))
        vars(twin).update(vars(module))
        owner = twin if isinstance(twin, PreTrainedModel) else owner
        absent = {"weight"} if isinstance(module, nn.Linear) and f"{path}weight" in weights else ()
        vars(twin).update(
            _parameters={n: emptied(p) for n, p in module._parameters.items() if n not in absent},
            _buffers={name: emptied(buffer) for name, buffer in module._buffers.items()},
            _modules={},
        )
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else visit(child, f"{path}{name}.", owner)
        # An initialiser that needs real values fails here, and would not in a real load.
        with suppress(RuntimeError, TypeError):
            owner._init_weights(twin)
        return twin

    try:
        with torch.no_grad(), torch.device("meta"):
            visit(model, "", model)
    except AttributeError:
        return True
    return False


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> Callable[[str], bool]:
    if isinstance(model, PreTrainedModel):
        return _any_of(glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype))
    # diffusers has a table of this name too, of whole parts of names.
    parts = _table(model, "_keep_in_fp32_modules") if dtype.itemsize < 4 else ()
    return _any_of(rf"(^|\.){re.escape(part)}(\.|$)" for part in parts)


def harmless_if_unused(model: nn.Module) -> Callable[[str], bool]:
    return _any_of([*_table(model, "_keys_to_ignore_on_load_unexpected"), *_ONCE_SAVED])


def optional_in_checkpoints(model: nn.Module) -> Callable[[str], bool]:
    """Whether the class declares that checkpoints may lack a tensor."""
    unsaved = (f"^{re.escape(name)}$" for name in _table(model, "_keys_to_ignore_on_save"))
    return _any_of([*_table(model, "_keys_to_ignore_on_load_missing"), *unsaved])


def is_never_saved(model: nn.Module, name: str) -> bool:
    """Whether the class computes a tensor, such as a table of positions, and leaves it out."""
    return name in _table(model, "_keys_to_ignore_on_save")


def rewritten_in_forward(model: nn.Module) -> Callable[[str], bool]:
    """RWKV rescales some of its weights in place whenever it switches to or from training."""
    rescales = any(hasattr(part, "_rescale_layers") for part in model.modules())
    return _any_of([r"\.(attention\.output|feed_forward\.value)\.weight$"] * rescales)


def forget_ties(model: nn.Module, in_config: bool = False) -> None:
    """Drop the ties that no longer hold, so that ``tie_weights()`` cannot overwrite a weight.

    With `in_config`, a config that then has nothing left to tie says so too.
    """
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            find = part.get_parameter_or_buffer
            ties = {a: b for a, b in part.all_tied_weights_keys.items() if find(a) is find(b)}
            if ties != part.all_tied_weights_keys:
                part.all_tied_weights_keys = ties
                remaining = functools.partial(_remaining_ties, dict(ties))
                vars(part)["get_expanded_tied_weights_keys"] = remaining
                if in_config and not ties:
                    part.config.tie_word_embeddings = False


def _remaining_ties(ties: Mapping[str, str], all_submodels: bool = False) -> dict[str, str]:
    """What ``tie_weights()`` ties again. The class's own table stays, since peft reads it."""
    return dict(ties)


def mark_loaded(tensor: torch.Tensor) -> None:
    """Keep transformers' initialisers away from a tensor."""
    tensor._is_hf_initialized = True  # type: ignore[attr-defined]


def set_generation_config(
    model: PreTrainedModel, saved: Mapping[str, Any] | None, raw_config: Mapping[str, Any] | None
) -> None:
    kind: type[GenerationConfig] = getattr(model, "generation_config_class", GenerationConfig)
    if saved is not None:
        generation = kind.from_dict(dict(saved))
        generation._original_object_hash = hash(generation)
    elif raw_config is not None:
        # Old checkpoints keep these settings in config.json, and config classes drop them.
        generation = kind.from_model_config(copy.deepcopy(dict(raw_config)))
    else:
        return
    model.generation_config = generation


class _Quantizer(HfQuantizer):
    """What ``Trainer``, ``generate`` and ``save_pretrained`` ask of a quantized model."""

    is_trainable = True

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


def mark_quantized(model: nn.Module, low_bit: Collection[nn.Module]) -> None:
    """Mark each library's model within `model` that has one of these modules."""
    for part in model.modules() if low_bit else ():
        counts, saves = (hasattr(type(part), n) for n in ("num_parameters", "save_pretrained"))
        if not (counts or saves) or not any(each in low_bit for each in part.modules()):
            continue
        if counts and callable(inspect.getattr_static(type(part), "num_parameters")):
            vars(part)["num_parameters"] = ParameterCount(part)
        if isinstance(part, PreTrainedModel):
            method: Any = SimpleNamespace(quant_method="loadstone")
            vars(part).update(hf_quantizer=_Quantizer(method), is_quantized=True)
            # peft takes this to mean "low-bit". The 4-bit flag would also import bitsandbytes.
            vars(part).update(is_loaded_in_8bit=True)
        elif saves and not hasattr(type(part), "get_base_model"):  # peft saves only adapters.
            vars(part)["save_pretrained"] = _refuse_low_bit


def _refuse_saving(*args: object, **options: object) -> None:
    raise LoadstoneError(
        "This rank holds only a part of the model, which is all that save_pretrained would write. "
        "Call loadstone.save(model, folder) on every rank."
    )


def mark_sharded(model: nn.Module) -> None:
    """Keep transformers and peft from saving one rank's part as if it were the whole."""
    for part in model.modules():
        if hasattr(type(part), "save_pretrained"):
            vars(part).setdefault("save_pretrained", _refuse_saving)
    _refuse_ddp(model)


class _NoSecondWrap:
    """Stands for the names that ``DistributedDataParallel`` is to ignore, which it reads first."""

    def __iter__(self) -> NoReturn:
        raise LoadstoneError(
            "This model has a strategy already, and DistributedDataParallel would wrap it a second "
            "time. Train it as it is, or with loadstone_fsdp.Trainer. For several copies of a "
            "tensor-parallel model, add 'ddp' to its strategies."
        )


def _refuse_ddp(model: nn.Module) -> None:
    vars(model)["_ddp_params_and_buffers_to_ignore"] = _NoSecondWrap()


def _save_on_all_ranks(
    model: nn.Module,
    save: Callable[[nn.Module, str], None],
    folder: str,
    *args: object,
    **options: object,
) -> None:
    """``Trainer`` calls ``save_pretrained`` on every rank, and tells each whether it is first."""
    if "is_main_process" not in options or options.get("state_dict") is not None:
        _refuse_saving()
    save(model, folder)


def mark_data_parallel(model: nn.Module, save: Callable[[nn.Module, str], None]) -> None:
    """Keep DDP and ``Trainer`` from wrapping a model. `save` gathers and writes its shards."""
    _refuse_ddp(model)
    if any(map(is_split, model.modules())) or not hasattr(PreTrainedModel, _SHARDED):
        return
    # The private name is what a transformers model's property reads.
    vars(model).update({_SHARDED: True, f"_{_SHARDED}": True})
    for parameter in model.parameters():
        parameter._replicated_grad_hook_registered = True  # type: ignore[attr-defined]
    shard: Any = next(filter(is_dtensor, model.parameters()), None)
    if shard is not None and hasattr(type(model), "save_pretrained"):
        vars(model)["save_pretrained"] = functools.partial(_save_on_all_ranks, model, save)
    if shard is not None and isinstance(config := getattr(model, "config", None), PreTrainedConfig):
        from transformers.distributed.configuration_utils import DistributedConfig

        *copies, shards = shard.device_mesh.shape
        sizes = {"fsdp_size": shards, "dp_replicate_size": math.prod(copies)}
        config.distributed_config = DistributedConfig(**sizes)


def tie_targets(model: nn.Module) -> Mapping[str, str]:
    """The names that the class itself ties, each with the name that it is tied to."""
    return getattr(model, "all_tied_weights_keys", None) or {}


def as_published(
    tensors: Mapping[str, torch.Tensor], model: PreTrainedModel
) -> dict[str, torch.Tensor]:
    """Undo the renames and fusions, as ``save_pretrained`` does, for the sake of other readers."""
    reverted: dict[str, torch.Tensor] = loading.revert_weight_conversion(model, dict(tensors))
    return reverted


@dataclass(frozen=True)
class Conversion:
    """Where one checkpoint tensor goes: to `target` alone, or through a shared `converter`."""

    target: str
    pattern: str | None
    converter: Any


def route(names: Iterable[str], model: PreTrainedModel) -> dict[str, Conversion]:
    """Apply the renames and the base-model prefix, in the order in which experts are stacked."""
    table = get_model_conversion_mapping(model)
    renames = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    known = dict.fromkeys(model.state_dict(keep_vars=True), True)
    prefix, routes = model.base_model_prefix, {}
    by_pattern = {p: converter for converter in converters for p in converter.source_patterns}
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renames, converters, prefix, known)
        if target not in known:
            target, pattern = loading.rename_source_key(name, [], [], prefix, known)
        routes[name] = Conversion(target, pattern, by_pattern.get(pattern or ""))
    return routes


def converts_weights(converter: Any) -> bool:
    """Whether transformers extends a conversion to the parts of a packed weight."""
    return all(name.endswith(".weight") for name in converter._original_source_patterns)


def split_weight(model: PreTrainedModel) -> str | None:
    """The pattern of a weight that is cut into several, whether or not this model has it."""
    for entry in get_model_conversion_mapping(model):
        splits = isinstance(entry, loading.WeightConverter) and len(entry.target_patterns) > 1
        if splits and converts_weights(entry):
            return str(entry.source_patterns[0]).replace("\\", "")
    return None


def convert(
    target: str,
    sources: Iterable[tuple[str, Conversion, torch.Tensor]],
    model: PreTrainedModel,
) -> dict[str, torch.Tensor]:
    """Run one of transformers' fusions or splits."""
    converter = None
    for name, conversion, tensor in sources:
        converter = converter or copy.deepcopy(conversion.converter)
        converter.add_tensor(target, name, conversion.pattern, tensor)
    assert converter is not None
    results = converter.convert(target, model=model, config=model.config)
    return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}
