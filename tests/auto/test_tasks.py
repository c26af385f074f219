"""transformers' usual code for each task gives the same outputs with the import changed."""

import warnings

import pytest
import torch
import transformers

import loadstone
from loadstone import LoadstoneWarning
from loadstone.testing import tiny_checkpoint
from tests.models import edit_weights, randomised, saved

TEXT = "My name is Ada."
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SIZES["num_attention_heads"] = 4
VISION = {**SIZES, "image_size": 16, "patch_size": 8}
SPEECH = {**SIZES, "conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
SPEECH["num_conv_pos_embedding_groups"] = 2


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _save(model, folder):
    randomised(model, 0).save_pretrained(folder)


def _with_tokenizer(family, kind=None):
    def make(folder):
        tiny_checkpoint(folder, family)
        if kind is not None:
            _save(
                getattr(transformers, kind)(transformers.AutoConfig.from_pretrained(folder)), folder
            )

    return make


def _encode(library, folder):
    tokenizer = library.AutoTokenizer.from_pretrained(folder)
    return tokenizer(TEXT, return_tensors="pt", return_token_type_ids=False)


def _forward(library, model, folder):
    return model(**_encode(library, folder))[0]


def _generate(library, model, folder):
    return model.generate(**_encode(library, folder), max_new_tokens=5)


def _chat(library, model, folder):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    inputs = library.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": TEXT}], chat_template=template, return_tensors="pt"
    )
    return model.generate(**inputs.to(model.device), max_new_tokens=5)


def _through(task):
    def run(library, model, folder):
        tokenizer = library.AutoTokenizer.from_pretrained(folder)
        return transformers.pipeline(task, model=model, tokenizer=tokenizer)(TEXT)

    return run


def _transcribe(library, model, folder):
    shape = 1, model.config.num_mel_bins, 2 * model.config.max_source_positions
    return model.generate(_noise(*shape), max_new_tokens=4)


def _llava(folder):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**SIZES, vocab_size=64),
        image_token_index=63,
    )
    _save(transformers.LlavaForConditionalGeneration(config), folder)


def _describe(library, model, folder):
    ids = torch.tensor([[1, 63, 63, 63, 63, 7]])
    return model.generate(ids, pixel_values=_noise(1, 3, 16, 16), max_new_tokens=4)


def _wav2vec2(folder):
    _save(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SPEECH)), folder)


def _vit(folder):
    _save(transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)), folder)


TASKS = {
    "generation": ("ForCausalLM", _with_tokenizer("gpt2"), _generate),
    "chat": ("ForCausalLM", _with_tokenizer("llama"), _chat),
    "translation": ("ForSeq2SeqLM", _with_tokenizer("t5"), _generate),
    "embeddings": ("", _with_tokenizer("bert", "BertModel"), _forward),
    "masked words": ("ForMaskedLM", _with_tokenizer("bert"), _forward),
    "classification": (
        "ForSequenceClassification",
        _with_tokenizer("bert", "BertForSequenceClassification"),
        _through("text-classification"),
    ),
    "entities": (
        "ForTokenClassification",
        _with_tokenizer("bert", "BertForTokenClassification"),
        _through("token-classification"),
    ),
    "questions": (
        "ForQuestionAnswering",
        _with_tokenizer("bert", "BertForQuestionAnswering"),
        _forward,
    ),
    "speech": ("ForSpeechSeq2Seq", lambda folder: saved(folder, "whisper"), _transcribe),
    "speech by CTC": ("ForCTC", _wav2vec2, lambda _, model, __: model(_noise(1, 400)).logits),
    "vision": (
        "ForImageClassification",
        _vit,
        lambda _, model, __: model(_noise(1, 3, 16, 16)).logits,
    ),
    "vision-language": ("ForImageTextToText", _llava, _describe),
}


def _assert_equal(found, expected):
    assert torch.equal(found, expected) if torch.is_tensor(expected) else found == expected


@pytest.mark.parametrize("task", TASKS)
def test_a_task_gives_the_same_outputs_whole_and_offloaded(tmp_path, task):
    suffix, make, run = TASKS[task]
    make(tmp_path)

    @torch.no_grad()
    def outputs(library, **keywords):
        kind = getattr(library, f"AutoModel{suffix}")
        return run(library, kind.from_pretrained(tmp_path, dtype="auto", **keywords), tmp_path)

    expected = outputs(transformers, device_map="auto")
    _assert_equal(outputs(loadstone, device_map="auto"), expected)
    if torch.is_tensor(expected):  # A pipeline takes no model that is wholly on the disk.
        torch.testing.assert_close(outputs(loadstone, max_memory={"cpu": 0}), expected)


def test_a_speech_model_opens_without_the_mask_that_only_training_reads(tmp_path):
    _wav2vec2(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.pop("wav2vec2.masked_spec_embed") is None)
    with pytest.warns(LoadstoneWarning, match="masked_spec_embed.*Inference does not depend"):
        model = loadstone.AutoModelForCTC.from_pretrained(tmp_path)
    expected = transformers.AutoModelForCTC.from_pretrained(tmp_path)
    assert torch.equal(model(_noise(1, 400)).logits, expected(_noise(1, 400)).logits)


def test_an_encoder_opens_without_the_pooler_that_its_decoder_never_reads(tmp_path):
    decoder = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=4, vocab_size=64)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION), decoder
    )
    _save(transformers.VisionEncoderDecoderModel(config), tmp_path)
    edit_weights(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "pooler" not in k})
    inputs = {"pixel_values": _noise(1, 3, 16, 16), "decoder_input_ids": torch.tensor([[1, 2]])}
    with warnings.catch_warnings(action="ignore"):
        models = [
            library.AutoModelForImageTextToText.from_pretrained(tmp_path)
            for library in (loadstone, transformers)
        ]
    assert torch.equal(*(model(**inputs).logits for model in models))


@pytest.mark.skipif(transformers.utils.is_timm_available(), reason="timm is installed")
def test_a_timm_repository_asks_for_timm(llama):
    (llama / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    with pytest.raises(loadstone.OptionError, match="pip install timm"):
        loadstone.AutoModel.from_pretrained(llama)
