"""What a model's source had beyond the model's tensors, kept from the load for a later save."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.base.errors import CheckpointError, LoadstoneError
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint
from loadstone.lazy.region import Region
from loadstone.lazy.tensor import node_of
from loadstone.model import bridge
from loadstone.planning.inputs import LoadInputs
from loadstone.plugins.manager import manager_for
from loadstone.saving.foreign import is_config_of
from loadstone.saving.ignored import Ignored
from loadstone.sources.companions import Companions
from loadstone.sources.resolve import open_source
from loadstone.sources.sidefiles import SideFiles
from loadstone.sources.tokenizers import is_vocabulary

_ORIGIN = "_loadstone_source"


@dataclass(frozen=True)
class SourceRecord:
    """It is shared by a model's copies, and stays out of pickles, since it may hold a token.

    Attributes:
        files: gives the files to copy.
        config: the source's ``config.json``.
        built: the model's config before and after its class's constructor.
        names: those of the source's tensors, if it was saved from the model's class.
        shares_ties: whether the source stores tied tensors once, under several names.
        folder: where the source is, if it is on this machine.
        time: when it was read.
    """

    files: Callable[..., SideFiles] = SideFiles
    config: Mapping[str, Any] | None = None
    built: Sequence[PreTrainedConfig] = ()
    names: Sequence[str] = ()
    shares_ties: bool = False
    ignored: Ignored | None = None
    folder: Path | None = None
    time: float = dataclasses.field(default_factory=time.time)

    def __deepcopy__(self, memo: object) -> SourceRecord:
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def is_at(self, folder: Path) -> bool:
        with suppress(OSError, ValueError):
            return self.folder is not None and self.folder.samefile(folder)
        return False


def record_source(inputs: LoadInputs) -> SourceRecord:
    """Call it before the weights are read: reading them then notices a source that has changed."""
    checkpoint, request, model = inputs.checkpoint, inputs.request, inputs.model
    given = (
        isinstance(request.config, PreTrainedConfig) and "config.json" not in checkpoint.embedded
    )
    config = checkpoint.config if given else inputs.converter.raw_config
    name = type(model).__name__
    is_unasked = request.model_class is None and not inputs.prebuilt
    own_class = is_unasked or name in ((config or {}).get("architectures") or [name])
    adapters = [each.checkpoint for each in inputs.lora.adapters if each.checkpoint is not None]
    nodes = map(node_of, inputs.converter.tensors.values())
    places = [at for node in nodes if (at := node.extent(Region.whole(node.shape)))]
    return SourceRecord(
        Companions(request, inputs.plugins, checkpoint, adapters).collect,
        config,
        (inputs.config, inputs.built_config) if inputs.config and inputs.built_config else (),
        tuple(inputs.converter.tensors) if own_class else (),
        len(set(places)) < len(places),
        Ignored.of(inputs, _anchored(request, checkpoint), own_class),
        local_folder(checkpoint),
    )


def local_folder(checkpoint: Checkpoint) -> Path | None:
    if (folder := checkpoint.folder) is None:
        return None
    files = (folder.file(name) for name in folder.names() if not name.endswith("/"))
    return next((file.path.parent for file in files if file.path is not None), None)


def _anchored(request: LoadRequest, checkpoint: Checkpoint) -> LoadRequest:
    """A request that finds the source from any working directory, and holds on to nothing else."""
    request = dataclasses.replace(request, model_kwargs=None, strategy=None, lora=None)
    if checkpoint.folder is not None and checkpoint.folder.revision is not None:
        return dataclasses.replace(request, revision=checkpoint.folder.revision)
    source = os.path.expanduser(request.source)  # noqa: PTH111
    return (
        request if "://" in source else dataclasses.replace(request, source=Path(source).absolute())
    )


def remember_source(inputs: LoadInputs, origin: SourceRecord) -> None:
    """Once the model is filled. One that the caller gave keeps its config, and its tokenizer unless
    the source has one."""
    origin = dataclasses.replace(origin, ignored=origin.ignored and origin.ignored.held(inputs))
    if inputs.prebuilt:
        earlier = source_of(inputs.model)
        has_tokenizer = any(map(is_vocabulary, _names(inputs.checkpoint)))
        files = origin.files if has_tokenizer or earlier.config is None else earlier.files
        origin = dataclasses.replace(origin, files=files, config=earlier.config or origin.config)
    vars(inputs.model)[_ORIGIN] = origin


def _names(checkpoint: Checkpoint) -> list[str]:
    return [*checkpoint.embedded, *(checkpoint.folder.names() if checkpoint.folder else ())]


def source_of(model: nn.Module) -> SourceRecord:
    """Of a model that Loadstone did not load, what is at its ``name_or_path`` now."""
    if isinstance(origin := vars(model).get(_ORIGIN), SourceRecord):
        return origin
    if not isinstance(model, PreTrainedModel) or not model.name_or_path:
        return SourceRecord()
    name, commit = model.name_or_path, bridge.commit_of(model)
    request = LoadRequest(name, revision=commit, local_files_only=True, weights=False)
    try:
        source = open_source(request, plugins := manager_for(None))
        # transformers does not record a subfolder, so another model may be at that name.
        if not is_config_of(source.config or {}, model.config.to_dict()):
            raise CheckpointError(f"{name} holds another model.")
        files = Companions(request, plugins, source, ()).collect
        return SourceRecord(files, source.config, folder=local_folder(source), time=0)
    except LoadstoneError as error:
        absent = {"the tokenizer": str(error)}
        return SourceRecord(lambda: SideFiles(absent=absent), time=0)
