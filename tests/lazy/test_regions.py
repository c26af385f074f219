"""Any region of any chain of lazy views equals the same eager torch code."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone import File, LazyTensor, LoadstoneError, Region
from loadstone.lazy import reshape, stored
from loadstone.lazy.region import blocks
from loadstone.lazy.tensor import node_of


class Bytes(File):
    name = "bytes"

    def __init__(self, data, request_cost=0):
        self.data, self.request_cost, self.fetched = data, request_cost, 0

    @property
    def size(self):
        return len(self.data)

    def read_into(self, ranges):
        for offset, buffer in ranges:
            buffer[:] = self.data[offset : offset + len(buffer)]
            self.fetched += len(buffer)


def in_a_file(tensor, request_cost=0):
    """The tensor's storage in a file at an odd offset, and a lazy tensor with its strides."""
    whole = torch.tensor([], dtype=torch.uint8).set_(tensor.untyped_storage())
    file = Bytes(b"abc" + whole.numpy().tobytes(), request_cost)
    offset = 3 + tensor.storage_offset() * tensor.itemsize
    lazy = LazyTensor.from_file(
        file, offset, tensor.shape, tensor.dtype, name="w", strides=tensor.stride()
    )
    return lazy, file


def counting(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).view(shape)


def span(draw, size):
    start = draw(st.integers(0, max(0, size - 1)))
    return start, draw(st.integers(min(start + 1, size), size))


def factors(draw, count):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0])))
        count //= shape[-1]
    return [*shape, count]


def operation(draw, like):
    """A function that is valid for a tensor like this one."""
    if like.ndim == 0:
        return lambda t: t.unsqueeze(0)
    dim, other = (draw(st.integers(-like.ndim, like.ndim - 1)) for _ in range(2))
    size = like.shape[dim]
    start, stop = span(draw, size)
    step = draw(st.integers(1, 3))
    order = draw(st.permutations(range(like.ndim)))
    shape = factors(draw, like.numel())
    rows = torch.tensor(draw(st.permutations(range(size))))
    picks = torch.tensor(draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=5)))
    lead = (slice(None),) * (dim % like.ndim)
    scale = counting(like.shape[-1]) % 3
    choices = {
        "reshape": lambda t: t.reshape(shape),
        "regroup": lambda t: t.reshape(shape).transpose(0, -1).reshape(t.shape),
        "transpose": lambda t: t.transpose(dim, other),
        "permute": lambda t: t.permute(order),
        "slice": lambda t: t[(*lead, slice(start, stop, step))],
        "narrow": lambda t: t.narrow(dim, start, stop - start),
        "select": lambda t: t.select(dim, start - size),
        "chunk": lambda t: t.chunk(step, dim)[-1],
        "split": lambda t: t.split([start, size - start], dim)[1],
        "unbind": lambda t: t.unbind(dim)[start],
        "permute rows": lambda t: t.index_select(dim, rows),
        "index": lambda t: t[(*lead, picks)],
        "flip": lambda t: t.flip(dim),
        "flatten": lambda t: t.flatten(),
        "squeeze": lambda t: t.unsqueeze(dim).squeeze(),
        "cast": lambda t: t.to(torch.float64).contiguous().to(t.dtype),
        "bytes": lambda t: (
            (t.flatten() + torch.zeros(t.numel())).view(torch.uint8)[4 * start :].view(t.dtype)
        ),
        "twice": lambda t: (t + 1) % 5 * (t + 1).sign(),
        "scale": lambda t: t * scale - 1,
        "opaque": lambda t: t.cumsum(dim) % 1024,
        "sort": lambda t: t.sort(dim).values,
    }
    if like.numel() < 2000:
        choices |= {
            "cat": lambda t: torch.cat([t, t.narrow(dim, 0, start), -t], dim),
            "stack": lambda t: torch.stack([t, t + 1], dim),
            "repeat": lambda t: t.repeat_interleave(step, dim),
            "expand": lambda t: t.unsqueeze(0).expand(2, *t.shape),
            "pad": lambda t: F.pad(t, (step, start), value=7),
        }
    if like.ndim == 2:
        choices["low rank"] = lambda t: t + 0.5 * ((t[:, :1] % 4) @ (t[:1] % 4))
    return choices[draw(st.sampled_from(sorted(choices)))]


@pytest.mark.parametrize("frugal", [False, True])
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_region_of_any_chain_equals_eager_torch(frugal, data):
    draw = data.draw
    eager = counting(*draw(st.lists(st.integers(1, 8), min_size=1, max_size=3)))
    eager = eager.permute(draw(st.permutations(range(eager.ndim))))[draw(st.integers(0, 1)) :: 2]
    if not eager.numel():
        eager = counting(6, 4)
    lazy, _ = in_a_file(eager, draw(st.sampled_from([0, 8, 1 << 14])))
    with pytest.MonkeyPatch.context() as patch:
        if frugal:  # Small tensors then take the paths that large ones do.
            patch.setattr(reshape, "_FREE_ELEMENTS", 0)
            patch.setattr(stored, "_MAX_GAPPED_BYTES", 16)
        for _ in range(draw(st.integers(1, 6))):
            function = operation(draw, eager)
            eager, lazy = function(eager), function(lazy)
        assert isinstance(lazy, LazyTensor)
        assert (lazy.shape, lazy.dtype) == (eager.shape, eager.dtype)
        region = Region(tuple(span(draw, size) for size in eager.shape))
        assert torch.equal(lazy.read(region), eager[region.slices])
        assert torch.equal(lazy.read(), eager)
        if extent := node_of(lazy).extent(region):
            expected = eager[region.slices].contiguous().numpy().tobytes()
            assert extent[0].read(extent[1], len(expected)) == expected


@pytest.mark.parametrize(
    "view",
    [
        lambda w: w,
        lambda w: w.T,
        lambda w: (w + 1) * (w + 1).sign() - w,
        lambda w: w.view(8, 32, 2, 256).transpose(1, 2).reshape(512, 256),
        lambda w: w.view(2, 256, 256).transpose(0, 1).reshape(512, 256),
        lambda w: torch.stack(w.chunk(4)).flatten(0, 1),
        lambda w: torch.cat([w[256:], w[:256]], 1).float() * 2,
    ],
)
def test_reading_in_blocks_fetches_each_byte_once(view):
    eager = counting(512, 256)
    lazy, file = in_a_file(eager)
    lazy, eager = view(lazy), view(eager)
    assert file.fetched == 0
    for region in blocks(lazy.shape, 64 * 256):
        assert torch.equal(lazy.read(region), eager[region.slices])
    assert file.fetched == eager.nbytes == node_of(lazy).cost(Region.whole(lazy.shape)).needed
    assert node_of(lazy).unsplit_bytes() == 0


def test_an_operator_that_cannot_split_reads_only_its_own_inputs_and_only_when_asked():
    (first, first_file), (second, second_file) = (in_a_file(counting(4, 6)) for _ in range(2))
    joined = torch.cat([first.softmax(0), second])
    assert first_file.fetched == 0
    assert torch.equal(joined.read(Region(((0, 1), (0, 6)))), counting(4, 6).softmax(0)[:1])
    assert (first_file.fetched, second_file.fetched) == (96, 0)
    assert node_of(joined).unsplit_bytes() == 2 * 96


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        lambda w: w.__setitem__(0, 1),
        lambda w: w[0].zero_(),
        lambda w: w.data.copy_(torch.ones(2, 2)),
        lambda w: setattr(w, "data", torch.ones(2, 2)),
    ],
)
def test_writing_is_refused(write):
    with pytest.raises(LoadstoneError, match="in place"):
        write(in_a_file(counting(2, 2))[0])


def test_what_needs_values_reads_at_once_also_in_inference_mode():
    eager = counting(3, 4)
    lazy, _ = in_a_file(eager)
    with torch.inference_mode():
        assert lazy.reshape(-1)[5].item() == 5
        assert lazy.T.contiguous().tolist() == eager.T.tolist()
    assert torch.equal(torch.empty(3, 4).copy_(lazy), eager)
    assert torch.equal(lazy[eager > 8], eager[eager > 8])
    assert torch.equal(lazy.new_zeros(2), torch.zeros(2))


def test_a_read_never_shares_memory_with_a_plugins_tensor():
    own = counting(2, 2)
    lazy = LazyTensor.from_reader(lambda r: own[r.slices], own.shape, own.dtype, name="w")
    lazy.read().zero_()
    assert torch.equal(own, counting(2, 2))
    with pytest.raises(IndexError, match="outside"):
        lazy.read(Region(((0, 3), (0, 2))))
