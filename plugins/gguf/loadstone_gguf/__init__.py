"""GGUF files: reading them from any place, a layout for llama.cpp's names, and writing them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from loadstone import (
    Checkpoint,
    File,
    FileFormat,
    Folder,
    Layout,
    OutputFormat,
    Quantizer,
    Step,
    hookimpl,
)
from loadstone_gguf.layout import DROP_INPUT_SCALES, LAYOUT

if TYPE_CHECKING:
    from loadstone import (
        Backend,
        Dense,
        Encoding,
        Export,
        LazyTensor,
        OutputFile,
        Param,
        Quantization,
    )
    from loadstone_gguf.header import Header


@hookimpl
def resolve_checkpoint() -> FileFormat:
    # The hooks run for every load, so the gguf library is imported only once there is such a file.
    @functools.cache
    def header_of(file: File) -> Header:
        from loadstone_gguf.header import read_header

        return read_header(file)

    def read(folder: Folder, name: str) -> dict[str, LazyTensor]:
        from loadstone_gguf.tensors import make_lazy_tensors

        return make_lazy_tensors(header_of(folder.file(name)).tensors)

    def embedded(folder: Folder, names: Sequence[str]) -> Mapping[str, Callable[[], bytes]]:
        from loadstone_gguf.embedded import embedded_files

        return embedded_files([header_of(folder.file(name)) for name in names])

    # Beside a model's original weights, a GGUF file is the lesser copy.
    return FileFormat("gguf", suffixes=[".gguf"], read=read, embedded=embedded, priority=-10)


@hookimpl
def adapt_state_dict(checkpoint: Checkpoint) -> list[Layout | Step]:
    return [LAYOUT, DROP_INPUT_SCALES] if checkpoint.format == "gguf" else [LAYOUT]


@hookimpl
def quantize() -> list[Quantizer]:
    def choose(
        scheme: str, param: Param, options: Quantization, backend: Backend
    ) -> Encoding | Dense:
        from loadstone_gguf.schemes import choose_encoding

        return choose_encoding(scheme, param, options)

    return [
        Quantizer(name, functools.partial(choose, name), aliases=[name.upper()], embeddings=True)
        for name in ("q8_0", "q4_k_m", "q5_k_m", "q6_k")
    ]


@hookimpl
def export_model() -> OutputFormat:
    def describe(export: Export) -> OutputFile:
        from loadstone_gguf.writing.file import describe_file

        return describe_file(export)

    return OutputFormat("gguf", suffixes=[".gguf"], describe=describe)
