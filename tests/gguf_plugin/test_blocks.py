"""Block types that stay packed, against the gguf library's decoder and transformers."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import loadstone
from loadstone import CheckpointError
from loadstone.testing.comparisons import weights_of
from tests.folders import assert_same_state, encodings
from tests.gguf_plugin.make_fixtures import FIXTURES, QUANTIZED
from tests.gguf_plugin.writing import by_transformers, original, tensors_of, write
from tests.models import assert_identical, outputs
from tests.rounding import assert_close

ENCODINGS = {
    "Q4_0": "int4/g32",
    "Q4_1": "q4_1/g32",
    "Q5_0": "int5/g32",
    "Q5_1": "q5_1/g32",
    "Q8_0": "int8/g32",
    "Q2_K": "q2_k/g16",
    "Q3_K": "q3_k/g16",
    "Q4_K": "q4_k/g32",
    "Q5_K": "q5_k/g32",
    "Q6_K": "q6_k/g16",
    "IQ4_NL": "iq4_nl/g32",
    "IQ4_XS": "iq4_xs/g32",
    "MXFP4": "mxfp4/g32",
    "NVFP4": "nvfp4/g16",
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
DOWN = "model.layers.0.mlp.down_proj.weight"


def random_blocks(kind, shape, seed=0):
    """Any bytes, as long as the block's values are finite and not huge."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (4096, size), np.uint8)
    if kind == Type.NVFP4:
        blocks[:, :4] &= 0x3F
    with np.errstate(all="ignore"):
        usable = blocks[np.abs(gguf.dequantize(blocks, kind)).max(1) < 1]
    return np.resize(usable, (*shape[:-1], shape[-1] // values * size)), kind


def files(folder, model, kind, change=dict):
    """A file whose matrices are random blocks, and the model with the library's values for them."""
    tensors = tensors_of(model)
    names = [name for name in tensors if tensors[name].ndim > 1 and "gate_inp" not in name]
    blocks = {name: random_blocks(kind, tensors[name].shape, n) for n, name in enumerate(names)}
    values = {name: gguf.dequantize(*each) for name, each in blocks.items()}
    dense = loadstone.load(write(folder / "dense.gguf", model, tensors=values))
    return write(folder / "x.gguf", model, tensors=change(blocks)), dense


def assert_same_weights(model, dense):
    torch.testing.assert_close(weights_of(model, dense), dense.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_type_stays_packed_with_the_librarys_values(tmp_path, name, reads):
    source = original(**WIDE, tie_word_embeddings=True)
    path, dense = files(tmp_path, source, Type[name])
    reads.clear()
    plan = loadstone.plan(path)
    planning = sum(size for *_, size in reads)
    model = loadstone.load(path, dtype="float32", mmap=False)
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    stored_bytes = sum(each.n_bytes for each in stored.values())
    assert plan.read_bytes == stored_bytes == sum(size for *_, size in reads) - 2 * planning
    assert sum(each.nbytes for each in model.parameters()) <= 1.15 * stored_bytes
    matrices = [key for key, each in source.named_parameters() if each.ndim > 1]
    assert encodings(model) == dict.fromkeys(matrices, ENCODINGS[name])
    assert_same_weights(model, dense)
    assert_close(outputs(model), outputs(dense))
    if "FP4" not in name:  # The library has no negative zero in E2M1.
        values = gguf.dequantize(stored["blk.0.ffn_down.weight"].data, Type[name])
        assert weights_of(model, dense)[DOWN].numpy().tobytes() == values.tobytes()


@pytest.fixture(scope="module")
def quantized():
    return FIXTURES / "quantized.gguf", by_transformers(FIXTURES / "quantized.gguf")


def test_what_llama_quantize_wrote_is_what_transformers_reads(quantized):
    path, expected = quantized
    model = loadstone.load(path, dtype="float32")
    assert_same_weights(model, expected)
    assert_close(outputs(model), outputs(expected))
    dense = loadstone.load(path, dtype="float32", dequantize=True)
    assert_identical(dense, expected)
    assert torch.equal(outputs(dense), outputs(expected))


def test_the_plan_names_each_encoding_and_what_is_dequantized(quantized):
    plan = loadstone.plan(quantized[0])
    assert plan["model.embed_tokens.weight"].encoding == "q4_k/g32"
    modules = [f"self_attn.{n}_proj" for n in "qkv"] + ["mlp.gate_proj", "mlp.up_proj"]
    modules += ["self_attn.o_proj", "mlp.down_proj"]
    for module, kinds in zip(modules, QUANTIZED.values(), strict=True):
        for layer, kind in enumerate(kinds):
            entry = plan[f"model.layers.{layer}.{module}.weight"]
            assert entry.encoding == ENCODINGS.get(kind)
            assert (entry.dense_reason == "dequantized") == (kind not in ENCODINGS)


def test_every_type_converts_to_a_folder_unchanged(quantized, tmp_path):
    loadstone.convert(quantized[0], tmp_path)
    assert_same_state(loadstone.load(tmp_path), loadstone.load(quantized[0]))


def _unstacked(blocks):
    for name in [name for name in blocks if "_exps" in name]:
        stack, kind = blocks[name]
        blocks |= {name.replace("_exps", f".{n}"): (each, kind) for n, each in enumerate(stack)}
        blocks[name] = None
    return blocks


def _fused(blocks):
    parts = {f"blk.0.attn_{letter}.weight": None for letter in "qkv"}
    rows = np.concatenate([blocks[name][0] for name in parts])
    return blocks | parts | {"blk.0.attn_qkv.weight": (rows, blocks["token_embd.weight"][1])}


@pytest.mark.parametrize(
    ("family", "change"),
    [
        *(("Mixtral", dict), ("Mixtral", _unstacked), ("Llama", _fused)),
        *(("Gemma3", dict), ("Gemma2", dict), ("Phi", dict), ("Phi3", dict)),
    ],
)
def test_rearranged_rows_stay_packed(tmp_path, family, change):
    source = original(family, **WIDE, **({"head_dim": 64} if "Gemma" in family else {}))
    path, dense = files(tmp_path, source, Type.Q4_K, change)
    model = loadstone.load(path, dtype="float32")
    matrices = {name for name, each in source.named_parameters() if each.ndim > 1}
    assert encodings(model).keys() == matrices - {"model.layers.0.mlp.gate.weight"}
    assert_same_weights(model, dense)
    assert_close(outputs(model), outputs(dense))


def test_experts_of_two_types_that_share_a_parameter_are_dequantized(tmp_path):
    source = original("Mixtral")
    gate = gguf.quantize(tensors_of(source)["blk.0.ffn_gate_exps.weight"], Type.Q8_0), Type.Q8_0
    path = write(
        tmp_path / "x.gguf", source, Type.Q5_0, tensors={"blk.0.ffn_gate_exps.weight": gate}
    )
    model = loadstone.load(path, dtype="float32")
    entry = loadstone.report(model)["model.layers.0.mlp.experts.gate_up_proj"]
    assert entry.dense_reason == "dequantized"
    values = model.model.layers[0].mlp.experts.gate_up_proj[:, :96]
    assert torch.equal(values, torch.from_numpy(gguf.dequantize(*gate)))


def test_nvfp4_is_multiplied_by_the_scale_of_its_tensor_or_expert(tmp_path):
    source = original("Mixtral", **WIDE)
    scales = {"blk.0.attn_v": np.float32([0.3]), "blk.0.ffn_down_exps": np.float32([1, 2, 3, 0.7])}
    extra = {f"{stem}.scale": each for stem, each in scales.items()}
    extra["blk.0.attn_v.input_scale"] = np.float32([0.1])
    path, dense = files(tmp_path, source, Type.NVFP4, lambda blocks: blocks | extra)
    layer = dense.model.layers[0]
    layer.self_attn.v_proj.weight.data *= 0.3
    layer.mlp.experts.down_proj.data *= torch.tensor([1, 2, 3, 0.7]).view(-1, 1, 1)
    model = loadstone.load(path, dtype="float32")
    assert encodings(model)["model.layers.0.mlp.experts.down_proj"] == "nvfp4/g16"
    torch.testing.assert_close(weights_of(model, dense), dense.state_dict())
    assert "activations" in loadstone.plan(path).notes[0]

    extra["blk.0.ffn_down_exps.scale"] = np.float32([1, 2])
    path, _ = files(tmp_path, source, Type.NVFP4, lambda blocks: blocks | extra)
    with pytest.raises(CheckpointError, match=r"down_exps.scale should hold one F32.*\[2\]"):
        loadstone.plan(path)
