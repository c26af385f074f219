"""A source's side files: all its files apart from copies of the weights and training state."""

from __future__ import annotations

import math
import os
import re
from collections import deque
from collections.abc import Callable, Sequence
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
_WEIGHTS_COPY = re.compile(rf"consolidated([-.].*)?{_TENSORS}|.*\.(gguf|ggml|distcp)")
_TRAINING_STATE = re.compile(
    r"(training_args|optim(izer)?|scheduler|scaler|rng_state|random_states|dataloader|sampler"
    rf"|extra_state|custom_checkpoint|.*optim_states)([-_.\d].*)?{_TENSORS}"
    r"|trainer_state\.json|latest|zero_to_fp32\.py"
)
#: The files in which tools declare that the weights beside them are quantized.
QUANTIZATION_FILES = (
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
)
# These say how the source's weight files are stored, which is not true of the files written.
_WEIGHT_METADATA = (CONFIG, MANIFEST, "params.json", *QUANTIZATION_FILES)
_COPY_FOLDER = re.compile(
    r"(checkpoint|step|global_step|epoch)[-_]?\d+|last-checkpoint|onnx|openvino|coreml|metal"
    r"|tflite|gguf|optimizer(_\d+)?|pytorch_model_fsdp(_\d+)?|.*\.(mlpackage|mlmodelc)"
)
# Hidden files and the like belong to tools, and some of them hold credentials.
_TOOL_FILE = re.compile(
    r"\.(?!gitattributes$).*|__pycache__|wandb|runs|venv|node_modules|Thumbs\.db|.*:Zone\.Identifier"
)
# In a narrower dtype, a copy of the weights is half their size.
_COPY_SHARE = 0.4
_TORCH_MAGIC = (b"PK", b"\x80")


@dataclass(frozen=True)
class SideFiles:
    """Files by their names within the folder, and the reason for each file that is left out."""

    files: dict[str, File] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    #: The absent files that differ from a checksum.
    damaged: set[str] = field(default_factory=set)

    def map(self, function: Callable[[str, File], File]) -> SideFiles:
        """Replace each file by what `function` returns. One for which it raises becomes absent."""
        result = SideFiles({}, dict(self.absent), set(self.damaged))
        for name, file in self.files.items():
            try:
                result.files[name] = function(name, file)
            except CheckpointError as error:
                result.absent[name] = str(error)
        return result


def preprocessor_files(folder: Folder) -> dict[str, File]:
    """The tokenizer's and the processor's files alone."""
    names = list(folder.names())
    if TEMPLATES in names:
        names += (TEMPLATES + name for name in folder.names_in(TEMPLATES))
    return {name: folder.file(name) for name in names if is_preprocessor(name)}


def find_side_files(checkpoint: Checkpoint, folder: Folder) -> SideFiles:
    if folder.selected is not None and folder.revision is None and not _has_own_config(checkpoint):
        # A single file may lie anywhere, such as among a user's downloads.
        return SideFiles(preprocessor_files(folder))
    found = _FolderWalk(folder, checkpoint.files).run()
    # A cache that has the model card has most likely been given the whole repository.
    if folder.revision and (reason := folder.explain_absence()) and "README.md" not in found.files:
        found.absent["any further files"] = reason
    return found


def _has_own_config(checkpoint: Checkpoint) -> bool:
    return CONFIG not in checkpoint.embedded and "model_type" in (checkpoint.config or {})


class _FolderWalk:
    def __init__(self, folder: Folder, weights: Sequence[str]):
        self._folder, self._weights = folder, weights
        standard = (n for n in folder.names() if _MODEL_FILE.fullmatch(n) and "index" not in n)
        self._weight_bytes = sum(folder.file(name).size for name in weights) or max(
            (folder.file(name).size for name in standard), default=math.inf
        )
        self._visited: set[Path] = set()
        self._model_type = (folder.json(CONFIG) or {}).get("model_type")
        model_files = [*weights, *(name for name in folder.names() if name == CONFIG)]
        paths = [file.path for file in map(folder.file, model_files) if isinstance(file, LocalFile)]
        self._link_roots = {
            root for path in paths for root in (path.parent.resolve(), _real_parent(path))
        }
        self._found = SideFiles()

    def run(self) -> SideFiles:
        queue, seen = deque([""]), 0
        while queue:
            if self._is_visited(subfolder := queue.popleft()):
                continue
            try:
                names = self._folder.names_in(subfolder) if subfolder else self._folder.names()
            except CheckpointError as error:
                self._found.absent[subfolder] = str(error)
                continue
            if subfolder and self._is_model_copy(subfolder, names):
                continue
            if subfolder and seen + len(names) > MAX_SIDE_FILES:
                self._found.absent[subfolder] = f"It is past the limit of {MAX_SIDE_FILES:,} files."
                continue
            names = [name for name in names if not _TOOL_FILE.fullmatch(name.rstrip("/"))]
            seen += len(names)
            for name in names:
                if not name.endswith("/"):
                    self._visit_file(subfolder, name, CONFIG in names)
                elif not _COPY_FOLDER.fullmatch(name.rstrip("/")):
                    queue.append(subfolder + name)
        return self._found

    def _is_visited(self, subfolder: str) -> bool:
        """Record a visit, and say whether it is a repeat: a link may lead to a parent folder."""
        if not isinstance(file := self._folder.file(subfolder + CONFIG), LocalFile):
            return False
        path = Path(os.path.realpath(file.path.parent))
        is_visited = path in self._visited
        self._visited.add(path)
        return is_visited

    def _is_model_copy(self, subfolder: str, names: Sequence[str]) -> bool:
        """Whether a subfolder is this model again, and not a part of a pipeline around it."""
        if CONFIG not in names or not any(map(_MODEL_FILE.fullmatch, names)):
            return False
        with suppress(CheckpointError):
            model_type = read_json(self._folder.file(subfolder + CONFIG)).get("model_type")
            return model_type is not None and model_type == self._model_type
        return False

    def _visit_file(self, subfolder: str, name: str, has_config: bool) -> None:
        path, file = subfolder + name, self._folder.file(subfolder + name)
        if path in self._weights or _TRAINING_STATE.fullmatch(name):
            return
        if path in _WEIGHT_METADATA or CHECKSUM_LIST.fullmatch(name):
            return
        if _WEIGHTS_COPY.fullmatch(name) or _MODEL_FILE.fullmatch(path):
            return
        try:
            is_component = (bool(subfolder) and has_config) or name.startswith("adapter_model.")
            if not is_component and not is_preprocessor(path):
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
        if not name.endswith(".bin") or file.read_prefix(2).startswith(_TORCH_MAGIC):
            raise CheckpointError(f"By its size, {file.name} is another copy of the weights.")

    def _check_link(self, file: LocalFile) -> None:
        """A link in a checkpoint must not put one of the user's own files in a folder to share."""
        if not any(map(_real_parent(file.path).is_relative_to, self._link_roots)):
            raise CheckpointError(f"{file.name} is a link to a file outside the model.")


def _real_parent(path: Path) -> Path:
    """The folder that a file really lies in. In the Hub's cache, that is the one of its blobs."""
    return Path(os.path.realpath(path)).parent
