"""Which of a model's adapters are active and which train, and keeping that through a resume."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from loadstone.lora.record import AdapterStatus, adapter_folder, read_record
from loadstone.sources.pending import ADAPTER_CONFIG

_TRAINER_STATE = "trainer_state.json"
_RESUMING = "_loadstone_resuming"


def _adapter_parameters(model: nn.Module, name: str) -> Iterator[nn.Parameter]:
    """peft keeps what belongs to an adapter in dicts, under its name."""
    for module in model.modules():
        if isinstance(module, nn.ModuleDict | nn.ParameterDict) and name in module:
            own = module[name]
            if isinstance(own, nn.Module):
                yield from own.parameters()
            elif isinstance(own, nn.Parameter):
                yield own


def get_status(model: Any) -> AdapterStatus:
    """`model` is a ``PeftModel``, or the model in which peft has put its layers."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    names = tuple(model.peft_config)
    layers = (each for each in model.modules() if isinstance(each, BaseTunerLayer))
    active = getattr(model, "active_adapters", None)
    if not isinstance(active, list):
        active = [name for layer in layers for name in layer.active_adapters]
    return AdapterStatus(
        names,
        tuple(name for name in dict.fromkeys(active) if name in names),
        tuple(
            name for name in names if any(p.requires_grad for p in _adapter_parameters(model, name))
        ),
    )


def set_status(model: Any, status: AdapterStatus) -> None:
    if status.active:
        type(model).set_adapter(model, status.active[0])
    if len(status.active) != 1:
        model.base_model.set_adapter(list(status.active))
    for name in status.names:
        if not model.peft_config[name].is_prompt_learning:
            model.set_requires_grad(name, name in status.trainable)


class _WeakMethod:
    """A method of one model, without the reference cycle that would delay freeing its weights."""

    def __init__(self, function: Callable[..., Any], model: nn.Module):
        self._function, self._model = function, weakref.ref(model)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._function(self._model(), *args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WeakMethod, (self._function, self._model())


def keep_status_on_resume(model: nn.Module) -> None:
    """Make ``Trainer``, which knows only one active adapter, restore several.

    To resume, it loads each adapter and then activates the first alone. To load the best model, it
    loads the checkpoint's "default" into the first.
    """
    vars(model).update(
        load_adapter=_WeakMethod(_load_adapter, model), set_adapter=_WeakMethod(_set_adapter, model)
    )


def _load_adapter(model: Any, model_id: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
    def load(folder: Any, name: str) -> Any:
        return type(model).load_adapter(model, folder, name, *args, **options)

    if len(model.peft_config) == 1 or adapter_name not in model.peft_config:
        return load(model_id, adapter_name)
    folder, current = Path(model_id), get_status(model)
    if folder.name == adapter_name and (folder.parent / _TRAINER_STATE).is_file():
        if "is_trainable" in options:
            record = read_record(json.loads((folder / ADAPTER_CONFIG).read_bytes()), str(folder))
            fits = record is not None and record.status.names == current.names
            vars(model)[_RESUMING] = record.status if record and fits else current
    elif (folder / _TRAINER_STATE).is_file() and current.active[:1] == (adapter_name,):
        folders = {name: adapter_folder(folder, name) for name in current.names}
        if "is_trainable" not in options and all(
            (path / ADAPTER_CONFIG).is_file() for path in folders.values()
        ):
            return {name: load(str(path), name) for name, path in folders.items()}[adapter_name]
    return load(model_id, adapter_name)


def _set_adapter(model: Any, adapter_name: str, *args: Any, **options: Any) -> None:
    saved = vars(model).pop(_RESUMING, None)
    if saved is None or args or options or model.active_adapters[:1] != [adapter_name]:
        type(model).set_adapter(model, adapter_name, *args, **options)
    elif saved != get_status(model):
        set_status(model, saved)
