"""Drop-in Auto classes, for scripts written against transformers or ipex-llm.

There is one for each ``AutoModel*`` class of the installed transformers, made on first use.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import transformers

from loadstone.api import load, report
from loadstone.auto.keywords import translate
from loadstone.base.errors import OptionError
from loadstone.model.methods import give_method
from loadstone.saving.api import save


class AutoClass:
    """A front on `loadstone.load` for the transformers Auto class of the same name.

    Its other methods, such as ``from_config`` and ``register``, are that class's.
    """

    #: For a backend's subclass: the only names that ``device=`` may give. The first is the default.
    devices: ClassVar[Sequence[str]] = ()
    _task: ClassVar[str]

    def __init__(self, *args: object, **keywords: object) -> None:
        raise OptionError(f"Use {type(self).__name__}.from_pretrained or .load_low_bit.")

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **keywords: Any
    ) -> Any:
        """Load a model, which gains a ``save_low_bit(folder)`` method.

        It takes the keywords of transformers' method, and `load`'s options. ``load_in_low_bit`` is
        a scheme, or ``"fp16"``, ``"bf16"`` or ``"fp32"``. Any other keyword overrides a field of
        the config, or else goes to the model's constructor.
        """
        if args:
            raise OptionError("Instead of model_args, give the constructor's arguments by keyword.")
        wants_info = keywords.pop("output_loading_info", False)
        generation_config = keywords.pop("generation_config", None)
        source, options = translate(pretrained_model_name_or_path, keywords)
        options["device"] = _among(cls.devices, options["device"], cls._task)
        model = load(source, model_class=cls._task, **options)
        give_method(model, "save_low_bit", save)
        if generation_config is not None and model.can_generate():
            model.generation_config = generation_config.from_dict(generation_config.to_dict())
        return (model, _loading_info(model)) if wants_info else model

    @classmethod
    def load_low_bit(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any
    ) -> Any:
        """Reopen a folder that ``save_low_bit`` wrote, in the precision that it was saved in."""
        return cls.from_pretrained(pretrained_model_name_or_path, **keywords)


def _among(names: Sequence[str], device: str, task: str) -> str:
    if not names or device.partition(":")[0] in names:
        return device
    if device == "auto" or device.isdigit():
        return names[0] if device == "auto" else f"{names[0]}:{device}"
    raise OptionError(
        f"This class loads only on {' or '.join(names)}. For {device!r}, use loadstone.{task}."
    )


def _loading_info(model: torch.nn.Module) -> dict[str, Any]:
    """The report, in the form that transformers gives."""
    found = report(model)
    fresh = [entry for entry in found.entries if entry.origin == "initialised"]
    return {
        "missing_keys": {entry.name for entry in fresh if entry.mismatched_shape is None},
        "unexpected_keys": set(found.unused),
        "mismatched_keys": {
            (entry.name, torch.Size(entry.mismatched_shape), torch.Size(entry.shape))
            for entry in fresh
            if entry.mismatched_shape is not None
        },
        "error_msgs": [],
    }


@functools.cache
def __getattr__(name: str) -> Any:
    """The other names that scripts import beside a model's Auto class are transformers' own."""
    if not name.startswith(("Auto", "BitsAndBytes")) or not hasattr(transformers, name):
        raise AttributeError(f"Neither Loadstone nor transformers has {name!r}.", name=name)
    original = getattr(transformers, name)
    if not name.startswith("AutoModel"):
        return original
    members = {"_task": name, "__module__": __name__, "__doc__": AutoClass.__doc__}
    return type(name, (AutoClass, original), members)
