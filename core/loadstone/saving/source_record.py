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
from loadstone.lora.save.transient import Transient
from loadstone.model import bridge
from loadstone.planning.inputs import LoadInputs
from loadstone.plugins.manager import manager_for
from loadstone.saving.ignored_tensors import IgnoredTensors
from loadstone.saving.other_model import is_config_of
from loadstone.sources.companions import Companions
from loadstone.sources.pending import CONFIG
from loadstone.sources.resolve import open_source
from loadstone.sources.sidefiles import SideFiles
from loadstone.sources.tokenizers import is_vocabulary

_SOURCE_RECORD = "_loadstone_source"


@dataclass(frozen=True)
class SourceRecord(Transient):
    """The source of a model. It stays out of pickles, since it may hold a token.

    Attributes:
        files: collects the files to copy.
        config: the source's ``config.json``.
        built_configs: the model's config before and after its class's constructor.
        tensor_names: the source's, if it was saved from the model's class.
        shares_ties: whether the source stores tied tensors once, under several names.
        folder: where the source is, if it is on this machine.
        grown_from: the size of its vocabulary, if the load added to it.
    """

    files: Callable[..., SideFiles] = SideFiles
    config: Mapping[str, Any] | None = None
    built_configs: Sequence[PreTrainedConfig] = ()
    tensor_names: Sequence[str] = ()
    shares_ties: bool = False
    ignored: IgnoredTensors | None = None
    folder: Path | None = None
    grown_from: int | None = None
    loaded_at: float = dataclasses.field(default_factory=time.time)

    def is_at(self, folder: Path) -> bool:
        with suppress(OSError, ValueError):
            return self.folder is not None and self.folder.samefile(folder)
        return False


def record_source(inputs: LoadInputs) -> SourceRecord:
    """Call this before the weights are read, so that reading them notices a changed source."""
    checkpoint, request, model = inputs.checkpoint, inputs.request, inputs.model
    is_given = isinstance(request.config, PreTrainedConfig) and CONFIG not in checkpoint.embedded
    config = checkpoint.config if is_given else inputs.converter.raw_config
    name = type(model).__name__
    is_default_class = request.model_class is None and not inputs.prebuilt
    own_class = is_default_class or name in ((config or {}).get("architectures") or [name])
    nodes = map(node_of, inputs.converter.tensors.values())
    extents = [at for node in nodes if (at := node.extent(Region.whole(node.shape)))]
    return SourceRecord(
        Companions(request, inputs.plugins, checkpoint, inputs.adapter_checkpoints).collect,
        config,
        (inputs.config, inputs.built_config) if inputs.config and inputs.built_config else (),
        tuple(inputs.converter.tensors) if own_class else (),
        len(set(extents)) < len(extents),
        IgnoredTensors.of(inputs, _absolute_request(request, checkpoint), own_class),
        local_folder(checkpoint),
        inputs.grown_from,
    )


def local_folder(checkpoint: Checkpoint) -> Path | None:
    if (folder := checkpoint.folder) is None:
        return None
    files = (folder.file(name) for name in folder.names() if not name.endswith("/"))
    return next((file.path.parent for file in files if file.path is not None), None)


def _absolute_request(request: LoadRequest, checkpoint: Checkpoint) -> LoadRequest:
    """A request that finds the source from any working directory, and holds on to nothing else."""
    request = dataclasses.replace(
        request, model_kwargs=None, strategy=None, lora=None, force_download=False
    )
    if checkpoint.folder is not None and checkpoint.folder.revision is not None:
        return dataclasses.replace(request, revision=checkpoint.folder.revision)
    source = os.path.expanduser(request.source)  # noqa: PTH111
    if "://" in source:
        return request
    return dataclasses.replace(request, source=Path(source).absolute())


def remember_source(inputs: LoadInputs, record: SourceRecord) -> None:
    """Keep the record with a filled model.

    A prebuilt model keeps its earlier config, and its tokenizer unless the new source has one.
    """
    record = dataclasses.replace(record, ignored=record.ignored and record.ignored.detach(inputs))
    if inputs.prebuilt:
        earlier = get_source_record(inputs.model)
        folder = inputs.checkpoint.folder
        names = [*inputs.checkpoint.embedded, *(folder.names() if folder else ())]
        has_tokenizer = any(map(is_vocabulary, names))
        files = record.files if has_tokenizer or earlier.config is None else earlier.files
        record = dataclasses.replace(record, files=files, config=earlier.config or record.config)
    vars(inputs.model)[_SOURCE_RECORD] = record


def get_source_record(model: nn.Module) -> SourceRecord:
    """For a model that Loadstone did not load, this describes its ``name_or_path`` now."""
    if isinstance(record := vars(model).get(_SOURCE_RECORD), SourceRecord):
        return record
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
        return SourceRecord(files, source.config, folder=local_folder(source), loaded_at=0)
    except LoadstoneError as error:
        absent = {"the tokenizer": str(error)}
        return SourceRecord(lambda: SideFiles(absent=absent), loaded_at=0)
