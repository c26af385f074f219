"""Finding a loaded model's tokenizer files again, when it is saved."""

from __future__ import annotations

import dataclasses
import os
import weakref
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from loadstone.errors import LoadstoneError, warn, without_secrets
from loadstone.files.companions import companions_of
from loadstone.planning.draft import Draft
from loadstone.request import LoadRequest, Lora

# Not an attribute of the model, because a request holds a token, and models get pickled.
_ORIGINS: weakref.WeakKeyDictionary[nn.Module, LoadRequest] = weakref.WeakKeyDictionary()


def origin_of(draft: Draft) -> LoadRequest:
    """A request that finds the same files from another working directory, or after a new commit."""
    request, folder = draft.request, draft.checkpoint.folder
    loras = [
        dataclasses.replace(each, source=_anchored(each.source))
        for each in request.loras
        if isinstance(each, Lora)
    ]
    request = dataclasses.replace(request, model_kwargs=None, strategy=None, lora=loras)
    if isinstance(request.config, str | os.PathLike):
        request = dataclasses.replace(request, config=_anchored(request.config))
    if folder is not None and folder.revision is not None:
        return dataclasses.replace(request, revision=folder.revision)
    source = os.path.expanduser(request.source)  # noqa: PTH111
    if "://" not in source and folder is not None:
        return dataclasses.replace(request, source=Path(source).absolute())
    return request


def _anchored(source: str | os.PathLike[str]) -> str | os.PathLike[str]:
    return Path(source).absolute() if os.path.lexists(source) else source


def remember(draft: Draft) -> None:
    _ORIGINS[draft.model] = origin_of(draft)


def companions_for(model: nn.Module) -> dict[str, bytes]:
    request = _ORIGINS.get(model)
    if request is None and isinstance(model, PreTrainedModel) and model.name_or_path:
        request = LoadRequest(model.name_or_path, local_files_only=True)
    if request is None or not isinstance(model, PreTrainedModel):
        return {}
    try:
        return companions_of(request)
    except LoadstoneError as error:
        warn(
            f"The tokenizer of {without_secrets(request.source)} is not saved with the model: "
            f"{error} Save it to the same folder with its own save_pretrained."
        )
        return {}
