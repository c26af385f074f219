"""What the plugin has no code for: cuts, adapters, quantizing, converting and the commands."""

import copy
import json
import subprocess
import sys

import gguf
import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import loadstone
from loadstone import OptionError, Region, Shard, hookimpl
from loadstone.pipeline.inspection import inspect
from tests.folders import assert_same_state, encodings, forbid_rounding
from tests.gguf_plugin.writing import original, write
from tests.models import assert_identical, outputs, randomised, reference
from tests.rounding import assert_close


class Cut:
    def __init__(self, dim, start, stop):
        self.span = dim, start, stop

    @hookimpl
    def shard_param(self, param):
        if "_proj" in param.name:
            return Shard(Region.whole(param.shape).along(*self.span))
        return None


@pytest.mark.parametrize(
    ("kind", "span", "dense"),
    [
        *(
            (kind, span, False)
            for kind in ("Q4_0", "Q8_0")
            for span in ((0, 16, 32), (0, 5, 27), (1, 32, 64))
        ),
        ("Q8_0", (1, 7, 41), True),
    ],
)
def test_a_shard_holds_the_same_values_as_the_whole(gguf_files, kind, span, dense):
    (path, whole), (dim, start, stop) = gguf_files[kind], span
    model = loadstone.load(path, dtype="float32", dequantize=dense, plugins=[Cut(*span)])
    names = [name for name, _ in whole.named_modules() if name.endswith("_proj")]
    assert len(names) == 14
    for name in names:
        expected = whole.get_submodule(name).weight.narrow(dim, start, stop - start)
        assert torch.equal(model.get_submodule(name).weight, expected), name
    assert bool(encodings(model)) != dense


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_tensor_parallel_gives_the_logits_of_transformers(gguf_files, ranks, kind):
    (path, whole), options = gguf_files[kind], {"dtype": "float32", "dequantize": kind == "Q8_0"}

    def on_rank():
        model = loadstone.load(path, device="cpu", strategy="tp", **options)
        layer = model.model.layers[0]
        widths = layer.self_attn.o_proj.weight.shape[1], layer.mlp.down_proj.weight.shape[1]
        return outputs(model), widths, any(e.encoding for e in loadstone.report(model).entries)

    logits, widths, low_bit = zip(*ranks(2).run(on_rank), strict=True)
    assert [sum(parts) for parts in zip(*widths, strict=True)] == [64, 96]
    assert low_bit == (kind == "Q4_0",) * 2
    for each in logits:
        (assert_close if kind == "Q4_0" else torch.testing.assert_close)(each, outputs(whole))


def test_a_shard_reads_only_its_rows(gguf_files):
    name = "model.layers.0.mlp.down_proj.weight"
    # A packed weight is read in whole rows.
    cases = ("Q8_0", (1, 32, 64), 64 * 3 * 34), ("Q4_0", (0, 16, 32), 16 * 3 * 18)
    for kind, span, size in cases:
        assert loadstone.plan(gguf_files[kind][0], plugins=[Cut(*span)])[name].read_bytes == size


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_a_plan_reads_the_header_and_a_load_each_byte_once(gguf_files, reads, kind):
    path = gguf_files[kind][0]
    reader = gguf.GGUFReader(path)
    weights = sum(tensor.n_bytes for tensor in reader.tensors)
    assert loadstone.plan(path).read_bytes == weights
    assert max(offset + size for _, offset, size in reads) <= 1 << 14 < weights // 3
    planning = sum(size for *_, size in reads)
    loadstone.load(path, mmap=False)
    assert sum(size for *_, size in reads) == 2 * planning + weights


def test_a_file_is_dequantized_or_rounded_again_on_request(gguf_files, tmp_path):
    path, dense = gguf_files["Q8_0"]
    loadstone.convert(path, tmp_path, dtype="float32", dequantize=True)
    assert_identical(reference(tmp_path), dense)
    options = {"quantize": "int4", "dtype": "float32"}
    with pytest.warns(loadstone.LoadstoneWarning, match="rounds it a second time"):
        model = loadstone.load(path, dequantize=True, **options)
    assert_same_state(model, loadstone.load(tmp_path, **options))


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_q4_0_converts_to_an_int4_folder(tmp_path, monkeypatch, family):
    path = write(tmp_path / "x.gguf", original(family), Type.Q4_0)
    forbid_rounding(monkeypatch)
    loadstone.convert(path, tmp_path / "out")
    assert_same_state(loadstone.load(tmp_path / "out"), loadstone.load(path))


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_an_adapter_gives_pefts_outputs(gguf_files, tmp_path, kind):
    path, base = gguf_files[kind]
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "k_proj", "down_proj"])
    expected = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for name, module in expected.named_modules():
        if name.endswith("lora_B"):
            randomised(module)
    expected.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    options = {"lora": tmp_path / "lora", "dtype": "float32", "dequantize": kind == "Q8_0"}
    model = loadstone.load(path, **options)
    assert isinstance(model, peft.PeftModel) == (kind == "Q4_0")
    if kind == "Q4_0":
        assert_close(outputs(model), outputs(expected))
        with pytest.raises(OptionError, match="low-bit already"):
            loadstone.convert(path, tmp_path / "merged", **options)
    else:
        loadstone.convert(path, tmp_path / "merged", **options)
        for each in (model, reference(tmp_path / "merged")):
            torch.testing.assert_close(outputs(each), outputs(expected))


def test_inspect_shows_the_stored_types_even_of_an_unknown_model(tmp_path, tiny_llama):
    path = write(tmp_path / "x.gguf", tiny_llama, Type.Q4_0, {"general.architecture": "falcon"})
    found = inspect(loadstone.LoadRequest(path))
    stored = [each for each in gguf.GGUFReader(path).tensors if each.tensor_type == Type.Q4_0]
    assert found.dtypes.keys() == {"Q4_0", "float32"}
    assert found.dtypes["Q4_0"]["bytes"] == sum(each.n_bytes for each in stored)
    assert "architecture 'falcon'" in found.problems[0]


def test_discovery_imports_neither_torch_nor_the_gguf_library():
    code = (
        "import json, sys, loadstone; loadstone.PluginManager();"
        "print(json.dumps([name in sys.modules for name in ('loadstone_gguf', 'torch', 'gguf')]))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == [True, False, False]


def test_a_checkpoint_of_another_format_lists_no_gguf_step(llama):
    assert "transformers" in (steps := inspect(loadstone.LoadRequest(str(llama))).steps)
    assert not [step for step in steps if "gguf" in step]
