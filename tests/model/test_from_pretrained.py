"""Classes whose ``from_pretrained`` does more than transformers' own."""

import gc
import json
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import loadstone
from loadstone import CheckpointError, LoadstoneWarning
from tests.models import TOKENS, assert_identical, edit_json, outputs, reference
from tests.sweep.shrink import tiny_model

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}


class Calibrated(transformers.LlamaForCausalLM):
    def __init__(self, config, voice=None):
        super().__init__(config)
        self.voice = voice

    @classmethod
    def from_pretrained(cls, path, *args, **keywords):
        settings = json.loads(Path(path, "calibration.json").read_text())
        if "eps" in settings:
            keywords["config"].rms_norm_eps = settings["eps"]
            keywords.update(voice="low", dtype=torch.bfloat16)
        model = super().from_pretrained(path, *args, **keywords)
        model.model.norm.weight.data *= settings["gain"]
        return model


@pytest.mark.parametrize("settings", [{"gain": 3}, {"gain": 3, "eps": 0.5}])
def test_what_a_class_does_before_and_after_takes_effect(llama, settings):
    (llama / "calibration.json").write_text(json.dumps(settings))
    expected = Calibrated.from_pretrained(llama, config=reference(llama).config)
    model = loadstone.load(llama, model_class=Calibrated)
    assert (type(model), model.voice) == (Calibrated, expected.voice)
    assert_identical(model, expected)
    assert torch.equal(outputs(model), outputs(expected))
    assert loadstone.report(model).read_bytes > 0


def test_it_composes_with_other_options_and_keeps_nothing_alive(llama):
    (llama / "calibration.json").write_text('{"gain": 0}')
    lora = peft.LoraConfig(target_modules=["q_proj"])
    model = loadstone.load(llama, model_class=Calibrated, quantize="int8", lora=lora)
    assert isinstance(model, peft.PeftModel)
    assert not outputs(model.get_base_model()).any()
    gc.disable()
    try:
        dropped = weakref.ref(loadstone.load(llama, model_class=Calibrated, quantize="int8"))
        assert dropped() is None
    finally:
        gc.enable()


def test_fresh_values_follow_torchs_seed_as_for_any_class(llama):
    (llama / "calibration.json").write_text('{"gain": 1}')
    options = {"config": {"vocab_size": 8}, "allow_missing": "*"}

    def two_heads(model_class):
        torch.manual_seed(0)
        with pytest.warns(LoadstoneWarning, match="initialised afresh"):
            models = [loadstone.load(llama, model_class=model_class, **options) for _ in range(2)]
        return torch.stack([model.lm_head.weight for model in models])

    heads = two_heads(Calibrated)
    assert torch.equal(heads, two_heads(transformers.LlamaForCausalLM))
    assert not torch.equal(*heads)


def test_a_failure_in_the_method_is_named(llama):
    with pytest.raises(CheckpointError, match="Calibrated.from_pretrained failed.*calibration"):
        loadstone.load(llama, model_class=Calibrated)


def test_a_method_that_reads_the_weights_itself_is_not_passed_over_silently(llama):
    class Alone(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, path, config):
            raise AssertionError

    with pytest.warns(LoadstoneWarning, match="Alone.from_pretrained reads the weights itself"):
        assert torch.equal(
            outputs(loadstone.load(llama, model_class=Alone)), outputs(reference(llama))
        )


def test_shipped_code_runs_only_if_trusted(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone.model.remote_code.HF_MODULES_CACHE", tmp_path / "modules")
    (llama / "custom_generate").mkdir()
    (llama / "custom_generate" / "generate.py").write_text(
        "def generate(*args, model):\n    return model.greeting"
    )
    (llama / "greeting.txt").write_text("hello")
    (llama / "own.py").write_text(
        "import transformers\n"
        "class Own(transformers.LlamaForCausalLM):\n"
        "    @classmethod\n"
        "    def from_pretrained(cls, path, **keywords):\n"
        "        model = super().from_pretrained(path, **keywords)\n"
        "        with open(transformers.utils.cached_file(path, 'greeting.txt')) as file:\n"
        "            model.greeting = file.read()\n"
        "        return model\n"
    )
    edit_json(llama / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    options = {"model_class": "AutoModelForCausalLM"}
    assert loadstone.load(llama, trust_remote_code=True, **options).generate(TOKENS) == "hello"
    assert loadstone.load(llama, **options).generate(TOKENS, max_new_tokens=1).shape == (1, 9)


def test_generation_settings_reach_the_part_they_are_for_and_are_saved(tmp_path):
    codec = {**SMALL, "model_type": "mimi", "num_filters": 2, "upsample_groups": 16}
    codec |= {"codebook_size": 4, "codebook_dim": 4, "num_quantizers": 2}
    parts = {"vocab_size": 8, "num_codebooks": 2, **SMALL}
    config = transformers.CsmConfig(
        **parts,
        text_vocab_size=8,
        pad_token_id=0,
        depth_decoder_config={**parts, "backbone_hidden_size": 16},
        codec_config=codec,
    )
    transformers.CsmForConditionalGeneration(config).save_pretrained(tmp_path / "a")
    edit_json(
        tmp_path / "a" / "generation_config.json",
        ["_from_model_config"],
        depth_decoder_repetition_penalty=1.5,
    )
    model, expected = loadstone.load(tmp_path / "a"), reference(tmp_path / "a")
    assert model.generation_config == expected.generation_config
    assert model.depth_decoder.generation_config.repetition_penalty == 1.5
    loadstone.save(model, tmp_path / "b")
    loadstone.convert(tmp_path / "a", tmp_path / "c")
    for name in "bc":
        assert reference(tmp_path / name).depth_decoder.generation_config.repetition_penalty == 1.5


def test_the_speakers_of_qwen_omni(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    thinker = {
        "text_config": {**SMALL, "vocab_size": 8, "rope_parameters": rope},
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 16},
        "audio_config": {"encoder_layers": 1, "encoder_attention_heads": 2, "d_model": 16},
    }
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    transformers.Qwen2_5OmniForConditionalGeneration(config).save_pretrained(tmp_path)
    with pytest.warns(LoadstoneWarning, match="has no spk_dict.pt"):
        loadstone.load(tmp_path)
    torch.save({"Ethan": {"bos_token": 3}}, tmp_path / "spk_dict.pt")
    assert loadstone.load(tmp_path).speaker_map == {"Ethan": {"bos_token": 3}}


def test_the_language_adapter_of_mms(tmp_path):
    config = tiny_model(transformers.Wav2Vec2ForCTC).config
    config.update({"adapter_attn_dim": 4, "do_stable_layer_norm": True})
    base = transformers.Wav2Vec2ForCTC(config)
    base.save_pretrained(tmp_path)
    french = {name: p.detach() + 1 for name, p in base._get_adapters().items()}
    save_file(french, tmp_path / "adapter.fra.safetensors")
    model = loadstone.load(tmp_path, model_kwargs={"target_lang": "fra"})
    assert all(torch.equal(model.get_parameter(name), french[name]) for name in french)
