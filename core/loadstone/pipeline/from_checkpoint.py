"""The inputs of a load whose values come from a checkpoint, on one rank or on several."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from torch import nn

from loadstone.base.errors import CheckpointError, join_names
from loadstone.base.request import LoadRequest, Lora
from loadstone.checkpoint import Checkpoint
from loadstone.distributed.rpc import main_rank_rpc
from loadstone.distributed.shared_answers import shared_answers
from loadstone.execution.readahead import ReadAhead, head_start
from loadstone.files.file import File
from loadstone.lora.adapter import Adapter
from loadstone.lora.open.adapters import is_adapter, open_adapters
from loadstone.lora.open.base_model import (
    choose_rounded_base,
    request_for_base,
    restore_training_options,
)
from loadstone.model import classes
from loadstone.pipeline.context import LoadContext
from loadstone.pipeline.prebuilt import check_load_into
from loadstone.planning.inputs import LoadInputs, build_inputs
from loadstone.planning.rounded_base import round_base
from loadstone.plugins.claims import blame_plugin
from loadstone.plugins.manager import PluginManager
from loadstone.sources.relay import RelayingPlugins
from loadstone.sources.resolve import locate, open_located, weight_files


def from_checkpoint(
    context: LoadContext, prebuilt: nn.Module | None = None
) -> AbstractContextManager[LoadInputs]:
    if prebuilt is not None:
        check_load_into(prebuilt, context.request)
    return from_files(context, partial(local_inputs, prebuilt=prebuilt))


@contextmanager
def from_files(
    context: LoadContext, find: Callable[[LoadRequest, PluginManager], LoadInputs]
) -> Iterator[LoadInputs]:
    """All ranks read the same files. The main rank reads for those that cannot see them."""
    request, group = context.request, context.group
    if len(group.ranks) == 1:
        yield find(request, context.plugins)
        return

    with shared_answers(group) as answers:
        relaying, inputs, failure = RelayingPlugins(context.plugins, answers), None, None
        try:
            inputs = find(request, relaying)
        except CheckpointError as error:
            failure = answers.failure = error
    folder = inputs and inputs.checkpoint.folder
    own = {
        "asked": [request.source, request.revision],
        "commit": folder and folder.revision,
        "opened": failure is None,
    }
    views = group.all_gather(own)
    main = views[group.main_rank]
    clients = [rank for rank, view in views.items() if not view["opened"]]
    can_relay = main["opened"] and all(views[rank]["asked"] == main["asked"] for rank in clients)
    if failure is not None and not can_relay:
        raise failure

    # Ranks that each looked at a branch may have found different commits. All take the main rank's.
    moved = main["opened"] and own["asked"] == main["asked"] and own["commit"] != main["commit"]
    if inputs is not None and moved and inputs.request.source == request.source:
        pinned = dataclasses.replace(request, revision=main["commit"])
        inputs = find(pinned, context.plugins)
    if not clients or not can_relay:
        assert inputs is not None
        yield inputs
        return

    with main_rank_rpc(group, clients, relaying.answer) as ask:
        note = f"Rank {group.main_rank} read files for rank {join_names(map(str, clients))}."
        if inputs is None:
            relaying.ask = ask
            inputs = find(request, relaying)
            note += (
                f" This rank took {join_names(dict.fromkeys(relaying.relayed))} from it: {failure}"
            )
        yield dataclasses.replace(inputs, notes=(note,))


def local_inputs(
    request: LoadRequest,
    plugins: PluginManager,
    prebuilt: nn.Module | None = None,
    checkpoint: Checkpoint | None = None,
) -> LoadInputs:
    """The inputs as this process finds them. The source is opened unless `checkpoint` is given."""
    # A wrong device, scheme or class is refused before anything is opened.
    backend = plugins.select_device(request)
    quantizer, scheme = plugins.quantize(request), request.quantize
    classes.resolve_class(request.model_class)
    files: Iterable[File] = ()
    if checkpoint is not None:
        adapters = open_adapters(request, plugins)
    else:
        with plugins._explaining():
            request, checkpoint, adapters = open_with_adapters(request, plugins, prebuilt is None)
        assert checkpoint is not None
        # One of several ranks may need only a part of the files, and a plan needs none.
        if request.world_size == 1 and not request.headers_only and _reads_everything(request):
            files = weight_files(checkpoint).values()
    if request.quantize is not scheme:  # An adapter was trained on a quantized base.
        quantizer = plugins.quantize(request)
    with ReadAhead(head_start(files)):
        return build_inputs(
            request, plugins, backend, quantizer, checkpoint, adapters, prebuilt, round_base
        )


def _reads_everything(request: LoadRequest) -> bool:
    """These options are for a model that is larger than memory, which is read only as it runs."""
    return (
        request.mmap is not True and request.device_map in (None, "auto") and not request.max_memory
    )


def open_with_adapters(
    request: LoadRequest, plugins: PluginManager, builds: bool, adapters_only: bool = False
) -> tuple[LoadRequest, Checkpoint | None, list[Adapter]]:
    """The checkpoint at the source, or its base if the source is an adapter, and the adapters.

    With `adapters_only`, an adapter's base is not opened, and the checkpoint is then None.
    """
    place, formats = locate(request, plugins)
    with blame_plugin(place.plugin, f"reading {place.answer.name}"):
        from_adapter = is_adapter(request, place.answer)
    own = None
    if from_adapter:
        own = Lora(request.source, revision=request.revision, subfolder=request.subfolder)
    adapters = open_adapters(request, plugins, own)
    if from_adapter and adapters_only:
        return request, None, adapters
    if not adapters_only:
        request, adapters = choose_rounded_base(request, adapters, from_adapter, builds)
    on_base = request if own is None else request_for_base(request, own, adapters[0], builds)
    on_base, adapters = restore_training_options(on_base, adapters, plugins, from_adapter, builds)
    if not from_adapter and on_base.revision == request.revision:
        return on_base, open_located(place, formats, on_base), adapters
    try:
        return on_base, open_located(*locate(on_base, plugins), on_base), adapters
    except CheckpointError as error:
        raise CheckpointError(
            f"Cannot open the base of {adapters[-1].label}: {error} If the base is elsewhere, give "
            "it as the source, with any revision=, and the adapter as lora=."
        ) from error
