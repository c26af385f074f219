"""Checks of a device's kernels and arithmetic on small generated matrices, once in a process.

They run while a load is planned, so a weight whose kernel fails is never packed for it, the
report is true, and a forward pass has nothing to look up.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import numpy as np
import torch

from loadstone.base.errors import ResourceError, warn
from loadstone.base.forks import Lock
from loadstone.base.tensor_bytes import as_bytes
from loadstone.base.units import dtype_name
from loadstone.devices.backend import Backend
from loadstone.lowbit.encoding import Encoding, Fields, Packing
from loadstone.lowbit.grouped import GroupedEncoding
from loadstone.lowbit.grouped_packing import GroupedPacking
from loadstone.lowbit.packed import Packed, stored_specs
from loadstone.lowbit.scales import BYTE_FLOATS
from loadstone.lowbit.symmetric import SymmetricInt

_ROWS, _COLUMNS = 128, 512
# Kernels often take one path for a single row, and another for a batch that fills no whole tile.
_BATCHES = (1, 19)
# The tokens of each matrix of a stack: fewer than one each, and many. One more belongs to none.
_DIVISIONS = ((1, 0, 1), (19, 0, 5))
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The largest error, as a share of the outputs' root mean square. Rounding to bfloat16 costs up to
# 0.02, and dropping one of the columns costs over 0.1.
_TOLERANCE = 0.05

_Pack = Callable[[Encoding, int, int], Packing | None]
#: What a kernel was given, what it returned, and what it should have.
_Products = Iterator[tuple[torch.dtype, torch.Tensor | None, torch.Tensor]]

_kernel_error_cache: dict[Hashable, str | None] = {}
_encodes_alike_cache: dict[Hashable, bool] = {}
_lock = Lock()


def with_checked_kernels(backend: Backend) -> Backend:
    """The same backend, but leaving a weight canonical, with a warning, if its kernel is wrong."""
    warned = set()

    def pack(stacked: bool, encoding: Encoding, rows: int, columns: int) -> Packing | None:
        choose = backend.pack_stack if stacked and backend.pack_stack else backend.pack
        packing = choose(encoding, rows, columns)
        if packing is None or packing.kernel is None:
            return packing
        # A kernel may have to be compiled, so only a model with a stack pays for that of stacks.
        grouped = stacked and packing.has_grouped_linear
        key = backend.name, backend.device, _kernel_key(packing), grouped
        with _lock:
            if key not in _kernel_error_cache:
                _kernel_error_cache[key] = _find_kernel_error(backend, choose, packing, grouped)
        if (error := _kernel_error_cache[key]) is None:
            return packing
        if key not in warned:
            warned.add(key)
            warn(
                f"The kernel {packing.kernel} failed its check on {backend.device}: "
                f"{error}. {encoding.name} layers will dequantize their weights instead, "
                "which is correct but slower."
            )
        return None

    return dataclasses.replace(backend, pack=partial(pack, False), pack_stack=partial(pack, True))


def _kernel_key(packing: Packing) -> Hashable:
    return type(packing), packing.kernel, _encoding_key(packing.encoding)


def _encoding_key(encoding: Encoding) -> Hashable:
    # A plugin's encoding may hold what cannot be hashed.
    return type(encoding), repr(_probe_encoding(encoding))


def _probe_encoding(encoding: Encoding) -> Encoding:
    """Every act-order weight scatters its groups differently, and one way stands for all."""
    if not isinstance(encoding, GroupedEncoding) or encoding.group_index is None:
        return encoding
    index = np.arange(_COLUMNS, dtype=np.int32) * 37 % _COLUMNS // (encoding.group_size or _COLUMNS)
    return dataclasses.replace(encoding, group_index=index.tobytes(), offset=0)


def _probe_columns(encoding: Encoding) -> int:
    return -(-_COLUMNS // encoding.column_unit) * encoding.column_unit


def _random_matrix(rows: int, columns: int) -> torch.Tensor:
    """Values that bfloat16 holds exactly, and that leave torch's own generator alone."""
    generator = torch.Generator().manual_seed(rows)
    values = torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu")
    return values.bfloat16().float()


def _random_fields(encoding: Encoding, rows: int, columns: int) -> Fields:
    if isinstance(encoding, GroupedEncoding):
        return _random_grouped_fields(encoding.canonical(rows, columns))
    if not isinstance(encoding, SymmetricInt):
        return encoding.encode(_random_matrix(rows, columns) / 16)
    # Other tools' folders hold codes and scales that our rounding never gives, such as -128.
    limit, generator = 1 << (encoding.bits - 1), torch.Generator().manual_seed(0)
    codes = torch.empty(rows, columns, dtype=torch.int8, device="cpu")
    noise = _random_matrix(rows, encoding.groups(columns))
    return {
        "codes": codes.random_(-limit, limit, generator=generator),
        "scales": ((noise.sign() + noise / 4) / (9 * limit)).to(encoding.scale_dtype),
    }


def _random_grouped_fields(packing: Packing) -> Fields:
    """Any codes, with scales of like sizes, so that no one group decides an output."""
    assert isinstance(packing, GroupedPacking) and isinstance(packing.encoding, GroupedEncoding)
    encoding, generator, fields = packing.encoding, torch.Generator().manual_seed(0), {}
    kinds = {"scales": encoding.scales, "minimums": encoding.minimums}
    for each in packing.fields:
        shape, kind = (packing.rows, each.count), kinds.get(each.name)
        noise = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        if each.name == "codes" and isinstance(encoding.codebook, torch.dtype):
            values = ((noise - 0.5) * 8).to(encoding.codebook).view(torch.uint8)
        elif each.name in ("codes", "zero_points"):
            values = noise * (1 << encoding.bits)
        elif kind is not None and kind.dtype in BYTE_FLOATS:
            values = ((noise + 0.5) / 4).to(kind.dtype).view(torch.uint8)
        elif each.dtype.is_floating_point:
            values = (noise + 0.5) / (1 << encoding.bits)
        else:
            values = noise * 15 - 7 * each.dtype.is_signed
        fields[each.name] = values.to(each.dtype)
    return fields


def _small_packing(pack: _Pack, packing: Packing) -> Packing:
    """A packing of the same kind for a small matrix, if the backend has one."""
    probe = _probe_encoding(packing.encoding)
    for encoding, columns in ((probe, _probe_columns(probe)), (packing.encoding, packing.columns)):
        small = pack(encoding, _ROWS, columns)
        if small is not None and _kernel_key(small) == _kernel_key(packing):
            return small
    return packing


def _find_kernel_error(
    backend: Backend, pack: _Pack, packing: Packing, grouped: bool
) -> str | None:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            small = _small_packing(pack, packing)
            if (fault := _compare_with_reference(backend, small)) or not grouped:
                return fault
            return _first_error(_grouped_products(backend, small))
    except torch.OutOfMemoryError as error:
        raise ResourceError(f"{backend.device} has no memory left: {error}") from error
    except Exception as error:
        summary = str(error).strip().partition("\n")[0].rstrip(".")
        return f"{type(error).__name__}: {summary}"


def _empty(backend: Backend, packing: Packing, stack: tuple[int, ...] = ()) -> Packed:
    if backend.allocate is None:
        return Packed.empty(packing, backend.device, stack)
    specs = stored_specs(packing, stack).items()
    return Packed(packing, {key: backend.allocate(*spec) for key, spec in specs}, stack)


def _input_dtypes(backend: Backend, packing: Packing) -> list[torch.dtype]:
    supported = [dtype for dtype in _DTYPES if backend.dtypes is None or dtype in backend.dtypes]
    return [packing.compute_dtype] if packing.compute_dtype else supported


def _compare_with_reference(backend: Backend, packing: Packing) -> str | None:
    encoding, stored = packing.encoding, _empty(backend, packing).stored
    fields = _random_fields(encoding, packing.rows, packing.columns)
    packing.write(stored, 0, {key: field.to(backend.device) for key, field in fields.items()})
    weight = encoding.decode(fields)
    read = packing.read(stored, 0, packing.rows)
    if not torch.equal(encoding.decode({key: part.cpu() for key, part in read.items()}), weight):
        return "a packed weight reads back changed"
    return _first_error(_products(backend, packing, stored, weight))


def _products(
    backend: Backend, packing: Packing, stored: Fields, weight: torch.Tensor
) -> _Products:
    kernels = [(packing.linear, weight.T), (packing.transposed_linear, weight)]
    if packing.inference_dtype:
        kernels.append((packing.inference_linear, weight.T))
    cases = itertools.product(_input_dtypes(backend, packing), _BATCHES, kernels)
    for dtype, batch, (kernel, matrix) in cases:
        inputs = _random_matrix(batch, len(matrix))
        yield dtype, kernel(stored, inputs.to(backend.device, dtype, copy=True)), inputs @ matrix


def _grouped_products(backend: Backend, packing: Packing) -> _Products:
    count, rows, device = len(_DIVISIONS[0]), packing.rows, backend.device
    packed = _empty(backend, packing, (count,))
    fields = _random_fields(packing.encoding, count * rows, packing.columns)
    for index in range(count):
        own = {key: part[index * rows :][:rows].to(device) for key, part in fields.items()}
        packing.write(packed.matrix((index,)).stored, 0, own)
    weights = packing.encoding.decode(fields).unflatten(0, (count, rows))
    ways = [(True, False), (False, False), *[(True, True)] * bool(packing.inference_dtype)]
    for counts, (transposed, may_round) in itertools.product(_DIVISIONS, ways):
        matrices = weights.mT if transposed else weights
        inputs = _random_matrix(sum(counts) + 1, matrices.shape[1])
        products = map(torch.mm, inputs[:-1].split(counts), matrices)
        expected = Packing.pad(torch.cat(list(products)), len(inputs), matrices.shape[2])
        ends = torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=device)
        for dtype in _input_dtypes(backend, packing):
            given = inputs.to(device, dtype, copy=True)
            outputs = packing.grouped_linear(packed.stored, given, ends, transposed, may_round)
            yield dtype, outputs, expected


def _first_error(products: _Products) -> str | None:
    for dtype, outputs, expected in products:
        if outputs is None:
            continue
        if outputs.shape != expected.shape:
            return f"it gave the shape {list(outputs.shape)}, not {list(expected.shape)}"
        error = (outputs.cpu().float() - expected).abs().max() / expected.square().mean().sqrt()
        if not error <= _TOLERANCE:
            return f"in {dtype_name(dtype)} it is off by {error:.0%} of a typical output"
    return None


def encodes_alike(encoding: Encoding, device: torch.device) -> bool:
    """Whether a device quantizes to the CPU's bits. Not all divide exactly, or keep subnormals."""
    key = device, _encoding_key(encoding)
    with _lock:
        if key not in _encodes_alike_cache:
            _encodes_alike_cache[key] = _compare_encoding(encoding, device)
    return _encodes_alike_cache[key]


def _compare_encoding(encoding: Encoding, device: torch.device) -> bool:
    # With eight bits of precision, hundreds of these fall exactly halfway between two codes, where
    # a quotient that is off in its last bit rounds the other way.
    values = _random_matrix(4 * _ROWS, _probe_columns(encoding))
    values[0], values[1, ::2], values[1, 1::2] = 0.0, 0.0, -0.0
    values[2:4] *= 2.0**-124
    values[4:_ROWS] *= 1.1  # These need all of float32.
    try:
        expected = encoding.encode(values)
        return _bits(encoding.encode(values.to(device, copy=True))) == _bits(expected)
    except (RuntimeError, TypeError, ValueError):  # Such as an operator that the device lacks.
        return False


def _bits(fields: Fields) -> dict[str, bytes]:
    return {key: as_bytes(t.cpu().contiguous()).numpy().tobytes() for key, t in fields.items()}
