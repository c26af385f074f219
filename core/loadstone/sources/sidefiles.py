"""The files of a source beside its weights: all but other copies of those, and training state."""

from __future__ import annotations

import math
import os
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loadstone.base.errors import CheckpointError
from loadstone.checkpoint import Checkpoint
from loadstone.checksums.hashes import CHECKSUM_LIST
from loadstone.checksums.manifest import MANIFEST, recorded_name
from loadstone.files.file import File, LocalFile
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import read_json
from loadstone.sources.pending import CONFIG
from loadstone.sources.tokenizers import TEMPLATES, is_preprocessor

MAX_SIDE_FILES = 2000

_TENSORS = (
    r"\.(safetensors|bin|pt|pth|ckpt|pkl|distcp|h5|keras|msgpack|ot|onnx|onnx[._]data|tflite|npz"
    r"|gguf|ggml|nemo|mlmodel|pdparams|engine)(\.index(\.\w+)?\.json)?"
)
_TENSOR_FILE = re.compile(rf".*{_TENSORS}")
# The standard names, with those of their shards and variants, and of exports.
_MODEL_FILE = re.compile(
    rf"((diffusion_)?pytorch_|tf_|flax_|rust_|ggml-)?model([-.].*)?{_TENSORS}"
    r"|(\w+_)?model\w*\.onnx([._]data)?|openvino_\w*model\w*\.(xml|bin)|.*\.tflite"
)
_ANYWHERE_A_COPY = re.compile(rf"consolidated([-.].*)?{_TENSORS}|.*\.(gguf|ggml|distcp)")
_TRAINING_STATE = re.compile(
    r"(training_args|optim(izer)?|scheduler|scaler|rng_state|random_states|dataloader|sampler"
    rf"|extra_state|custom_checkpoint|.*optim_states)([-_.\d].*)?{_TENSORS}"
    r"|trainer_state\.json|latest|zero_to_fp32\.py"
)
# These say how the source's weight files are stored, which is not true of the files written.
_ABOUT_WEIGHT_FILES = (
    CONFIG,
    MANIFEST,
    "params.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
)
_OTHER_COPIES = re.compile(
    r"(checkpoint|step|global_step|epoch)[-_]?\d+|last-checkpoint|onnx|openvino|coreml|metal"
    r"|tflite|gguf|optimizer(_\d+)?|pytorch_model_fsdp(_\d+)?|.*\.(mlpackage|mlmodelc)"
)
# Hidden files and the like belong to tools, and some of them hold credentials.
_OF_TOOLS = re.compile(
    r"\.(?!gitattributes$).*|__pycache__|wandb|runs|venv|node_modules|Thumbs\.db|.*:Zone\.Identifier"
)
# In a narrower dtype, a copy of the weights is half their size.
_COPY_SHARE = 0.4
_TORCH_MAGIC = (b"PK", b"\x80")


@dataclass(frozen=True)
class SideFiles:
    """Files by their names within the folder, and the reason for each that could not be had."""

    files: dict[str, File] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    #: Those of the absent that differ from a checksum.
    damaged: set[str] = field(default_factory=set)


def preprocessor_files(folder: Folder) -> dict[str, File]:
    """The tokenizer's and the processor's files alone."""
    names = list(folder.names())
    if TEMPLATES in names:
        names += (TEMPLATES + name for name in folder.names_in(TEMPLATES))
    return {name: folder.file(name) for name in names if is_preprocessor(name)}


def side_files(checkpoint: Checkpoint) -> SideFiles:
    folder = checkpoint.folder
    if folder is None:
        return SideFiles()
    if folder.selected is not None and folder.revision is None and not _has_own_config(checkpoint):
        # A single file may lie anywhere, such as among a user's downloads.
        return SideFiles(preprocessor_files(folder))
    found = _Walk(folder, checkpoint.files).run()
    # A cache that has the card has most likely been given the whole repository.
    if folder.revision and (why := folder.explain_absence()) and "README.md" not in found.files:
        found.absent["any further files"] = why
    return found


def _has_own_config(checkpoint: Checkpoint) -> bool:
    return CONFIG not in checkpoint.embedded and "model_type" in (checkpoint.config or {})


class _Walk:
    def __init__(self, folder: Folder, weights: Sequence[str]):
        self._folder, self._weights = folder, weights
        standard = (n for n in folder.names() if _MODEL_FILE.fullmatch(n) and "index" not in n)
        self._weight_bytes = sum(folder.file(name).size for name in weights) or max(
            (folder.file(name).size for name in standard), default=math.inf
        )
        self._visited: set[Path] = set()
        self._model_type = (folder.json(CONFIG) or {}).get("model_type")
        own = [*weights, *(name for name in folder.names() if name == CONFIG)]
        paths = [file.path for file in map(folder.file, own) if isinstance(file, LocalFile)]
        self._homes = {home for path in paths for home in (path.parent.resolve(), _home(path))}
        self._found = SideFiles()

    def run(self) -> SideFiles:
        waiting, seen = deque([""]), 0
        while waiting:
            if self._is_visited(place := waiting.popleft()):
                continue
            try:
                names = self._folder.names_in(place) if place else self._folder.names()
            except CheckpointError as error:
                self._found.absent[place] = str(error)
                continue
            if place and self._holds_a_copy(place, names):
                continue
            if place and seen + len(names) > MAX_SIDE_FILES:
                self._found.absent[place] = f"It is past the limit of {MAX_SIDE_FILES:,} files."
                continue
            names = [name for name in names if not _OF_TOOLS.fullmatch(name.rstrip("/"))]
            seen += len(names)
            for name in names:
                if not name.endswith("/"):
                    self._consider(place, name, CONFIG in names)
                elif not _OTHER_COPIES.fullmatch(name.rstrip("/")):
                    waiting.append(place + name)
        return self._found

    def _is_visited(self, place: str) -> bool:
        """A link may lead back to a folder above it."""
        if not isinstance(file := self._folder.file(place + CONFIG), LocalFile):
            return False
        count = len(self._visited)
        self._visited.add(Path(os.path.realpath(file.path.parent)))
        return len(self._visited) == count

    def _holds_a_copy(self, place: str, names: Sequence[str]) -> bool:
        """Whether a subfolder is this model again, and not a part of a pipeline around it."""
        if CONFIG not in names or not any(map(_MODEL_FILE.fullmatch, names)):
            return False
        with suppress(CheckpointError):
            model_type = read_json(self._folder.file(place + CONFIG)).get("model_type")
            return model_type is not None and model_type == self._model_type
        return False

    def _consider(self, place: str, name: str, has_config: bool) -> None:
        path, file = place + name, self._folder.file(place + name)
        if path in self._weights or _TRAINING_STATE.fullmatch(name):
            return
        if path in _ABOUT_WEIGHT_FILES or CHECKSUM_LIST.fullmatch(name):
            return
        if _ANYWHERE_A_COPY.fullmatch(name) or _MODEL_FILE.fullmatch(path):
            return
        try:
            is_part = (bool(place) and has_config) or name.startswith("adapter_model.")
            if not is_part and not is_preprocessor(path):
                self._check_size(name, file)
            recorded_name(path, self._folder.name)
            if isinstance(file, LocalFile) and not is_preprocessor(path):
                self._check_link(file)
        except CheckpointError as error:
            self._found.absent[path] = str(error)
        else:
            self._found.files[path] = file

    def _check_size(self, name: str, file: File) -> None:
        if not _TENSOR_FILE.fullmatch(name) or file.size < _COPY_SHARE * self._weight_bytes:
            return
        if not name.endswith(".bin") or file.read(0, min(file.size, 2)).startswith(_TORCH_MAGIC):
            raise CheckpointError(f"By its size, {file.name} is another copy of the weights.")

    def _check_link(self, file: LocalFile) -> None:
        """A link in a checkpoint must not put one of the user's own files in a folder to share."""
        if not any(map(_home(file.path).is_relative_to, self._homes)):
            raise CheckpointError(f"{file.name} is a link to a file outside the model.")


def _home(path: Path) -> Path:
    """The folder that a file really lies in. In the Hub's cache, that is the one of its blobs."""
    return Path(os.path.realpath(path)).parent
