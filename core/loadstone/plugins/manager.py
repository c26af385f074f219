"""Finding plugins, checking them, and calling their hooks."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import pluggy

from loadstone.base.errors import (
    CheckpointError,
    LoadstoneError,
    OptionError,
    PluginError,
    warn,
)
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint, FileFormat
from loadstone.devices.backend import Backend
from loadstone.files.folder import Folder
from loadstone.plugins import device_listing, device_selection, hookspecs
from loadstone.plugins.claims import Claim, blame_plugin, highest_priority
from loadstone.plugins.installed import DISABLING, installed_plugins
from loadstone.plugins.layout import Layout, Step
from loadstone.plugins.output import OutputFormat
from loadstone.plugins.quantizer import Quantizer
from loadstone.plugins.strategy import ModelChange, Shard
from loadstone.plugins.validation import ANSWER_TYPES, checked_hooks

if TYPE_CHECKING:
    import torch

    from loadstone.lowbit.encoding import Encoding, Packing
    from loadstone.plugins.param import Param

#: The hooks' argument ``state``, by plugin.
_States = defaultdict[str, dict[str, Any]]


@dataclass(frozen=True)
class PluginInfo:
    """A plugin that a manager knows. `package` is None for one registered by hand."""

    name: str
    package: str | None
    version: str | None
    hooks: tuple[str, ...] = ()
    status: Literal["active", "disabled", "failed"] = "active"
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.name!r}" + (f" (from {self.package})" if self.package else "")


class PluginManager:
    """A set of plugins, with one typed method for each hook. Managers share nothing.

    Args:
        discover: whether to start with the installed plugins: the entry points in the group
            ``loadstone``, less those named in ``LOADSTONE_DISABLE_PLUGINS``. One that fails to
            import, is malformed or needs another version of Loadstone is skipped with a warning,
            and `plugins` gives the reason.
        strict: whether such a plugin raises `PluginError` instead.
    """

    def __init__(self, *, discover: bool = True, strict: bool = False):
        self._pluggy = pluggy.PluginManager(hookspecs.PROJECT)
        self._pluggy.add_hookspecs(hookspecs)
        self._known: dict[str, PluginInfo] = {}
        self._states: weakref.WeakKeyDictionary[torch.nn.Module, _States]
        self._states = weakref.WeakKeyDictionary()
        if discover:
            self._discover(strict)

    @property
    def plugins(self) -> tuple[PluginInfo, ...]:
        return tuple(self._known.values())

    def register(self, plugin: object, name: str | None = None) -> None:
        """Add a module or an object whose functions are marked with `hookimpl`."""
        name = name or getattr(plugin, "__name__", type(plugin).__name__)
        self._register(plugin, PluginInfo(str(name), None, None))

    def _discover(self, strict: bool) -> None:
        for found in installed_plugins():
            info = PluginInfo(found.entry.name, found.package, found.version)
            if found.disabled:
                self._record_inactive(info, "disabled", f"named in {DISABLING}")
                continue
            reason, cause = found.incompatibility, None
            if reason is None:
                try:
                    self._register(found.entry.load(), info)
                    continue
                except PluginError as error:
                    reason = str(error).removeprefix(f"Plugin {info}").lstrip(": ")
                # Some drivers' packages end the process if they find no hardware.
                except (Exception, SystemExit) as error:
                    reason, cause = f"{type(error).__name__}: {error}", error
            reason = reason.rstrip(".")
            if strict:
                raise PluginError(f"Plugin {info} cannot be used: {reason}.") from cause
            self._record_inactive(info, "failed", reason)
            warn(
                f"Plugin {info} was skipped: {reason}. To leave it out without this warning, set "
                f"{DISABLING}={info.name}."
            )

    def _record_inactive(
        self, info: PluginInfo, status: Literal["disabled", "failed"], reason: str
    ) -> None:
        self._known[str(info)] = dataclasses.replace(info, status=status, reason=reason)

    def _register(self, plugin: object, info: PluginInfo) -> None:
        label = str(info)
        if inspect.isclass(plugin):
            raise PluginError(f"Plugin {label} is a class. Register an instance of it.")
        if isinstance(plugin, str):
            raise PluginError(
                f"A plugin is a module or an object, not the name {plugin!r}. Installed plugins "
                "are used without being named."
            )
        if self._pluggy.has_plugin(label):
            raise PluginError(f"Plugin {label} is registered already. Give this one another name.")
        if earlier := self._pluggy.get_name(plugin):
            raise PluginError(f"Plugin {label} is registered already, as {earlier}.")
        hooks = checked_hooks(self._pluggy, plugin, label)
        try:
            self._pluggy.register(plugin, label)
        except pluggy.PluginValidationError as error:
            self._pluggy.unregister(name=label)
            raise PluginError(f"Plugin {label} does not fit the hooks: {error}") from error
        self._known[label] = PluginInfo(info.name, info.package, info.version, hooks)

    def _call(self, hook: str, only: str | None = None, /, **arguments: Any) -> list[Claim[Any]]:
        kinds, claims = ANSWER_TYPES[hook], []
        implementations = getattr(self._pluggy.hook, hook).get_hookimpls()
        for implementation in sorted(implementations, key=lambda each: each.plugin_name):
            plugin = implementation.plugin_name
            if only not in (None, plugin):
                continue
            if "state" in implementation.argnames:
                states = self._states.setdefault(arguments["model"], defaultdict(dict))
                arguments["state"] = states[plugin]
            with blame_plugin(plugin, hook):
                result = implementation.function(*(arguments[n] for n in implementation.argnames))
                several = isinstance(result, Iterable) and not isinstance(result, (*kinds, str))
                answers = list(result) if several else [] if result is None else [result]
            for answer in answers:
                if not isinstance(answer, kinds):
                    raise PluginError(
                        f"Plugin {plugin} answered {hook} with a {type(answer).__name__}, "
                        f"not a {' or '.join(kind.__name__ for kind in kinds)}."
                    )
                claims.append(Claim(plugin, answer))
        return claims

    def failures(self) -> str:
        """A sentence on the plugins that are not active, for when something asked for is absent."""
        inactive = [info for info in self._known.values() if info.status != "active"]
        return "".join(f" Plugin {info} is not active: {info.reason}." for info in inactive)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """A source or a layout that is refused may be one that a plugin not active would read."""
        try:
            yield
        except (CheckpointError, OptionError) as error:
            if self.failures() not in str(error):
                error.args = (f"{error}{self.failures()}",)
            raise

    def select_device(self, request: LoadRequest) -> Backend:
        """The backend for ``request.device``, or for ``LOADSTONE_DEVICE`` if that is "auto"."""
        if request.device_map is not None:
            request = request.without_device_map()
        wanted = device_selection.DeviceRequest.of(request.device)
        if str(wanted) != str(request.device):
            request = dataclasses.replace(request, device=str(wanted))
        offers = self._call("select_device", device=str(wanted), request=request)
        backend = device_selection.choose_backend(offers, wanted, request, self.failures())
        if request.headers_only:
            return backend
        from loadstone.devices.probes import with_checked_kernels

        return with_checked_kernels(backend)

    def _count_devices(self, backend: Backend, request: LoadRequest) -> int:
        """How many devices there are of a backend's kind."""
        offers = self._call("select_device", device=backend.name, request=request)
        return device_selection.count_devices(offers, backend.name)

    def _devices(self) -> list[device_listing.BackendStatus]:
        """Every backend's devices. One plugin's failure does not hide the others."""
        request, offers, failed = LoadRequest("a model"), [], []
        for plugin, info in self._known.items():
            try:
                offers += self._call("select_device", plugin, device="auto", request=request)
            except LoadstoneError as error:
                failed.append(device_listing.BackendStatus(plugin, info.name, (), str(error)))
        return [*device_listing.backend_statuses(offers), *failed]

    def resolve_checkpoint(
        self, request: LoadRequest
    ) -> list[Claim[Checkpoint | Folder | FileFormat]]:
        """Every answer for ``request.source``."""
        return self._call("resolve_checkpoint", source=request.source, request=request)

    def adapt_state_dict(
        self, checkpoint: Checkpoint, request: LoadRequest
    ) -> list[Claim[Layout | Step]]:
        """Every layout, and every step that extends one."""
        return self._call("adapt_state_dict", checkpoint=checkpoint, request=request)

    def quantize(self, request: LoadRequest) -> Claim[Quantizer] | None:
        """The quantizer that ``request.quantize`` names, or None if it names none."""
        if request.quantization is None:
            return None
        scheme = request.quantization.scheme
        offers: list[Claim[Quantizer]] = self._call("quantize", request=request)
        claims = [c for c in offers if scheme == c.answer.name or scheme in c.answer.aliases]
        if not claims:
            known = ", ".join(sorted({claim.answer.name for claim in offers}))
            raise OptionError(
                f"quantize={scheme!r} is unknown. The installed schemes: {known}.{self.failures()}"
            )
        return highest_priority(claims, lambda each: each.priority, f"the scheme {scheme!r}")

    def shard_param(
        self, param: Param, encoding: Encoding | None, model: torch.nn.Module, request: LoadRequest
    ) -> Claim[Shard] | None:
        """The part of `param` that this rank holds, or None for the whole.

        A gathered shard is returned only if there is no other.
        """
        split, gathered = self._shards(param, encoding, model, request)
        return split or gathered

    def _shards(
        self,
        param: Param,
        encoding: Encoding | None,
        model: torch.nn.Module,
        request: LoadRequest,
        only: str | None = None,
    ) -> tuple[Claim[Shard] | None, Claim[Shard] | None]:
        """The shard that is computed with, and the one that is gathered."""
        answers = self._call(
            "shard_param", only, param=param, encoding=encoding, model=model, request=request
        )

        def one(gathered: bool) -> Claim[Shard] | None:
            claims = [claim for claim in answers if claim.answer.gathered == gathered]
            return (
                highest_priority(claims, lambda _: 0, f"a shard of {param.name}")
                if claims
                else None
            )

        return one(False), one(True)

    def wrap_model(
        self,
        model: torch.nn.Module,
        backend: Backend,
        request: LoadRequest,
        params: Sequence[Param] = (),
    ) -> list[Claim[ModelChange]]:
        """Every change to the module tree. Call it before `shard_param`."""
        self._drop_state(model)
        return self._call(
            "wrap_model", model=model, params=params, backend=backend, request=request
        )

    def export_model(self, target: str) -> Claim[OutputFormat] | None:
        """The format that the suffix of `target` selects, or None for a folder."""
        offers: list[Claim[OutputFormat]] = self._call("export_model", target=target)
        claims = [c for c in offers if target.lower().endswith(tuple(c.answer.suffixes))]
        return highest_priority(claims, lambda each: each.priority, target) if claims else None

    def _drop_state(self, model: torch.nn.Module) -> None:
        """Drop the plugins' state for a model. It may refer to the model, and so keep it alive."""
        self._states.pop(model, None)


def manager_for(plugins: PluginManager | Sequence[object] | None) -> PluginManager:
    """The manager that the ``plugins=`` option stands for."""
    if isinstance(plugins, PluginManager):
        return plugins
    manager = PluginManager()
    extra = plugins if isinstance(plugins, list | tuple) else [] if plugins is None else [plugins]
    names = [str(getattr(plugin, "__name__", type(plugin).__name__)) for plugin in extra]
    for index, (plugin, name) in enumerate(zip(extra, names, strict=True)):
        manager.register(plugin, f"{name} #{index + 1}" if names.count(name) > 1 else name)
    return manager


@functools.cache
def _installed_plugins() -> PluginManager:
    return PluginManager()


def installed_packing(old: Packing, device: torch.device, stacked: bool = False) -> Packing:
    """How the installed backend for `device` holds a weight; canonical if there is none."""
    try:
        backend = _installed_plugins().select_device(LoadRequest("a model", device=device))
        return backend.packing(old.encoding, old.rows, old.columns, stacked)
    except OptionError:
        return old.encoding.canonical(old.rows, old.columns)
