"""A model's tokenizer as GGUF's keys."""

from __future__ import annotations

from gguf import GGUFWriter

from loadstone import Export


def add_vocabulary(writer: GGUFWriter, export: Export, rows: int) -> None:
    """`rows` is the size of the embedding."""
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(rows)
