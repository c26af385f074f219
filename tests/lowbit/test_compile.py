"""Compiled low-bit models against the same models run eagerly."""

import gc
import pickle

import peft
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

import loadstone
from tests.lowbit import test_native
from tests.models import TOKENS, saved

WIDE = {"hidden_size": 256, "intermediate_size": 256}


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def load(folder, family, scheme="int4", dtype="bf16", layers=1, experts=None, **options):
    saved(folder, family, num_hidden_layers=layers, **(WIDE if scheme == "q4_k_m" else {}))
    model = loadstone.load(folder, quantize=scheme, dtype=dtype, device="cpu", **options)
    if experts:
        model.set_experts_implementation(experts)
    return model


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def operators_of(run):
    """The first call compiles."""
    run()
    with torch.profiler.profile() as profile:
        run()
    return {each.name for each in profile.events() if each.name.startswith("loadstone::")}


@pytest.mark.parametrize(
    ("family", "scheme", "dtype", "options"),
    [
        ("llama", "q4_k_m", "bf16", {}),
        ("gpt2", "nf4", "fp32", {}),
        ("falcon", "int4", "fp32", {}),
        ("mixtral", "int4", "bf16", {}),
        ("mixtral", "nf4", "fp32", {"experts": "batched_mm"}),
    ],
)
def test_a_model_is_one_graph_that_keeps_its_weights_packed(
    tmp_path, family, scheme, dtype, options
):
    model = load(tmp_path, family, scheme, dtype, **options)
    graph = compiled(model)
    with torch.no_grad():
        assert torch.equal(graph(TOKENS).logits, model(TOKENS).logits)
        assert "loadstone::low_bit_dequantize" not in operators_of(lambda: graph(TOKENS))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_generate_compiles_once_for_a_static_cache(tmp_path, family):
    model, backend = load(tmp_path, family), CompileCounterWithBackend("aot_eager")
    # `generate` copies its config deeply, which leaves a function as it is.
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda *args: backend(*args), mode=None
    )
    config._compile_all_devices = True
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "cache_implementation": "static"}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(TOKENS, **options).logits
    result = model.generate(TOKENS, compile_config=config, **options).logits
    assert torch.equal(torch.stack(result), torch.stack(expected))
    assert backend.frame_count == 1


@pytest.mark.parametrize(
    ("family", "scheme", "dtype", "autocast"),
    [
        ("gpt2", "nf4", "fp32", True),
        ("mixtral", "int4", "fp32", False),
        ("mixtral", "int4", "bf16", True),
    ],
)
def test_an_adapter_gets_the_same_gradients(tmp_path, family, scheme, dtype, autocast):
    targets = ["c_attn"] if family == "gpt2" else ["q_proj", "v_proj"]
    lora = peft.LoraConfig(
        target_modules=targets, init_lora_weights=False, fan_in_fan_out=family == "gpt2"
    )
    # Compiling changes the bfloat16 gradients of SDPA, in a dense model too.
    model = load(tmp_path, family, scheme, dtype, lora=lora, attn_implementation="eager")
    trained = [each for each in model.parameters() if each.requires_grad]

    def gradients(model):
        with torch.autocast("cpu", enabled=autocast):
            logits = model(TOKENS, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0].float(), TOKENS[0])
        return loss, *torch.autograd.grad(loss, trained)

    graph, expected = compiled(model), gradients(model)
    assert all(each.any() for each in expected)
    torch.testing.assert_close(gradients(graph), expected)
    unwanted = {"loadstone::low_bit_dequantize", "loadstone::integer_linear"}
    assert not unwanted & operators_of(lambda: gradients(graph))


def test_a_loop_over_experts_may_break_the_graph(tmp_path):
    block = load(tmp_path, "mixtral", experts="eager").model.layers[0].mlp
    inputs = torch.randn(1, 5, 64, dtype=torch.bfloat16)
    with torch.no_grad():
        assert torch.equal(torch.compile(block, backend="aot_eager")(inputs), block(inputs))


def test_equal_layers_and_their_pickles_share_a_graph_for_any_length(tmp_path):
    blocks = [layer.mlp for layer in load(tmp_path, "llama", layers=2).model.layers]
    pickled = pickle.dumps(blocks[0])
    assert b"Handle" not in pickled
    backend = CompileCounterWithBackend("aot_eager")
    run = torch.compile(lambda block, x: block(x), backend=backend, fullgraph=True, dynamic=True)
    blocks.append(pickle.loads(pickled))
    with torch.inference_mode():
        for tokens, block in enumerate(blocks, 2):
            inputs = torch.randn(tokens, 64, dtype=torch.bfloat16)
            assert torch.equal(run(block, inputs), block(inputs))
    assert backend.frame_count == 1


def test_other_uses_of_a_weight_get_its_values(tmp_path):
    experts = load(tmp_path, "mixtral").model.layers[0].mlp.experts

    def use(picks):
        return experts.down_proj[picks].mT * 2 + experts.down_proj[1].sum()

    picks = torch.tensor([3, 0])
    assert torch.equal(compiled(use)(picks), use(picks))


def test_a_backward_pass_may_outlive_its_layer(tmp_path):
    layer = load(tmp_path, "llama", dtype="fp32").model.layers[0].mlp.up_proj
    inputs, expected = torch.randn(64, requires_grad=True), layer.weight.sum(0)
    loss = compiled(layer)(inputs).sum()
    del layer
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(loss, inputs)[0], expected)


@test_native.pytestmark
@pytest.mark.parametrize("option", [None, False])
def test_experts_round_their_inputs_only_for_inference(tmp_path, option):
    model = load(tmp_path, "mixtral", round_activations=option)
    entry = loadstone.report(model)["model.layers.0.mlp.experts.down_proj"]
    assert entry.inference_dtype == ("int8" if option is None else None)
    block, inputs = model.model.layers[0].mlp, torch.randn(1, 5, 64, dtype=torch.bfloat16)
    for run in (block, compiled(block)):
        for training, grad in [(False, False), (False, True), (True, False)]:
            block.train(training)
            with torch.set_grad_enabled(grad):
                rounds = "loadstone::integer_linear" in operators_of(lambda run=run: run(inputs))
            assert rounds == (option is None and not training and not grad)
