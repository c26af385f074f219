"""Packings for Ascend's weight-only matrix product, in the layouts that its manual recommends."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from loadstone import Encoding, Packing, SymmetricInt
from loadstone_npu import nibbles

Fields = Mapping[str, torch.Tensor]
Specs = dict[str, tuple[tuple[int, ...], torch.dtype]]

_MAX_DIM = 65535
_GROUP_UNIT = 32
# int4 travels in int32 words. Two words to a row keep clear of the one shape, a single transposed
# word, that the operator mistakes for an untransposed one.
_ALIGNMENT = 16


def pack(encoding: Encoding, rows: int, columns: int) -> Packing | None:
    if not isinstance(encoding, SymmetricInt) or _align(max(rows, columns)) > _MAX_DIM:
        return None
    if encoding.groups(columns) == 1:
        return PerChannel(encoding, rows, columns)
    return None if encoding.column_unit % _GROUP_UNIT else PerGroup(encoding, rows, columns)


def _align(count: int) -> int:
    return Packing.round_up(count, _ALIGNMENT)


def _pad_columns(matrix: torch.Tensor) -> torch.Tensor:
    return Packing.pad(matrix, matrix.shape[0], _align(matrix.shape[1]))


@dataclass(frozen=True)
class _WeightOnly(Packing):
    encoding: SymmetricInt

    kernel = "torch_npu.npu_weight_quant_batchmatmul"

    @property
    def compute_dtype(self) -> torch.dtype:
        """The operator wants inputs and scales in one 16-bit dtype."""
        return torch.float16 if self.encoding.scale_dtype == torch.float16 else torch.bfloat16

    def _scales_spec(self, *shape: int) -> tuple[tuple[int, ...], torch.dtype]:
        return (*shape[:-1], shape[-1] * self.encoding.scale_dtype.itemsize), torch.uint8

    def _codes_spec(self, outer: int, inner: int) -> tuple[tuple[int, ...], torch.dtype]:
        if self.encoding.bits == 4:
            return (outer, _align(inner) // 8), torch.int32
        return (outer, _align(inner)), torch.int8

    def _pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        """What ``npu_convert_weight_to_int4pack`` gives, without its round trip to the host."""
        codes = _pad_columns(codes).contiguous()
        return nibbles.pack(codes).view(torch.int32) if self.encoding.bits == 4 else codes

    def _unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        if self.encoding.bits == 8:
            return packed
        return nibbles.unpack(packed.contiguous().view(torch.int8))

    def _matmul(
        self, inputs: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, group_size: int
    ) -> torch.Tensor:
        torch_npu = importlib.import_module("torch_npu")
        # A load does not make its device the current one, whose stream an operator takes.
        with torch_npu.npu.device(inputs.device):
            outputs: torch.Tensor = torch_npu.npu_weight_quant_batchmatmul(
                inputs.to(self.compute_dtype).contiguous(),
                weight,
                scale.view(self.encoding.scale_dtype).to(self.compute_dtype),
                antiquant_group_size=group_size,
            )
        return outputs


@dataclass(frozen=True)
class PerChannel(_WeightOnly):
    """One scale for each row: the weight is stored as ``[N, K]``, and is passed transposed."""

    def specs(self) -> Specs:
        return {
            "packed": self._codes_spec(self.rows, self.columns),
            "scale": self._scales_spec(self.rows),
        }

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        rows = slice(start, start + len(fields["codes"]))
        stored["packed"][rows] = self._pack_codes(fields["codes"])
        stored["scale"].view(self.encoding.scale_dtype)[rows] = fields["scales"][:, 0]

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        return {
            "codes": self._unpack_codes(stored["packed"][start:stop])[:, : self.columns],
            "scales": stored["scale"].view(self.encoding.scale_dtype)[start:stop, None],
        }

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        return self._matmul(_pad_columns(inputs), stored["packed"].T, stored["scale"], 0)


@dataclass(frozen=True)
class PerGroup(_WeightOnly):
    """The weight is stored as ``[K, N]``, and its scales as ``[groups, N]``."""

    row_unit = _ALIGNMENT

    def specs(self) -> Specs:
        groups = self.encoding.groups(self.columns)
        return {
            "packed": self._codes_spec(self.columns, self.rows),
            "scale": self._scales_spec(groups, _align(self.rows)),
        }

    def _word_slice(self, start: int, stop: int) -> slice:
        codes = 8 if self.encoding.bits == 4 else 1
        return slice(start // codes, _align(stop) // codes)

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        stop = start + len(fields["codes"])
        stored["packed"][:, self._word_slice(start, stop)] = self._pack_codes(fields["codes"].T)
        scales = stored["scale"].view(self.encoding.scale_dtype)
        scales[:, start : _align(stop)] = _pad_columns(fields["scales"].T)

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        codes = self._unpack_codes(stored["packed"][:, self._word_slice(start, stop)])
        return {
            "codes": codes[:, : stop - start].T.contiguous(),
            "scales": stored["scale"].view(self.encoding.scale_dtype)[:, start:stop].T,
        }

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        group_size = self.encoding.column_unit
        outputs = self._matmul(inputs, stored["packed"], stored["scale"], group_size)
        return outputs if outputs.shape[1] == self.rows else outputs[:, : self.rows].contiguous()
