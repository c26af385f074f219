"""A saved model is the same model when it is loaded again."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import loadstone
from loadstone import (
    CheckpointError,
    LoadstoneError,
    LoadstoneWarning,
    Quantization,
    Region,
    Shard,
    hookimpl,
)
from tests.folders import (
    assert_same_state,
    encodings,
    forbid_rounding,
    reloaded,
    task_outputs,
    tiny_moe,
)
from tests.models import assert_identical, edit_json, edit_weights, outputs, reference, saved, tiny
from tests.rounding import assert_close, dequantized, rounded

UP = "model.layers.1.mlp.up_proj.weight"
TASKS = [
    ("AutoModel", "bert", "BertModel"),
    ("AutoModelForCausalLM", "llama", None),
    ("AutoModelForCausalLM", "gpt2", None),
    ("AutoModelForCausalLM", "mixtral", None),
    ("AutoModelForCausalLM", "falcon", None),
    ("AutoModelForSeq2SeqLM", "t5", None),
    ("AutoModelForSeq2SeqLM", "bart", None),
    ("AutoModelForSpeechSeq2Seq", "whisper", None),
    ("AutoModelForMaskedLM", "bert", None),
    *(
        (f"AutoModelFor{task}", "bert", f"BertFor{task}")
        for task in (
            "SequenceClassification",
            "QuestionAnswering",
            "NextSentencePrediction",
            "MultipleChoice",
            "TokenClassification",
        )
    ),
]
REOPEN = """
import pathlib, sys, warnings, torch, loadstone
from tests.folders import encodings, task_outputs

warnings.simplefilter("error", loadstone.LoadstoneWarning)
loadstone.SymmetricInt.encode = None
root, found = pathlib.Path(sys.argv[1]), {}
for folder in root.glob("Auto*"):
    model = getattr(loadstone, folder.name.split("-")[0]).load_low_bit(folder, device="cpu")
    found[folder.name] = type(model).__name__, encodings(model), task_outputs(model)
torch.save(found, root / "found.pt")
"""


def test_every_auto_class_gives_the_same_bits_in_a_new_process(tmp_path):
    expected, source = {}, tmp_path / "source"
    for auto, family, name in TASKS:
        for scheme in ("sym_int4", "sym_int8"):
            dense = tiny(family, name)
            dense.save_pretrained(source)
            kind = getattr(loadstone, auto)
            model = kind.from_pretrained(source, load_in_low_bit=scheme, device="cpu")
            found = task_outputs(model)
            assert_close(found, task_outputs(dequantized(dense, loadstone.report(model))))
            case = f"{auto}-{family}-{scheme}"
            expected[case] = type(dense).__name__, encodings(model), found
            model.save_low_bit(tmp_path / case)
            del model
            shutil.rmtree(source, ignore_errors=True)  # Windows keeps a file that is mapped.

    command = [sys.executable, "-c", REOPEN, tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reopened = torch.load(tmp_path / "found.pt")
    assert reopened.keys() == expected.keys()
    for case, (name, encoded, values) in expected.items():
        assert reopened[case][:2] == (name, encoded), case
        assert torch.equal(reopened[case][2], values), case


@pytest.mark.parametrize("spaces", [0, 8])
def test_where_a_head_lies_in_its_file_changes_no_bit(llama, tmp_path, spaces):
    # For a single token, float32 matmul sums in an order that depends on the weight's address.
    data = (llama / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    header = (size + spaces).to_bytes(8, "little") + data[8 : 8 + size] + b" " * spaces
    (llama / "model.safetensors").write_bytes(header + data[8 + size :])
    model, token = loadstone.load(llama, quantize="int8", device="cpu"), torch.tensor([[3]])
    assert torch.equal(reloaded(model, tmp_path / "out")(token).logits, model(token).logits)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2", "t5", "whisper"])
def test_a_dense_folder_is_what_transformers_would_save(tmp_path, family):
    source, out = saved(tmp_path / "source", family, torch.bfloat16), tmp_path / "out"
    loadstone.save(loadstone.load(source), out)
    assert_identical(reference(out), reference(source))
    ours, theirs = (load_file(each / "model.safetensors") for each in (out, source))
    assert ours.keys() == theirs.keys()


@pytest.mark.parametrize("scheme", ["int4", "int8"])
@pytest.mark.parametrize(
    "kind", ["Qwen3Moe", "GptOss", "Llama4", "GraniteMoe", "DeepseekV3", "JetMoe"]
)
def test_stacked_experts_are_packed_and_come_back(tmp_path, kind, scheme):
    dense = tiny_moe(kind)
    dense.save_pretrained(tmp_path / "source")
    model = loadstone.load(tmp_path / "source", quantize=scheme, device="cpu")
    stacks = [e for e in loadstone.report(model).entries if len(e.shape) == 3]
    assert stacks
    assert all(entry.encoding for entry in stacks)
    for layer in dense.model.layers if kind == "Llama4" else ():
        layer.feed_forward.experts.is_transposed = True  # They are, but the class does not say.
    dequantized(dense, loadstone.report(model))
    for entry in stacks:
        module, _, attribute = entry.name.rpartition(".")
        weight = getattr(model.get_submodule(module), attribute)
        assert torch.equal(weight, dense.get_parameter(entry.name))
    assert_close(outputs(model), outputs(dense))
    assert_same_state(reloaded(model, tmp_path / "out"), model)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize(
    "options",
    [
        Quantization("int4"),
        Quantization("int8"),
        Quantization("int4", group_size=7),
        Quantization("int4", group_size=128),
        Quantization("int4", group_size=260),
        Quantization("int8", group_size=16),
    ],
    ids=lambda options: f"{options.scheme}-{options.group_size}",
)
def test_odd_shapes_and_group_sizes(tmp_path, family, options):
    sizes = {"n_inner" if family == "gpt2" else "intermediate_size": 261}
    model = loadstone.load(saved(tmp_path / "source", family, **sizes), quantize=options)
    assert_same_state(reloaded(model, tmp_path / "out"), model)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_shards_have_an_index_and_keep_to_their_size(tmp_path, quantize):
    model = loadstone.load(saved(tmp_path / "source", "mixtral"), quantize=quantize)
    out = tmp_path / "out"
    loadstone.save(model, out, max_shard_bytes=40_000)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert len(sizes) > 2
    assert max(sizes) <= 40_000
    assert index["metadata"]["total_size"] == sum(sizes)
    assert index["weight_map"] == {key: name for name, shard in shards.items() for key in shard}
    assert_same_state(loadstone.load(out), model)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_tied_weights_are_stored_once(tmp_path, quantize):
    model = loadstone.load(saved(tmp_path / "source", tie_word_embeddings=True), quantize=quantize)
    again = reloaded(model, tmp_path / "out")
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert "lm_head.weight" not in load_file(tmp_path / "out" / "model.safetensors")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_pair_that_the_config_ties_in_vain_stays_apart(llama, tmp_path, quantize):
    expected = reference(llama)
    edit_json(llama / "config.json", tie_word_embeddings=True)
    with pytest.warns(LoadstoneWarning, match="untied"):
        model = loadstone.load(llama, quantize=quantize, device="cpu")
    with pytest.warns(LoadstoneWarning, match="untied"):
        again = reloaded(model, tmp_path / "out")
    assert torch.equal(again.lm_head.weight, expected.lm_head.weight)
    assert torch.equal(again.model.embed_tokens.weight, expected.model.embed_tokens.weight)


def test_modules_kept_in_float32_keep_their_bits(tmp_path):
    source = saved(tmp_path / "source", "t5")
    model = loadstone.load(source, dtype="fp16", quantize="int4", device="cpu")
    again = reloaded(model, tmp_path / "out")
    name = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    assert again.dtype == torch.float16
    assert torch.equal(again.get_parameter(name), reference(source).get_parameter(name))
    assert_same_state(again, model)


def test_what_changed_since_loading_is_saved(llama, tmp_path):
    model = loadstone.load(llama, quantize="int4").to(torch.bfloat16)
    model.model.norm.weight.data.fill_(3)
    model.generation_config.max_new_tokens = 7
    again = reloaded(model, tmp_path / "out")
    assert (again.dtype, again.generation_config.max_new_tokens) == (torch.bfloat16, 7)
    ours, theirs = again.state_dict(), model.state_dict()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_the_dtype_is_not_taken_from_one_upcast_parameter(tmp_path):
    model = loadstone.load(saved(tmp_path / "source", dtype=torch.bfloat16), quantize="int8")
    model.model.embed_tokens.float()
    assert reloaded(model, tmp_path / "out").lm_head.weight.dtype == torch.bfloat16


@pytest.fixture
def low_bit(llama, tmp_path):
    loadstone.convert(llama, tmp_path / "low", quantize=Quantization("int4", group_size=16))
    return tmp_path / "low"


@pytest.mark.parametrize("quantize", [None, "int4", "sym_int4", Quantization(group_size=16)])
def test_asking_for_the_saved_scheme_rounds_nothing(llama, low_bit, monkeypatch, quantize):
    expected = loadstone.load(llama, quantize=Quantization("int4", group_size=16))
    forbid_rounding(monkeypatch)
    assert_same_state(loadstone.load(low_bit, quantize=quantize), expected)


@pytest.mark.parametrize(
    ("quantize", "bits", "size"), [("int8", 8, None), (Quantization(group_size=32), 4, 32)]
)
def test_another_scheme_rounds_again_and_warns(llama, low_bit, quantize, bits, size):
    with pytest.warns(LoadstoneWarning, match="int4/g16.*second time"):
        model = loadstone.load(low_bit, quantize=quantize, device="cpu")
    once = rounded(reference(llama).get_parameter(UP), 4, 16)
    assert torch.equal(model.model.layers[1].mlp.up_proj.weight, rounded(once, bits, size))


@pytest.mark.parametrize(
    "parts", [["_packed"], ["_scale"], ["_shape"], ["_packed", "_scale", "_shape"]]
)
def test_an_absent_part_is_named(low_bit, parts):
    edit_weights(low_bit, lambda tensors: [tensors.pop(UP + part) for part in parts])
    with pytest.raises(CheckpointError, match=UP + parts[0] * (len(parts) == 1)):
        loadstone.load(low_bit)


@pytest.mark.parametrize("scheme", ["int4", "int8"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("family", "module"),
    [("llama", "model.layers.0.mlp.down_proj"), ("gpt2", "transformer.h.0.mlp.c_proj")],
)
def test_a_shard_of_a_low_bit_folder_holds_the_same_values(
    tmp_path, monkeypatch, family, module, dim, scheme
):
    class Cut:
        @hookimpl
        def shard_param(self, param):
            if param.name == f"{module}.weight":
                return Shard(Region.whole(param.shape).along(dim, 32, 64))
            return None

    source = saved(tmp_path / "source", family)
    whole = dequantized(reference(source), loadstone.convert(source, tmp_path, quantize=scheme))
    forbid_rounding(monkeypatch)
    model = loadstone.load(tmp_path, plugins=[Cut()], device="cpu")
    assert encodings(model)[f"{module}.weight"].startswith(scheme)
    expected = whole.get_submodule(module).weight.narrow(dim, 32, 32)
    assert torch.equal(model.get_submodule(module).weight, expected)
    with pytest.raises(LoadstoneError, match=f"only a part of {module}"):
        loadstone.save(model, tmp_path / "part")


def test_save_pretrained_writes_a_model_or_its_backbone(llama, low_bit, tmp_path):
    for index, model in enumerate(
        (loadstone.load(llama, quantize="int8"), loadstone.load(low_bit))
    ):
        for part in (model, model.model):
            part.save_pretrained(folder := tmp_path / f"{type(part).__name__}{index}")
            assert torch.equal(outputs(loadstone.load(folder)), outputs(part))


def test_a_part_of_a_low_bit_model_is_saved_as_its_own_class(llama, tmp_path):
    base = loadstone.load(llama, quantize="int4").model
    again = reloaded(base, tmp_path / "out")
    assert type(again) is transformers.LlamaModel
    assert torch.equal(again.layers[0].mlp.up_proj.weight, base.layers[0].mlp.up_proj.weight)


def add_tokenizer(folder):
    words = Tokenizer(models.WordLevel({"?": 0, "load": 1, "stone": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    templates = {"default": "load", "tool_use": "stone"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=templates
    )
    tokenizer.save_pretrained(folder)
    return templates


def test_the_tokenizer_travels_from_folder_to_folder(llama, tmp_path, monkeypatch):
    templates = add_tokenizer(llama)
    monkeypatch.chdir(llama.parent)
    model = loadstone.load(llama.name, quantize="int4")
    monkeypatch.chdir(llama)
    loadstone.save(reloaded(model, tmp_path / "first"), tmp_path / "second")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "second")
    assert tokenizer("stone load").input_ids == [2, 1]
    assert tokenizer.chat_template == templates


def test_the_tokenizer_may_come_with_the_config(llama, tmp_path, monkeypatch):
    add_tokenizer(llama)
    (tmp_path / "bare").mkdir()
    shutil.copy(llama / "model.safetensors", tmp_path / "bare")
    monkeypatch.chdir(tmp_path)
    model = loadstone.load("bare", config=llama.name)
    monkeypatch.chdir(llama)
    loadstone.save(model, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("stone").input_ids == [2]


def test_a_tokenizer_takes_its_code_along_without_running_it(llama, tmp_path):
    classes = {"AutoTokenizer": ["tokenization_acme.AcmeTokenizer", None]}
    (llama / "tokenizer_config.json").write_text(json.dumps({"auto_map": classes}))
    (llama / "tokenization_acme.py").write_text("raise SystemExit")
    loadstone.convert(llama, tmp_path / "out")
    assert (tmp_path / "out" / "tokenization_acme.py").read_text() == "raise SystemExit"


def test_a_model_of_transformers_whose_source_is_gone_lacks_only_its_files(llama, tmp_path):
    model = reference(llama)
    shutil.rmtree(llama)
    with pytest.warns(LoadstoneWarning, match="without the tokenizer"):
        assert_identical(reloaded(model, tmp_path / "out"), model)


@pytest.mark.hub
def test_a_processor_travels_from_the_hub(tmp_path):
    name = "openai/whisper-tiny"
    model = loadstone.load(name, quantize="int8")
    assert_same_state(reloaded(model, tmp_path), model)
    ours, theirs = map(transformers.AutoProcessor.from_pretrained, (tmp_path, name))
    assert ours.tokenizer("A lodestone").input_ids == theirs.tokenizer("A lodestone").input_ids
    assert ours.tokenizer.normalize("colour") == "color"
    assert ours.feature_extractor.to_dict() == theirs.feature_extractor.to_dict()
    generation = transformers.GenerationConfig.from_pretrained
    assert generation(tmp_path).lang_to_id == generation(name).lang_to_id


ACME = """
import torch, transformers
from .parts.scale import FACTOR

class AcmeConfig(transformers.PreTrainedConfig):
    model_type = "acme"

class AcmeModel(transformers.PreTrainedModel):
    config_class = AcmeConfig

    def __init__(self, config):
        super().__init__(config)
        self.dense = torch.nn.Linear(32, 16, bias=False)
        self.norm = torch.nn.LayerNorm(16)
        self.post_init()

    def forward(self, x):
        return self.norm(self.dense(x)) * FACTOR
"""


def test_remote_code_travels_and_still_needs_trust(tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone.model.remote_code.HF_MODULES_CACHE", tmp_path / "modules")
    source, out = tmp_path / "source", tmp_path / "out"
    (source / "parts").mkdir(parents=True)
    (source / "parts" / "scale.py").write_text("FACTOR = 10")
    (source / "acme.py").write_text(ACME)
    classes = {"AutoConfig": "acme.AcmeConfig", "AutoModel": "acme.AcmeModel"}
    (source / "config.json").write_text(json.dumps({"model_type": "acme", "auto_map": classes}))
    values = torch.linspace(-1, 1, 512).view(16, 32)
    tensors = {"dense.weight": values, "norm.weight": values[3, :16], "norm.bias": values[9, :16]}
    torch.save(tensors, source / "pytorch_model.bin")
    options = {"trust_remote_code": True, "device": "cpu"}
    model = loadstone.load(source, quantize="int4", dtype="bf16", mmap=False, **options)
    loadstone.save(model, out)
    shutil.rmtree(source)

    with pytest.raises(CheckpointError, match="trust_remote_code=True"):
        loadstone.load(out)
    assert (out / "parts" / "scale.py").is_file()
    inputs = values.bfloat16()
    assert torch.equal(loadstone.load(out, **options)(inputs), model(inputs))


def test_a_skipped_module_of_a_low_bit_folder_is_dequantized(llama, low_bit):
    model = loadstone.load(low_bit, quantize=Quantization(skip="up_proj"), device="cpu")
    assert torch.equal(model.get_parameter(UP), rounded(reference(llama).get_parameter(UP), 4, 16))
