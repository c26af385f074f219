"""What the hooks accept of a plugin's functions and of their answers."""

import inspect

import pluggy

from loadstone.base.errors import PluginError, did_you_mean
from loadstone.checkpoint import Checkpoint, FileFormat
from loadstone.devices.backend import Backend, DeviceKind
from loadstone.files.folder import Folder
from loadstone.plugins.layout import Layout, Step
from loadstone.plugins.output import OutputFormat
from loadstone.plugins.quantizer import Quantizer
from loadstone.plugins.strategy import ModelChange, Shard

ANSWER_TYPES: dict[str, tuple[type, ...]] = {
    "select_device": (DeviceKind, Backend),
    "resolve_checkpoint": (Checkpoint, Folder, FileFormat),
    "adapt_state_dict": (Layout, Step),
    "quantize": (Quantizer,),
    "shard_param": (Shard,),
    "wrap_model": (ModelChange,),
    "export_model": (OutputFormat,),
}


def checked_hooks(manager: pluggy.PluginManager, plugin: object, label: str) -> tuple[str, ...]:
    """A plugin's hooks. It refuses those that pluggy would never call, or would call wrongly."""
    hooks = []
    for attribute in dir(plugin):
        options = manager.parse_hookimpl_opts(plugin, attribute)
        if options is None:
            continue
        hook = options.get("specname") or attribute
        if hook not in ANSWER_TYPES:
            if options.get("optionalhook"):
                continue
            raise PluginError(
                f"Plugin {label}: there is no hook {hook!r}.{did_you_mean(hook, ANSWER_TYPES)}"
            )
        if options.get("wrapper") or options.get("hookwrapper"):
            raise PluginError(f"Plugin {label}: {hook} cannot be a wrapper.")
        for argument in inspect.signature(getattr(plugin, attribute)).parameters.values():
            plain = argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.POSITIONAL_ONLY)
            if not plain or argument.default is not argument.empty:
                raise PluginError(
                    f"Plugin {label}: {hook} would never receive {argument.name!r}. "
                    "Make it a plain argument with no default."
                )
        hooks.append(hook)
    if not hooks:
        raise PluginError(f"Plugin {label} has no function marked with @loadstone.hookimpl.")
    return tuple(hooks)
