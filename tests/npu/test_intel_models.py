"""Whole models on the simulated Intel NPU."""

import copy
import itertools
import pickle

import loadstone_npu
import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models
from typer.testing import CliRunner

import loadstone
from loadstone import LoadstoneError, LoadstoneWarning, OptionError
from loadstone.cli import app
from tests.folders import encodings
from tests.models import TOKENS, inputs_for, outputs, reference, saved, tiny
from tests.rounding import dequantized

pytestmark = pytest.mark.usefixtures("has_openvino")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ELEMENTS = {"sym_int4": "i4", "sym_int8": "i8", "fp16": "f16", "fp32": "f32"}
TASKS = {
    "AutoModel": ("bert", "BertModel"),
    "AutoModelForCausalLM": ("llama", None),
    "AutoModelForSeq2SeqLM": ("t5", None),
    "AutoModelForSpeechSeq2Seq": ("whisper", None),
    "AutoModelForMaskedLM": ("bert", None),
    "AutoModelForSequenceClassification": ("bert", "BertForSequenceClassification"),
    "AutoModelForQuestionAnswering": ("bert", "BertForQuestionAnswering"),
    "AutoModelForNextSentencePrediction": ("bert", "BertForNextSentencePrediction"),
    "AutoModelForMultipleChoice": ("bert", "BertForMultipleChoice"),
    "AutoModelForTokenClassification": ("bert", "BertForTokenClassification"),
}


def assert_close(actual, expected, tolerance=0.005):
    """By default, equal up to float16 in every layer."""
    assert (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm()


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def weight_types(runs):
    return {run[1][1] for run in runs}


@pytest.mark.parametrize(
    ("name", "low_bit"),
    [
        *((name, "sym_int4") for name in TASKS),
        *zip(TASKS, itertools.cycle(["fp32", "sym_int8", "fp16"])),
    ],
)
def test_the_ten_auto_classes_agree_with_the_cpu(tmp_path, runs, name, low_bit):
    (family, kind), element = TASKS[name], ELEMENTS[low_bit]
    source = saved(tmp_path, family, model_class=kind)
    model = getattr(loadstone_npu, name).from_pretrained(source, load_in_low_bit=low_bit)
    expected = getattr(transformers, name).from_pretrained(source)
    if element.startswith("i"):
        dequantized(expected, loadstone.report(model))

    def result(each):
        choices = {"input_ids": torch.stack([TOKENS, TOKENS.flip(1)], dim=1)}
        with torch.no_grad():
            return each(**(choices if "Choice" in name else inputs_for(each)))[0]

    runs.clear()
    assert_close(result(model), result(expected), 0.02 if element == "f16" else 0.005)
    assert isinstance(model, type(expected))
    assert element in weight_types(runs)


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(("family", "products"), [("llama", 15), ("gpt2", 9), ("falcon", 5)])
def test_every_linear_layer_runs_on_the_npu(tmp_path, runs, family, products, quantize):
    model, expected = (
        loadstone.load(saved(tmp_path, family), quantize=quantize),
        reference(tmp_path),
    )
    if quantize:
        dequantized(expected, loadstone.report(model))
    assert_close(outputs(model), outputs(expected))
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        runs.clear()
        with mode():
            assert_close(model(TOKENS).logits, outputs(expected))
        assert len(runs) == products


def test_low_bit_experts_run_on_the_npu(tmp_path, runs):
    model = loadstone.load(saved(tmp_path, "mixtral"), device="npu", quantize="int8")
    assert_close(outputs(model), outputs(dequantized(reference(tmp_path), loadstone.report(model))))
    assert ((2 * 96, 64), "i8") in [run[1] for run in runs]


@pytest.mark.parametrize(("quantize", "types"), [(None, {"f16"}), ("int8", {"i8"})])
def test_a_bfloat16_checkpoint(tmp_path, runs, quantize, types):
    model = loadstone.load(saved(tmp_path, dtype=torch.bfloat16), device="npu", quantize=quantize)
    runs.clear()
    assert_close(outputs(model), outputs(reference(tmp_path, dtype=torch.float32)), 0.03)
    assert weight_types(runs) == types
    [note] = loadstone.report(model).notes
    assert "dtype='float16'" in note


def test_layers_that_a_class_keeps_in_float32_stay_on_the_cpu(tmp_path, runs):
    model = loadstone.load(saved(tmp_path, "t5"), device="npu", dtype="float16")
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    outputs(model)
    assert weight_types(runs) == {"f16"}
    assert "on the CPU: 2 that the model keeps in higher precision" in str(loadstone.report(model))


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_report_says_that_it_is_simulated(llama, quantize):
    report = loadstone.report(loadstone.load(llama, device="intel-npu", quantize=quantize))
    assert report.device == "intel-npu"
    assert "simulated on the CPU" in str(report)
    assert not report.mapped_bytes
    if quantize:
        entry = report["model.layers.0.mlp.up_proj.weight"]
        assert (entry.encoding, entry.compute_dtype) == ("int4/g128", "float16")
        assert "simulated" in entry.kernel


@pytest.mark.parametrize(("quantize", "encoding"), [("int4", "int4/g32"), ("int8", "int8/row")])
def test_a_folder_saved_on_the_cpu_loads_as_it_is(llama, tmp_path, runs, quantize, encoding):
    original = loadstone.load(llama, device="cpu", quantize=quantize)
    loadstone.save(original, tmp_path / "out")
    model = loadstone_npu.AutoModelForCausalLM.load_low_bit(tmp_path / "out")
    assert set(encodings(model).values()) == {encoding}
    assert_same_weights(model, original)
    runs.clear()
    assert_close(outputs(model), outputs(dequantized(reference(llama), loadstone.report(original))))
    assert f"i{quantize[-1]}" in weight_types(runs)


@pytest.mark.parametrize("low_bit", ["sym_int4", "fp16"])
def test_a_folder_saved_on_the_npu_loads_anywhere(llama, tmp_path, low_bit):
    model = loadstone_npu.AutoModelForCausalLM.from_pretrained(llama, load_in_low_bit=low_bit)
    model.save_low_bit(tmp_path / "out")
    assert torch.equal(outputs(loadstone.load(tmp_path / "out", device="npu")), outputs(model))
    assert_same_weights(loadstone.load(tmp_path / "out", device="cpu"), model)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m.to("cpu")]
)
def test_a_copy_stays_on_the_npu(llama, runs, duplicate):
    model = loadstone.load(llama, device="npu", quantize="int4")
    expected, twin = outputs(model), duplicate(model)
    outputs(twin)  # A graph takes one more run to check the second weight that it is given.
    runs.clear()
    assert torch.equal(outputs(twin), expected)
    assert len(runs) == 15


def test_a_model_may_be_cast_and_autocast(llama, runs):
    model, expected = loadstone.load(llama, device="npu"), outputs(reference(llama))
    with torch.autocast("cpu"):
        assert_close(outputs(model), expected, 0.03)
    runs.clear()
    assert_close(outputs(model.half()), expected, 0.02)
    assert weight_types(runs) == {"f16"}


@pytest.mark.parametrize("merge", [True, False])
def test_a_saved_adapter(llama, tmp_path, runs, merge):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny(), config).save_pretrained(tmp_path / "adapter")
    model = loadstone.load(llama, device="npu", lora=tmp_path / "adapter", merge_lora=merge)
    expected = peft.PeftModel.from_pretrained(reference(llama), tmp_path / "adapter")
    with torch.no_grad():
        assert_close(model(input_ids=TOKENS).logits, expected(input_ids=TOKENS).logits)
    assert len(runs) >= 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "tp"}, "no strategy="),
        ({"strategy": ["fsdp"]}, "no strategy="),
        ({"lora": peft.LoraConfig()}, "cannot train"),
        ({"lora": loadstone.Lora("adapter", trainable=True)}, "cannot train"),
        ({"dtype": "float64"}, "intel-npu has no float64"),
        ({"device": "npu:1"}, "1 visible intel-npu device"),
    ],
    ids=["tp", "fsdp", "new adapter", "trainable adapter", "float64", "index"],
)
def test_what_it_cannot_do_is_refused(llama, options, message):
    with pytest.raises(OptionError, match=message):
        loadstone.load(llama, **{"device": "npu", **options})


@pytest.mark.parametrize("options", [{"lora": peft.LoraConfig()}, {"freeze": "embed_tokens"}])
def test_auto_trains_elsewhere_and_says_so(llama, options):
    with pytest.warns(LoadstoneWarning, match="passes over intel-npu.*cannot train"):
        model = loadstone.load(llama, **options)
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    assert loadstone.report(model).device == "cpu"


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_backward_pass_is_refused(tmp_path, quantize, adapted):
    model = loadstone.load(saved(tmp_path, dtype=torch.bfloat16), device="npu", quantize=quantize)
    if adapted:
        model = peft.get_peft_model(model, peft.LoraConfig())
    loss = model.train()(input_ids=TOKENS, labels=TOKENS).loss
    with pytest.raises(LoadstoneError, match="Intel NPU, which cannot train.*device='cpu'"):
        loss.backward()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_model_that_is_filled_again_stays_on_the_npu(
    llama, tmp_path, runs, monkeypatch, quantize
):
    model, other = loadstone.load(llama, device="npu"), saved(tmp_path / "other", seed=1)
    monkeypatch.setenv("LOADSTONE_DEVICE", "cpu")
    report = loadstone.report(loadstone.load_into(model, other, quantize=quantize))
    assert report.device == "intel-npu"
    expected = dequantized(reference(other), report) if quantize else reference(other)
    assert_close(outputs(model), outputs(expected))
    runs.clear()
    outputs(model)
    assert len(runs) == 15


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_model_on_the_npu_is_not_taken_for_one_on_the_cpu(llama, quantize):
    model = loadstone.load(llama, device="npu", quantize=quantize)
    expected = outputs(model)
    with pytest.raises(OptionError, match="Intel NPU .* takes no strategy="):
        loadstone.distribute(model, "ddp")
    with pytest.raises(OptionError, match="computes on the Intel NPU.*anew with device='cpu'"):
        loadstone.distribute(model, "ddp", device="cpu")
    assert torch.equal(outputs(model), expected)


def test_a_layer_on_the_npu_is_not_reported_to_be_on_the_cpu(llama, tmp_path):
    head = loadstone.load(llama, device="npu").lm_head
    torch.save(head.state_dict(), tmp_path / "head.pt")
    with pytest.raises(OptionError, match="computes on the Intel NPU.*device='npu'"):
        loadstone.load_into(head, tmp_path / "head.pt")


def test_run_says_that_it_is_simulated(llama):
    words = Tokenizer(models.WordLevel({"?": 0, "sky": 5}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(llama)
    result = CliRunner().invoke(app, ["run", str(llama), "--prompt=sky", "--max-new-tokens=2"])
    assert result.exit_code == 0, result.exception
    assert " ".join(result.output.split()).endswith("on the Intel NPU (simulated on the CPU).")


@pytest.mark.parametrize(("option", "variable"), [("npu", ""), ("auto", "npu")])
def test_a_model_without_linear_layers_is_refused(tmp_path, monkeypatch, option, variable):
    monkeypatch.setenv("LOADSTONE_DEVICE", variable)
    model = torch.nn.Embedding(2, 2)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    with pytest.raises(OptionError, match="Embedding has no linear layer"):
        loadstone.load_into(model.to("meta"), tmp_path / "model.pt", device=option)


@pytest.mark.parametrize("keywords", [{"device_map": "auto"}, {"device_map": 0}, {"device": "npu"}])
def test_the_auto_classes_take_any_name_for_the_npu(llama, monkeypatch, keywords):
    monkeypatch.setenv("LOADSTONE_DEVICE", "cpu")
    model = loadstone_npu.AutoModelForCausalLM.from_pretrained(llama, **keywords)
    assert loadstone.report(model).device == "intel-npu"


@pytest.mark.parametrize("keywords", [{"device_map": "cpu"}, {"device": "cuda:0"}])
def test_the_auto_classes_refuse_other_devices(llama, keywords):
    with pytest.raises(OptionError, match="only on npu.*use loadstone.AutoModelForCausalLM"):
        loadstone_npu.AutoModelForCausalLM.from_pretrained(llama, **keywords)


@pytest.mark.hub
@pytest.mark.parametrize("low_bit", ["sym_int4", "sym_int8"])
def test_smollm2_generates_sensible_text(runs, low_bit):
    model = loadstone_npu.AutoModelForCausalLM.from_pretrained(SMOL, load_in_low_bit=low_bit)
    generate = transformers.pipeline("text-generation", model=model, tokenizer=SMOL)
    prompt = [{"role": "user", "content": "What is the capital of France?"}]
    runs.clear()
    [result] = generate(prompt, max_new_tokens=6, do_sample=False, return_full_text=False)
    assert "The capital of France is Paris" in result["generated_text"]
    assert weight_types(runs) == {f"i{low_bit[-1]}"}
