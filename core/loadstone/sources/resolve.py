"""From a source to a checkpoint: one folder, one set of files, one format."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from loadstone.base.errors import CheckpointError, join_names, redact_errors
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint, Embedded, FileFormat
from loadstone.checksums.known import KnownChecksums
from loadstone.checksums.manifest import MANIFEST, check_version
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import check_content
from loadstone.plugins.claims import Claim, blame_plugin, highest_priority
from loadstone.plugins.manager import PluginManager
from loadstone.sources import ranknames, weightset
from loadstone.sources.pending import as_committed

if TYPE_CHECKING:
    from loadstone.lazy.tensor import LazyTensor

MAX_TENSORS = 1_000_000

_HEADER_THREADS = 8


def locate(
    request: LoadRequest, plugins: PluginManager
) -> tuple[Claim[Checkpoint | Folder], list[Claim[FileFormat]]]:
    places: list[Claim[Checkpoint | Folder]] = []
    formats: list[Claim[FileFormat]] = []
    for claim in plugins.resolve_checkpoint(request):
        if isinstance(claim.answer, FileFormat):
            formats.append(Claim(claim.plugin, claim.answer))
        else:
            places.append(Claim(claim.plugin, claim.answer))
    if not places:
        raise CheckpointError(
            f"No installed plugin can open {request.source!r}.{plugins.failures()}"
        )
    subject = f"the source {request.source!r}"
    return highest_priority(
        places, lambda p: p.priority if isinstance(p, Folder) else 0, subject
    ), formats


def open_source(request: LoadRequest, plugins: PluginManager) -> Checkpoint:
    """The checkpoint at the request's source. With ``weights=False`` it has no tensors."""
    with redact_errors(), plugins._explaining():
        return open_located(*locate(request, plugins), request)


def open_located(
    place: Claim[Checkpoint | Folder],
    formats: list[Claim[FileFormat]],
    request: LoadRequest,
    file: str | None = None,
) -> Checkpoint:
    """`file` names the weights to read in a folder, instead of the model's own."""
    if isinstance(place.answer, Checkpoint):
        return place.answer
    folder = place.answer
    with blame_plugin(place.plugin, f"reading {folder.name}"):
        folder = as_committed(folder)
        config = folder.json("config.json")
        check_version(folder.json(MANIFEST), folder.name)
        if not request.weights:
            embedded = embedded_in(folder, formats)
            return Checkpoint(
                {}, name=folder.name, config=config, format="none", folder=folder, embedded=embedded
            )
        named = config if file is None else {"transformers_weights": file}
        chosen = weightset.choose(folder, [claim.answer for claim in formats], named)
    rivals = [
        claim
        for claim in formats
        if claim.answer is chosen.format or chosen.files[0].endswith(tuple(claim.answer.suffixes))
    ]
    level = [claim for claim in rivals if claim.answer.priority == chosen.format.priority]
    reader = highest_priority(level, lambda _: 0, f"the file {chosen.files[0]}")
    contents = _read_headers(folder, chosen, reader.plugin)
    if config is not None:
        # A save replaces the config before any weights, so this read notices one that overtook us.
        folder.file("config.json").read(0, 1)
    ranks = _rank_files(folder, contents, chosen, request.checkpoint_sharding)
    beside = tuple(chosen.format.data_suffixes)
    return Checkpoint(
        _qualified(contents) if ranks else _merge(folder, contents, chosen.index),
        name=folder.name,
        config=config,
        format=chosen.format.name,
        folder=folder,
        files=ranks or [*chosen.files, *(n for n in folder.names() if n.endswith(beside))],
        ranks=[contents[name] for name in ranks],
        embedded=_embedded(folder, chosen, reader.plugin),
    )


def embedded_in(folder: Folder, formats: list[Claim[FileFormat]]) -> Embedded:
    """What a folder's weights carry inside them, for callers that need no tensors."""
    suffixes = [s for claim in formats if claim.answer.embedded for s in claim.answer.suffixes]
    names = folder.selected or folder.names()
    if not any(name.endswith((*suffixes, weightset.GGUF)) for name in names):
        return {}
    config = folder.json("config.json")
    try:
        chosen = weightset.choose(folder, [claim.answer for claim in formats], config)
    except CheckpointError:
        if folder.selected is None and config is not None:
            return {}  # The folder describes its model, whichever weights are meant.
        raise
    plugin = next(claim.plugin for claim in formats if claim.answer is chosen.format)
    return _embedded(folder, chosen, plugin)


def _embedded(folder: Folder, chosen: weightset.WeightSet, plugin: str) -> Embedded:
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


def _rank_files(
    folder: Folder,
    contents: Mapping[str, Mapping[str, LazyTensor]],
    chosen: weightset.WeightSet,
    sharding: str | None,
) -> list[str]:
    """The files in the order of their ranks, or none if they do not share tensors as pieces."""
    if sharding == "layer":
        return []
    if sharding is None:
        first, *others = contents.values()
        alike = all(tensors.keys() == first.keys() for tensors in others)
        if chosen.index or not alike or not ranknames.is_series(chosen.files):
            return []
    files = ranknames.in_rank_order(chosen.files, folder.name)
    return files if len(files) > 1 else []


def _qualified(contents: Mapping[str, Mapping[str, LazyTensor]]) -> dict[str, LazyTensor]:
    """Every piece as ``file:name``, which is also what plans and errors will call it."""
    from loadstone.lazy.tensor import node_of

    for file, tensors in contents.items():
        for node in {node for tensor in tensors.values() for node in node_of(tensor).walk()}:
            if node.name is not None and not node.name.startswith(f"{file}:"):
                node.name = f"{file}:{node.name}"
    return {f"{file}:{key}": each[key] for file, each in contents.items() for key in each}


def _merge(
    folder: Folder,
    contents: Mapping[str, Mapping[str, LazyTensor]],
    index: Mapping[str, str] | None,
) -> dict[str, LazyTensor]:
    index = index or {}
    stored = {key for tensors in contents.values() for key in tensors}
    if lost := [f"{key} (in {name})" for key, name in index.items() if key not in stored]:
        raise CheckpointError(
            f"The index of {folder.name} lists tensors that are not in their files: "
            f"{join_names(lost)}."
        )
    if any(key not in contents[name] for key, name in index.items()):
        index = {}  # It is left from another sharding into as many files.
    homes = dict(index)
    for name, tensors in contents.items():
        for key in tensors:
            if homes.setdefault(key, name) != name and key not in index:
                raise CheckpointError(
                    f"{key} is in both {homes[key]} and {name} of {folder.name}, and no index says "
                    "which to use. Give one file, or a glob of one set, as the source. If each "
                    "file holds one rank's pieces, pass checkpoint_sharding='tp' or 'fsdp'."
                )
    return {key: contents[name][key] for key, name in homes.items()}
