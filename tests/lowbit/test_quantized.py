"""Low-bit models against a plain transcription of the rounding rules."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

import loadstone
from loadstone import CheckpointError, LoadstoneError, Quantization, SymmetricInt
from loadstone.builtin.cpu import kernels
from loadstone.lowbit.packed import Packed
from tests.models import FAMILIES, TOKENS, edit_weights, outputs, randomised, reference, saved
from tests.rounding import assert_close, dequantized, rounded


@pytest.fixture
def torch_only(monkeypatch):
    monkeypatch.setenv("LOADSTONE_NATIVE", "0")


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 150),
    st.integers(1, 300),
    st.sampled_from([(4, 32), (4, 64), (4, 256), (4, 7), (4, None), (8, None), (8, 32)]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.integers(0, 5),
)
def test_any_shape_holds_the_rounded_weight_and_multiplies_by_it(rows, columns, kind, dtype, batch):
    generator = torch.Generator().manual_seed(rows * columns)
    weight = torch.randn(rows, columns, generator=generator).to(dtype)
    weight[0] = 0
    expected, encoding = rounded(weight, *kind), SymmetricInt(*kind)
    packing = kernels.pack(encoding, rows, columns) or encoding.canonical(rows, columns)
    packed = Packed.empty(packing, "cpu")
    packing.write(packed.stored, 0, encoding.encode(weight))
    assert torch.equal(packed.dequantize(torch.float32), expected)
    assert torch.equal(packed.canonical().dequantize(torch.float32), expected)
    # A view at an odd address, as slicing makes.
    inputs = torch.randn(batch * columns + 1, generator=generator).to(dtype)[1:].view(-1, columns)
    result = packed.linear(inputs)
    assert result.dtype == dtype
    bound = 2**-6 * (inputs.float().abs() @ expected.abs().T) + 1e-6
    assert ((result - inputs.float() @ expected.T).abs() <= bound).all()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("scheme", ["int4", "sym_int8"])
def test_a_model_equals_the_dense_one_with_rounded_weights(tmp_path, family, scheme):
    saved(tmp_path, family)
    model = loadstone.load(tmp_path, quantize=scheme)
    expected = dequantized(reference(tmp_path), loadstone.report(model))
    for entry in loadstone.report(model).entries:
        if entry.encoding:
            path, _, attribute = entry.name.rpartition(".")
            module = model.get_submodule(path)
            assert isinstance(module, type(expected.get_submodule(path)))
            assert torch.equal(getattr(module, attribute), expected.get_parameter(entry.name))
    assert_close(outputs(model), outputs(expected))


@pytest.mark.parametrize("family", ["llama", "gpt2", "falcon"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("scheme", "kernel"), [("int4", "int4pack_mm"), ("int8", "int8pack_mm")])
@pytest.mark.usefixtures("torch_only")
def test_torchs_vector_kernel_runs_whatever_the_dtype(tmp_path, family, dtype, scheme, kernel):
    model = loadstone.load(saved(tmp_path, family), quantize=scheme, dtype=dtype)
    low_bit = [entry for entry in loadstone.report(model).entries if entry.encoding]
    with torch.profiler.profile(record_shapes=True) as profile:
        assert outputs(model).dtype == getattr(torch, dtype)
    calls = [event for event in profile.events() if kernel in event.name]
    assert len(calls) == len(low_bit)
    assert {call.input_dtypes[0] for call in calls} == {"c10::BFloat16"}
    assert {entry.compute_dtype for entry in low_bit} == {"bfloat16"}


def test_one_packed_copy_is_all_that_is_held(llama):
    model = loadstone.load(llama, quantize="int4")
    outputs(model)
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert held == loadstone.report(model).weight_bytes
    layer = model.model.layers[0].self_attn.q_proj
    # torch's kernel takes a zero point beside each scale.
    scale_bytes = 2 if layer.packed("weight").packing.is_canonical else 4
    assert sum(p.nbytes for p in layer.parameters()) == 64 * 64 // 2 + 64 * 2 * scale_bytes
    assert not any(torch.is_tensor(value) for value in vars(layer).values())


def test_the_plan_says_why_a_layer_is_dense(tmp_path):
    options = Quantization("int4", group_size=48, skip=["layer.0.SelfAttention.q"])
    plan = loadstone.plan(saved(tmp_path, "t5"), quantize=options, dtype="float16")
    block = "encoder.block.0.layer"
    assert plan["lm_head.weight"].dense_reason == "embedding"
    assert plan[f"{block}.0.SelfAttention.q.weight"].dense_reason == "skipped"
    assert plan[f"{block}.1.DenseReluDense.wo.weight"].dense_reason == "kept in higher precision"
    entry = plan[f"{block}.0.SelfAttention.k.weight"]
    assert (entry.encoding, entry.kernel, entry.compute_dtype) == (
        "int4/g48",
        "dequantize",
        "float16",
    )


def test_values_do_not_depend_on_blocks_or_on_the_models_dtype(tmp_path):
    saved(tmp_path, "gpt2", n_embd=512, n_layer=1)
    first = loadstone.load(tmp_path, quantize="int4").state_dict()
    second = loadstone.load(tmp_path, quantize="int4", dtype="bf16", staging_bytes=1 << 20)
    packed = {k: v for k, v in second.state_dict().items() if k.endswith(("_packed", "_scale"))}
    assert len(packed) == 8
    assert all(torch.equal(first[name], tensor) for name, tensor in packed.items())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("native", ["1", "0"])
def test_gradients_pass_through_without_a_dense_copy_being_kept(
    tmp_path, monkeypatch, family, native
):
    monkeypatch.setenv("LOADSTONE_NATIVE", native)
    model = loadstone.load(saved(tmp_path, family), quantize="int4")
    expected = dequantized(reference(tmp_path), loadstone.report(model))
    shapes = {frozenset(e.shape) for e in loadstone.report(model).entries if e.encoding}
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        model(TOKENS, labels=TOKENS).loss.backward()
    assert not [
        t for t in kept if type(t) is torch.Tensor and t.ndim == 2 and frozenset(t.shape) in shapes
    ]
    expected(TOKENS, labels=TOKENS).loss.backward()
    assert_close(*(m.get_input_embeddings().weight.grad for m in (model, expected)))


def test_autocast_and_inference_mode(llama):
    model = loadstone.load(llama, quantize="int8")
    expected = outputs(model)
    with torch.inference_mode():
        assert torch.equal(model(TOKENS).logits, expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(TOKENS).logits.float(), expected)


@pytest.mark.parametrize(("family", "kind"), [("llama", nn.Linear), ("gpt2", Conv1D)])
def test_a_low_bit_weight_reads_like_a_float_one_and_refuses_writes(tmp_path, family, kind):
    model = loadstone.load(saved(tmp_path, family), quantize="int4")
    name, layer = next((n, m) for n, m in model.named_modules() if isinstance(m, kind))
    assert layer.weight.shape == reference(tmp_path).get_submodule(name).weight.shape
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.float32, "cpu")
    for write in (
        lambda: layer.weight.data.add_(1),
        lambda: setattr(layer.weight, "data", layer.weight + 1),
        lambda: setattr(layer, "weight", nn.Parameter(layer.weight + 1)),
        lambda: nn.init.zeros_(layer.weight),
        lambda: layer.weight[:, :8].zero_(),
        lambda: layer.weight.data.view(-1)[3].mul_(0),
    ):
        with pytest.raises(LoadstoneError, match="read-only"):
            write()


def test_casting_a_model_keeps_its_packed_weights(llama):
    model = loadstone.load(llama, quantize="int4")
    before = model.model.layers[0].mlp.up_proj.weight + 0
    model.to(torch.float16).to("cpu")
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, before.half())
    assert model.to("meta").model.layers[0].mlp.up_proj.weight.is_meta


@pytest.mark.parametrize(("scheme", "bits", "group"), [("int4", 4, 32), ("int8", 8, 96)])
def test_the_state_dict_is_row_major_and_loads_back(tmp_path, scheme, bits, group):
    first = loadstone.load(saved(tmp_path / "a"), quantize=scheme)
    state, name = first.state_dict(), "model.layers.0.mlp.down_proj.weight"
    words = state[f"{name}_packed"]
    codes = (words[..., None] >> torch.arange(0, 32, bits)) & (2**bits - 1)
    scales = state[f"{name}_scale"].float().repeat_interleave(group, 1)
    expected = rounded(reference(tmp_path / "a").get_parameter(name), bits, group)
    assert torch.equal((codes.flatten(1) - 2 ** (bits - 1)) * scales, expected)
    assert state[f"{name}_shape"].tolist() == [64, 96]

    second = loadstone.load(saved(tmp_path / "b", seed=1), quantize=scheme)
    second.load_state_dict(state)
    assert torch.equal(outputs(second), outputs(first))
    with pytest.raises(RuntimeError, match="cannot take"):
        second.load_state_dict({**state, f"{name}_packed": words[:, :2]})


def test_a_pickle_computes_alike_on_another_instruction_set(llama, tmp_path):
    model = loadstone.load(llama, quantize="int4")
    torch.save((model, TOKENS), tmp_path / "in.pt")
    script = (
        "import torch; model, tokens = torch.load('in.pt', weights_only=False); "
        "held = model.model.layers[0].mlp.up_proj._held['weight']; "
        "torch.save((model(tokens).logits, held.packing.kernel), 'out.pt')"
    )
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default", "LOADSTONE_NATIVE": "0"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    logits, kernel = torch.load(tmp_path / "out.pt")
    assert "int4pack" in kernel
    assert_close(logits, outputs(model))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_nan_or_infinity_names_the_tensor(llama, value, scheme):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_weights(llama, lambda tensors: tensors[name][70, 33].fill_(value))
    with pytest.raises(CheckpointError, match=f"{name}.*NaN or infinity"):
        loadstone.load(llama, quantize=scheme)


def test_integer_inputs_are_refused_and_the_keyword_is_linears_own(llama):
    layer = loadstone.load(llama, quantize="int8").model.layers[0].mlp.up_proj
    assert layer(input=torch.ones(64)).shape == (96,)
    with pytest.raises(RuntimeError, match="floating inputs"):
        layer(torch.ones(64, dtype=torch.int8))


@pytest.mark.parametrize("native", ["1", "0"])
def test_a_layer_compiles_whole(llama, monkeypatch, native):
    monkeypatch.setenv("LOADSTONE_NATIVE", native)
    layer = loadstone.load(llama, quantize="int4").model.layers[0].mlp.up_proj
    inputs = torch.randn(2, 64)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(inputs), layer(inputs))


def test_weights_that_the_model_rescales_stay_dense(tmp_path):
    config = transformers.RwkvConfig(
        vocab_size=128, hidden_size=64, num_hidden_layers=2, rescale_every=1
    )
    randomised(transformers.RwkvForCausalLM(config)).save_pretrained(tmp_path)
    model = loadstone.load(tmp_path, quantize="int8")
    assert_close(outputs(model), outputs(dequantized(reference(tmp_path), loadstone.report(model))))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_stacked_experts_are_packed_and_run_on_the_kernel(tmp_path, implementation):
    options = {"experts_implementation": implementation}
    model = loadstone.load(saved(tmp_path, "mixtral"), quantize="int4", model_kwargs=options)
    report = loadstone.report(model)
    assert report["model.layers.0.mlp.experts.gate_up_proj"].encoding == "int4/g32"
    assert report["model.layers.0.mlp.gate.weight"].encoding is None
    expected = dequantized(reference(tmp_path), report)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Packed, "dequantize")
        assert_close(outputs(model), outputs(expected))
        for each in (model, expected):
            each(TOKENS, labels=TOKENS).loss.backward()
    assert_close(*(each.model.embed_tokens.weight.grad for each in (model, expected)))
