"""The tensors of a written file, as the gguf library reads and decodes them."""

import gguf
import numpy as np
import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import loadstone
from loadstone import CheckpointError, OptionError, Quantization
from loadstone.testing import tiny_checkpoint, tiny_model
from tests.gguf_plugin.test_blocks import ENCODINGS, WIDE, files
from tests.gguf_plugin.writing import original, tensors_of
from tests.quantized.expected import CHECKPOINTS

pytestmark = pytest.mark.filterwarnings("ignore:.*no tokenizer")

SIZES = {"hidden_size": 64, "intermediate_size": 160}


def read(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types(path):
    return {t.tensor_type.name for name, t in read(path).items() if "ffn_down" in name}


def assert_holds(path, dense):
    """The file has exactly the values of a dense float32 model."""
    expected, found = tensors_of(dense), read(path)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(values.squeeze(), expected[name].squeeze(), name)


def dequantized(source, folder, **options):
    loadstone.convert(source, folder, **options)
    return loadstone.load(folder, dequantize=True, dtype="float32")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source"), **SIZES)


@pytest.mark.parametrize(("dtype", "kind"), [("fp32", "F32"), ("fp16", "F16"), ("bf16", "BF16")])
def test_dense_matrices_keep_their_dtype_and_norms_are_float32(tmp_path, source, dtype, kind):
    loadstone.convert(source, path := tmp_path / "x.gguf", dtype=dtype)
    assert_holds(path, loadstone.load(source, dtype=dtype).float())
    assert types(path) == {kind}
    assert read(path)["output_norm.weight"].tensor_type == Type.F32


@pytest.mark.parametrize(
    ("quantize", "kind"),
    [
        ("int4", "Q4_0"),
        ("int8", "Q8_0"),
        ("int2", "Q4_0"),
        ("asym_int3", "Q4_0"),
        ("asym_int4", "Q5_0"),
        ("int5", "Q5_0"),
        ("asym_int7", "Q8_0"),
        ("mxfp4", "MXFP4"),
        (Quantization("int4", group_size=128, embeddings=True), "Q4_0"),
        (Quantization("asym_int4", group_size=64), "Q5_0"),
        (Quantization("int4", calibration="self", calibration_tokens=64), "Q4_0"),
    ],
    ids=str,
)
def test_each_scheme_is_written_with_the_same_values(tmp_path, source, quantize, kind):
    report = loadstone.convert(source, path := tmp_path / "x.gguf", quantize=quantize)
    assert_holds(path, dequantized(source, tmp_path / "folder", quantize=quantize))
    assert types(path) == {kind}
    assert report.engines["llama.cpp"] is None


@pytest.mark.parametrize("kind", [kind for kind in ENCODINGS if kind != "NVFP4"])
def test_a_gguf_source_keeps_its_blocks(tmp_path, kind):
    source, _ = files(tmp_path, original(**WIDE), Type[kind])
    loadstone.convert(source, tmp_path / "converted.gguf", staging_bytes=1 << 20)
    loadstone.save(loadstone.load(source), tmp_path / "saved.gguf")
    for name in ("converted.gguf", "saved.gguf"):
        found = read(tmp_path / name)
        for tensor in read(source).values():
            if tensor.tensor_type == Type[kind]:
                assert found[tensor.name].tensor_type == Type[kind]
                np.testing.assert_array_equal(found[tensor.name].data, tensor.data)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("gptq-4", {"Q4_0"}),
        ("gptq-4-asym", {"Q5_0"}),
        ("gptq-2-asym", {"Q4_0"}),
        ("awq-gemm", {"Q5_0"}),
        ("mlx-4-tied", {"Q4_1"}),
    ],
)
def test_another_tools_weights_are_not_rounded_again(tmp_path, name, kinds):
    loadstone.convert(CHECKPOINTS / name, path := tmp_path / "x.gguf")
    assert_holds(path, loadstone.load(CHECKPOINTS / name, dequantize=True, dtype="float32"))
    assert types(path) == kinds


def test_a_type_that_cannot_stay_packed_is_written_dense_and_named(tmp_path):
    source, dense = files(tmp_path, original(**WIDE), Type.IQ3_S)
    report = loadstone.convert(source, path := tmp_path / "again.gguf", dtype="float32")
    assert_holds(path, dense)
    assert "dense here: model.embed_tokens.weight" in report.notes[-1]


def test_an_adapter_is_merged_before_the_rounding(tmp_path, source):
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear")
    adapted = peft.get_peft_model(loadstone.load(source), config)
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    with pytest.raises(OptionError, match="has adapters"):
        loadstone.save(adapted, tmp_path / "x.gguf")
    options = {"lora": adapter, "quantize": "int4"}
    loadstone.convert(source, path := tmp_path / "x.gguf", **options)
    assert_holds(path, dequantized(source, tmp_path / "folder", **options))


def test_save_writes_the_bytes_of_convert(tmp_path, source):
    loadstone.convert(source, tmp_path / "a" / "x.gguf", quantize="int4")
    loadstone.save(loadstone.load(source, quantize="int4"), tmp_path / "b" / "x.gguf")
    assert (tmp_path / "a" / "x.gguf").read_bytes() == (tmp_path / "b" / "x.gguf").read_bytes()


def with_scaled_rows(folder, rows, factor):
    model = loadstone.load(tiny_checkpoint(folder, **SIZES))
    model.model.layers[0].mlp.down_proj.weight.data[rows] *= factor
    model.save_pretrained(folder)
    return folder


def test_a_dead_row_moves_by_next_to_nothing_and_is_reported(tmp_path):
    source = with_scaled_rows(tmp_path / "source", 3, 1e-5)
    report = loadstone.convert(source, tmp_path / "x.gguf", quantize="int4")
    assert any("5 scales below" in note for note in report.notes)
    tensor = read(tmp_path / "x.gguf")["blk.0.ffn_down.weight"]
    exact = tensors_of(dequantized(source, tmp_path / "folder", quantize="int4"))[tensor.name]
    assert np.abs(gguf.dequantize(tensor.data, Type.Q4_0) - exact).max() <= 8 * 2**-25


@pytest.mark.parametrize(("factor", "message"), [(1e-5, "too small"), (1e9, "overflows")])
def test_scales_that_float16_would_spoil_are_refused(tmp_path, factor, message):
    source = with_scaled_rows(tmp_path / "source", slice(None), factor)
    with pytest.raises(CheckpointError, match=f"blk.0.ffn_down.weight.*{message}"):
        loadstone.convert(source, tmp_path / "x.gguf", quantize="int4")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    "quantize", ["nf4", "fp8", "nvfp4", "asym_int8", Quantization("int4", group_size=16)], ids=str
)
def test_an_encoding_that_no_block_holds_is_refused(tmp_path, source, quantize):
    with pytest.raises(OptionError, match="which GGUF cannot hold.*'int4', 'int8'"):
        loadstone.convert(source, tmp_path / "x.gguf", quantize=quantize)


def test_what_else_a_file_cannot_hold_is_refused_by_name(tmp_path, source):
    target = tmp_path / "x.gguf"
    with pytest.raises(OptionError, match="act-order"):
        loadstone.convert(CHECKPOINTS / "gptq-4-act-order", target)
    with pytest.raises(OptionError, match="rows of 72 values"):
        loadstone.convert(
            tiny_checkpoint(tmp_path / "odd", intermediate_size=72), target, quantize="int4"
        )
    with pytest.raises(OptionError, match="max_bytes"):
        loadstone.convert(source, target, quantize=Quantization(max_bytes=10**9))
    with pytest.raises(OptionError, match="GPT2LMHeadModel cannot.*LlamaForCausalLM"):
        loadstone.save(tiny_model("gpt2"), target)
    with pytest.raises(OptionError, match="LlamaModel cannot"):
        loadstone.save(tiny_model().model, target)
    with pytest.raises(OptionError, match="float64"):
        loadstone.convert(source, target, dtype=torch.float64)
    assert not target.exists()
