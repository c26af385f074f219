import functools
import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import loadstone
from loadstone import Checkpoint, CheckpointError, LoadstoneError, LoadstoneWarning, StepContext
from loadstone.builtin.meta import derive_config
from tests.llamas import (
    HEAD_SIZE,
    MLP_WIDTH,
    PARAMS,
    SPECIAL_TOKENS,
    assert_same_logits,
    assert_same_when_quantized,
    fms_llama,
    hf_config,
    meta_folder,
    with_meta_names,
    write,
)
from tests.models import TOKENS, assert_identical, edit_json, outputs, tiny

MISTRAL = {"multiple_of": None, "hidden_dim": MLP_WIDTH, "head_dim": HEAD_SIZE}
SCALED = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

reference = functools.cache(fms_llama)


def load(source, config=None, **options):
    return loadstone.load(source, device="cpu", config=SPECIAL_TOKENS | (config or {}), **options)


@pytest.fixture
def folder(tmp_path):
    return meta_folder(tmp_path / "meta", reference())


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("embedding_dim", [1, 0], ids=["llama2", "llama3"])
def test_logits_are_those_of_fms(tmp_path, ranks, embedding_dim):
    expected = reference(rope_theta=500000.0)
    model = load(meta_folder(tmp_path, expected, ranks, embedding_dim, rope_theta=500000.0))
    assert type(model).__name__ == "LlamaForCausalLM"
    assert_same_logits(model, expected)


def test_llama_1_has_no_kv_heads_field(tmp_path):
    expected = fms_llama(kvheads=0, norm_eps=1e-6)
    model = load(meta_folder(tmp_path, expected, n_kv_heads=None, norm_eps=1e-6))
    assert model.config.max_position_embeddings == 2048
    # fms mistakes the tokens for the heads when there are as many of each.
    assert_same_logits(model, expected, TOKENS[:, :7])


def test_biases_are_reordered_with_their_rows(tmp_path):
    expected = fms_llama(attn_bias=True, mlp_bias=True)
    assert_same_logits(load(meta_folder(tmp_path, expected, 4)), expected)


def test_int4_on_top_of_rank_files(tmp_path):
    source = meta_folder(tmp_path / "meta", reference(), 4)
    assert_same_when_quantized(functools.partial(load, source), load(source), tmp_path / "hf")


def test_scaled_rope_of_an_unknown_size_is_asked_for(tmp_path):
    expected = fms_llama(rope_theta=500000.0, rope_scaling=SCALED)
    meta_folder(tmp_path, expected, 2, 0, rope_theta=500000.0, use_scaled_rope=True)
    tokens = TOKENS.repeat(1, 32)
    with pytest.raises(CheckpointError, match=r"not by what factor.*'factor': \.\.\."):
        load(tmp_path)
    with pytest.raises(CheckpointError, match="only a part.*'factor': 32"):
        load(tmp_path, {"rope_scaling": {"factor": 32}})
    whole = SCALED | {"rope_theta": 500000.0}
    assert_same_logits(load(tmp_path, {"rope_parameters": whole}), expected, tokens)
    edit_json(tmp_path / "params.json", rope_scale_factor=32)
    assert_same_logits(load(tmp_path), expected, tokens)
    edit_json(tmp_path / "params.json", rope_scale_factor=8)
    with pytest.raises(AssertionError):
        assert_same_logits(load(tmp_path), expected, tokens)


@pytest.mark.parametrize(
    ("dim", "layers", "heads", "scaled", "factor", "tied", "length"),
    [
        (4096, 32, 32, False, None, False, 8192),
        (4096, 32, 32, True, 8.0, False, 131072),
        (8192, 80, 64, True, 8.0, False, 131072),
        (2048, 16, 32, True, 32.0, True, 131072),
        (3072, 28, 24, True, 32.0, True, 131072),
    ],
)
def test_the_sizes_of_llama_3_are_recognised(dim, layers, heads, scaled, factor, tied, length):
    class Release(Checkpoint):
        def json(self, name):
            sizes = {"dim": dim, "n_layers": layers, "n_heads": heads, "n_kv_heads": 8}
            return PARAMS | sizes | {"rope_theta": 500000.0, "use_scaled_rope": scaled}

    shapes = {
        "tok_embeddings.weight": (128256, dim),
        "layers.0.feed_forward.w1.weight": (8192, dim),
    }
    shapes |= {f"layers.{i}.attention.wq.weight": (dim, dim) for i in range(layers)}
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    config = derive_config(tensors, StepContext(Release({}, name="release")))
    assert config["rope_parameters"].get("factor") == factor
    assert config["tie_word_embeddings"] == tied
    assert config["max_position_embeddings"] == length
    assert config["bos_token_id"] == 128000
    assert {128001, 128009} <= set(config["eos_token_id"])


def test_an_absent_head_is_tied_only_when_that_is_said(tmp_path):
    expected = fms_llama(tie_heads=True)
    tensors = with_meta_names(expected.state_dict())
    del tensors["output.weight"]
    write(meta_folder(tmp_path, expected) / "consolidated.00.pth", tensors)
    with pytest.raises(CheckpointError, match="Missing: lm_head.weight"):
        load(tmp_path)
    assert_same_logits(load(tmp_path, {"tie_word_embeddings": True}), expected)
    edit_json(tmp_path / "params.json", tied_embeddings=True)
    assert_same_logits(load(tmp_path), expected)


def test_an_unknown_vocabulary_gets_no_guessed_special_tokens(folder):
    with pytest.warns(LoadstoneWarning, match="eos_token_id"):
        model = loadstone.load(folder, device="cpu")
    assert model.generation_config.eos_token_id is None
    assert load(folder, {"eos_token_id": 7}).generation_config.eos_token_id == 7


def test_the_vocabulary_of_llama_2_needs_no_options(tmp_path):
    meta_folder(tmp_path, fms_llama(src_vocab_size=32000), 2)
    generation = loadstone.load(tmp_path, device="cpu").generation_config
    assert (generation.bos_token_id, generation.eos_token_id) == (1, 2)


def test_mistral_has_a_window_only_if_it_says_so(tmp_path):
    write(tmp_path / "consolidated.safetensors", with_meta_names(reference().state_dict()))
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | MISTRAL))
    with pytest.raises(CheckpointError, match="does not give rope_theta"):
        load(tmp_path)
    model = load(tmp_path, {"rope_theta": 10000.0})
    assert (type(model).__name__, model.config.sliding_window) == ("MistralForCausalLM", None)
    assert_same_logits(model, reference())

    edit_json(tmp_path / "params.json", sliding_window=3)
    behind = torch.arange(8)[:, None] - torch.arange(8)
    mask = ((behind >= 0) & (behind < 3))[None]
    assert_same_logits(load(tmp_path), functools.partial(reference(), mask=mask))


def test_naming_the_model_type_keeps_what_the_files_tell(folder):
    model = load(folder, {"model_type": "mistral"})
    assert type(model).__name__ == "MistralForCausalLM"
    assert_same_logits(model, reference())
    with pytest.raises(CheckpointError, match="describes a 'llama' model"):
        load(folder, {"model_type": "gpt2"})


@pytest.mark.parametrize("ranks", [1, 2])
def test_mixtral_with_its_own_head_size(tmp_path, ranks):
    expected = tiny("mixtral", head_dim=8, rms_norm_eps=1e-5)
    own = expected.state_dict()
    # Each tensor, and the dim that ranks cut.
    tensors = {
        "tok_embeddings": (own["model.embed_tokens.weight"], 1),
        "norm": (own["model.norm.weight"], None),
        "output": (own["lm_head.weight"], 0),
    }
    pairs = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
    for index, layer in enumerate(expected.model.layers):
        attention, experts = layer.self_attn, layer.mlp.experts
        parts = {
            "attention.wq": (attention.q_proj.weight.view(-1, 8, 64)[:, pairs].flatten(0, 1), 0),
            "attention.wk": (attention.k_proj.weight.view(-1, 8, 64)[:, pairs].flatten(0, 1), 0),
            "attention.wv": (attention.v_proj.weight, 0),
            "attention.wo": (attention.o_proj.weight, 1),
            "attention_norm": (layer.input_layernorm.weight, None),
            "ffn_norm": (layer.post_attention_layernorm.weight, None),
            "feed_forward.gate": (layer.mlp.gate.weight, None),
        }
        for expert in range(4):
            gate, up = experts.gate_up_proj[expert].chunk(2)
            three = {"w1": (gate, 0), "w3": (up, 0), "w2": (experts.down_proj[expert], 1)}
            parts |= {f"feed_forward.experts.{expert}.{n}": each for n, each in three.items()}
        tensors |= {f"layers.{index}.{name}": each for name, each in parts.items()}
    for rank in range(ranks):
        pieces = {
            f"{name}.weight": tensor if dim is None else tensor.chunk(ranks, dim)[rank]
            for name, (tensor, dim) in tensors.items()
        }
        write(tmp_path / f"consolidated.{rank:02}.pth", pieces)
    moe = {"num_experts": 4, "num_experts_per_tok": 2}
    params = PARAMS | MISTRAL | {"n_heads": 4, "moe": moe, "rope_theta": 1e6}
    (tmp_path / "params.json").write_text(json.dumps(params))
    model = load(tmp_path)
    assert_identical(model, expected)
    assert torch.equal(outputs(model), outputs(expected))


def test_a_consolidated_file_beside_transformers_files(tmp_path):
    tiny().save_pretrained(tmp_path)
    hf_config().save_pretrained(tmp_path)
    file = write(tmp_path / "consolidated.safetensors", with_meta_names(reference().state_dict()))
    assert_same_logits(loadstone.load(file, device="cpu"), reference())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_params_as_editors_save_them(folder, encoding):
    (folder / "params.json").write_text(json.dumps(PARAMS, indent=2), encoding, newline="\r\n")
    assert_same_logits(load(folder), reference())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_qk_norm": True}, "use_qk_norm, which the layout 'meta' does not know"),
        ({"vision_encoder": {"hidden_size": 8}}, "vision_encoder"),
        ({"sliding_window": [None, 4]}, "gives sliding_window as"),
        ({"moe": {"num_experts": 4, "num_experts_per_tok": 2, "shared": 1}}, "gives moe as"),
        ({"norm_eps": None}, "lacks norm_eps"),
        ({"n_heads": "8"}, "gives n_heads as '8'"),
        ({"n_layers": 1}, "gives 1 layers, and the weights have 2"),
        ({"dim": 32}, "another model's params.json"),
    ],
)
def test_params_that_are_not_understood_are_refused(folder, change, message):
    edit_json(folder / "params.json", **change)
    with pytest.raises(CheckpointError, match=message):
        load(folder)
    assert_same_logits(loadstone.load(folder, device="cpu", config=hf_config()), reference())


def test_without_params_the_config_is_asked_for(folder):
    (folder / "params.json").unlink()
    with pytest.raises(CheckpointError, match="Pass config="):
        load(folder)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_missing_last_rank_is_named(tmp_path, ranks):
    (meta_folder(tmp_path, reference(), ranks) / f"consolidated.0{ranks - 1}.pth").unlink()
    with pytest.raises(CheckpointError, match="A rank's file is missing"):
        load(tmp_path)


_ODD = st.sampled_from([None, True, -1, 0, 1, 3, 1 << 30, 10**400, 0.5, float("nan"), "8", [], {}])
_FIELDS = [*PARAMS, "head_dim", "rope_theta", "use_scaled_rope", "sliding_window", "moe"]


@settings(
    derandomize=True,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.dictionaries(st.sampled_from(_FIELDS), _ODD, min_size=1, max_size=2))
def test_damaged_params_are_refused_or_fit_the_tensors(folder, change):
    (folder / "params.json").write_text(json.dumps(PARAMS | change))
    try:
        plan = loadstone.plan(folder, device="cpu", config=SPECIAL_TOKENS)
    except LoadstoneError as error:
        assert isinstance(error, CheckpointError), error
    else:
        assert not plan.unused


@pytest.mark.parametrize(
    ("vocabulary", "fields"), [(128258, {}), (32768, MISTRAL | {"sliding_window": 4})]
)
def test_an_absent_theta_is_asked_for_in_later_releases(tmp_path, vocabulary, fields):
    meta_folder(tmp_path, reference(), **fields)
    tensors = with_meta_names(reference().state_dict())
    wide = torch.zeros(vocabulary, PARAMS["dim"], dtype=torch.bfloat16)
    tensors |= {"tok_embeddings.weight": wide, "output.weight": wide}
    write(tmp_path / "consolidated.00.pth", tensors)
    with pytest.raises(CheckpointError, match="does not give rope_theta"):
        load(tmp_path)
    assert load(tmp_path, {"rope_theta": 5e5}).config.rope_parameters["rope_theta"] == 5e5


def test_params_as_mistrals_own_tools_write_them(folder):
    written = {"model_type": "transformer", "lora": None, "moe": None, "max_batch_size": 0}
    edit_json(folder / "params.json", rope_theta=10000.0, **MISTRAL, **written)
    assert_same_logits(load(folder), reference())
    edit_json(folder / "params.json", model_type="mamba")
    with pytest.raises(CheckpointError, match="has model_type"):
        load(folder)


def test_fp8_weights_whose_scales_lie_in_other_files_are_refused(folder):
    name = "layers.1.feed_forward.w1.weight"
    tensors = with_meta_names(reference().state_dict())
    tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
    write(folder / "consolidated.00.pth", tensors)
    torch.save({"1_feed_forward.w1_0": torch.full([MLP_WIDTH], 0.01)}, folder / "fp8_scales_0.pt")
    with pytest.raises(CheckpointError, match=f"{name} .* is FP8"):
        load(folder / "consolidated.*.pth")
