"""How the scales, or the minimums, of a weight's groups are stored."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
#: Many operators and devices lack these dtypes, so their values travel as uint8.
BYTE_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)

Table = tuple[float, ...] | torch.dtype


@functools.lru_cache(maxsize=64)
def _values_of(table: Table, device: torch.device) -> torch.Tensor:
    if isinstance(table, tuple):
        return torch.tensor(table, dtype=torch.float32, device=device)
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(table).float().to(device)


def look_up(table: Table, codes: torch.Tensor) -> torch.Tensor:
    """The float32 value of each code in a codebook, or of each byte in a one-byte float dtype."""
    values = _values_of(table, codes.device)
    return values.index_select(0, codes.flatten().int()).view(codes.shape)


@dataclass(frozen=True)
class Scales:
    """One number for each group: a float, or a small code times an outer scale.

    Attributes:
        dtype: float32, bfloat16, float16, int8, uint8, or a one-byte float, whose field is uint8.
        outer: the float dtype of the outer scales, if there are any.
        divides: whether the outer scale divides, rather than multiplies.
        bits: for uint8, how many bits of each code are stored.
    """

    dtype: torch.dtype = torch.bfloat16
    _: KW_ONLY
    outer: torch.dtype | None = None
    divides: bool = False
    bits: int = 8

    def __post_init__(self) -> None:
        if self.dtype not in (*FLOATS, *BYTE_FLOATS, torch.int8, torch.uint8):
            raise ValueError(f"scales cannot be {self.dtype}")
        if self.outer not in (None, *FLOATS) or (self.divides and self.outer is None):
            raise ValueError(f"outer scales cannot be {self.outer}")
        if self.bits not in (range(1, 9) if self.dtype == torch.uint8 else [8]):
            raise ValueError(f"{self.dtype} scales cannot have {self.bits} bits")

    @property
    def field_dtype(self) -> torch.dtype:
        return torch.uint8 if self.dtype in BYTE_FLOATS else self.dtype

    def decode(self, inner: torch.Tensor, outer: torch.Tensor | None, span: int) -> torch.Tensor:
        """The float32 number of each group, given that `span` groups share an outer scale."""
        values = look_up(self.dtype, inner) if self.dtype in BYTE_FLOATS else inner.float()
        if outer is None:
            return values
        outer = outer.float().repeat_interleave(span, dim=1)[:, : values.shape[1]]
        # Rows of padding are zero bytes throughout, and must decode to zero.
        return values / outer.masked_fill(outer == 0, 1) if self.divides else values * outer
