"""Writing a model as one file, in the format that a plugin describes."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from loadstone.base.errors import CheckpointError, OptionError, PluginError
from loadstone.base.quantization import Quantization
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint
from loadstone.execution.checksums import check_read
from loadstone.execution.executor import Transfer, execute
from loadstone.execution.progress import progress_bar
from loadstone.lazy.encoded import Dequantized, as_encoded, holds_encoded
from loadstone.lazy.node import Node
from loadstone.lazy.tensor import encoding_of, lazy, node_of
from loadstone.lowbit.packed import Packed
from loadstone.plugins.claims import Claim, blame_plugin
from loadstone.plugins.manager import PluginManager
from loadstone.plugins.output import Export, OutputFile, OutputFormat, PackedRows
from loadstone.saving import recovery
from loadstone.saving.file_sinks import CanonicalSink, FileSink
from loadstone.saving.file_transaction import file_transaction
from loadstone.saving.transaction import check_space
from loadstone.saving.writer import MAX_SHARD_BYTES, OutputFolder
from loadstone.sources.sidefiles import SideFiles
from loadstone.sources.tokenizers import is_tokenizer
from loadstone.sources.weightset import GGUF, NEEDS_GGUF_PLUGIN

Part = bytes | torch.Tensor | PackedRows


def choose_output(
    target: str | os.PathLike[str], max_shard_bytes: int, plugins: PluginManager
) -> OutputFolder | OutputPath:
    """A file if a plugin claims the target's suffix, and otherwise a folder."""
    output, name = OutputFolder.of(target, max_shard_bytes), os.fsdecode(target)
    claim = plugins.export_model(name)
    if claim is None:
        if name.lower().endswith(GGUF):
            raise OptionError(f"Cannot write {name}. {NEEDS_GGUF_PLUGIN}{plugins.failures()}")
        return output
    if max_shard_bytes != MAX_SHARD_BYTES:
        raise OptionError(f"{name} is written as one file, so max_shard_bytes does not apply.")
    if output.folder.is_dir():
        raise OptionError(f"{name} is a folder. To save into it, end its name with a slash.")
    return OutputPath(output.folder, claim)


@dataclass(frozen=True)
class OutputPath:
    path: Path
    format: Claim[OutputFormat]

    def describe(
        self,
        tensors: Mapping[tuple[str, ...], Node],
        model: nn.Module,
        files: SideFiles,
        tokenizer: Callable[[], Any],
        quantization: Quantization | None = None,
    ) -> OutputFile:
        """`tensors` has each tensor under all of its tied names."""
        has_tokenizer = any(map(is_tokenizer, [*files.files, *files.absent]))
        export = Export(
            name=self.path.stem,
            model=model,
            tensors={names[0]: lazy(node) for names, node in tensors.items()},
            files=files.files,
            tokenizer=tokenizer if has_tokenizer else lambda: None,
            quantization=quantization,
        )
        with blame_plugin(self.format.plugin, f"describing {self.path}"):
            contents = self.format.answer.describe(export)
        if not isinstance(contents, OutputFile) or not all(map(_is_valid, contents.parts)):
            raise PluginError(
                f"Plugin {self.format.plugin} must describe {self.path} as an OutputFile of bytes, "
                "tensors, and PackedRows of low-bit weights."
            )
        return contents

    def write(
        self,
        contents: OutputFile,
        progress: bool | None,
        staging_bytes: int = LoadRequest.staging_bytes,
        checkpoints: Sequence[Checkpoint] = (),
    ) -> Sequence[str]:
        """Returns the format's notes. `checkpoints` are verified before the commit."""
        with file_transaction(self.path) as staged:
            check_space(self.path, sum(map(_size, contents.parts)))
            transfers = []
            with staged.open("r+b") as file:
                for part in contents.parts:
                    if isinstance(part, bytes):
                        file.write(part)
                    else:
                        transfers.append(self._transfer(part, staged, file.tell()))
                        file.seek(_size(part), os.SEEK_CUR)
            with progress_bar("Saving", sum(t.source.nbytes for t in transfers), progress) as step:
                execute(transfers, staging_bytes, step)
            # Hashing the source takes a processor and flushing takes the disk, so both run at once.
            with ThreadPoolExecutor(1) as disk:
                flush = disk.submit(recovery.sync, staged)
                check_read(checkpoints, thorough=True)
            flush.result()
            with blame_plugin(self.format.plugin, f"finishing {self.path}"):
                return contents.finish()

    def _transfer(self, part: torch.Tensor | PackedRows, path: Path, offset: int) -> Transfer:
        if isinstance(part, torch.Tensor):
            node = node_of(part)
            node = Dequantized(node) if holds_encoded(node) else node
            return Transfer(node, FileSink(path, offset, node.shape, node.dtype))
        found = as_encoded(node_of(part.weight))
        assert found is not None
        weight = found[0]
        sink = FileSink(path, offset, (*weight.shape[:-1], part.row_bytes), torch.uint8)
        unit = weight.encoding.canonical(*weight.shape[-2:]).row_unit
        write = functools.partial(self._write_rows, part, sink)
        return Transfer(weight, CanonicalSink(part.name, lambda block: block, unit, write))

    def _write_rows(
        self, part: PackedRows, sink: FileSink, matrix: tuple[int, ...], start: int, packed: Packed
    ) -> None:
        with blame_plugin(self.format.plugin, f"packing {part.name}"):
            try:
                rows = part.pack(packed.stored)
            except ValueError as error:
                raise CheckpointError(f"{self.path} cannot hold {part.name}: {error}.") from error
            if (rows.shape, rows.dtype) != ((packed.packing.rows, part.row_bytes), torch.uint8):
                raise TypeError(f"it gave {rows.dtype} {list(rows.shape)}, not rows of bytes")
        sink.write((*matrix, start), rows)


def _is_valid(part: object) -> bool:
    if isinstance(part, PackedRows):
        return encoding_of(part.weight) is not None
    return isinstance(part, bytes | torch.Tensor)


def _size(part: Part) -> int:
    if isinstance(part, PackedRows):
        return math.prod(part.weight.shape[:-1]) * part.row_bytes
    return len(part) if isinstance(part, bytes) else part.numel() * part.dtype.itemsize
