"""The accelerators' upload path, against transformers and the CPU's own path."""

import threading

import pytest
import torch
from torch import nn

import loadstone
from loadstone import Backend, CheckpointError, LocalFile, SymmetricInt
from loadstone.devices import probes, upload
from loadstone.execution import executor
from loadstone.lowbit.packed import Packed
from tests.devices import streams
from tests.devices.machines import offering
from tests.models import assert_identical, edit_weights, reference, saved
from tests.rounding import dequantized

CPU = torch.device("cpu")


@pytest.fixture
def runtime(monkeypatch):
    # Buffers so small that a tiny model goes round each ring many times, and a row overflows one.
    monkeypatch.setattr(upload, "_MAX_BUFFER_BYTES", 1024)
    return streams.Runtime(monkeypatch)


def on(runtime, *plugins, **fields):
    backend = Backend("toy", CPU, priority=99, runtime=runtime, **fields)
    return {"plugins": [offering(backend), *plugins], "device": "toy", "mmap": False}


def assert_same_state(model, expected):
    ours, theirs = model.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        bits = (torch.atleast_1d(each).view(torch.uint8) for each in (tensor, theirs[name]))
        assert torch.equal(*bits), name


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_copies_that_land_late_and_out_of_order_give_the_checkpoint(tmp_path, runtime, family):
    model = loadstone.load(saved(tmp_path, family), **on(runtime))
    assert runtime.is_idle
    assert_identical(model, reference(tmp_path))
    assert runtime.landed != sorted(runtime.landed)
    assert runtime.deepest == 2
    assert len(runtime.buffers) <= 2 * len(runtime.streams) < runtime.issued / 10


def test_those_copies_would_expose_a_buffer_that_is_reused_too_soon(llama, runtime, monkeypatch):
    monkeypatch.setattr(streams.Event, "synchronize", lambda event: None)
    model = loadstone.load(llama, **on(runtime))
    with pytest.raises(AssertionError):
        assert_identical(model, reference(llama))


def test_files_are_read_straight_into_rings_that_fit_the_staging_budget(llama, monkeypatch):
    runtime, read_into, outside = streams.Runtime(monkeypatch), LocalFile.read_into, []

    def watched(self, ranges):
        if threading.current_thread().name.startswith("loadstone"):
            start = torch.frombuffer(ranges[0][1], dtype=torch.uint8).data_ptr()
            outside.append(start not in runtime.buffers)
        read_into(self, ranges)

    monkeypatch.setattr(LocalFile, "read_into", watched)
    loadstone.load(llama, quantize="int4", dtype="bf16", staging_bytes=3 << 20, **on(runtime))
    assert outside and not any(outside)
    assert sum(buffer.nbytes for buffer in runtime.buffers.values()) <= 3 << 19


def test_reads_run_in_parallel_even_if_torch_has_one_thread(llama, runtime, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    together, read_into = threading.Barrier(executor._UPLOAD_THREADS), LocalFile.read_into
    met = set()

    def meeting(self, ranges):
        thread = threading.current_thread()
        if thread.name.startswith("loadstone") and thread not in met:
            met.add(thread)
            together.wait(30)
        read_into(self, ranges)

    monkeypatch.setattr(LocalFile, "read_into", meeting)
    assert_identical(loadstone.load(llama, **on(runtime)), reference(llama))
    assert len(runtime.streams) == executor._UPLOAD_THREADS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_casts(llama, runtime, dtype):
    model = loadstone.load(llama, dtype=dtype, **on(runtime))
    assert_identical(model, reference(llama, dtype=dtype))


@pytest.mark.parametrize(("family", "scheme"), [("gpt2", "int8"), ("mixtral", "int4")])
def test_quantizing_on_the_device_gives_the_cpus_bits(tmp_path, runtime, family, scheme):
    model = loadstone.load(saved(tmp_path / "a", family), quantize=scheme, **on(runtime))
    assert_same_state(model, loadstone.load(tmp_path / "a", quantize=scheme, device="cpu"))
    loadstone.save(model, tmp_path / "b")
    assert_same_state(loadstone.load(tmp_path / "b", **on(runtime)), model)


def test_a_device_that_rounds_otherwise_leaves_quantizing_to_the_cpu(llama, runtime, monkeypatch):
    monkeypatch.setattr("loadstone.execution.sinks.encodes_alike", lambda *_: False)
    model = loadstone.load(llama, quantize="int4", **on(runtime))
    expected = dequantized(reference(llama), loadstone.report(model))
    assert torch.equal(*(each.model.layers[1].mlp.up_proj.weight for each in (model, expected)))


def _by_reciprocal(values, divisor):
    return values.mul_(1 / divisor)


def _flushing(values, divisor):
    return values.copy_(values / divisor * (divisor.abs() >= torch.finfo().tiny))


@pytest.mark.parametrize("encoding", [SymmetricInt(4, 32), SymmetricInt(8)])
@pytest.mark.parametrize("divide", [None, _by_reciprocal, _flushing])
def test_the_probe_finds_arithmetic_that_is_not_the_cpus(monkeypatch, encoding, divide):
    class Device(torch.overrides.TorchFunctionMode):
        arrived = False

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.arrived |= func.__name__ == "to" and args[1] == CPU
            odd = divide and self.arrived and func.__name__ == "div_"
            return (divide if odd else func)(*args, **(kwargs or {}))

    monkeypatch.setattr(probes, "_encodes_alike_cache", {})
    monkeypatch.setenv("LOADSTONE_NATIVE", "0")  # This device is the CPU, dividing in torch.
    with Device():
        assert probes.encodes_alike(encoding, CPU) == (divide is None)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_scale_of_zero_has_one_sign(bits):
    zeros = torch.tensor([[0.0, 0.0], [0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0]])
    assert not SymmetricInt(bits).encode(zeros)["scales"].view(torch.int16).any()


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [({"dtype": "fp16"}, 1e6, "overflows float16"), ({"quantize": "int4"}, torch.nan, "NaN")],
)
def test_an_error_names_the_tensor_and_leaves_no_copy_in_flight(
    llama, runtime, options, value, message
):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_weights(llama, lambda tensors: tensors[name][70, 33].fill_(value))
    with pytest.raises(CheckpointError, match=f"{name}.*{message}"):
        loadstone.load(llama, **options, **on(runtime))
    assert runtime.issued and runtime.is_idle


def test_no_room_to_convert_is_a_resource_error(llama, runtime, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(upload.UploadStream, "read", full)
    with pytest.raises(loadstone.ResourceError, match="Lower staging_bytes"):
        loadstone.load(llama, dtype="bf16", **on(runtime))


def test_off_the_cpu_a_backward_pass_takes_few_products_in_the_inputs_dtype():
    packed = Packed.empty(SymmetricInt(4, 32).canonical(8192, 4096), "meta")
    inputs = torch.empty(3, 8192, dtype=torch.bfloat16, device="meta")
    with torch.profiler.profile(record_shapes=True) as profile:
        result = packed.transposed_linear(inputs)
    assert (result.shape, result.dtype) == ((3, 4096), torch.bfloat16)
    products = [event.input_dtypes for event in profile.events() if event.name == "aten::matmul"]
    assert products == [["c10::BFloat16"] * 2] * 2


def test_scalars_integers_empty_and_strided_tensors(tmp_path, runtime):
    def build():
        module = nn.Sequential(nn.Conv2d(3, 8, 5), nn.BatchNorm2d(8))
        module.register_buffer("mask", torch.rand(5, 3) > 0.5)
        module.register_buffer("nothing", torch.empty(0, 3))
        module[1].num_batches_tracked.random_(9)
        return module

    source, target = build(), build().to(memory_format=torch.channels_last)
    torch.save(source.state_dict(), tmp_path / "model.pt")
    loadstone.load_into(target, tmp_path / "model.pt", **on(runtime))
    assert_identical(target, source)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_plain_device_is_written_whole_and_by_the_calling_thread(llama, quantize):
    writes = []

    class OnDevice(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            assert threading.current_thread() is threading.main_thread()
            if func.__name__ == "copy_":
                writes.append(args[0].nbytes)
            return super().__torch_function__(func, types, args, kwargs)

    def allocate(shape, dtype):
        return torch.empty(shape, dtype=dtype).as_subclass(OnDevice)

    options = on(None, whole_tensors=True, allocate=allocate)
    model = loadstone.load(llama, quantize=quantize, **options)
    assert sorted(writes) == sorted(each.nbytes for each in model.parameters())
    for parameter in model.parameters():
        parameter.__class__ = nn.Parameter
    assert_same_state(model, loadstone.load(llama, quantize=quantize, device="cpu"))
