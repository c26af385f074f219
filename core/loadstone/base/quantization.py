"""The options of ``quantize=``."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from loadstone.base.checks import expect, expect_count, parse_globs
from loadstone.base.errors import OptionError


def is_data(value: object) -> bool:
    """Whether it is a path, or can be iterated, as a torch ``Dataset`` can by its indices."""
    return isinstance(value, Iterable | os.PathLike) or hasattr(value, "__getitem__")


def _parse_schemes(value: Any) -> tuple[tuple[str, str], ...]:
    pairs = value.items() if isinstance(value, Mapping) else value
    valid = isinstance(pairs, Iterable) and all(
        isinstance(pair, list | tuple) and [type(each) for each in pair] == [str, str]
        for pair in pairs
    )
    expect("schemes", value, valid, "a dict from globs to the names of schemes")
    return tuple((glob, scheme) for glob, scheme in pairs)


@dataclass(frozen=True)
class Quantization:
    """How to quantize, for when the name of a scheme is not enough.

    Attributes:
        scheme: such as ``"int4"``, ``"int8"``, ``"nf4"`` or ``"fp8"``.
        group_size: the inputs that share one scale. None takes the scheme's own, which the plan
            shows: for int4, 32 unless the backend chooses another, and for int8 the whole row.
        skip: globs of modules to leave dense, such as ``"down_proj"`` or ``"layers.0"``.
        towers: whether a multimodal model's vision and audio towers and their projectors are
            quantized too. They are small, and other readers often cannot open them low-bit.
        schemes: other schemes for globs of modules. The first glob to match counts.
        embeddings: whether the token embedding and the head are quantized too. By default they are
            only with `max_bytes`, or in a scheme that includes them, such as ``"q4_k_m"``.
        calibration: ``"self"``, for text that the model samples; or texts, chats, token ids,
            batches, or the path of a ``.txt`` or ``.jsonl`` file. None rounds to nearest.
        effort: ``"full"`` for GPTQ with a search for scales, or ``"quick"`` for the search alone.
        calibration_tokens: how many tokens to use; by default 8,192, or 2,048 for the quick effort.
        max_bytes: the size that the model may have. Each module's width is then chosen by its
            measured sensitivity, and `calibration` is ``"self"`` unless it is given.
        seed: for the text that is sampled or drawn from the data.
    """

    scheme: str = "int4"
    _: KW_ONLY
    group_size: int | None = None
    skip: Sequence[str] = ()
    towers: bool = False
    schemes: Mapping[str, str] | Sequence[tuple[str, str]] = ()
    embeddings: bool | None = None
    calibration: object = field(default=None, repr=False, hash=False)
    effort: Literal["full", "quick"] = "full"
    calibration_tokens: int | None = None
    max_bytes: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        expect("scheme", self.scheme, isinstance(self.scheme, str), "a name such as 'int4'")
        if self.group_size is not None:
            expect_count("group_size", self.group_size, 1)
        expect("towers", self.towers, isinstance(self.towers, bool), "True or False")
        object.__setattr__(self, "skip", parse_globs("skip", self.skip))
        object.__setattr__(self, "schemes", _parse_schemes(self.schemes))
        valid = isinstance(self.embeddings, bool | None)
        expect("embeddings", self.embeddings, valid, "True, False or None")
        expect("effort", self.effort, self.effort in ("full", "quick"), "'full' or 'quick'")
        expect_count("seed", self.seed, 0)
        for option, minimum in (("calibration_tokens", 32), ("max_bytes", 1)):
            if getattr(self, option) is not None:
                expect_count(option, getattr(self, option), minimum)
        if self.max_bytes is not None and self.calibration is None:
            object.__setattr__(self, "calibration", "self")
        if self.calibration is None and (self.effort != "full" or self.calibration_tokens):
            raise OptionError("effort and calibration_tokens need calibration, such as 'self'.")
        valid = self.calibration is None or is_data(self.calibration)
        expect("calibration", self.calibration, valid, "'self', a path, texts, ids or batches")

    @property
    def samples_itself(self) -> bool:
        return isinstance(self.calibration, str) and self.calibration == "self"

    @property
    def tokens(self) -> int:
        """How many tokens a calibration uses."""
        return self.calibration_tokens or (8192 if self.effort == "full" else 2048)

    @property
    def quantizes_embeddings(self) -> bool:
        return self.max_bytes is not None if self.embeddings is None else self.embeddings
