"""Choosing the one set of weight files in a folder."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from loadstone.base.errors import CheckpointError, join_names, warn
from loadstone.checkpoint import FileFormat
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import read_json
from loadstone.files.names import natural_order, relative_name
from loadstone.sources.ranknames import is_rank_name

INDEX = ".index.json"
MAX_INDEXED = 1_000_000

_NOT_WEIGHTS = re.compile(
    r"(^|.*/)(\.(_|loadstone-).*|(training_args|optimizer|optim|scheduler|scaler|rng_state|random_states"
    r"|adapter_model|openvino|tokenizer|trainer_state|dataloader|sampler|extra_state|mmproj|imatrix)"
    r"([-_.\d][^/]*)?|[^/]*optim_states[^/]*)"
)
_IPEX_LLM = "pytorch_npu_model.pt"
GGUF = ".gguf"
NEEDS_GGUF_PLUGIN = (
    "GGUF files need a plugin: in a clone of Loadstone, run `pip install ./plugins/gguf`."
)
_SHARD = re.compile(r"(.*-)(\d+)(-of-0*(\d{1,6})\..*)")
_NUMBER = re.compile(r"(?<![A-Za-z])\d+|(?<=rank)\d+|(?<=shard)\d+")
_STEP_FOLDER = re.compile(r"(checkpoint|step|global_step|epoch)[-_]?\d+/")


class NoWeightsError(CheckpointError):
    """A folder has no weights, though it may have a config."""


@dataclass(frozen=True)
class WeightSet:
    """Weight files, and the index that says which tensor is in which, if there is one."""

    format: FileFormat
    files: Sequence[str]
    index: Mapping[str, str] | None = None


def choose_weights(
    folder: Folder,
    formats: Sequence[FileFormat],
    config: Mapping[str, Any] | None,
    variant: str | None = None,
) -> WeightSet:
    """Take the files that the source selects, or else the variant's, or those that the config
    names, or those with a standard name, or the one family of files that looks like weights."""
    formats = sorted(formats, key=lambda each: (-each.priority, each.name))
    names = folder.names()
    if _IPEX_LLM in (folder.selected or names) and (
        folder.selected or "model.safetensors" not in names
    ):
        raise CheckpointError(
            f"{folder.name} was saved by ipex-llm, whose {_IPEX_LLM} is a pickled model: reading "
            "it would run code. Convert the original model instead: "
            "`loadstone convert ORIGINAL FOLDER --quantize int4`."
        )
    if folder.selected is not None:
        return _from_selection(folder, formats, folder.selected)
    if variant is not None:
        return _from_variant(folder, formats, variant)
    if named := (config or {}).get("transformers_weights"):
        name = relative_name(named, f"The config of {folder.name}")
        return _from_selection(folder, formats, [name])
    for form in formats:
        for name in form.standard_names:
            if found := _from_standard_name(folder, form, name):
                return found
    for form in formats:
        if files := [n for n in _with_suffix(names, form) if not _NOT_WEIGHTS.fullmatch(n)]:
            if form.embedded:
                return _from_series(folder, form, files)
            return _from_family(folder, form, files)
    raise _no_weights_error(folder, formats)


def _with_suffix(names: Sequence[str], form: FileFormat, extra: str = "") -> list[str]:
    suffixes = tuple(suffix + extra for suffix in form.suffixes)
    return [name for name in names if name.endswith(suffixes)]


def _from_variant(folder: Folder, formats: Sequence[FileFormat], variant: str) -> WeightSet:
    """A variant comes before the last suffix, or before a shard's number."""
    names = [name for name in folder.names() if not _NOT_WEIGHTS.fullmatch(name)]
    has_variant = re.compile(rf".*\.{re.escape(variant)}(-\d+-of-\d+)?\.\w+").fullmatch
    for form in formats:
        for index in _with_suffix(names, form, f".index.{variant}.json"):
            return _from_index(folder, form, index, _read_weight_map(folder, index))
        if files := list(filter(has_variant, _with_suffix(names, form))):
            return _from_family(folder, form, files)
    weights = [name for form in formats for name in _with_suffix(names, form)]
    raise CheckpointError(
        f"{folder.name} has no files of variant={variant!r}, like model.{variant}.safetensors. "
        f"It has: {join_names(weights, 12) or 'none at all'}. {folder.explain_absence()}"
    )


def _from_family(folder: Folder, form: FileFormat, files: Sequence[str]) -> WeightSet:
    """Files are one family if their names differ only in numbers."""
    families = {_NUMBER.sub("*", name) for name in files}
    if len(families) > 1:
        raise CheckpointError(
            f"{folder.name} holds several sets of weights: {join_names(sorted(families))}. "
            "Give one of them, as a file or a glob, for the source."
        )
    for index in _with_suffix(folder.names(), form, INDEX):
        weight_map = _read_weight_map(folder, index)
        if not set(files).isdisjoint(weight_map.values()):
            return _from_index(folder, form, index, weight_map)
    return _from_shards(folder, form, files)


def _from_standard_name(folder: Folder, form: FileFormat, name: str) -> WeightSet | None:
    names = folder.names()
    if name in names:
        if name + INDEX in names and set(_read_weight_map(folder, name + INDEX).values()) - {name}:
            warn(
                f"{folder.name} holds both {name} and {name}{INDEX}, and one may be left from an "
                f"earlier save. Reading {name}, as transformers does; to read the shards, give the "
                "index as the source."
            )
        return WeightSet(form, [name])
    stem, _, suffix = name.rpartition(".")
    shard = re.compile(rf"{re.escape(stem)}-\d+-of-\d+\.{re.escape(suffix)}")
    shards = [each for each in names if shard.fullmatch(each)]
    if name + INDEX not in names:
        return _from_shards(folder, form, shards) if shards else None
    weight_map = _read_weight_map(folder, name + INDEX)
    indexed = set(weight_map.values())
    others = [each for each in shards if each not in indexed]
    absent = sorted(each for each in indexed - set(names) if "/" not in each)
    if not (absent and _is_complete_series(others)):
        return _from_index(folder, form, name + INDEX, weight_map)
    if len(absent) < len(indexed):
        # The whole set may be an older model, beside a download of the new one that broke off.
        raise CheckpointError(
            f"{folder.name} lacks {join_names(absent)}, which {name}{INDEX} names, and holds a "
            f"whole set from another save: {join_names(others)}. Complete the first set, or give "
            "the second, as a glob, for the source."
        )
    return _from_shards(folder, form, others)


def _is_complete_series(files: Sequence[str]) -> bool:
    counts = {int(match[4]) for name in files if (match := _SHARD.fullmatch(name))}
    return counts == {len(files)}


def _from_selection(
    folder: Folder, formats: Sequence[FileFormat], selected: Sequence[str]
) -> WeightSet:
    if len(selected) > 1:
        selected = [name for name in selected if not _NOT_WEIGHTS.fullmatch(name)]
    for form in formats:
        files, indexes = _with_suffix(selected, form), _with_suffix(selected, form, INDEX)
        if len(indexes) == 1:
            return _from_index(folder, form, indexes[0], _read_weight_map(folder, indexes[0]))
        if files and form.embedded:
            return _from_series(folder, form, files)
        if files:
            return WeightSet(form, sorted(files, key=natural_order))
    if list(selected) in (["config.json"], ["params.json"]):
        raise CheckpointError(f"{folder.name} holds no weights. Give its folder as the source.")
    raise CheckpointError(
        f"No installed plugin reads {join_names(selected) or 'what was selected'} in "
        f"{folder.name}. {_describe_formats(formats, selected)}"
    )


def _from_series(folder: Folder, form: FileFormat, files: Sequence[str]) -> WeightSet:
    """Choose in a format whose files are whole models, so that ``Q4_0`` and ``Q4_1`` in names are
    not shard numbers. Any one shard of a split model stands for the whole series."""

    def numbered(name: str, number: int) -> str:
        shard = _SHARD.fullmatch(name)
        return f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}" if shard else name

    first, *others = sorted({numbered(name, 1) for name in files}, key=natural_order)
    if others:
        raise CheckpointError(
            f"{folder.name} holds several models: {join_names([first, *others], 40)}. "
            "Add one file's name to the source."
        )
    if not (shard := _SHARD.fullmatch(first)):
        return WeightSet(form, [first])
    series = [numbered(first, n + 1) for n in range(max(int(shard[4]), 1))]
    for name in series:
        try:
            _ = folder.file(name).size  # A web server has files that it does not list.
        except CheckpointError as error:
            raise CheckpointError(
                f"{folder.name} is split into {len(series)} files, and needs them all: {error}"
            ) from error
    return WeightSet(form, series)


def _read_weight_map(folder: Folder, index: str) -> dict[str, str]:
    file = folder.file(index)
    entries = read_json(file).get("weight_map")
    if not isinstance(entries, dict) or not entries:
        raise CheckpointError(f"{file.name} has no weight_map, so it is not an index of shards.")
    if len(entries) > MAX_INDEXED:
        raise CheckpointError(f"{file.name} is past the limit of {MAX_INDEXED:,} tensors.")
    for value in entries.values():
        if not isinstance(value, str):
            relative_name(value, file.name)  # This raises, before the value is put in a set.
    base = PurePosixPath(index).parent
    paths = {value: str(base / relative_name(value, file.name)) for value in set(entries.values())}
    return {key: paths[value] for key, value in entries.items()}


def _from_index(
    folder: Folder, form: FileFormat, index: str, weight_map: Mapping[str, str]
) -> WeightSet:
    files = sorted(set(weight_map.values()), key=natural_order)
    _check_present(folder, files, f"{index} names")
    return WeightSet(form, files, weight_map)


def _from_shards(folder: Folder, form: FileFormat, files: Sequence[str]) -> WeightSet:
    shards = [match for name in files if (match := _SHARD.fullmatch(name))]
    if len({match[3] for match in shards}) > 1:
        raise CheckpointError(
            f"{folder.name} holds shards of different saves and no index: "
            f"{join_names(sorted(files))}. Give one set, as a glob, for the source."
        )
    if shards and len(shards) < int(shards[0][4]):
        head, number, tail, count = shards[0].groups()
        series = [f"{head}{i:0{len(number)}}{tail}" for i in range(1, int(count) + 1)]
        _check_present(folder, series, "the other shards' names call for")
    return WeightSet(form, sorted(files, key=natural_order))


def _check_present(folder: Folder, files: Sequence[str], reason: str) -> None:
    present = set(folder.names())
    if absent := [name for name in files if "/" not in name and name not in present]:
        raise CheckpointError(
            f"{folder.name} lacks {join_names(absent)}, which {reason}. "
            + (folder.explain_absence() or "The download or the copy is incomplete.")
        )


def _describe_formats(formats: Sequence[FileFormat], names: Sequence[str]) -> str:
    if any(name.endswith(GGUF) for name in names) and all(GGUF not in f.suffixes for f in formats):
        return NEEDS_GGUF_PLUGIN
    known = "; ".join(f"{form.name} ({', '.join(form.suffixes)})" for form in formats)
    return f"The installed formats: {known or 'none'}."


def _no_weights_error(folder: Folder, formats: Sequence[FileFormat]) -> CheckpointError:
    names = sorted(folder.names(), key=natural_order)
    if steps := [name.rstrip("/") for name in names if _STEP_FOLDER.fullmatch(name)]:
        return CheckpointError(
            f"{folder.name} holds no weights itself, only training checkpoints: "
            f"{join_names(steps, 20)}. Give one of them as the source."
        )
    if ranks := [name for name in names if name.endswith("/") and is_rank_name(name)]:
        glob = re.sub(r"\d+", "*", ranks[0])
        return CheckpointError(
            f"{folder.name} holds a folder for each rank: {join_names(ranks, 4)}. Give a glob of "
            f"their weight files as the source, such as {folder.name}/{glob}*.pt."
        )
    return NoWeightsError(
        f"{folder.name} holds no weights that can be read. "
        f"It has: {join_names(names, 12) or 'nothing'}. "
        + (folder.explain_absence() or _describe_formats(formats, names))
    )
