import signal
import threading

import pytest
import torch
from torch import nn

import loadstone
from loadstone import CheckpointError, LazyTensor, ModelChange, hookimpl


class Source:
    """One 4096 x 1024 weight, whose reads go through `on_read`."""

    def __init__(self, on_read, splits=True):
        self.values = torch.arange(4096.0)[:, None].expand(4096, 1024)
        self.on_read, self.splits, self.regions = on_read, splits, []

    def read(self, region):
        self.regions.append(region)
        self.on_read(len(self.regions))
        return self.values[region.slices]

    @hookimpl
    def resolve_checkpoint(self):
        shape, dtype = self.values.shape, self.values.dtype
        weight = LazyTensor.from_reader(self.read, shape, dtype, name="weight", splits=self.splits)
        return loadstone.Checkpoint({"weight": weight}, name="toy")

    def load(self):
        layer = nn.Linear(1024, 4096, bias=False, device="meta")
        return loadstone.load_into(layer, "toy", plugins=[self], staging_bytes=1 << 20)


def test_no_read_is_larger_than_the_staging_budget():
    source = Source(lambda count: None)
    assert torch.equal(source.load().weight, source.values)
    assert max(region.numel for region in source.regions) * 4 <= 1 << 20
    assert sum(region.numel for region in source.regions) == source.values.numel()


def test_a_read_that_cannot_be_split_is_made_once_and_shown_in_the_plan():
    source = Source(lambda count: None, splits=False)
    layer = source.load()
    assert torch.equal(layer.weight, source.values)
    assert len(source.regions) == 1
    assert loadstone.report(layer).unsplit_bytes == 16 << 20


def test_the_first_error_stops_the_rest():
    def fail(count):
        if count == 3:
            raise CheckpointError("the disk is gone")

    source = Source(fail)
    with pytest.raises(CheckpointError, match="the disk is gone"):
        source.load()
    assert len(source.regions) == 3


def test_ctrl_c_returns_while_a_read_is_still_stuck():
    released, finished = threading.Event(), threading.Event()

    def hang(count):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(60)
        finished.set()

    source = Source(hang)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            source.load()
        assert not finished.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, previous)
    for thread in threading.enumerate():
        if thread.name.startswith("loadstone"):
            thread.join(60)
    assert len(source.regions) == 1


@pytest.mark.parametrize("mmap", [True, False])
def test_a_file_replaced_after_planning_is_noticed(llama, mmap):
    def replace(model):
        path = llama / "model.safetensors"
        (llama / "new").write_bytes(path.read_bytes())
        (llama / "new").replace(path)

    class Meddler:
        @hookimpl
        def wrap_model(self):
            return ModelChange("replace", replace, stage="fsdp")

    with pytest.raises(CheckpointError, match="model.safetensors changed while"):
        loadstone.load(llama, mmap=mmap, plugins=[Meddler()])
