"""Quantizing on an accelerator: large blocks, no wait for the device, and errors at the end."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import loadstone
from loadstone import Backend, CheckpointError, GroupedEncoding, SymmetricInt
from loadstone.devices import upload
from loadstone.execution import sinks
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.node import InMemory
from loadstone.lazy.region import Region
from loadstone.lowbit.packed import Packed
from tests.devices import streams
from tests.devices.test_upload import assert_same_state, on
from tests.models import edit_weights
from tests.triton_kernels.encodings import ENCODINGS

NAMES = ["int4", "int8", "asym_int3", "nf4", "mxfp4", "nvfp4", "fp8", "q4_1", "q5_k", "q6_k"]
UNSORTED = GroupedEncoding("toy", 2, 32, loadstone.Scales(), codebook=(0.5, -1.0, 1.0, 0.0))
WEIGHT = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def in_torch(monkeypatch):
    """The device here is the CPU, whose native code would quantize in another way."""
    monkeypatch.setenv("LOADSTONE_NATIVE", "0")


class NoBlockingCopies(TorchFunctionMode):
    """A blocking copy to a device waits for its stream. Meta tensors refuse copies from it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs := kwargs or {}))
        if torch.is_tensor(result) and result.is_meta and not kwargs.get("non_blocking"):
            assert func.__name__ not in ("tensor", "new_tensor", "as_tensor")
            assert all(each.is_meta for each in tree_leaves(args) if torch.is_tensor(each))
        return result


@pytest.mark.parametrize("encoding", [*map(ENCODINGS.get, NAMES), UNSORTED], ids=lambda e: e.name)
def test_the_host_does_not_wait_for_a_block(monkeypatch, encoding):
    monkeypatch.setattr(sinks, "encodes_alike", lambda *_: True)
    pinned = torch.empty(1 << 16, dtype=torch.uint8)
    monkeypatch.setattr(upload.UploadStream, "_allocate_pinned", lambda _: pinned)
    backend = Backend("toy", torch.device("meta"), runtime=streams.Runtime(monkeypatch))
    uploader = upload.UploadStream(backend, len(pinned))
    peak = InMemory(torch.ones(())) if encoding.needs_peak else None
    source = Encoded.of_dense(encoding, InMemory(torch.ones(8, 500, dtype=torch.bfloat16)), peak)
    packed = Packed.empty(encoding.canonical(8, 500), "meta")
    sink = sinks.PackedSink("weight", backend.upload, packed, None)
    # The first block copies the encoding's tables to the device.
    sink.move_through(uploader, source, Region.whole((4, 500)))
    with NoBlockingCopies():
        sink.move_through(uploader, source, Region.whole((8, 500)))
    assert uploader.peaks["weight"]


@pytest.mark.parametrize("scheme", ["int4", "int8", "asym_int4", "nf4", "fp8", "mxfp4", "nvfp4"])
def test_codes_are_the_cpus_and_a_value_that_is_not_finite_is_named(monkeypatch, llama, scheme):
    options = {"quantize": scheme, **on(streams.Runtime(monkeypatch))}
    expected = loadstone.load(llama, quantize=scheme, device="cpu")
    assert_same_state(loadstone.load(llama, **options), expected)
    # The weight takes several blocks, and those that follow must not hide the bad one.
    monkeypatch.setattr(upload, "_MAX_BUFFER_BYTES", 8192)
    # In NVFP4 the two projections share an outer scale, so both fail.
    named = WEIGHT.replace("up", "(gate|up)") if scheme == "nvfp4" else WEIGHT
    for value in (torch.nan, -torch.inf):
        edit_weights(llama, lambda tensors, value=value: tensors[WEIGHT][3, 33].fill_(value))
        with pytest.raises(CheckpointError, match=f"{named}.*NaN or infinity"):
            loadstone.load(llama, **options)
    with pytest.raises(ValueError, match="NaN or infinity"):
        SymmetricInt(4).encode(torch.full((1, 8), torch.nan))


@pytest.mark.parametrize(
    ("free", "alike", "buffers"),
    [
        (1 << 30, True, 4),
        (1 << 20, True, 2),
        (1 << 18, True, 1),
        (None, True, 1),
        (1 << 30, False, 1),
    ],
)
def test_blocks_grow_if_the_device_quantizes_and_has_room(monkeypatch, llama, free, alike, buffers):
    monkeypatch.setattr(upload, "_MAX_BUFFER_BYTES", 4096)
    monkeypatch.setattr(sinks, "encodes_alike", lambda *_: alike)
    sizes, encode = [], SymmetricInt.encode
    monkeypatch.setattr(
        SymmetricInt, "encode", lambda self, rows: sizes.append(rows.nbytes) or encode(self, rows)
    )
    options = on(streams.Runtime(monkeypatch), free_memory=lambda: free)
    loadstone.load(llama, quantize="int4", **options)
    assert max(sizes) == buffers * 4096
