"""What a model's source had beyond the model's tensors, kept from the load for a later save."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.checkpoint import Checkpoint
from loadstone.errors import LoadstoneError
from loadstone.files.companions import Companions
from loadstone.files.opening import open_source
from loadstone.files.sidefiles import SideFiles
from loadstone.files.tokenizers import is_vocabulary
from loadstone.lazy.region import Region
from loadstone.lazy.tensor import node_of
from loadstone.planning.draft import Draft
from loadstone.plugins.manager import manager_for
from loadstone.request import LoadRequest
from loadstone.saving.ignored import Ignored

_ORIGIN = "_loadstone_source"


@dataclass(frozen=True)
class Origin:
    """It is shared by a model's copies, and stays out of pickles, since it may hold a token.

    Attributes:
        files: gives the files to copy.
        config: the source's ``config.json``.
        names: those of the source's tensors, if it was saved from the model's class.
        shares_ties: whether the source stores tied tensors once, under several names.
        folder: where the source is, if it is on this machine.
    """

    files: Callable[[], SideFiles] = SideFiles
    config: Mapping[str, Any] | None = None
    names: Sequence[str] = ()
    shares_ties: bool = False
    ignored: Ignored | None = None
    folder: Path | None = None

    def __deepcopy__(self, memo: object) -> Origin:
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def is_at(self, folder: Path) -> bool:
        with suppress(OSError, ValueError):
            return self.folder is not None and self.folder.samefile(folder)
        return False


def origin_of_load(draft: Draft, hold: bool = True) -> Origin:
    """Call it before the weights are read: reading them then notices a source that has changed.

    `hold` reads at once what could change before a save.
    """
    checkpoint, request, model = draft.checkpoint, draft.request, draft.model
    given = (
        isinstance(request.config, PreTrainedConfig) and "config.json" not in checkpoint.embedded
    )
    config = checkpoint.config if given else draft.reading.raw_config
    saved_from = (config or {}).get("architectures") or [type(model).__name__]
    own_class = (request.model_class is None and not draft.given) or type(
        model
    ).__name__ in saved_from
    adapters = [each.checkpoint for each in draft.lora.adapters if each.checkpoint is not None]
    nodes = map(node_of, draft.reading.tensors.values())
    places = [at for node in nodes if (at := node.extent(Region.whole(node.shape)))]
    return Origin(
        Companions(request, draft.plugins, checkpoint, adapters, hold).collect,
        config,
        tuple(draft.reading.tensors) if own_class else (),
        len(set(places)) < len(places),
        Ignored.of(draft, _anchored(request), own_class, hold),
        local_folder(checkpoint),
    )


def local_folder(checkpoint: Checkpoint) -> Path | None:
    if (folder := checkpoint.folder) is None:
        return None
    files = (folder.file(name) for name in folder.names() if not name.endswith("/"))
    return next((file.path.parent for file in files if file.path is not None), None)


def _anchored(request: LoadRequest) -> LoadRequest:
    """A request that finds the source from any working directory, and holds on to nothing else."""
    source = os.path.expanduser(request.source)  # noqa: PTH111
    source = source if "://" in source else str(Path(source).absolute())
    return dataclasses.replace(request, source=source, model_kwargs=None, strategy=None, lora=None)


def remember(model: nn.Module, origin: Origin, given: bool) -> None:
    """A model that was `given` keeps its config, and its tokenizer unless the source has one."""
    if given:
        earlier, later = origin_of(model), origin.files

        def files() -> SideFiles:
            found = later()
            return found if any(map(is_vocabulary, found.files)) else earlier.files()

        origin = dataclasses.replace(origin, files=files, config=earlier.config or origin.config)
    vars(model)[_ORIGIN] = origin


def origin_of(model: nn.Module) -> Origin:
    """Of a model that Loadstone did not load, what is at its ``name_or_path`` now."""
    if isinstance(origin := vars(model).get(_ORIGIN), Origin):
        return origin
    if not isinstance(model, PreTrainedModel) or not model.name_or_path:
        return Origin()
    request = LoadRequest(model.name_or_path, local_files_only=True, weights=False)
    try:
        source = open_source(request, plugins := manager_for(None))
        files = Companions(request, plugins, source, (), hold=False).collect
        return Origin(files, source.config, folder=local_folder(source))
    except LoadstoneError as error:
        absent = {"the tokenizer": str(error)}
        return Origin(lambda: SideFiles(absent=absent))
