"""The suite for a quantizer and its encodings."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

import loadstone
from loadstone.base.errors import LoadstoneError, PluginError
from loadstone.base.quantization import Quantization
from loadstone.base.request import LoadRequest
from loadstone.lowbit.encoding import Encoding, Fields
from loadstone.plugins.hookspecs import hookimpl
from loadstone.plugins.manager import PluginManager
from loadstone.plugins.param import Param
from loadstone.testing.comparisons import (
    HALF,
    logits,
    require,
    require_close,
    require_equal,
    with_weights_of,
)
from loadstone.testing.packings import check_packing, random_matrix
from loadstone.testing.suite import Options, Suite

#: Each encoding that the quantizer chose, with the rows and columns of a weight that has it.
Chosen = list[tuple[Encoding, int, int]]


class _Listener:
    def __init__(self) -> None:
        self.chosen: Chosen = []

    @hookimpl
    def shard_param(self, param: Param) -> None:
        if param.encoding is not None and param.input_dim is not None:
            columns = param.shape[param.input_dim]
            found = param.encoding, math.prod(param.shape[-2:]) // columns, columns
            self.chosen += [] if found in self.chosen else [found]


class QuantizerSuite(Suite):
    """Set `plugin`, `quantize` and `max_error`.

    Attributes:
        quantize: as `loadstone.load` takes it.
        max_error: the norm of the rounding error that normally distributed weights may suffer, as
            a share of theirs. It is about 0.09 for int4, and 0.006 for int8.
    """

    quantize: str | Quantization
    max_error: float

    @pytest.fixture
    def _options(self, options: Options, _manager: PluginManager) -> Options:
        return {"device": "cpu", **options, "quantize": self.quantize, "plugins": _manager}

    @pytest.fixture
    def _chosen(self, _folder: Path, _manager: PluginManager, _options: Options) -> Chosen:
        _manager.register(listener := _Listener())
        loadstone.plan(_folder, **_options)
        return listener.chosen

    def test_the_scheme_is_offered_whatever_is_asked_for(self, _manager: PluginManager) -> None:
        claim = _manager.quantize(LoadRequest("a model", quantize=self.quantize))
        assert claim is not None
        require(claim.plugin == str(self._info(_manager)), f"{claim.plugin} provides the scheme.")
        answers = self._answers(_manager, "quantize", request=LoadRequest("a model", quantize="?"))
        offered = claim.answer.name in [answer.name for answer in answers]
        require(offered, "Answer quantize whatever was asked for, so that errors can list it.")

    def test_values_survive_encoding(self, _chosen: Chosen) -> None:
        for encoding, rows, columns in _chosen:
            for dtype in (torch.float32, torch.bfloat16):
                weight = random_matrix(rows, columns).to(dtype)
                weight[1] = 0
                before = weight.clone()
                decoded = encoding.decode(encoding.encode(weight))
                require(torch.equal(weight, before), f"{encoding.name}: encode changed its input.")
                require(
                    decoded.dtype == torch.float32, f"decode gave {decoded.dtype}, not float32."
                )
                require(not decoded[1].any(), f"{encoding.name} changes a row of zeros.")
                require_close(decoded, weight, self.max_error, f"{encoding.name} from {dtype}")

    def test_nan_and_infinity_are_refused(self, _chosen: Chosen) -> None:
        for encoding, rows, columns in _chosen:
            for value in (math.nan, math.inf, -math.inf):
                weight = random_matrix(rows, columns)
                weight[-1, -1] = value
                with pytest.raises(ValueError):
                    encoding.encode(weight)

    def test_rows_are_encoded_independently(self, _chosen: Chosen) -> None:
        for encoding, rows, columns in _chosen:
            weight = random_matrix(rows, columns)
            expected = {key: field[3:8] for key, field in encoding.encode(weight).items()}
            encode = _encoder_of_parts(encoding, weight)
            what = f"{encoding.name} of some rows alone, as blocks and ranks encode them"
            require_equal(encode(weight[3:8]), expected, what)
            require_equal(encode(weight.T.contiguous().T[3:8]), expected, what)

    def test_columns_are_cut_without_changing_values(self, _chosen: Chosen) -> None:
        for encoding, rows, columns in _chosen:
            weight, unit = random_matrix(rows, columns), encoding.column_unit
            whole = encoding.decode(encoding.encode(weight))
            edges = sorted({0, columns, *(columns * n // 3 // unit * unit for n in (1, 2))})
            for start, stop in itertools.pairwise(edges):
                first, last = encoding.columns_to_read(start, stop, columns)
                fields = _encoder_of_parts(encoding, weight)(weight[:, first:last])
                kept = encoding.cut(fields, start - first, stop - first)
                part = encoding.starting_at(start).decode(kept)
                require(
                    torch.equal(part, whole[:, start:stop]),
                    f"{encoding.name}: a rank that holds columns {start} to {stop} gets other "
                    "values than one process. Check column_unit, columns_to_read and cut.",
                )

    def test_the_canonical_packing_holds_the_fields(self, _chosen: Chosen) -> None:
        for encoding, rows, columns in _chosen:
            packing = encoding.canonical(rows, columns)
            stored = check_packing(
                packing, lambda shape, dtype: torch.empty(shape, dtype=dtype), [torch.float32]
            )
            by_rows = all(len(tensor) == rows for tensor in stored.values())
            require(by_rows, "Each canonical tensor needs a row for each row, as FSDP cuts them.")
            require_equal(packing.imported(packing.exported(stored)), stored, "imported(exported)")
            weight = random_matrix(rows, columns)
            direct = {key: torch.empty_like(tensor) for key, tensor in stored.items()}
            encoding.encode_canonical(weight, direct)
            read = packing.read(direct, 0, rows)
            require_equal(read, encoding.encode(weight), "encode_canonical, against encode")
            copy = pickle.loads(pickle.dumps(encoding))
            alike = copy == encoding and hash(copy) == hash(encoding)
            require(alike, f"A copy of {encoding.name} differs from it. Use a frozen dataclass.")

    def test_every_rank_chooses_the_same_encodings(self, _folder: Path, _options: Options) -> None:
        plans = (loadstone.plan(_folder, **_options, world_size=n, rank=n - 1) for n in (1, 3))
        alone, among = ([entry.encoding for entry in plan.entries] for plan in plans)
        require(alone == among, "The encodings depend on the rank or the world size.")

    def test_the_model_computes_with_the_decoded_weights(
        self, model: Any, _folder: Path, _options: Options
    ) -> None:
        loaded = loadstone.load(_folder, **_options)
        dense = with_weights_of(loaded, model)
        for name, weight in dense.state_dict().items():
            require_close(weight, model.state_dict()[name], self.max_error, name)
        require_close(logits(loaded), logits(dense), HALF, "The logits")
        blank = loadstone.load(_folder, **_options, weights=False)
        blank.load_state_dict(loaded.state_dict())
        require(torch.equal(logits(blank), logits(loaded)), "load_state_dict changes the model.")

    def test_a_save_is_exact_or_refused(
        self, _folder: Path, _manager: PluginManager, _options: Options, tmp_path: Path
    ) -> None:
        loaded = loadstone.load(_folder, **_options)
        try:
            loadstone.save(loaded, tmp_path / "saved")
        except PluginError:
            raise
        except LoadstoneError:  # The folder format holds only some encodings.
            require(not (tmp_path / "saved/config.json").exists(), "A refused save left a model.")
        else:
            again = loadstone.load(tmp_path / "saved", device="cpu", plugins=_manager)
            require_equal(again.state_dict(), loaded.state_dict(), "The saved model")


def _encoder_of_parts(encoding: Encoding, weight: torch.Tensor) -> Callable[[torch.Tensor], Fields]:
    peak = weight.abs().amax() if encoding.needs_peak else None
    return lambda part: encoding.encode_with_peak(part, peak)
