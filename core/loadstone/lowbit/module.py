"""Turning a module's dense weight into a packed one, without changing what the module is.

Pickled models name `Held` with its fields, `_blank`, `ParameterCount` and the attribute `_held`.
They must keep those names, and stay in this module.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary
from transformers.pytorch_utils import Conv1D

from loadstone.base.errors import LoadstoneError
from loadstone.lowbit.adapted import LowBitStack
from loadstone.lowbit.as_held import AsHeld
from loadstone.lowbit.encoding import Encoding, Packing
from loadstone.lowbit.grouped import GroupedEncoding
from loadstone.lowbit.listing import ListsWeights
from loadstone.lowbit.operators import Handle
from loadstone.lowbit.packed import Packed
from loadstone.lowbit.serialization import encoding_to_json
from loadstone.lowbit.stack import StackEncoding, pack_matrices
from loadstone.lowbit.weight import LowBitWeight

# `Module.to` visits one module at a time. An entry lasts until the last of them has moved.
_MOVED = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Held:
    """How a module holds one packed weight. `round_activations` is the option of `load`."""

    packing: Packing
    dtype: torch.dtype
    transposed: bool
    stack: tuple[int, ...]
    round_activations: bool | None = None
    keys: tuple[str, ...] = dataclasses.field(init=False)
    handle: Handle = dataclasses.field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        handle = Handle.of(self.packing, self.stack)
        vars(self).update(keys=handle.keys, handle=handle)

    def __getstate__(self) -> dict[str, Any]:
        """A handle means nothing in another process."""
        return {key: value for key, value in vars(self).items() if key != "handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def may_round(self) -> bool:
        """Rounding to int8 adds about as much error as 16-bit activations have anyway."""
        asked = self.round_activations
        return self.dtype.itemsize == 2 if asked is None else asked


class LowBit(ListsWeights):
    """Mixed into a module's class, so that it stays an ``nn.Linear`` or whatever it was.

    Each packed weight ``w`` is held as frozen integer parameters ``w_<key>``, in the kernel's
    layout. ``module.w`` is a read-only view with the logical shape. ``state_dict`` and pickles
    hold the canonical form, because a kernel's layout depends on the processor.

    ``w`` keeps its place among the parameters, as None, so that torch can parametrize it. While it
    is parametrized, as by peft's ``target_parameters``, that entry is gone.
    """

    _dense_class: type[nn.Module]
    _held: dict[str, Held]

    def packed(self, name: str) -> Packed:
        held, parameters = self._held[name], self._parameters
        stored: dict[str, Any] = {key: parameters[f"{name}_{key}"] for key in held.keys}
        return Packed(held.packing, stored, held.stack)

    def weight_of(self, attribute: str) -> str | None:
        """The weight that one of this module's parameters is a packed part of."""
        parts = {f"{name}_{key}": name for name, held in self._held.items() for key in held.keys}
        return parts.get(attribute)

    def hold(self, name: str, packed: Packed) -> None:
        for key in self._held[name].keys:
            self._parameters.pop(f"{name}_{key}", None)
        self._held[name] = dataclasses.replace(self._held[name], packing=packed.packing)
        for key, part in packed.stored.items():
            # A part that is unchanged stays the same parameter, which a tied module may share.
            parameter = part if isinstance(part, nn.Parameter) else nn.Parameter(part, False)
            self._parameters[f"{name}_{key}"] = parameter

    def __getattr__(self, name: str) -> Any:
        held = self.__dict__["_held"].get(name)
        if held is None or name not in self._parameters:
            return super().__getattr__(name)
        # Experts have no `forward` of ours, so their weight carries the choice of kernel.
        may_round = bool(held.stack) and self._may_round(name)
        if is_dynamo_compiling():
            return self._traced(name, held.transposed, may_round)
        kind = LowBitStack if held.stack else LowBitWeight
        return kind.of(self.packed(name), held.dtype, held.transposed, may_round)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """torch hands a weight back in this way when its parametrization ends."""
        if name in self._held and isinstance(tensor, LowBitWeight):
            self._parameters[name] = None
        else:
            super().register_buffer(name, tensor, persistent)

    def _may_round(self, name: str) -> bool:
        """Trainers compare passes with gradients and without, so both must use one kernel."""
        return not (self.training or torch.is_grad_enabled()) and self._held[name].may_round

    def _traced(self, name: str, transposed: bool, may_round: bool) -> torch.Tensor:
        # This imports the compiler, which would slow the start of every other program.
        from loadstone.lowbit.traced import traced_weight

        held = self._held[name]
        parts = [self._parameters[f"{name}_{key}"] for key in held.keys]
        weight: torch.Tensor = traced_weight(
            parts, held.handle.name, held.dtype, transposed, may_round
        )
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._held:
            raise LoadstoneError(LowBitWeight._read_only_reason)
        if name == "_hf_hook" and getattr(value, "offload", False):
            value.weights_map = AsHeld(value.weights_map, self._held)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        packed = [f"{name}={held.packing.encoding.name}" for name, held in self._held.items()]
        return ", ".join(filter(None, [super().extra_repr(), *packed]))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        for name, held in list(self._held.items()):
            packed = self.packed(name)
            target = fn(torch.empty(0, dtype=held.dtype, device=packed.device))
            self._held[name] = dataclasses.replace(held, dtype=target.dtype)
            if target.device != packed.device:  # Two GPUs of one type may differ in their kernels.
                self.hold(name, _move(packed, target.device))
        parts = {id(part) for name in self._held for part in self.packed(name).stored.values()}

        def keeping_codes(tensor: torch.Tensor) -> torch.Tensor:
            """``Module.type`` casts integers too."""
            if id(tensor) not in parts:
                return fn(tensor)
            like = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return fn(tensor) if fn(like).dtype == tensor.dtype else tensor

        super()._apply(keeping_codes, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, held in self._held.items():
            for key in held.keys:
                del destination[f"{prefix}{name}_{key}"]
            canonical = self.packed(name).canonical()
            for key, part in canonical.packing.exported(canonical.stored).items():
                destination[f"{prefix}{name}_{key}"] = part.detach()
            destination[f"{prefix}{name}_shape"] = torch.tensor(canonical.shape, device="cpu")
            if (digest := _digest(held.packing.encoding)) is not None:
                destination[f"{prefix}{name}_encoding"] = torch.tensor(digest, device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        errors = args[-1]
        for name, held in self._held.items():
            encoding, key_prefix = held.packing.encoding, f"{prefix}{name}_"
            canonical = encoding.canonical(held.packing.rows, held.packing.columns)
            state_dict.pop(key_prefix + "shape", None)
            digest = state_dict.pop(key_prefix + "encoding", None)
            given = {key: state_dict.pop(key_prefix + key, None) for key in canonical.specs()}
            if all(part is None for part in given.values()):
                continue
            shapes = {key: None if part is None else part.shape for key, part in given.items()}
            expected = canonical.exported(Packed.empty(canonical, "meta", held.stack).stored)
            if shapes != {key: part.shape for key, part in expected.items()}:
                errors.append(f"{prefix}{name} is {encoding.name}; it cannot take {shapes}.")
                continue
            if (digest if digest is None else int(digest)) != _digest(encoding):
                errors.append(f"{prefix}{name} is {encoding.name}, and was saved in another way.")
                continue
            loaded = Packed(canonical, canonical.imported(given), held.stack)
            for key, part in loaded.repacked(held.packing).stored.items():
                state_dict[key_prefix + key] = part
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> Any:
        clone = _blank(self._dense_class)
        clone.__dict__.update(self.__getstate__())  # type: ignore[no-untyped-call]
        clone.__dict__.update(_held=dict(self._held), _parameters=dict(self._parameters))
        for name in self._non_portable():
            clone.hold(name, self.packed(name).canonical())
        return _blank, (self._dense_class,), clone.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._parameters.update(dict.fromkeys(self._held))
        for name in self._non_portable():
            packed = self.packed(name)
            self.hold(name, _repack_for_device(packed, packed.device))

    def _non_portable(self) -> list[str]:
        return [name for name, held in self._held.items() if not held.packing.portable]


def _digest(encoding: Encoding) -> int | None:
    """What tells apart the encodings whose tensors have the same shapes, such as two act-orders."""
    if not isinstance(encoding, GroupedEncoding | StackEncoding):
        return None
    return zlib.crc32(json.dumps(encoding_to_json(encoding)).encode())


class _PlainEmbedding(LowBit):
    """Looks rows up directly."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if "weight" not in self._parameters:  # It is parametrized.
            return F.embedding(input, getattr(self, "weight"))  # noqa: B009
        if is_dynamo_compiling():
            return F.embedding(input, self._traced("weight", False, False))
        rows = self.packed("weight").pick_rows(input.flatten(), self._held["weight"].dtype)
        return rows.view(*input.shape, rows.shape[1])


class _PlainLinear(LowBit):
    """Calls the kernel directly, when the class adds nothing to ``x @ w + b``."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_parametrized = "weight" not in self._parameters
        if is_dynamo_compiling() and not is_parametrized:
            may_round = not needs_torch(input) and self._may_round("weight")
            weight = self._traced("weight", False, may_round)
            flat = F.linear(
                input.reshape(-1, input.shape[-1]), weight, self._parameters.get("bias")
            )
            return flat.view(*input.shape[:-1], flat.shape[1])
        if is_parametrized or needs_torch(input):
            outputs: torch.Tensor = self._dense_class.forward(self, input)
            return outputs
        outputs = self.packed("weight").linear(input, self._may_round("weight"))
        bias = self._parameters.get("bias")
        return outputs if bias is None else (outputs + bias).to(outputs.dtype)


def needs_torch(inputs: torch.Tensor) -> bool:
    """Whether a product with these inputs has a derivative or a cast that a kernel would skip."""
    return (
        inputs.requires_grad
        or torch._C._is_any_autocast_enabled()
        # A batched or dual input carries a derivative without showing `requires_grad`.
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_plain_linear(kind: type[nn.Module]) -> bool:
    """These `forward` methods multiply by the weight, add the bias, and do nothing else."""
    return kind.forward in (nn.Linear.forward, Conv1D.forward, _PlainLinear.forward)


@functools.cache
def _low_bit_class(dense: type[nn.Module]) -> type[LowBit]:
    other = _PlainEmbedding if dense.forward is nn.Embedding.forward else LowBit
    mixin = _PlainLinear if is_plain_linear(dense) else other
    return type(f"LowBit{dense.__name__}", (mixin, dense), {"_dense_class": dense})


def _blank(dense: Any) -> LowBit:
    """An empty module for unpickling to fill. A pickle cannot name the generated class."""
    module = object.__new__(_low_bit_class(dense))
    module.__dict__["_held"] = {}
    return module


def _repack_for_device(packed: Packed, device: torch.device) -> Packed:
    """A weight in the packing that the installed backend for `device` gives it."""
    # `Module.to` and unpickling take no argument of ours, so this layer has to look upward.
    from loadstone.plugins.manager import installed_packing

    def pack(encoding: Encoding) -> Packing:
        return installed_packing(encoding.canonical(rows, columns), device, bool(packed.stack))

    rows, columns = packed.shape[-2:]
    return packed.repacked(pack_matrices(packed.packing.encoding, rows, columns, pack), device)


def _move(packed: Packed, device: torch.device) -> Packed:
    """A module that is tied to one which has just moved gets the same new parameters."""
    first = next(iter(packed.stored.values()))
    moved: Packed | None = _MOVED.get(first)
    if moved is None or moved.device != device:
        moved = _repack_for_device(packed, device)
        stored = {key: nn.Parameter(part, False) for key, part in moved.stored.items()}
        moved = _MOVED[first] = dataclasses.replace(moved, stored=stored)
    return moved


def make_low_bit(module: nn.Module, name: str, held: Held) -> None:
    """Replace the parameter `name` with packed ones on the meta device."""
    if not isinstance(module, LowBit):
        dense: Any = type(module)
        module.__dict__["_held"] = {}
        module.__class__ = _low_bit_class(dense)
    assert isinstance(module, LowBit)
    module._parameters[name] = None
    module._held[name] = held
    module.hold(name, Packed.empty(held.packing, "meta", held.stack))


def make_dense(model: nn.Module, with_values: bool = False) -> None:
    """The inverse of `make_low_bit`. Each dense weight is dequantized, or on the meta device."""
    tied = WeakIdKeyDictionary()
    for module in [each for each in model.modules() if isinstance(each, LowBit)]:
        for name, held in module._held.items():
            weight = getattr(module, name)
            parts = [module._parameters.pop(f"{name}_{key}") for key in held.keys]
            if parts[0] not in tied:
                empty = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
                tied[parts[0]] = nn.Parameter(weight._values() if with_values else empty, False)
            module._parameters[name] = tied[parts[0]]
        module.__class__ = module._dense_class  # type: ignore[assignment]
        del vars(module)["_held"]
        if "_old_forward" in vars(module):  # accelerate's hook calls the method that it replaced.
            vars(module)["_old_forward"] = MethodType(type(module).forward, module)


class ParameterCount:
    """Replaces a model's ``num_parameters``, which would count packed words.

    It shares the model's dicts of modules and parameters, because a reference to the model itself
    would make a cycle and delay its freeing.
    """

    def __init__(self, model: nn.Module):
        self._tables = {"_modules": model._modules, "_parameters": model._parameters}

    def __call__(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        model = nn.Module()
        vars(model).update(self._tables)
        sizes: dict[int, int] = {}
        excluded = set()
        for module in model.modules():
            if exclude_embeddings and isinstance(module, nn.Embedding):
                excluded.add(id(module._parameters.get("weight")))
            if isinstance(module, LowBit):
                packed = filter(module.weight_of, module._parameters)
                excluded.update(id(module._parameters[name]) for name in packed)
                for name, held in module._held.items():
                    first = id(module._parameters[f"{name}_{held.keys[0]}"])
                    skipped = exclude_embeddings and isinstance(module, nn.Embedding)
                    size = 0 if skipped or only_trainable else math.prod(module.packed(name).shape)
                    sizes[first] = min(size, sizes.get(first, size))  # It may be tied.
        counted = (p for p in model.parameters() if p.requires_grad or not only_trainable)
        return sum(sizes.values()) + sum(p.numel() for p in counted if id(p) not in excluded)
