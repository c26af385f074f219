"""From a source to a checkpoint: one folder, one set of files, one format."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from loadstone.base.errors import CheckpointError, join_names, redact_errors
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint, Embedded, FileFormat
from loadstone.checksums.known import KnownChecksums
from loadstone.checksums.manifest import MANIFEST, check_version
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import check_content
from loadstone.lazy.tensor import LazyTensor, node_of
from loadstone.plugins.claims import Claim, blame_plugin, highest_priority
from loadstone.plugins.manager import PluginManager
from loadstone.sources import ranknames, weightset
from loadstone.sources.pending import CONFIG, as_committed

MAX_TENSORS = 1_000_000

_HEADER_THREADS = 8


def locate(
    request: LoadRequest, plugins: PluginManager
) -> tuple[Claim[Checkpoint | Folder], list[Claim[FileFormat]]]:
    """The folder or checkpoint that wins the request's source, and every file format."""
    locations: list[Claim[Checkpoint | Folder]] = []
    formats: list[Claim[FileFormat]] = []
    for claim in plugins.resolve_checkpoint(request):
        if isinstance(claim.answer, FileFormat):
            formats.append(Claim(claim.plugin, claim.answer))
        else:
            locations.append(Claim(claim.plugin, claim.answer))
    if not locations:
        raise CheckpointError(
            f"No installed plugin can open {request.source!r}.{plugins.failures()}"
        )
    subject = f"the source {request.source!r}"
    best = highest_priority(
        locations, lambda p: p.priority if isinstance(p, Folder) else 0, subject
    )
    return best, formats


def open_source(request: LoadRequest, plugins: PluginManager) -> Checkpoint:
    """The checkpoint at the request's source. With ``weights=False`` it has no tensors."""
    with redact_errors(), plugins._explaining():
        return open_located(*locate(request, plugins), request)


def open_located(
    location: Claim[Checkpoint | Folder],
    formats: list[Claim[FileFormat]],
    request: LoadRequest,
    file: str | None = None,
) -> Checkpoint:
    """`file` names the weights to read in a folder, instead of the model's own."""
    if isinstance(location.answer, Checkpoint):
        return location.answer
    folder = location.answer
    with blame_plugin(location.plugin, f"reading {folder.name}"):
        folder = as_committed(folder)
        config = folder.json(CONFIG)
        check_version(folder.json(MANIFEST), folder.name)
        if not request.weights:
            embedded = embedded_in(folder, formats)
            return Checkpoint(
                {}, name=folder.name, config=config, format="none", folder=folder, embedded=embedded
            )
        offered = [claim.answer for claim in formats]
        if file is None:
            chosen = _choose_weights(folder, offered, config, request)
        else:
            chosen = weightset.choose_weights(folder, offered, {"transformers_weights": file})
    first = chosen.files[0]
    # Two formats of one priority that could both read the file are a conflict.
    readers = [
        claim
        for claim in formats
        if claim.answer.priority == chosen.format.priority
        and (claim.answer is chosen.format or first.endswith(tuple(claim.answer.suffixes)))
    ]
    reader = highest_priority(readers, lambda _: 0, f"the file {first}")
    contents = _read_headers(folder, chosen, reader.plugin)
    if config is not None:
        # A save replaces the config before any weights, so this notices a save during the reads.
        folder.file(CONFIG).check_unchanged()
    ranks = _find_rank_files(folder, contents, chosen, request.checkpoint_sharding)
    data_suffixes = tuple(chosen.format.data_suffixes)
    return Checkpoint(
        _qualify_names(contents) if ranks else _merge_files(folder, contents, chosen.index),
        name=folder.name,
        config=config,
        format=chosen.format.name,
        folder=folder,
        files=ranks or [*chosen.files, *(n for n in folder.names() if n.endswith(data_suffixes))],
        ranks=[contents[name] for name in ranks],
        embedded=_read_embedded(folder, chosen, reader.plugin),
    )


def _choose_weights(
    folder: Folder,
    formats: list[FileFormat],
    config: Mapping[str, Any] | None,
    request: LoadRequest,
) -> weightset.WeightSet:
    if (wanted := request.use_safetensors) is not None:
        formats = [each for each in formats if (each.name == "safetensors") == wanted]
    try:
        return weightset.choose_weights(folder, formats, config, request.variant)
    except CheckpointError as error:
        if wanted is not None:
            error.args = (f"{error} use_safetensors={wanted} rules out the other formats.",)
        raise


def embedded_in(folder: Folder, formats: list[Claim[FileFormat]]) -> Embedded:
    """What a folder's weights carry inside them, for callers that need no tensors."""
    suffixes = [s for claim in formats if claim.answer.embedded for s in claim.answer.suffixes]
    names = folder.selected or folder.names()
    if not any(name.endswith((*suffixes, weightset.GGUF)) for name in names):
        return {}
    config = folder.json(CONFIG)
    try:
        chosen = weightset.choose_weights(folder, [claim.answer for claim in formats], config)
    except CheckpointError:
        if folder.selected is None and config is not None:
            return {}  # The folder describes its model, whichever weights are meant.
        raise
    plugin = next(claim.plugin for claim in formats if claim.answer is chosen.format)
    return _read_embedded(folder, chosen, plugin)


def _read_embedded(folder: Folder, chosen: weightset.WeightSet, plugin: str) -> Embedded:
    if chosen.format.embedded is None:
        return {}
    with blame_plugin(plugin, f"reading {chosen.files[0]}"):
        check_content(folder.file(chosen.files[0]))
        makers = chosen.format.embedded(folder, chosen.files)

    def make(name: str) -> bytes:
        with blame_plugin(plugin, f"making {name} from {chosen.files[0]}"):
            return makers[name]()

    return {name: functools.partial(make, name) for name in makers}


def weight_files(checkpoint: Checkpoint) -> dict[str, File]:
    folder = checkpoint.folder
    return {} if folder is None else {name: folder.file(name) for name in checkpoint.files}


def _read_headers(
    folder: Folder, chosen: weightset.WeightSet, plugin: str
) -> dict[str, Mapping[str, LazyTensor]]:
    known = KnownChecksums(folder)

    def read(name: str) -> Mapping[str, LazyTensor]:
        with blame_plugin(plugin, f"reading {name}"):
            check_content(folder.file(name))
            tensors = chosen.format.read(folder, name)
            known.expect_crcs(name)
            return tensors

    remote = folder.file(chosen.files[0]).request_cost > File.request_cost
    pool = ThreadPoolExecutor(_HEADER_THREADS)
    try:
        contents, count = {}, 0
        results = pool.map(read, chosen.files) if remote else map(read, chosen.files)
        for name, tensors in zip(chosen.files, results, strict=True):
            contents[name] = tensors
            count += len(tensors)
            if count > MAX_TENSORS:
                raise CheckpointError(
                    f"{folder.name} is past the limit of {MAX_TENSORS:,} tensors."
                )
        return contents
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _find_rank_files(
    folder: Folder,
    contents: Mapping[str, Mapping[str, LazyTensor]],
    chosen: weightset.WeightSet,
    sharding: str | None,
) -> list[str]:
    """The files in rank order if they hold shards of the same tensors, and otherwise none."""
    if sharding == "layer":
        return []
    if sharding is None:
        first, *others = contents.values()
        same_names = all(tensors.keys() == first.keys() for tensors in others)
        if chosen.index or not same_names or not ranknames.is_series(chosen.files):
            return []
    files = ranknames.in_rank_order(chosen.files, folder.name)
    return files if len(files) > 1 else []


def _qualify_names(contents: Mapping[str, Mapping[str, LazyTensor]]) -> dict[str, LazyTensor]:
    """Name every shard ``file:name``, which is also what plans and errors will call it."""
    for file, tensors in contents.items():
        for node in {node for tensor in tensors.values() for node in node_of(tensor).walk()}:
            if node.name is not None and not node.name.startswith(f"{file}:"):
                node.name = f"{file}:{node.name}"
    return {f"{file}:{key}": each[key] for file, each in contents.items() for key in each}


def _merge_files(
    folder: Folder,
    contents: Mapping[str, Mapping[str, LazyTensor]],
    index: Mapping[str, str] | None,
) -> dict[str, LazyTensor]:
    index = index or {}
    stored = {key for tensors in contents.values() for key in tensors}
    if missing := [f"{key} (in {name})" for key, name in index.items() if key not in stored]:
        raise CheckpointError(
            f"The index of {folder.name} lists tensors that are not in their files: "
            f"{join_names(missing)}."
        )
    if any(key not in contents[name] for key, name in index.items()):
        index = {}  # The index is left from another sharding into as many files.
    file_of = dict(index)
    for name, tensors in contents.items():
        for key in tensors:
            if file_of.setdefault(key, name) != name and key not in index:
                raise CheckpointError(
                    f"{key} is in both {file_of[key]} and {name} of {folder.name}, and no index "
                    "says which to use. Give one file, or a glob of one set, as the source. If "
                    "each file holds one rank's pieces, pass checkpoint_sharding='tp' or 'fsdp'."
                )
    return {key: contents[name][key] for key, name in file_of.items()}
