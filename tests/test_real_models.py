"""Five published models: identical to transformers when dense, and useful when low-bit."""

import pytest
import torch
import transformers

import loadstone
from tests.models import assert_identical, reference

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:.*does not use these tensors")]

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
T5, BERT, WHISPER = "google-t5/t5-small", "google-bert/bert-base-uncased", "openai/whisper-tiny"

every_precision = pytest.mark.parametrize("quantize", [None, "int8", "int4"])


@pytest.mark.parametrize("name", [SMOL, GPT2, T5, BERT, WHISPER])
def test_every_parameter_and_buffer_equals_from_pretrained(name):
    model, expected = loadstone.load(name), reference(name)
    assert_identical(model, expected)
    if expected.can_generate():
        assert model.generation_config == expected.generation_config


@every_precision
@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        (SMOL, [{"role": "user", "content": "What is the capital of France?"}], "Paris"),
        (GPT2, "Monday, Tuesday, Wednesday,", "Thursday"),
    ],
)
def test_text_generation_pipeline(name, prompt, answer, quantize):
    model = loadstone.load(name, quantize=quantize)
    generate = transformers.pipeline("text-generation", model=model, tokenizer=name)
    [result] = generate(prompt, max_new_tokens=10, do_sample=False, return_full_text=False)
    assert answer in result["generated_text"]


@every_precision
@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_translation(quantize, dtype):
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    inputs = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    tokens = loadstone.load(T5, quantize=quantize, dtype=dtype).generate(**inputs, max_new_tokens=9)
    assert tokenizer.decode(tokens[0], skip_special_tokens=True) == "Das Haus ist wunderbar."


@every_precision
def test_fill_mask_pipeline(quantize):
    model = loadstone.load(BERT, quantize=quantize)
    fill = transformers.pipeline("fill-mask", model=model, tokenizer=BERT)
    assert fill("Paris is the capital of [MASK].")[0]["token_str"] == "france"


@every_precision
def test_speech_pipeline(quantize):
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)

    def transcribe(model):
        return transformers.pipeline(
            "automatic-speech-recognition",
            model=model,
            tokenizer=processor.tokenizer,
            feature_extractor=processor.feature_extractor,
        )(
            torch.zeros(16000).numpy(),
            generate_kwargs={"max_new_tokens": 4, "num_beams": 1, "language": "en"},
        )["text"]

    assert transcribe(loadstone.load(WHISPER, quantize=quantize)) == transcribe(reference(WHISPER))
