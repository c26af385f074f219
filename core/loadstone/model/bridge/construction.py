"""How transformers makes configs, constructs models and initialises them."""

import copy
import inspect
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import auto_factory

_FROM_CONFIG = vars(PreTrainedModel)["_from_config"].__func__
_FROM_CONFIG_CODE = inspect.unwrap(_FROM_CONFIG).__code__


def decode_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a ``config.json`` with transformers' spelling of infinities decoded."""
    decoded: dict[str, Any] = PreTrainedConfig._decode_special_floats(copy.deepcopy(dict(raw)))
    return decoded


def commit_of(model: PreTrainedModel) -> str | None:
    """The commit of the Hub repository from which transformers loaded a model."""
    return getattr(model.config, "_commit_hash", None)


def is_auto_class(cls: type) -> bool:
    return issubclass(cls, auto_factory._BaseAutoModelClass)


def class_from_auto(auto: Any, config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    if type(config) not in auto._model_mapping:
        return None
    cls: type[PreTrainedModel] = auto_factory._get_model_class(config, auto._model_mapping)
    return cls


def construct(
    cls: type[PreTrainedModel],
    config: PreTrainedConfig,
    config_dtype: torch.dtype | None,
    options: Mapping[str, Any],
) -> PreTrainedModel:
    """Build as ``from_config`` does, but leave the process's default dtype alone.

    The constructor finds `config_dtype` in its config.
    """

    def constructor(config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
        config.dtype = config_dtype
        return cls(config, **options)

    from_config: Any = cls._from_config
    is_overridden = from_config.__func__ is not _FROM_CONFIG
    model: PreTrainedModel = from_config.__func__(
        cls if is_overridden else constructor, config, **{**options, "dtype": None}
    )
    return model


def configs_being_built() -> list[PreTrainedConfig]:
    """The config of each ``from_config`` call on this thread's stack, outermost first."""
    configs, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code is _FROM_CONFIG_CODE:
            configs.append(frame.f_locals["config"])
        frame = frame.f_back
    return configs[::-1]


def recompute_buffers(model: nn.Module, owner: PreTrainedModel | None = None) -> None:
    """Initialise non-persistent buffers again under the usual default dtype, like transformers."""
    owner = model if isinstance(model, PreTrainedModel) else owner
    for child in model.children():
        recompute_buffers(child, owner)
    if owner is not None and model._non_persistent_buffers_set:
        with torch.no_grad():
            owner._init_weights(model)


def mark_loaded(tensor: torch.Tensor) -> None:
    """Keep transformers' initialisers away from a tensor."""
    tensor._is_hf_initialized = True  # type: ignore[attr-defined]


def initialiser_reads(model: PreTrainedModel, weights: Collection[str]) -> bool:
    """Whether ``_init_weights``, which transformers runs on every load, needs one of `weights`.

    It is run on a copy of the module tree that is on the meta device and lacks those weights.
    """

    def to_meta(tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is not None:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            mark_loaded(tensor)
        return tensor

    def init_copy(module: nn.Module, path: str, owner: PreTrainedModel) -> nn.Module:
        clone = object.__new__(type(module))
        vars(clone).update(
            vars(module),
            _parameters={name: to_meta(param) for name, param in module._parameters.items()},
            _buffers={name: to_meta(buffer) for name, buffer in module._buffers.items()},
            _modules={},
        )
        if isinstance(module, nn.Linear) and f"{path}weight" in weights:
            clone._parameters.pop("weight", None)
        owner = clone if isinstance(clone, PreTrainedModel) else owner
        for name, child in module._modules.items():
            prefix = f"{path}{name}."
            clone._modules[name] = None if child is None else init_copy(child, prefix, owner)
        # An initialiser that needs real values fails here, and would not in a real load.
        with suppress(RuntimeError, TypeError):
            owner._init_weights(clone)
        return clone

    try:
        with torch.no_grad(), torch.device("meta"):
            init_copy(model, "", model)
    except AttributeError:
        return True
    return False


def set_generation_config(
    model: PreTrainedModel, saved: Mapping[str, Any] | None, raw_config: Mapping[str, Any] | None
) -> None:
    cls: type[GenerationConfig] = getattr(model, "generation_config_class", GenerationConfig)
    if saved is not None:
        generation = cls.from_dict(dict(saved))
        generation._original_object_hash = hash(generation)
        model.generation_config = generation
    elif raw_config is not None:
        # Old checkpoints keep these settings in config.json, and config classes drop them.
        model.generation_config = cls.from_model_config(copy.deepcopy(dict(raw_config)))
