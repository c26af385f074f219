"""Which of a model's adapters are active and which train, and keeping that through a resume."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from loadstone.lora.record import CONFIG, Selection, record_in

_TRAINER_STATE = "trainer_state.json"
_RESUMING = "_loadstone_resuming"


def _parameters(model: nn.Module, name: str) -> Iterator[nn.Parameter]:
    """peft keeps what belongs to an adapter in dicts, under its name."""
    for module in model.modules():
        if isinstance(module, nn.ModuleDict | nn.ParameterDict) and name in module:
            own = module[name]
            if isinstance(own, nn.Module):
                yield from own.parameters()
            elif isinstance(own, nn.Parameter):
                yield own


def selection_of(model: Any) -> Selection:
    """`model` is a ``PeftModel``, or the model in which peft has put its layers."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    names = tuple(model.peft_config)
    layers = (each for each in model.modules() if isinstance(each, BaseTunerLayer))
    active = getattr(model, "active_adapters", None)
    if not isinstance(active, list):
        active = [name for layer in layers for name in layer.active_adapters]
    return Selection(
        names,
        tuple(name for name in dict.fromkeys(active) if name in names),
        tuple(name for name in names if any(p.requires_grad for p in _parameters(model, name))),
    )


def select(model: Any, selection: Selection) -> None:
    if selection.active:
        type(model).set_adapter(model, selection.active[0])
    if len(selection.active) != 1:
        model.base_model.set_adapter(list(selection.active))
    for name in selection.names:
        if not model.peft_config[name].is_prompt_learning:
            model.set_requires_grad(name, name in selection.trainable)


class _Method:
    """A method of one model, without the reference cycle that would delay freeing its weights."""

    def __init__(self, function: Callable[..., Any], model: nn.Module):
        self._function, self._model = function, weakref.ref(model)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._function(self._model(), *args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._function, self._model())


def keep_through_resume(model: nn.Module) -> None:
    """``Trainer`` knows one active adapter. To resume, it loads each adapter and then activates the
    first alone. For the best model, it loads the checkpoint's "default" into the first."""
    vars(model).update(
        load_adapter=_Method(_load_adapter, model), set_adapter=_Method(_set_adapter, model)
    )


def _load_adapter(model: Any, model_id: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
    def load(folder: Any, name: str) -> Any:
        return type(model).load_adapter(model, folder, name, *args, **options)

    if len(model.peft_config) == 1 or adapter_name not in model.peft_config:
        return load(model_id, adapter_name)
    folder, now = Path(model_id), selection_of(model)
    if folder.name == adapter_name and (folder.parent / _TRAINER_STATE).is_file():
        if "is_trainable" in options:
            record = record_in(json.loads((folder / CONFIG).read_bytes()), str(folder))
            fits = record is not None and record.selection.names == now.names
            vars(model)[_RESUMING] = record.selection if record and fits else now
    elif (folder / _TRAINER_STATE).is_file() and now.active[:1] == (adapter_name,):
        homes = {name: folder if name == "default" else folder / name for name in now.names}
        if "is_trainable" not in options and all((at / CONFIG).is_file() for at in homes.values()):
            return {name: load(str(at), name) for name, at in homes.items()}[adapter_name]
    return load(model_id, adapter_name)


def _set_adapter(model: Any, adapter_name: str, *args: Any, **options: Any) -> None:
    saved = vars(model).pop(_RESUMING, None)
    if saved is None or args or options or model.active_adapters[:1] != [adapter_name]:
        type(model).set_adapter(model, adapter_name, *args, **options)
    elif saved != selection_of(model):
        select(model, saved)
