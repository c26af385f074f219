"""Drop-in Auto classes, for scripts written against transformers or ipex-llm."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from loadstone.api import load
from loadstone.base.errors import OptionError, warn
from loadstone.base.quantization import Quantization
from loadstone.base.request import LOAD_OPTIONS, LoadRequest
from loadstone.saving.api import save

_DTYPES = ("fp16", "bf16", "fp32")
_SCHEMES = {"sym_int4": "int4", "sym_int8": "int8"}
_TUNING = (
    "model_hub",
    "lightweight_bmm",
    "imatrix",
    "mixed_precision",
    "cpu_embedding",
    "embedding_qtype",
    "optimize_model",
    "speculative",
    "pipeline_parallel_stages",
    "quantization_config",
)
# These ask for what a load does anyway.
_IMPLIED = ("low_cpu_mem_usage", "use_safetensors", "weights_only")


class _AutoClass:
    """A front on `loadstone.load` for the transformers Auto class of the same name."""

    #: For a backend's subclass: the only names that ``device=`` may give. The first is the default.
    devices: ClassVar[Sequence[str]] = ()
    _task: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if _AutoClass in cls.__bases__:
            cls._task = cls.__name__

    def __init__(self) -> None:
        raise OptionError(f"Use {type(self).__name__}.from_pretrained or .load_low_bit.")

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any
    ) -> Any:
        """Load a model, which gains a ``save_low_bit(folder)`` method.

        ``load_in_low_bit`` is a scheme, or ``"fp16"``, ``"bf16"`` or ``"fp32"``.
        `load`'s options pass through, and any other keyword overrides a field of the config.
        """
        options = _options(keywords)
        options["device"] = _among(cls.devices, options["device"], cls._task)
        model = load(pretrained_model_name_or_path, model_class=cls._task, **options)
        model.save_low_bit = functools.partial(save, model)
        return model

    @classmethod
    def load_low_bit(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any
    ) -> Any:
        """Reopen a folder that ``save_low_bit`` wrote, in the precision that it was saved in."""
        return cls.from_pretrained(pretrained_model_name_or_path, **keywords)


def _one_of(asked: Mapping[str, Any]) -> Any:
    """The value of an option that has several spellings."""
    given = {name: value for name, value in asked.items() if value not in (None, "auto")}
    values = list(given.values())
    if any(value != values[0] for value in values):
        raise OptionError(f"{' and '.join(given)} contradict each other. Give only one.")
    return values[0] if values else None


def _device(device_map: object) -> object:
    if isinstance(device_map, Mapping):
        devices = {str(device): device for device in device_map.values()}
        if len(devices) > 1 or "disk" in devices:
            raise OptionError(
                f"device_map spreads the model over {', '.join(devices)}. Give one device or "
                "'auto', and use strategy= to split a model over several."
            )
        return next(iter(devices.values()), None)
    if device_map in ("balanced", "balanced_low_0", "sequential"):
        raise OptionError(f"device_map={device_map!r} needs several devices: use strategy=.")
    return device_map


def _among(names: Sequence[str], device: str, task: str) -> str:
    if not names or device.partition(":")[0] in names:
        return device
    if device == "auto" or device.isdigit():
        return names[0] if device == "auto" else f"{names[0]}:{device}"
    raise OptionError(
        f"This class loads only on {' or '.join(names)}. For {device!r}, use loadstone.{task}."
    )


def _precision(keywords: dict[str, Any]) -> dict[str, Any]:
    low_bit = keywords.pop("load_in_low_bit", None)
    dtypes = {name: keywords.pop(name, None) for name in ("dtype", "torch_dtype")}
    if low_bit in _DTYPES:
        dtypes["load_in_low_bit"] = low_bit
    dtype = _one_of({name: LoadRequest("-", dtype=each).dtype for name, each in dtypes.items()})
    scheme = _one_of(
        {
            "quantize": keywords.pop("quantize", None),
            "load_in_4bit": "int4" if keywords.pop("load_in_4bit", False) else None,
            "load_in_8bit": "int8" if keywords.pop("load_in_8bit", False) else None,
            "load_in_low_bit": None
            if low_bit in (None, *_DTYPES)
            else _SCHEMES.get(str(low_bit), str(low_bit)),
        }
    )
    if scheme is not None and low_bit in _DTYPES:
        raise OptionError(
            f"load_in_low_bit={low_bit!r} asks for dense weights, and another option for low-bit "
            "ones. Give only one, and use torch_dtype= for the dtype of a low-bit model."
        )
    skip = Quantization(skip=keywords.pop("modules_to_not_convert", None) or ()).skip
    if scheme is not None:
        scheme = scheme if isinstance(scheme, Quantization) else Quantization(scheme)
        # Scripts name lm_head whatever the model, and a head stays dense anyway.
        others = [name for name in skip if name != "lm_head"]
        scheme = dataclasses.replace(scheme, skip=[*scheme.skip, *others])
    return {"dtype": dtype or "auto", "quantize": scheme, "dequantize": low_bit in _DTYPES}


def _config(config: Any, overrides: dict[str, Any]) -> Any:
    if not overrides:
        return config
    if config is None or isinstance(config, Mapping):
        return {**(config or {}), **overrides}
    if not isinstance(config, PreTrainedConfig):
        raise OptionError(
            f"With config= as a path, {', '.join(overrides)} must be set in that file."
        )
    config = copy.deepcopy(config)
    for name, value in overrides.items():
        if not hasattr(config, name):
            raise OptionError(f"{name!r} is neither an option nor a field of the config.")
        setattr(config, name, value)
    return config


def _options(keywords: dict[str, Any]) -> dict[str, Any]:
    for name in (*_TUNING, *_IMPLIED):
        if name in keywords:
            del keywords[name]
            if name in _TUNING:
                warn(f"{name}= is ignored: Loadstone has no such setting.")
    if "model_class" in keywords:
        raise OptionError("The Auto class chooses the model's class. For model_class=, use load.")
    if keywords.pop("ignore_mismatched_sizes", False):
        raise OptionError(
            "Instead of ignore_mismatched_sizes, name what may be initialised afresh, as in "
            "allow_missing='classifier'."
        )
    options = _precision(keywords)
    asked = {"device": keywords.pop("device", None), "device_map": keywords.pop("device_map", None)}
    device = _one_of(
        {name: str(each) for name, value in asked.items() if (each := _device(value)) is not None}
    )
    options["device"] = device or "auto"
    own = set(LOAD_OPTIONS) - {"vocab_size"}  # In transformers, that overrides the config.
    options |= {name: value for name, value in keywords.items() if name in own}
    overrides = {name: value for name, value in keywords.items() if name not in own}
    return options | {"config": _config(options.get("config"), overrides)}


class AutoModel(_AutoClass):
    pass


class AutoModelForCausalLM(_AutoClass):
    pass


class AutoModelForSeq2SeqLM(_AutoClass):
    pass


class AutoModelForSpeechSeq2Seq(_AutoClass):
    pass


class AutoModelForSequenceClassification(_AutoClass):
    pass


class AutoModelForMaskedLM(_AutoClass):
    pass


class AutoModelForQuestionAnswering(_AutoClass):
    pass


class AutoModelForNextSentencePrediction(_AutoClass):
    pass


class AutoModelForMultipleChoice(_AutoClass):
    pass


class AutoModelForTokenClassification(_AutoClass):
    pass
