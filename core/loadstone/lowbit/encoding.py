"""The two halves of a low-bit weight: its values (an encoding) and its bytes (a packing).

Both see a weight as a matrix with one row for each output. They exchange *fields*: plain tensors,
such as codes and scales, with one row for each row of the weight and no bits packed.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F

Fields = Mapping[str, torch.Tensor]

# With this many elements at a time, the encoder's working copies stay in the CPU's cache.
_CACHED_ELEMENTS = 1 << 20


class Encoding(ABC):
    """A rule from floating values to fields and back, the same on every device.

    Make it a frozen dataclass: encodings are compared, and pickled with their model.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """What the plan shows, such as ``"int4/g32"``: the scheme, a slash, any detail."""

    @property
    @abstractmethod
    def column_unit(self) -> int:
        """Encoded rows may be cut at the multiples of this many columns."""

    def columns_to_read(self, start: int, stop: int, columns: int) -> tuple[int, int]:
        """The columns that the fields of columns `start` to `stop` depend on."""
        return start, stop

    @abstractmethod
    def encode(self, rows: torch.Tensor) -> Fields:
        """The fields of some rows, which it must not change.

        Raises:
            ValueError: the rows hold a value that cannot be encoded.
        """

    @property
    def needs_peak(self) -> bool:
        """Whether its fields depend on the largest magnitude in the whole weight."""
        return False

    def encode_with_peak(self, rows: torch.Tensor, peak: torch.Tensor | None) -> Fields:
        """What the core calls instead of `encode` if `needs_peak`. `peak` has one in each row."""
        return self.encode(rows)

    def encode_canonical(self, rows: torch.Tensor, stored: Fields) -> None:
        """Encode any number of rows into the same rows of the canonical packing's tensors.

        Override it only to do that in fewer passes. It raises as `encode` does.
        """
        packing = self.canonical(*rows.shape)
        step = max(1, _CACHED_ELEMENTS // max(1, packing.columns)) if rows.is_cpu else len(rows)
        step = max(1, step // packing.row_unit) * packing.row_unit
        for start in range(0, len(rows), step):
            packing.write(stored, start, self.encode(rows[start : start + step]))

    @abstractmethod
    def decode(self, fields: Fields) -> torch.Tensor:
        """The rows that the fields stand for, in float32."""

    @abstractmethod
    def cut(self, fields: Fields, start: int, stop: int) -> Fields:
        """The fields of columns `start` to `stop`."""

    def starting_at(self, column: int) -> Encoding:
        """The encoding of what `cut` leaves of a whole row, from `column` on.

        Override it if a cut can fall within a group. Given 0, it returns the whole row's encoding.
        """
        return self

    @abstractmethod
    def canonical(self, rows: int, columns: int) -> Packing:
        """The row-major packing that ``state_dict`` gives and files hold."""


@dataclass(frozen=True)
class Packing(ABC):
    """How the fields of one weight lie in memory, and the kernel that computes with them there.

    The tensors that it is `stored` in become frozen parameters named ``weight_<key>``. Give them
    integer dtypes, so that casting a model leaves them alone, but not int16, which no collective
    backend takes: DDP broadcasts every parameter.
    """

    encoding: Encoding
    rows: int
    columns: int

    @property
    def row_unit(self) -> int:
        """`write` and `read` always start at a multiple of this, and stop at one or at the end."""
        return 1

    @property
    def kernel(self) -> str | None:
        """The kernel's name for the plan; None if `linear` is not implemented."""
        return None

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """The dtype that the kernel takes its inputs in; None for the model's."""
        return None

    @property
    def inference_dtype(self) -> torch.dtype | None:
        """What `inference_linear` rounds its inputs to; None if it is only `linear`."""
        return None

    @property
    def portable(self) -> bool:
        """Whether copies and pickles keep this packing, rather than take their torch device's."""
        return False

    @property
    def is_canonical(self) -> bool:
        """Whether it stores exactly what the canonical packing does, so that none is converted."""
        return self == self.encoding.canonical(self.rows, self.columns)

    @abstractmethod
    def specs(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each stored tensor."""

    @abstractmethod
    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        """Store the rows from `start` on. Several threads write different rows at once.

        Under a backend that has a ``runtime``, the fields are on the stored tensors' device.
        """

    @abstractmethod
    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        """The fields of rows `start` to `stop`, exactly as they were written."""

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        """``inputs @ weight.T`` for 2-D inputs, in any dtype; None to have it dequantized.

        Raise if the kernel cannot run: the core tries it on a small matrix first, and warns.
        """
        return None

    def inference_linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        """A quicker `linear` that may round its inputs; None to use that. Training never calls it.

        The inputs have any number of leading dims, and the outputs have their dtype. Reshaping
        would be a large part of the time that decoding spends outside the kernel.
        """
        return None

    def transposed_linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        """``inputs @ weight`` for 2-D inputs, as a backward pass needs; None to dequantize."""
        return None

    def grouped_linear(
        self,
        stored: Fields,
        inputs: torch.Tensor,
        ends: torch.Tensor,
        transposed: bool,
        may_round: bool,
    ) -> torch.Tensor | None:
        """The products of a stack of matrices, such as experts; None to have them run one by one.

        Each stored tensor has one more dim, in front, for the matrices. The rows of the 2-D
        `inputs` are sorted by matrix, and the integers `ends` say where each matrix's rows end.
        Rows past the last end give zeros. The product is ``inputs @ weight.T`` if `transposed`,
        and otherwise ``inputs @ weight``. `may_round` allows what `inference_linear` does.
        """
        return None

    @property
    def has_grouped_linear(self) -> bool:
        """Whether its class overrides `grouped_linear`."""
        return type(self).grouped_linear is not Packing.grouped_linear

    def exported(self, stored: Fields) -> Fields:
        """A canonical packing's tensors as ``state_dict`` shows them."""
        return stored

    def imported(self, tensors: Fields) -> Fields:
        """The inverse of `exported`."""
        return tensors

    @staticmethod
    def round_up(count: int, unit: int) -> int:
        """The smallest multiple of `unit` that is at least `count`."""
        return -(-count // unit) * unit

    @staticmethod
    def pad(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        """`matrix` with zeros added up to this shape. It is not copied if it has the shape."""
        if matrix.shape == (rows, columns):
            return matrix
        return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))
