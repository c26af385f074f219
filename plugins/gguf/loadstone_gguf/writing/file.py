"""The parts of a GGUF file: its header, and each tensor with the padding that follows it."""

from __future__ import annotations

import io
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType
from gguf import GGMLQuantizationType as Type
from gguf.gguf_writer import WriterState

from loadstone import Export, OptionError, OutputFile, PackedRows, encoding_of
from loadstone_gguf.writing.block_choice import BlockWriter
from loadstone_gguf.writing.layout import check_shapes, find_family, must_be_float32, stored_tensors
from loadstone_gguf.writing.limits import check_config
from loadstone_gguf.writing.settings import WRITTEN_FIELDS, add_settings
from loadstone_gguf.writing.vocabulary import add_vocabulary

_DENSE_TYPES = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
_ENGINES = {
    "llama.cpp": None,
    "Ollama": None,
    "vLLM": "it reads GGUF only through an experimental plugin, so convert to a folder",
    "SGLang": "only folders are checked against it, so convert to one",
}


def describe_file(export: Export) -> OutputFile:
    model: Any = export.model
    family = find_family(model)
    check_config(model.config, WRITTEN_FIELDS)
    if export.quantization is not None and export.quantization.max_bytes is not None:
        raise OptionError(
            "max_bytes chooses widths and groups that GGUF would have to widen, so the file would "
            "be larger. Use quantize='q4_k_m', or Quantization(schemes=...)."
        )
    writer = GGUFWriter(None, family.architecture)
    writer.add_type("model")
    # A file's name may hold bytes that are not UTF-8.
    writer.add_name(export.name.encode(errors="replace").decode())
    tensors = stored_tensors(export.tensors, family, model.config)
    check_shapes(export.tensors, model)
    tensors |= add_settings(writer, model)

    parts: list[bytes | torch.Tensor | PackedRows] = []
    low_bit, counts = [], Counter[Type]()
    for name, tensor in tensors.items():
        part: torch.Tensor | PackedRows
        if must_be_float32(name, tensor) or (encoding := encoding_of(tensor)) is None:
            part = tensor.float() if must_be_float32(name, tensor) else tensor
            kind, size = _dense_type(name, part), part.numel() * part.dtype.itemsize
        else:
            low_bit.append(blocks := BlockWriter(name, tensor, encoding))
            part, kind = blocks.part, blocks.kind
            size = math.prod(tensor.shape[:-1]) * part.row_bytes
        # With any dtype but uint8, the library takes the shape as that of the values.
        writer.add_tensor_info(name, tuple(tensor.shape), np.dtype(np.float32), size, kind)
        parts += [part, bytes(-size % writer.data_alignment)]
        counts[kind] += tensor.numel()

    writer.add_quantization_version(GGML_QUANT_VERSION)
    kinds = {blocks.kind for blocks in low_bit} or counts
    writer.add_file_type(_file_type(export, max(kinds, key=counts.__getitem__)))
    add_vocabulary(writer, export, len(tensors["token_embd.weight"]))
    return OutputFile([_header(writer), *parts], engines=_ENGINES, finish=lambda: _notes(low_bit))


def _dense_type(name: str, tensor: torch.Tensor) -> Type:
    if tensor.dtype not in _DENSE_TYPES:
        raise OptionError(f"{name} is {tensor.dtype}, which llama.cpp cannot run. Pass dtype=.")
    return _DENSE_TYPES[tensor.dtype]


def _file_type(export: Export, commonest: Type) -> LlamaFileType:
    """The label that tools show. A scheme such as q4_k_m mixes several types."""
    scheme = export.quantization.scheme.upper() if export.quantization else ""
    labels = (scheme, commonest.name, f"{commonest.name}_M", f"{commonest.name}_MOE")
    known = LlamaFileType.__members__
    found = (known[f"MOSTLY_{label}"] for label in labels if f"MOSTLY_{label}" in known)
    return next(found, LlamaFileType.ALL_F32)


def _header(writer: GGUFWriter) -> bytes:
    """The library writes only to files that it opens itself, unless it takes them to be open."""
    buffer: Any = io.BytesIO()
    writer.fout, writer.state = [buffer], WriterState.EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_padding(buffer, buffer.tell())
    return bytes(buffer.getvalue())


def _notes(weights: Sequence[BlockWriter]) -> list[str]:
    for blocks in weights:
        blocks.check()
    if not (rounded := sum(blocks.rounded for blocks in weights)):
        return []
    return [f"{rounded:,} scales below 2**-17 moved by up to 2**-25, since GGUF's are float16."]
