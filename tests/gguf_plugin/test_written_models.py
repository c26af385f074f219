"""Written files compute what their models do, in llama.cpp itself and when they are read back."""

import warnings

import gguf
import numpy as np
import pytest
import torch

import loadstone
from loadstone import LoadstoneWarning, OptionError
from tests.gguf_plugin.llama_cpp_runner import llama_cpp_logits
from tests.gguf_plugin.make_fixtures import FIXTURES, MODELS
from tests.gguf_plugin.writing import FAMILIES, original

pytestmark = pytest.mark.filterwarnings("ignore:.*no tokenizer")

IDS = torch.randint(300, (24,), generator=torch.Generator().manual_seed(0)).tolist()
SLIDING, FULL = "sliding_attention", "full_attention"
TRAINED = "original_max_position_embeddings"
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": list(range(2, 10))}
LONGROPE = {"rope_type": "longrope", **FACTORS}


def rope(scaling=None, **fields):
    return {"rope_parameters": {"rope_theta": 500.0, **(scaling or {}), **fields}}


def gemma3_rope(full, sliding=None):
    sliding = {"rope_type": "default", "rope_theta": 50.0, **(sliding or {})}
    return {"rope_parameters": {FULL: {"rope_theta": 500.0, **full}, SLIDING: sliding}}


def model_of(family, **settings):
    """Its RoPE base and its epsilon are not the defaults, and llama.cpp ignores no window."""
    own = gemma3_rope({"rope_type": "default"}) if family == "Gemma3" else rope()
    own["layer_norm_eps" if family == "Phi" else "rms_norm_eps"] = 1e-3
    if family in ("Mistral", "Phi3"):
        own["sliding_window"] = None
    return original(family, **own | settings)


def written(folder, model, **options):
    model.save_pretrained(folder / "source")
    loadstone.convert(folder / "source", folder / "x.gguf", **options)
    return folder / "x.gguf"


@torch.no_grad()
def logits_of(model, ids=IDS):
    model.set_attn_implementation("eager")
    return model(torch.tensor([ids])).logits[0].float()


def errors(found, expected):
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def largest_kl(found, expected):
    found, expected = found.log_softmax(-1), expected.log_softmax(-1)
    return (expected.exp() * (expected - found)).sum(-1).max()


def assert_computes(path, model, ids=IDS, context=256):
    # llama.cpp looks GELU up in a table of float16.
    has_gelu = model.config.model_type.startswith("gemma") or model.config.model_type == "phi"
    expected = logits_of(model, ids)
    found = llama_cpp_logits(path, ids, context)
    assert errors(found, expected).max() < (1e-3 if has_gelu else 2e-5)
    assert errors(logits_of(loadstone.load(path), ids), expected).max() < 2e-5


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_computes_the_same_in_float32(tmp_path, family, tied):
    model = model_of(family, tie_word_embeddings=tied)
    if family in ("Gemma", "Gemma2") and not tied:
        with pytest.raises(OptionError, match="lm_head.weight.*tie_word_embeddings"):
            written(tmp_path, model)
    else:
        assert_computes(written(tmp_path, model), model)


@pytest.mark.parametrize(
    ("options", "bound"),
    [({"dtype": "bfloat16"}, 0.002), ({"quantize": "int4"}, 0.02)],
    ids=["bfloat16", "int4"],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_stays_close_in_fewer_bits(tmp_path, family, options, bound):
    path = written(tmp_path, model_of(family), **options)
    # Activations stay in float32, as in llama.cpp: in bfloat16, a router may pick other experts.
    model = loadstone.load(tmp_path / "source", **options)
    expected = logits_of(model.float() if "dtype" in options else model)
    assert largest_kl(llama_cpp_logits(path, IDS), expected) < bound
    assert largest_kl(logits_of(loadstone.load(path, dtype="float32")), expected) < bound


_NARROW = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "query_pre_attn_scalar": 2}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        ("Llama", {"hidden_act": "swish", "attention_dropout": 0.1, "num_experts": 4}),
        ("Llama", rope(LINEAR)),
        ("Llama", rope(YARN)),
        ("Llama", rope(YARN, attention_factor=1.5)),
        ("Llama", rope(YARN, mscale=2.0, mscale_all_dim=0.5, beta_fast=32.0)),
        ("Llama", rope(LLAMA3, **{TRAINED: 32})),
        ("Mistral", {"sliding_window": 256}),
        ("Mixtral", {"num_experts_per_tok": 3, "router_jitter_noise": 0.1}),
        ("SmolLM3", rope(YARN)),
        ("Qwen2", rope(YARN)),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
        ("Qwen3", rope(LINEAR)),
        ("Qwen2Moe", {"qkv_bias": False}),
        ("Qwen3Moe", rope(YARN)),
        ("Gemma2", {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 0.5}),
        ("Gemma2", {"layer_types": [FULL, SLIDING], **rope(LINEAR)}),
        ("Gemma2", {"layer_types": [FULL, FULL]}),
        ("Gemma2", {"layer_types": [SLIDING, SLIDING], **rope(YARN)}),
        ("Gemma2", {**_NARROW, "num_hidden_layers": 46}),
        ("Gemma3", {"final_logit_softcapping": 0.5, **gemma3_rope(LINEAR)}),
        ("Gemma3", {"layer_types": [SLIDING, SLIDING, FULL] * 2, **gemma3_rope(YARN)}),
        ("Gemma3", {"layer_types": [FULL] * 6}),
        ("Gemma3", {"num_hidden_layers": 2}),
        ("Phi", rope(LINEAR, partial_rotary_factor=0.25)),
        ("Phi3", rope(partial_rotary_factor=0.75)),
    ],
)
def test_a_setting_is_honoured(tmp_path, family, settings):
    model = model_of(family, **settings)
    assert_computes(written(tmp_path, model), model)


def test_the_scaling_of_llama_3_is_read_back_by_its_name(tmp_path):
    scaling = rope(LLAMA3, rope_theta=5e5, factor=32.0, **{TRAINED: 8192})
    model = model_of("Llama", head_dim=64, max_position_embeddings=131072, **scaling)
    assert_computes(path := written(tmp_path, model), model)
    assert loadstone.load(path).config.rope_parameters == model.config.rope_parameters


@pytest.mark.parametrize("family", ["Llama", "Phi3"])
def test_longrope_follows_the_size_of_the_context(tmp_path, family):
    sizes = {"max_position_embeddings": 1024, TRAINED: 256, "num_hidden_layers": 1}
    model = model_of(family, **sizes, **rope(LONGROPE, **{TRAINED: 256}))
    with pytest.warns(LoadstoneWarning, match="LongRoPE.*more than 256 tokens"):
        path = written(tmp_path, model)
    assert_computes(path, model)
    assert_computes(path, model, IDS * 11, context=512)
    assert errors(llama_cpp_logits(path, IDS, 512), logits_of(model)).max() > 0.01


@pytest.mark.parametrize("family", ["Mistral", "Mixtral", "Phi3"])
def test_a_window_that_llama_cpp_ignores_is_kept_and_warned_of(tmp_path, family):
    model = model_of(family, sliding_window=8)
    with pytest.warns(LoadstoneWarning, match="sliding_window.*more than 8 tokens"):
        path = written(tmp_path, model)
    found = errors(llama_cpp_logits(path, IDS), logits_of(model))
    assert found[:8].max() < 2e-5 and found[8] > 1e-3
    assert errors(logits_of(loadstone.load(path)), logits_of(model)).max() < 2e-5


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("Llama", {"hidden_act": "gelu"}, "hidden_act='gelu'.*'silu'"),
        ("Llama", {"is_causal": False}, "is_causal"),
        ("Llama", rope(rope_type="dynamic", factor=2.0), "rope_type='dynamic'"),
        ("Llama", rope(YARN, beta_fast=16.0), "beta_fast"),
        ("Llama", rope(YARN, beta_slow=2.0), "beta_slow"),
        ("Llama", rope(YARN, truncate=False), "truncate"),
        ("Llama", rope(LINEAR, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("SmolLM3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("SmolLM3", {"mlp_bias": True}, "mlp_bias"),
        ("SmolLM3", {"use_sliding_window": True, "sliding_window": 4}, "sliding_window"),
        ("Qwen2", rope(LLAMA3, **{TRAINED: 32}), "rope_type='llama3'"),
        ("Qwen2", {"head_dim": 32}, "head_dim"),
        ("Qwen3", {"attention_bias": True}, "attention_bias"),
        ("Qwen2Moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("Qwen2Moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("Qwen2Moe", {"use_sliding_window": True, "sliding_window": 4}, "sliding_window"),
        ("Qwen3Moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("Qwen3Moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("Qwen3Moe", {"use_sliding_window": True, "sliding_window": 4}, "sliding_window"),
        ("Gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("Gemma2", {"query_pre_attn_scalar": 16}, "query_pre_attn_scalar=16.*32"),
        ("Gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("Gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("Gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("Gemma3", gemma3_rope(LINEAR, LINEAR), "rope_type='linear'.*window"),
        ("Gemma3", gemma3_rope({**YARN, "attention_factor": 2.0}), "attention_factor"),
        ("Phi", {"qk_layernorm": True}, "qk_layernorm"),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_refused(tmp_path, family, settings, name):
    with pytest.raises(OptionError, match=f"{name}.*Write a folder"):
        loadstone.save(model_of(family, **settings), tmp_path / "x.gguf")
    assert not list(tmp_path.iterdir())


def test_a_bias_that_the_config_does_not_tell_of_is_refused(tmp_path):
    model = model_of("Qwen2")
    model.model.layers[1].mlp.up_proj.bias = torch.nn.Parameter(torch.ones(96))
    with pytest.raises(OptionError, match="no tensor for model.layers.1.mlp.up_proj.bias"):
        loadstone.save(model, tmp_path / "x.gguf")


@pytest.mark.filterwarnings("ignore:llama.cpp chooses LongRoPE")
@pytest.mark.parametrize("name", MODELS)
def test_a_converted_file_is_written_again_as_the_same_model(tmp_path, name):
    loadstone.convert(source := FIXTURES / f"{name}.gguf", path := tmp_path / "x.gguf")
    assert errors(llama_cpp_logits(path, IDS), llama_cpp_logits(source, IDS)).max() < 2e-5
    assert torch.equal(logits_of(loadstone.load(path)), logits_of(loadstone.load(source)))


def test_a_file_of_many_block_types_is_written_again_as_the_same_model(tmp_path):
    loadstone.convert(source := FIXTURES / "quantized.gguf", path := tmp_path / "x.gguf")
    assert largest_kl(llama_cpp_logits(path, IDS), llama_cpp_logits(source, IDS)) < 0.002
    assert torch.equal(logits_of(loadstone.load(path)), logits_of(loadstone.load(source)))


def test_sampling_settings_are_written(tmp_path):
    model = model_of("Llama")
    settings = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}
    model.generation_config.update(do_sample=True, **settings)
    fields = gguf.GGUFReader(path := written(tmp_path, model)).fields
    found = {key: field.contents() for key, field in fields.items() if ".sampling." in key}
    keys = (f"general.sampling.{key}" for key in ("temp", "top_k", "top_p", "penalty_repeat"))
    assert found == dict(zip(keys, settings.values(), strict=True))
    generation = loadstone.load(path).generation_config.to_dict()
    assert generation.items() >= {"do_sample": True, **settings}.items()


@pytest.mark.parametrize(("family", "quantize"), [("Llama", "int4"), ("Qwen2Moe", None)])
def test_two_ranks_write_the_bytes_of_one_process(ranks, tmp_path, family, quantize):
    model = model_of(family, intermediate_size=128, tie_word_embeddings=True)
    path = written(tmp_path, model, quantize=quantize)

    def save():
        shard = loadstone.load(tmp_path / "source", strategy="tp", quantize=quantize)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*no tokenizer")
            loadstone.save(shard, tmp_path / "ranks" / "x.gguf")

    ranks(2).run(save)
    assert (tmp_path / "ranks" / "x.gguf").read_bytes() == path.read_bytes()
