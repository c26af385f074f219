"""Architectures, tensor types and rotary scaling, against transformers and the gguf library."""

import math

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

import loadstone
from loadstone import Region
from tests.folders import encodings, forbid_rounding
from tests.gguf_plugin.writing import FAMILIES, by_transformers, original, tensors_of, write
from tests.models import assert_identical, outputs
from tests.rounding import assert_close

BLOCK_TYPES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0"),
    *("TQ2_0", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL"),
    *("IQ4_XS", "MXFP4", "NVFP4"),
]


def assert_same(model, expected):
    assert_identical(model, expected)
    assert torch.equal(outputs(model), outputs(expected))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("Llama", kind) for kind in ("F32", "F16", "BF16", "Q8_0")),
        *((family, "Q8_0") for family in ("Qwen2", "Qwen3", "Qwen2Moe", "Qwen3Moe")),
    ],
)
def test_a_file_gives_the_logits_that_transformers_gets_from_it(tmp_path, family, kind):
    model = original(family)
    path = write(tmp_path / "x.gguf", model, Type[kind])
    # transformers leaves the experts' widths at those of one published model.
    given = {"config": model.config} if "Moe" in family else {}
    loaded = loadstone.load(path, dtype="float32", dequantize=True)
    assert_same(loaded, by_transformers(path, **given))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("Llama", {"head_dim": 32, "num_key_value_heads": 4}),
        ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    ],
)
def test_an_unquantized_file_gives_the_model_that_it_was_written_from(tmp_path, family, settings):
    model = original(family, **settings)
    assert_same(loadstone.load(write(tmp_path / "x.gguf", model)), model)


def test_early_mixtral_files_have_a_tensor_for_each_expert(tmp_path):
    model, changes = original("Mixtral"), {}
    for name, stack in tensors_of(model).items():
        if "_exps" in name:
            changes |= {name.replace("_exps", f".{n}"): each for n, each in enumerate(stack)}
            changes[name] = None
    assert_same(loadstone.load(write(tmp_path / "x.gguf", model, tensors=changes)), model)
    changes["blk.1.ffn_up.2.weight"] = None
    with pytest.raises(loadstone.CheckpointError, match="lacks blk.1.ffn_up.2.weight"):
        loadstone.plan(write(tmp_path / "y.gguf", model, tensors=changes))


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
def test_q4_0_stays_int4_and_is_never_rounded_again(tmp_path, monkeypatch, family):
    source = original(family)
    path = write(tmp_path / "x.gguf", source, Type.Q4_0)
    expected = by_transformers(path, **({"config": source.config} if "Moe" in family else {}))
    forbid_rounding(monkeypatch)
    model = loadstone.load(path, dtype="float32")
    matrices = [
        name for name, _ in expected.named_parameters() if "_proj" in name and "bias" not in name
    ]
    ends = ["model.embed_tokens.weight", "lm_head.weight"]
    assert encodings(model) == dict.fromkeys([*matrices, *ends], "int4/g32")
    for name, parameter in expected.named_parameters():
        module, _, attribute = name.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(module), attribute), parameter), name
    # Without native code, the CPU's kernel rounds its inputs to bfloat16.
    assert_close(outputs(model), outputs(expected))
    assert encodings(loadstone.load(path, quantize="int4")) == encodings(model)


def test_each_type_is_read_by_block_as_the_library_reads_it_whole(tmp_path, tiny_llama):
    random, tensors = np.random.default_rng(0), {}
    for kind in map(Type.__getitem__, BLOCK_TYPES):
        shape = gguf.quant_shape_to_byte_shape((2, 6, 768), kind)
        tensors[kind.name] = random.integers(0, 256, shape, np.uint8), kind
    # As a scale, this byte is no number in either format, and the library makes one up.
    for name in ("MXFP4", "NVFP4"):
        tensors[name][0][tensors[name][0] == 255] = 0
    tensors["vector"] = tensors["Q4_0"][0][0, 0], Type.Q4_0
    checkpoint = loadstone.open_checkpoint(write(tmp_path / "x.gguf", tiny_llama, tensors=tensors))
    for name, (data, kind) in tensors.items():
        with np.errstate(all="ignore"):
            expected = torch.from_numpy(gguf.dequantize(data, kind))
        whole = Region.whole(expected.shape)
        for region in (whole, whole.along(0, 1, 2).along(-1, 300, 517), whole.along(-1, 767, 768)):
            np.testing.assert_array_equal(
                checkpoint[name].read(region), expected[region.slices], name
            )


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("F16", "float16"), ("BF16", "bfloat16"), ("Q8_0", "bfloat16"), ("Q4_0", "bfloat16")],
)
def test_the_default_dtype(tmp_path, tiny_llama, kind, dtype):
    assert loadstone.plan(write(tmp_path / "x.gguf", tiny_llama, Type[kind])).dtype == dtype


def _llama3(factor, trained):
    rope = {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": trained}
    return {**rope, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 64}
LONG = {"short_factor": [1.5] * 32, "long_factor": [3.0] * 32, "attention_factor": 1.25}
ROPES = {
    "linear": ({"rope_type": "linear", "factor": 2.0}, {"scaling.factor": 2.0}),
    "old linear": ({"rope_type": "linear", "factor": 2.0}, {"scale_linear": 2.0}),
    "none": ({"rope_type": "default"}, {"scaling.type": "none", "scaling.factor": 2.0}),
    "yarn": (YARN, YARN_KEYS),
    "tuned yarn": (
        {**YARN, "beta_fast": 8.0, "attention_factor": 1.5},
        {**YARN_KEYS, "scaling.yarn_beta_fast": 8.0, "scaling.yarn_attn_factor": 1.5},
    ),
    "multiplied yarn": (
        {**YARN, "attention_factor": 2 + 0.2 * math.log(4)},
        {**YARN_KEYS, "scaling.attn_factor": 2.0},
    ),
    "llama 3.1": (_llama3(8.0, 8192), {}),
    "llama 3.2": (_llama3(32.0, 8192), {}),
    "other factors": (_llama3(4.0, 128), {}),
    "longrope": (
        {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 64, **LONG},
        {"scaling.original_context_length": 64, "scaling.attn_factor": 1.25},
    ),
}


@pytest.mark.parametrize("case", ROPES)
def test_rotary_scaling(tmp_path, case):
    rope, keys = ROPES[case]
    context = 16384 if case.startswith("llama") else 256
    settings = {"head_dim": 64, "num_hidden_layers": 1, "max_position_embeddings": context}
    model, tensors = original(**settings, rope_parameters={**rope, "rope_theta": 5e5}), {}
    if rope["rope_type"] == "llama3":
        unscaled = 1 / 5e5 ** (torch.arange(0, 64, 2) / 64)
        tensors["rope_freqs.weight"] = (unscaled / model.model.rotary_emb.inv_freq).numpy()
    if case == "longrope":
        tensors = {
            f"rope_factors_{which}.weight": np.float32(LONG[f"{which}_factor"])
            for which in ("long", "short")
        }
    keys = {f"llama.rope.{key}": value for key, value in keys.items()}
    loaded = loadstone.load(write(tmp_path / "x.gguf", model, keys=keys, tensors=tensors))
    if case != "other factors":
        expected = {key: pytest.approx(v) for key, v in model.config.rope_parameters.items()}
        assert loaded.config.rope_parameters == expected
    with torch.no_grad():
        for tokens in (torch.arange(20)[None], torch.arange(200)[None]):
            torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)


def test_another_class_and_a_built_module_load_too(gguf_files):
    path, expected = gguf_files["Q8_0"]
    with pytest.warns(loadstone.LoadstoneWarning, match="does not use.*output.weight"):
        base = loadstone.load(path, model_class="AutoModel", dtype="float32", dequantize=True)
    assert_identical(base, expected.model)
    built = transformers.LlamaForCausalLM(expected.config)
    assert_identical(loadstone.load_into(built, path), expected)
