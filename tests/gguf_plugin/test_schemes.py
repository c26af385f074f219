"""q4_k_m and the other mixtures, against llama.cpp's own quantizer."""

import ctypes

import gguf
import llama_cpp
import numpy as np
import pytest
import torch

import loadstone
from loadstone import GroupedEncoding, OptionError, Quantization
from loadstone.testing import QuantizerSuite, tiny_checkpoint, tiny_model
from tests.folders import assert_same_state, encodings, forbid_rounding
from tests.gguf_plugin.test_written_tensors import assert_holds, dequantized, read
from tests.gguf_plugin.writing import original, tensors_of, write
from tests.models import outputs
from tests.rounding import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*no tokenizer", "ignore:transformers cannot open")

WIDE = {"hidden_size": 256, "intermediate_size": 256}
# Only the rows of the down projection are made of whole blocks.
NARROW = {"hidden_size": 32, "intermediate_size": 256}
THIN = {"hidden_size": 256, "intermediate_size": 32, "head_dim": 8}
EMBEDDING = "model.embed_tokens.weight"


def by_llama_cpp(folder, model, scheme):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = gguf.LlamaFileType[f"MOSTLY_{scheme.upper()}"], 1
    paths = write(folder / "dense.gguf", model), folder / "theirs.gguf"
    assert llama_cpp.llama_model_quantize(*map(bytes, paths), ctypes.byref(options)) == 0
    return paths[1]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(
        tmp_path_factory.mktemp("source"), hidden_size=256, intermediate_size=768
    )


@pytest.mark.parametrize(
    ("scheme", "family", "sizes"),
    [
        ("q4_k_m", "Llama", {**WIDE, "num_hidden_layers": 8}),
        ("Q5_K_M", "Llama", {**WIDE, "tie_word_embeddings": True}),
        ("q6_k", "Llama", WIDE),
        ("q8_0", "Llama", WIDE),
        ("q4_k_m", "Qwen2", {**NARROW, "num_hidden_layers": 19}),
        ("q5_k_m", "Gemma2", NARROW),
        ("q6_k", "Llama", NARROW),
        ("q4_k_m", "Llama", {**NARROW, "intermediate_size": 32, "num_hidden_layers": 80}),
        ("q4_k_m", "Mixtral", {**THIN, "num_local_experts": 8}),
        ("q6_k", "Mixtral", {**THIN, "num_local_experts": 8}),
        ("q4_k_m", "Qwen2Moe", {**NARROW, "moe_intermediate_size": 256, "num_hidden_layers": 4}),
        ("q4_k_m", "Phi", {**NARROW, "num_hidden_layers": 4}),
        ("q4_k_m", "Phi3", {**WIDE, "intermediate_size": 32, "sliding_window": None}),
    ],
)
def test_each_tensor_has_llama_cpps_type_and_no_more_error(tmp_path, scheme, family, sizes):
    model = original(family, **sizes)
    model.save_pretrained(tmp_path / "source")
    loadstone.convert(tmp_path / "source", tmp_path / "ours.gguf", quantize=scheme)
    files = read(tmp_path / "ours.gguf"), read(by_llama_cpp(tmp_path, model, scheme))
    ours, theirs = ({n: (t.tensor_type, t.n_bytes) for n, t in f.items()} for f in files)
    assert ours == theirs
    label = gguf.GGUFReader(tmp_path / "ours.gguf").fields["general.file_type"].contents()
    assert label == gguf.LlamaFileType[f"MOSTLY_{scheme.upper()}"]

    # For each type and file, the squared error, and the same with large values counting more.
    errors = {kind: np.zeros((2, 2)) for kind, _ in ours.values()}
    for name, exact in tensors_of(model).items():
        for index, tensor in enumerate(file[name] for file in files):
            values = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(exact.shape)
            squares = np.square(values - exact, dtype=np.float64)
            errors[tensor.tensor_type][index] += squares.sum(), (squares * exact**2).sum()
    for kind, (found, expected) in errors.items():
        assert (found <= expected).all(), kind.name


def test_llama_cpps_own_file_is_not_rounded_again(tmp_path, monkeypatch):
    path = by_llama_cpp(tmp_path, original(**THIN), "q4_k_m")
    forbid_rounding(monkeypatch)
    monkeypatch.setattr(GroupedEncoding, "encode", lambda *_: pytest.fail("rounded again"))
    assert_same_state(loadstone.load(path, quantize="q4_k_m"), loadstone.load(path))


@pytest.mark.parametrize("calibration", [None, "self"])
def test_a_load_a_folder_and_a_file_have_the_same_values(tmp_path, source, calibration):
    tokens = {"calibration_tokens": 64} if calibration else {}
    options = Quantization("q4_k_m", calibration=calibration, **tokens)
    loadstone.convert(source, tmp_path / "x.gguf", quantize=options)
    assert_holds(tmp_path / "x.gguf", dequantized(source, tmp_path / "folder", quantize=options))
    assert_same_state(loadstone.load(tmp_path / "folder"), loadstone.load(source, quantize=options))


def test_calibration_lowers_the_error_of_the_logits(source):
    tokens = torch.randint(3, 40, (2, 4, 128), generator=torch.Generator().manual_seed(0))
    losses = [
        loadstone.compare(source, quantize=options, text=tokens[1], tokens=512).kl
        for options in ("q4_k_m", Quantization("q4_k_m", calibration=tokens[0]))
    ]
    assert losses[1] < losses[0]


def test_tensor_parallel_may_cut_within_a_block(source, ranks):
    options = {"device": "cpu", "dtype": "float32", "quantize": "q4_k_m"}

    def on_rank():
        model = loadstone.load(source, strategy="tp", **options)
        return outputs(model), model.model.layers[0].mlp.down_proj.weight.shape[1]

    for logits, width in ranks(2).run(on_rank):
        assert width == 384
        assert_close(logits, outputs(loadstone.load(source, **options)))


def test_embeddings_and_heads_are_quantized_unless_that_is_turned_off(source):
    plan = loadstone.plan(source, quantize="q4_k_m")
    assert (plan[EMBEDDING].encoding, plan["lm_head.weight"].encoding) == ("q4_k/g32", "q6_k/g16")
    plan = loadstone.plan(source, quantize=Quantization("q4_k_m", embeddings=False))
    assert (plan[EMBEDDING].encoding, plan["lm_head.weight"].dense_reason) == (None, "head")


def test_a_row_of_no_whole_blocks_stays_dense(tmp_path):
    plan = loadstone.plan(tiny_checkpoint(tmp_path, intermediate_size=80), quantize="q6_k")
    assert plan["model.layers.0.mlp.down_proj.weight"].dense_reason == "row is no multiple of 32"


def test_a_group_size_is_refused(source):
    with pytest.raises(OptionError, match="q8_0 has llama.cpp's own groups"):
        loadstone.plan(source, quantize=Quantization("q8_0", group_size=64))


@pytest.mark.parametrize(
    ("family", "wider"),
    [
        ("gpt2", "transformer.h.1.mlp.c_proj.weight"),
        ("bert", "encoder.layer.1.attention.self.value.weight"),
        ("t5", "decoder.block.1.layer.1.EncDecAttention.v.weight"),
    ],
)
def test_families_that_gguf_files_are_not_written_for_take_the_schemes(tmp_path, family, wider):
    found = encodings(loadstone.load(tiny_checkpoint(tmp_path, family), quantize="q4_k_m"))
    name = next(name for name in found if name.endswith(wider))
    assert found[name] in ("q6_k/g16", "int8/g32")
    assert found[name.replace(".1.", ".0.", 1)] in ("q4_k/g32", "int5/g32")


class TestConformance(QuantizerSuite):
    plugin, quantize, max_error = "gguf", "q4_k_m", 0.08

    @pytest.fixture
    def model(self):
        return tiny_model(**WIDE)
