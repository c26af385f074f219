"""A backend with two devices that compute on the CPU, and refuse to mix their tensors.

Importing this changes torch for good, so only a process of its own does.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import loadstone

_setup_privateuseone_for_python_backend("toy")
aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        with torch.inference_mode(False):
            self = torch.Tensor._make_wrapper_subclass(
                cls,
                values.shape,
                values.stride(),
                values.storage_offset(),
                dtype=values.dtype,
                device=torch.device("toy", device.index or 0),
            )
        self.held = values
        return self

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if any(kind is not cls for kind in types):
            return NotImplemented
        kwargs = dict(kwargs or {})
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        devices = {each.device for each in tensors if each.ndim or not each.is_cpu}
        if len(devices) > 1 and func is not aten.copy_.default:
            raise RuntimeError(f"{func} was given tensors on {devices}.")
        device = kwargs.get("device") or next(t.device for t in tensors if isinstance(t, cls))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        plain_args, kwargs = tree_map_only(cls, lambda each: each.held, (args, kwargs))
        if func is aten.histc.default:  # Unlike accelerators, the CPU has none for integers.
            plain_args = plain_args[0].float(), *plain_args[1:]
        result = func(*plain_args, **kwargs)
        if func._schema.is_mutable and "out" not in kwargs:
            return args[0]
        if device.type == "cpu":
            return result
        return tree_map_only(torch.Tensor, lambda each: cls(each, device), result)


def _register_factory(operator, name):
    def make(*args, device, pin_memory=None, **options):
        return OnDevice(operator(*args, device="cpu", **options), device)

    _LIBRARY.impl(name, make, "PrivateUse1")


for _name in (
    "empty.memory_format",
    "empty_strided",
    "arange",
    "arange.start",
    "arange.start_step",
):
    _packet, _, _overload = _name.partition(".")
    _register_factory(getattr(getattr(aten, _packet), _overload or "default"), _name)


def _copy_from(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


_LIBRARY.impl("_copy_from", _copy_from, "PrivateUse1")


class Plugin:
    """Each of its devices reports `free` bytes."""

    def __init__(self, free=None):
        self.free = free

    @loadstone.hookimpl
    def select_device(self):
        return loadstone.DeviceKind("toy", lambda: ["a toy"] * 2, self._backend, priority=99)

    def _backend(self, index):
        device = torch.device("toy", index)
        return loadstone.Backend("toy", device, free_memory=lambda: self.free, whole_tensors=True)
