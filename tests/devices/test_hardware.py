"""What must hold on a real accelerator: ``make test-gpu``. Offline, on generated models.

It takes the device that ``device="auto"`` would, and is skipped if that is the CPU.
``LOADSTONE_TEST_DEVICE`` names another, and may be ``cpu`` to try the tests themselves.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import loadstone
from loadstone import CheckpointError, Quantization, ResourceError
from loadstone.lowbit.packed import Packed
from tests.models import TOKENS, assert_identical, edit_weights, outputs, reference, saved
from tests.rounding import assert_close, dequantized, rounded

SCHEMES = ["int4", "int8"]


@pytest.fixture(scope="module")
def trains(backend):
    if backend.device.type == "cpu" and backend.name != "cpu":
        pytest.skip(f"{backend.name} is not a torch device, and does not train")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough to go round every ring many times, with widths that fill no whole tile."""
    sizes = {"hidden_size": 1096, "intermediate_size": 4100, "num_hidden_layers": 4, "head_dim": 64}
    return saved(tmp_path_factory.mktemp("large"), **sizes)


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.float().cpu()


def assert_same_state(model, expected):
    ours, theirs = model.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        bits = (
            torch.atleast_1d(t.cpu()).contiguous().view(torch.uint8) for t in (tensor, theirs[name])
        )
        assert torch.equal(*bits), name


@pytest.mark.parametrize("staging_bytes", [1 << 20, 128 << 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dense_weights_arrive_intact(device, backend, large, dtype, staging_bytes):
    if backend.dtypes is not None and dtype not in backend.dtypes:
        pytest.skip(f"{backend.name} has no {dtype}")
    model = loadstone.load(large, device=device, dtype=dtype, staging_bytes=staging_bytes)
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {backend.device}
    assert_same_state(model, reference(large, dtype=dtype))


def test_work_that_is_queued_already_does_not_overwrite_the_weights(device, backend, large):
    model = reference(large).to(backend.device)
    with torch.no_grad():
        for _ in range(20):
            for parameter in model.parameters():
                parameter.mul_(0.5)
    assert_identical(loadstone.load_into(model, large, device=device).cpu(), reference(large))


@pytest.mark.parametrize("scheme", [Quantization("int4", group_size=128), "int8", "nf4", "nvfp4"])
def test_quantized_values_are_the_cpus_bits(device, large, scheme):
    model = loadstone.load(large, device=device, quantize=scheme)
    assert_same_state(model, loadstone.load(large, device="cpu", quantize=scheme))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [(4, 32), (4, 64), (4, 128), (4, 256), (4, 48), (8, None)])
@pytest.mark.parametrize("shape", [(1, 1), (77, 301), (1024, 4096)])
def test_each_kernel_multiplies_by_the_rounded_weight(backend, shape, kind, dtype):
    generator, encoding = torch.Generator().manual_seed(0), loadstone.SymmetricInt(*kind)
    weight = torch.randn(shape, generator=generator)
    expected = rounded(weight, *kind)
    canonical = Packed.empty(encoding.canonical(*shape), "cpu")
    canonical.packing.write(canonical.stored, 0, encoding.encode(weight))
    packed = canonical.repacked(backend.packing(encoding, *shape), backend.device)
    assert torch.equal(packed.dequantize(torch.float32).cpu(), expected)
    for batch in (1, 16, 17, 300):
        values = torch.randn(batch * shape[1] + 1, generator=generator).to(dtype)
        inputs = values[1:].view(batch, -1).float()
        result = packed.linear(values.to(backend.device)[1:].view(batch, -1)).cpu()
        assert result.dtype == dtype
        bound = 2**-6 * (inputs.abs() @ expected.abs().T) + 1e-6
        assert ((result - inputs @ expected.T).abs() <= bound).all()
        assert_close(result.float(), inputs @ expected.T)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_low_bit_model_computes_saves_and_moves(tmp_path, device, backend, family, scheme):
    source = saved(tmp_path / "dense", family)
    model = loadstone.load(source, device=device, quantize=scheme)
    expected = outputs(dequantized(reference(source), loadstone.report(model)))
    assert_close(logits(model), expected)
    loadstone.save(model, tmp_path / "low-bit")
    assert_same_state(loadstone.load(tmp_path / "low-bit", device=device), model)
    assert_close(logits(model.to("cpu")), expected)
    assert_close(logits(model.to(backend.device)), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_gradients_pass_through_low_bit_layers(llama, device, trains, scheme):
    model = loadstone.load(llama, device=device, quantize=scheme)
    expected = dequantized(reference(llama), loadstone.report(model))
    for each in (model, expected):
        each(TOKENS.to(each.device), labels=TOKENS.to(each.device)).loss.backward()
    assert_close(*(each.model.embed_tokens.weight.grad.cpu() for each in (model, expected)))


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [({"dtype": "fp16"}, 1e6, "overflows"), ({"quantize": "int4"}, torch.nan, "NaN")],
)
def test_a_bad_value_is_named_and_the_device_is_left_usable(llama, device, options, value, message):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_weights(llama, lambda tensors: tensors[name][70, 33].fill_(value))
    with pytest.raises(CheckpointError, match=f"{name}.*{message}"):
        loadstone.load(llama, device=device, **options)
    edit_weights(llama, lambda tensors: tensors[name][70, 33].fill_(0))
    assert_same_state(loadstone.load(llama, device=device), reference(llama))


def test_a_model_larger_than_the_device_is_refused(device, backend):
    if backend.free_memory() is None:
        pytest.skip(f"{backend.name} does not tell its free memory")
    shape = backend.free_memory() // 4096 + (1 << 18), 1024
    weight = loadstone.LazyTensor.from_reader(pytest.fail, shape, torch.float32, name="weight")

    class Huge:
        @loadstone.hookimpl
        def resolve_checkpoint(self):
            return loadstone.Checkpoint({"weight": weight}, name="huge")

    layer = nn.Linear(*reversed(shape), bias=False, device="meta")
    with pytest.raises(ResourceError, match=f"on {backend.device}"):
        loadstone.load_into(layer, "huge", device=device, plugins=[Huge()])


def test_a_load_leaves_the_current_device_and_stream(llama, backend):
    if backend.runtime is None:
        pytest.skip(f"{backend.name} has no streams")
    runtime = backend.runtime
    before = runtime.current_device(), runtime.current_stream()
    last = torch.device(backend.device.type, runtime.device_count() - 1)
    for scheme in SCHEMES:
        model = loadstone.load(llama, device=last, quantize=scheme)
        assert_close(logits(model), outputs(dequantized(reference(llama), loadstone.report(model))))
    assert (runtime.current_device(), runtime.current_stream()) == before


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_model_moves_to_another_card_and_its_kernels(llama, device, backend, scheme):
    if backend.runtime is None or backend.runtime.device_count() < 2:
        pytest.skip("there is no second device")
    model = loadstone.load(llama, device=device, quantize=scheme)
    expected = outputs(dequantized(reference(llama), loadstone.report(model)))
    for index in range(backend.runtime.device_count()):
        assert_close(logits(model.to(torch.device(backend.device.type, index))), expected)


def test_trainer_trains_under_ddp(llama, tmp_path, backend, trains):
    if backend.runtime is None and backend.name != "cpu":
        pytest.skip(f"{backend.name} has no DDP")
    ranks = 2 if backend.runtime is None else min(2, backend.runtime.device_count())
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["-m", "tests.devices.trained", llama, tmp_path / "out", backend.name]
    command = [sys.executable, "-m", *launch, f"--nproc-per-node={ranks}", *map(str, script)]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
