"""What the `export_model` hook answers, and what its answer is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from loadstone.base.quantization import Quantization
    from loadstone.files.file import File
    from loadstone.lazy.tensor import LazyTensor
    from loadstone.lowbit.encoding import Fields


@dataclass(frozen=True, kw_only=True)
class Export:
    """A whole model that is to be written as one file.

    Attributes:
        name: the file's name, without its folder and its suffix.
        model: gives the class, the config and the generation config. Do not read its weights.
        tensors: by the model's own names. Tied tensors appear once, under their first name.
        files: the files that a saved folder would have beside its weights.
        tokenizer: loads the tokenizer from those, or raises `CheckpointError`. It returns None if
            the source has no tokenizer files.
        quantization: what `convert` was asked to round the weights to. In `save` it is None.
    """

    name: str
    model: torch.nn.Module
    tensors: Mapping[str, LazyTensor]
    files: Mapping[str, File]
    tokenizer: Callable[[], Any]
    quantization: Quantization | None


@dataclass(frozen=True)
class PackedRows:
    """A low-bit weight in a file, as `row_bytes` bytes for each of its rows.

    Attributes:
        name: how errors name it.
        weight: a lazy tensor for which `encoding_of` gives an encoding.
        pack: from the canonical packing's tensors for some rows of one matrix, which it may
            overwrite, to uint8 ``[rows, row_bytes]``. Several threads call it at once. It raises
            ValueError at a value that the file cannot hold.
    """

    name: str
    weight: torch.Tensor
    row_bytes: int
    pack: Callable[[Fields], torch.Tensor]


@dataclass(frozen=True)
class OutputFile:
    """The contents of a file.

    Attributes:
        parts: they follow one another. A tensor stands for its values, in row-major order.
        engines: for each program that users may try, why it cannot open the file, or None.
        finish: is called once all parts are written, and returns notes for the report. If it
            raises, the file is discarded.
    """

    parts: Sequence[bytes | torch.Tensor | PackedRows]
    _: KW_ONLY
    engines: Mapping[str, str | None] = field(default_factory=dict)
    finish: Callable[[], Sequence[str]] = tuple


@dataclass(frozen=True)
class OutputFormat:
    """A kind of file that `convert` and `save` can write.

    Attributes:
        name: such as ``"gguf"``.
        suffixes: a target that ends in one of these selects it.
        describe: says what the file holds, or raises `OptionError` if it cannot hold the model. It
            reads no weights, and is called again whenever the plan changes.
        priority: of the formats with one suffix, the highest is used.
    """

    name: str
    _: KW_ONLY
    suffixes: Sequence[str]
    describe: Callable[[Export], OutputFile]
    priority: int = 0
