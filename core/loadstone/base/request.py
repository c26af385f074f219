"""Every option, declared and checked once."""

from __future__ import annotations

import dataclasses
import fnmatch
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeAlias, TypeVar

from loadstone.base.checks import expect, expect_count, parse_globs
from loadstone.base.device_map import CPU, accelerators_among, parse_device_map, parse_max_memory
from loadstone.base.errors import OptionError, did_you_mean, without_secrets
from loadstone.base.quantization import Quantization
from loadstone.base.training import Training
from loadstone.base.units import dtype_name, parse_bytes

if TYPE_CHECKING:
    import torch
    from peft import PeftConfig
    from transformers import PreTrainedConfig

    from loadstone.plugins.manager import PluginManager

    LoraOption: TypeAlias = "str | os.PathLike[str] | Lora | PeftConfig"

P = ParamSpec("P")
R = TypeVar("R")

MIN_STAGING_BYTES = 1 << 20

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_DTYPES = ("float32", "bfloat16", "float16", "float64")

# Options of `from_pretrained` that go by another name here.
_RENAMED_OPTIONS = {
    "torch_dtype": "dtype=",
    "quantization_config": "quantize=",
    "load_in_4bit": 'quantize="int4"',
    "load_in_8bit": 'quantize="int8"',
    "load_in_low_bit": "quantize=",
    "num_labels": 'config={"num_labels": ...}',
}


def matches_glob(name: str, patterns: Iterable[str]) -> bool:
    """Whether a glob matches a dotted name, or a run of its parts such as a module's name."""
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


class Unseeded(int):
    """Stands for ``seed=None``. A load replaces it with a seed from torch's generator."""

    def __repr__(self) -> str:
        return "None"


def _redacted_repr(options: Lora | LoadRequest) -> str:
    names = (each.name for each in dataclasses.fields(options) if each.repr)
    fields = (without_secrets(f"{name}={getattr(options, name)!r}") for name in names)
    return f"{type(options).__name__}({', '.join(fields)})"


@dataclass(frozen=True)
class Lora:
    """A saved peft adapter, for when its id or path is not enough.

    Attributes:
        source: anything that `loadstone.load` takes as a source.
        weight: multiplies the adapter's delta.
        trainable: whether it is to be trained further, which keeps it attached.
        name: its name in a ``PeftModel``; by default ``"default"``, then ``"adapter_1"`` and so on.
    """

    source: str | os.PathLike[str]
    _: KW_ONLY
    weight: float = 1.0
    trainable: bool = False
    name: str | None = None
    revision: str | None = None
    subfolder: str | os.PathLike[str] | None = None

    __repr__ = _redacted_repr

    def __post_init__(self) -> None:
        finite = isinstance(self.weight, int | float) and math.isfinite(self.weight)
        expect("weight", self.weight, finite, "a number")
        expect("trainable", self.trainable, isinstance(self.trainable, bool), "True or False")
        if self.name is not None:
            plain = isinstance(self.name, str) and bool(re.fullmatch(r"[\w-]+", self.name))
            expect("name", self.name, plain, "letters, digits, - and _")


@dataclass(frozen=True)
class LoadRequest:
    """A source and its options, as every hook receives them. `loadstone.load` describes each.

    By the time a hook sees it, `source` is a string, `dtype` is ``"auto"`` or a dtype, `seed`
    is a number, and the globs are tuples. `quantization` and `strategies` give those two options
    in one form. A `device_map` of one device has become `device`.
    """

    source: str | os.PathLike[str]
    _: KW_ONLY
    device: str | int | torch.device = "auto"
    device_map: str | int | torch.device | Mapping[str, str | int | torch.device] | None = None
    max_memory: Mapping[Any, int | str] | None = None
    offload_folder: str | os.PathLike[str] | None = None
    dtype: str | torch.dtype = "auto"
    quantize: str | Quantization | None = None
    dequantize: bool | Sequence[str] = False
    round_activations: bool | None = None
    strategy: object = None
    lora: LoraOption | Sequence[LoraOption] | None = None
    merge_lora: bool | None = None
    layout: str | None = None
    key_mapping: Mapping[str, str] | None = None
    checkpoint_sharding: Literal["layer", "tp", "fsdp"] | None = None
    model_class: type[Any] | str | None = None
    model_kwargs: Mapping[str, Any] | None = None
    config: PreTrainedConfig | Mapping[str, Any] | str | os.PathLike[str] | None = None
    vocab_size: int | None = None
    attn_implementation: str | Mapping[str, str] | None = None
    weights: bool = True
    seed: int = Unseeded()
    allow_missing: Sequence[str] = ()
    ignore_mismatched_sizes: bool = False
    freeze: Sequence[str] = ()
    mmap: bool | Literal["auto"] = "auto"
    staging_bytes: int = 128 << 20
    check_memory: bool = True
    progress: bool | None = None
    plugins: PluginManager | Sequence[object] | None = None
    revision: str | None = None
    subfolder: str | os.PathLike[str] | None = None
    variant: str | None = None
    use_safetensors: bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool = False
    force_download: bool = False
    trust_remote_code: bool = False
    world_size: int = 1
    rank: int = 0
    train: bool | Training = False
    memory: int | str | None = None
    #: The rank among those on this machine.
    local_rank: int = 0
    #: Set by `plan`: no weights will be read, so a source must not download them.
    headers_only: bool = False

    __repr__ = _redacted_repr

    def __post_init__(self) -> None:
        is_path = isinstance(self.source, str | os.PathLike) and self.source != ""
        expect("source", self.source, is_path, "a Hub id, a path or a URL")
        for option, parsed in (
            ("source", os.fsdecode(self.source)),
            ("dtype", parse_dtype(self.dtype)),
            ("allow_missing", parse_globs("allow_missing", self.allow_missing)),
            ("seed", Unseeded() if self.seed is None else self.seed),
            ("freeze", parse_globs("freeze", self.freeze)),
        ):
            object.__setattr__(self, option, parsed)
        self._parse_placement()
        if not isinstance(self.dequantize, bool):
            object.__setattr__(self, "dequantize", parse_globs("dequantize", self.dequantize))
        for option, kinds, expected in (
            ("quantize", str | Quantization | None, "a scheme's name or a Quantization"),
            ("layout", str | None, "a layout's name"),
            ("model_class", type | str | None, "a model class, an Auto class or the name of one"),
            ("model_kwargs", Mapping | None, "a dict"),
            ("attn_implementation", str | Mapping | None, "a name such as 'sdpa'"),
            ("train", bool | Training, "True, False or a Training"),
            ("weights", bool, "True or False"),
            ("check_memory", bool, "True or False"),
            ("local_files_only", bool, "True or False"),
            ("force_download", bool, "True or False"),
            ("ignore_mismatched_sizes", bool, "True or False"),
            ("use_safetensors", bool | None, "True, False or None"),
            ("variant", str | None, "a name such as 'fp16'"),
            ("key_mapping", Mapping | None, "a dict from patterns to their replacements"),
            ("offload_folder", str | os.PathLike | None, "a path"),
            ("trust_remote_code", bool, "True or False"),
            ("merge_lora", bool | None, "True, False or None"),
            ("round_activations", bool | None, "True, False or None"),
            ("progress", bool | None, "True, False or None"),
            ("revision", str | None, "a branch, a tag or a commit"),
            ("subfolder", str | os.PathLike | None, "a path"),
            ("cache_dir", str | os.PathLike | None, "a path"),
        ):
            value = getattr(self, option)
            expect(option, value, isinstance(value, kinds), expected)
        if not isinstance(self.token, str | bool | None):
            raise OptionError("token must be a string, True or False.")
        if self.force_download and self.local_files_only:
            raise OptionError("force_download and local_files_only contradict each other.")
        expect("mmap", self.mmap, self.mmap in (True, False, "auto"), "True, False or 'auto'")
        sharding = self.checkpoint_sharding
        valid = sharding in (None, "layer", "tp", "fsdp")
        expect("checkpoint_sharding", sharding, valid, "'layer', 'tp' or 'fsdp'")
        for lora in self.loras:
            is_peft_config = hasattr(lora, "peft_type") and not isinstance(lora, type)
            valid = isinstance(lora, Lora) or is_peft_config
            expect("lora", lora, valid, "an adapter's id or path, a Lora or a peft config")
        expect_count("staging_bytes", self.staging_bytes, MIN_STAGING_BYTES)
        if self.vocab_size is not None:
            expect_count("vocab_size", self.vocab_size, 1)
        if self.memory is not None:
            parse_bytes("memory", self.memory)
        expect_count("seed", self.seed, 0)
        expect_count("world_size", self.world_size, 1)
        expect_count("rank", self.rank, 0)
        expect("rank", self.rank, self.rank < self.world_size, f"below {self.world_size}")

    def _parse_placement(self) -> None:
        device, device_map = parse_device_map(self.device_map)
        if (device or isinstance(device_map, dict)) and str(self.device) not in ("auto", device):
            raise OptionError("device and device_map contradict each other. Give only one.")
        limits = parse_max_memory(self.max_memory)
        if device or isinstance(device_map, dict):
            limits = None  # As in transformers, the limits only guide a policy.
        device_map = device_map or ("auto" if limits else None)
        vars(self).update(device=device or self.device, device_map=device_map, max_memory=limits)

    @property
    def main_device(self) -> str | int | torch.device:
        """The device that takes the inputs, and that computes with any offloaded weights."""
        places = self.device_map.values() if isinstance(self.device_map, dict) else self.max_memory
        if places is None or self.device != "auto":
            return self.device
        return next(iter(accelerators_among(places)), CPU)

    def without_device_map(self) -> LoadRequest:
        device = self.main_device
        return dataclasses.replace(self, device=device, device_map=None, max_memory=None)

    def for_source(self, source: str | os.PathLike[str]) -> LoadRequest:
        """A request for another source, with the same credentials, cache and plugins."""
        return dataclasses.replace(
            self, source=source, revision=None, subfolder=None, checkpoint_sharding=None
        )

    def for_lora(self, lora: Lora) -> LoadRequest:
        request = self.for_source(lora.source)
        return dataclasses.replace(request, revision=lora.revision, subfolder=lora.subfolder)

    @property
    def loras(self) -> tuple[Lora | PeftConfig, ...]:
        """Each adapter asked for: a saved one, or the config of a new one."""
        given: Any = () if self.lora is None else self.lora
        loras = given if isinstance(given, list | tuple) else [given]
        return tuple(Lora(each) if isinstance(each, str | os.PathLike) else each for each in loras)

    @property
    def quantization(self) -> Quantization | None:
        return Quantization(self.quantize) if isinstance(self.quantize, str) else self.quantize

    @property
    def training(self) -> Training | None:
        return Training() if self.train is True else self.train or None

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_bytes("memory", self.memory)

    @property
    def strategies(self) -> tuple[object, ...]:
        """Each strategy asked for: its name, or an options object that has a ``name``."""
        if isinstance(self.strategy, list | tuple):
            return tuple(self.strategy)
        return () if self.strategy is None else (self.strategy,)


def parse_dtype(value: object) -> str | torch.dtype:
    if value is None or value == "auto":
        return "auto"
    import torch

    name = dtype_name(value)
    dtype = getattr(torch, _DTYPE_ALIASES.get(name, name), None)
    if not isinstance(dtype, torch.dtype) or dtype_name(dtype) not in _DTYPES:
        raise OptionError(
            f"dtype must be 'auto' or one of {', '.join(_DTYPES)}, not {value!r}. "
            "For int8 and int4, use quantize=."
        )
    return dtype


_ALL_OPTIONS = [option.name for option in dataclasses.fields(LoadRequest)]
PLAN_OPTIONS = tuple(name for name in _ALL_OPTIONS if name not in ("headers_only", "local_rank"))
_ONLY_FOR_PLAN = ("world_size", "rank", "train", "memory")
LOAD_OPTIONS = tuple(name for name in PLAN_OPTIONS if name not in _ONLY_FOR_PLAN)
#: For the functions that make no model, or fill one that has its devices already.
UNPLACED_OPTIONS = tuple(
    name for name in LOAD_OPTIONS if name not in ("device_map", "max_memory", "offload_folder")
)
SOURCE_OPTIONS = (
    "checkpoint_sharding",
    "plugins",
    "progress",
    "revision",
    "subfolder",
    "variant",
    "use_safetensors",
    "cache_dir",
    "token",
    "local_files_only",
    "force_download",
)


def make_request(
    *args: Any, known: Sequence[str] = LOAD_OPTIONS, options: Mapping[str, Any]
) -> LoadRequest:
    """Build a request. An option that is not in `known` is refused, with a hint."""
    for name in options:
        if name in known:
            continue
        if name in _ALL_OPTIONS:
            hint = " It is for plan()." if name in PLAN_OPTIONS and name not in LOAD_OPTIONS else ""
            raise OptionError(f"The option {name!r} does not apply here.{hint}")
        if name in _RENAMED_OPTIONS:
            raise OptionError(f"Unknown option {name!r}. Use {_RENAMED_OPTIONS[name]}.")
        hint = " Config overrides go in config={...}, and see model_kwargs=."
        raise OptionError(f"Unknown option {name!r}.{did_you_mean(name, known) or hint}")
    return LoadRequest(*args, **options)


def takes_options(
    declaration: Callable[P, LoadRequest], known: Sequence[str]
) -> Callable[[Callable[[LoadRequest], R]], Callable[P, R]]:
    """Give a function of one request the signature of the request's constructor."""

    def decorate(function: Callable[[LoadRequest], R]) -> Callable[P, R]:
        def wrapper(*args: P.args, **options: P.kwargs) -> R:
            return function(make_request(*args, known=known, options=options))

        for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(wrapper, attribute, getattr(function, attribute))
        parameters = inspect.signature(declaration).parameters
        wrapper.__signature__ = inspect.signature(function).replace(  # type: ignore[attr-defined]
            parameters=[parameters[name] for name in known]
        )
        return wrapper

    return decorate
