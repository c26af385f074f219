"""The options of the three strategies. torch is imported only to check a dtype or a module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar

from loadstone import LoadRequest, OptionError

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh

_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def _check(option: str, value: object, valid: bool, expected: str) -> None:
    if not valid:
        raise OptionError(f"{option} must be {expected}, not {value!r}.")


def _check_count(option: str, value: object, minimum: int) -> None:
    valid = type(value) is int and value >= minimum
    _check(option, value, valid, f"a whole number of at least {minimum}")


def _parse_dtype(option: str, value: object) -> torch.dtype:
    import torch

    name = str(value).removeprefix("torch.")
    name = _DTYPE_NAMES.get(name, name)
    _check(option, value, name in _DTYPE_NAMES.values(), "float32, bfloat16 or float16")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _as_tuple(value: object) -> tuple[Any, ...]:
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=repr))  # Ranks compare their options as text.
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _is_module(value: object) -> bool:
    """Whether the value is a module or a module's class."""
    from torch import nn

    return issubclass(value if isinstance(value, type) else type(value), nn.Module)


@dataclass(frozen=True, kw_only=True)
class DataParallel:
    """What the three strategies have in common.

    Attributes:
        param_dtype: the dtype to compute in. The optimizer still sees the model's own.
        reduce_dtype: the dtype in which gradients are averaged; by default the one computed in.
        buffer_dtype: what floating buffers are cast to; by default they stay as they are.
        broadcast_buffers: whether all copies take the first one's buffers, as in PyTorch's DDP.
        activation_checkpointing: whether blocks are run again in the backward pass, in place of
            keeping their activations.
        mesh: the ranks, if not all. An axis named ``"tp"`` is left to tensor parallel.
    """

    name: ClassVar[str]

    param_dtype: torch.dtype | str | None = None
    reduce_dtype: torch.dtype | str | None = None
    buffer_dtype: torch.dtype | str | None = None
    broadcast_buffers: bool = True
    activation_checkpointing: bool = False
    mesh: DeviceMesh | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for option in ("param_dtype", "reduce_dtype", "buffer_dtype"):
            if (value := getattr(self, option)) is not None:
                object.__setattr__(self, option, _parse_dtype(option, value))
        for flag in (each.name for each in fields(self) if isinstance(each.default, bool)):
            value = getattr(self, flag)
            _check(flag, value, isinstance(value, bool), "True or False")
        valid = self.mesh is None or hasattr(self.mesh, "mesh_dim_names")
        _check("mesh", self.mesh, valid, "a DeviceMesh")


@dataclass(frozen=True, kw_only=True)
class DDP(DataParallel):
    """Every rank holds the whole model, and gradients are averaged."""

    name: ClassVar[str] = "ddp"


@dataclass(frozen=True, kw_only=True)
class FSDP(DataParallel):
    """Every rank holds some rows of each parameter, and a unit is gathered while it computes.

    Attributes:
        wrap: the units: classes or class names, or a function of a module's name and the module.
            By default the classes in ``FSDP_TRANSFORMER_CLS_TO_WRAP``, or else the model's blocks.
        min_params: the fewest parameters, not counting those of units inside it, that make a
            module a unit. Without `wrap`, any module that is so large is one.
        unsharded: what every rank holds whole: globs, classes or modules, besides those from any
            module's ``get_non_sharded_modules()``. Their gradients are still averaged.
        cpu_offload: whether shards, gradients and so optimizer state stay in the CPU's memory.
        reshard_after_forward: False keeps units gathered until their backward pass.
        prefetch: how many units ahead to start gathering, in the order of the module tree.
    """

    name: ClassVar[str] = "fsdp"

    wrap: str | type | Sequence[str | type] | Callable[[str, nn.Module], bool] | None = None
    min_params: int | None = None
    unsharded: str | type | nn.Module | Sequence[str | type | nn.Module] = ()
    cpu_offload: bool = False
    reshard_after_forward: bool = True
    prefetch: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("prefetch", self.prefetch, 0)
        if self.min_params is not None:
            _check_count("min_params", self.min_params, 1)
        if self.wrap is not None and (not callable(self.wrap) or _is_module(self.wrap)):
            wrap = _as_tuple(self.wrap)
            valid = all(isinstance(c, str) or (isinstance(c, type) and _is_module(c)) for c in wrap)
            _check("wrap", self.wrap, valid and bool(wrap), "classes, their names or a function")
            object.__setattr__(self, "wrap", wrap)
        unsharded = _as_tuple(self.unsharded)
        valid = all(isinstance(each, str) or _is_module(each) for each in unsharded)
        _check("unsharded", self.unsharded, valid, "globs, classes or modules")
        object.__setattr__(self, "unsharded", unsharded)


@dataclass(frozen=True, kw_only=True)
class HSDP(FSDP):
    """`FSDP` within groups of ranks, each of which holds a copy of the model.

    Attributes:
        shard_size: the ranks that share one copy; by default those of one machine.
    """

    name: ClassVar[str] = "hsdp"

    shard_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard_size is not None:
            _check_count("shard_size", self.shard_size, 1)
            if self.mesh is not None:
                raise OptionError("HSDP takes shard_size or mesh, not both.")


_BY_NAME: dict[str, type[DataParallel]] = {cls.name: cls for cls in (FSDP, HSDP, DDP)}


def find_options(request: LoadRequest) -> DataParallel | None:
    """The one strategy of this plugin that is asked for, if any."""
    found: list[DataParallel] = []
    for each in request.strategies:
        if isinstance(each, type) and issubclass(each, DataParallel):
            raise OptionError(f"strategy= takes an instance: write {each.__name__}().")
        if isinstance(each, str) and each in _BY_NAME:
            found.append(_BY_NAME[each]())
        elif isinstance(each, DataParallel):
            found.append(each)
    if len(found) > 1:
        names = " and ".join(each.name for each in found)
        raise OptionError(f"{names} would wrap the model twice. Choose one; hsdp does both jobs.")
    return found[0] if found else None
