"""Bases, adapters and spellings of names, and one comparison with peft for each combination."""

import copy
import json
import re
from dataclasses import dataclass

import peft
import torch
import transformers

import loadstone
from tests.models import TOKENS, edit_json, edit_weights, inputs_for, randomised, reference, saved

FILE, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_TEXT = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
_T5 = {"vocab_size": 128, "d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1, "num_heads": 4}
_IMAGE = 127


def _built(name, **settings):
    def make(folder):
        kind = getattr(transformers, name)
        torch.manual_seed(0)
        randomised(kind(kind.config_class(**copy.deepcopy(settings)))).save_pretrained(folder)

    return make


def _family(name, **settings):
    return lambda folder: saved(folder, name, **settings)


def _with_head(make, apart, **config):
    """The head is stored too: with values of its own, or as a second copy of the embedding."""

    def remake(folder):
        make(folder)
        table = reference(folder).get_input_embeddings().weight.detach().clone()
        head = torch.randn_like(table) * 0.1 if apart else table
        edit_weights(folder, lambda tensors: tensors | {"lm_head.weight": head})
        edit_json(folder / "config.json", ["scale_decoder_outputs"] * bool(config), **config)

    return remake


def _t5(name):
    make = _built(f"{name}ForConditionalGeneration", **_T5, decoder_start_token_id=0)
    return _with_head(make, True, tie_word_embeddings=False)


@dataclass(frozen=True)
class Base:
    make: object
    linear: str = "q_proj"
    embedding: str | None = "embed_tokens"
    head: str | None = "lm_head"
    norm: str = "input_layernorm"


_TIED = _family("llama", tie_word_embeddings=True)
_OF_T5 = {"linear": "q", "embedding": "shared", "norm": "final_layer_norm"}
BASES = {
    "untied": Base(_family("llama", attention_bias=True)),
    "tied": Base(_TIED),
    "tied, stored twice": Base(_with_head(_TIED, False)),
    "tied only in the config": Base(_with_head(_TIED, True)),
    "gpt2": Base(_family("gpt2"), "c_attn", "wte", norm="ln_f"),
    "bert": Base(_family("bert"), "query", "word_embeddings", "decoder", "LayerNorm"),
    "t5": Base(_family("t5"), **_OF_T5),
    "flan-t5": Base(_t5("T5"), **_OF_T5),
    "mt5": Base(_t5("MT5"), **_OF_T5),
    "umt5": Base(_t5("UMT5"), **_OF_T5),
    "bart": Base(_family("bart"), norm="final_layer_norm"),
    "whisper": Base(_family("whisper"), head="proj_out", norm="final_layer_norm"),
    "llava": Base(
        _built(
            "LlavaForConditionalGeneration",
            text_config=_TEXT | {"model_type": "llama"},
            vision_config=_VISION | {"model_type": "clip_vision_model"},
            image_token_index=_IMAGE,
            vision_feature_layer=-1,
        )
    ),
    "gemma3": Base(
        _built(
            "Gemma3ForConditionalGeneration",
            text_config=_TEXT | {"head_dim": 16},
            vision_config=_VISION,
            image_token_index=_IMAGE,
            mm_tokens_per_image=4,
        )
    ),
    "vit": Base(
        _built("ViTForImageClassification", **_VISION | {"num_hidden_layers": 2}),
        embedding=None,
        head="classifier",
        norm="layernorm_before",
    ),
}


def _full_names(model, ending):
    return [name for name, _ in model.named_modules() if name.endswith(f".{ending}")]


ADAPTERS = {
    "plain": lambda base, model: {},
    "dora": lambda base, model: {"use_dora": True},
    "full names": lambda base, model: {
        "target_modules": (names := _full_names(model, base.linear)),
        "rank_pattern": {names[-1]: 2},
        "alpha_pattern": {names[0]: 5},
        "modules_to_save": _full_names(model, base.norm)[-1:],
    },
    "on the head": lambda base, model: {"target_modules": [base.linear, base.head]},
    "on the embedding": lambda base, model: {"target_modules": [base.linear, base.embedding]},
    "head saved": lambda base, model: {"modules_to_save": [base.head]},
    "embedding saved": lambda base, model: {"modules_to_save": [base.embedding]},
    "tokens": lambda base, model: {"trainable_token_indices": [14, 92]},
    "tokens of the head": lambda base, model: {"trainable_token_indices": {base.head: [14, 92]}},
}

#: From today's names to those of transformers 4.
_OLD_MULTIMODAL = {
    r"(?<!base_)model\.language_model\.": "language_model.model.",
    r"(?<!base_)model\.vision_tower\.(vision_model\.)?": "vision_tower.vision_model.",
    r"\blm_head": "language_model.lm_head",
}
OLD_NAMES = {
    "llava": _OLD_MULTIMODAL,
    "gemma3": _OLD_MULTIMODAL,
    "vit": {
        r"vit\.layers\.": "vit.encoder.layer.",
        r"attention\.q_proj": "attention.attention.query",
    }
    | {r'"q_proj"': '"query"'},
}


def combinations():
    for base, adapter in ((b, a) for b in BASES for a in ADAPTERS):
        if BASES[base].embedding or not re.search("embedding|tokens", adapter):
            yield base, adapter


def run(model):
    inputs = {}
    if hasattr(model.config, "vision_config") or model.main_input_name == "pixel_values":
        generator = torch.Generator().manual_seed(0)
        inputs["pixel_values"] = torch.randn(1, 3, 16, 16, generator=generator)
    if hasattr(model.config, "vision_config"):
        inputs["input_ids"] = torch.cat([torch.full((1, 4), _IMAGE), TOKENS], dim=1)
    return model.eval()(**(inputs or inputs_for(model))).logits


def respell(folder, renames):
    """Rename the modules in an adapter's keys and in its config."""

    def renamed(text):
        for pattern, replacement in renames.items():
            text = re.sub(pattern, replacement, text)
        return text

    prefix = "base_model.model."
    edit_weights(
        folder,
        lambda all: {prefix + renamed(k.removeprefix(prefix)): v for k, v in all.items()},
        FILE,
    )
    (folder / CONFIG).write_text(renamed(json.dumps(json.loads((folder / CONFIG).read_text()))))


def _train_a_step(model):
    trained = sorted((n, p) for n, p in model.named_parameters() if p.requires_grad)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in trained:
            noise = torch.randn(parameter.shape, generator=generator) * 0.05
            is_random = re.search(r"lora_(embedding_)?[AB]", name)
            parameter.copy_(noise if is_random else parameter + noise)
    run(model).logsumexp(-1).mean().backward()
    torch.optim.SGD([parameter for _, parameter in trained], lr=0.01).step()
    return model


class PeftFails(Exception):
    pass


def ways(base_name, adapter_name, folder):
    """Yields the name of each way to the trained model, a function for it, and peft's logits."""
    base, source = BASES[base_name], folder / "base"
    base.make(source)
    original = reference(source)
    options = {"r": 4, "lora_alpha": 12, "target_modules": [base.linear]}
    options |= ADAPTERS[adapter_name](base, original)
    try:
        theirs = _train_a_step(peft.get_peft_model(original, peft.LoraConfig(**options)))
        theirs.save_pretrained(folder / "peft")
        expected = run(theirs).detach()
    except Exception as error:
        raise PeftFails(f"{type(error).__name__}: {error}") from error

    def train():
        ours = _train_a_step(loadstone.load(source, lora=peft.LoraConfig(**options)))
        loadstone.save(ours, folder / "ours")
        return ours

    def converted():
        loadstone.convert(folder / "ours", folder / "merged")
        return reference(folder / "merged")

    def merged(name):
        model = loadstone.load(folder / name)
        # Only rows trained on one side of a tie may keep an adapter from merging.
        assert adapter_name == "tokens of the head" or not isinstance(model, peft.PeftModel)
        return model

    steps = {
        "trained": train,
        "ours, attached": lambda: loadstone.load(folder / "ours", merge_lora=False),
        "ours, merged": lambda: merged("ours"),
        "ours, in peft": lambda: peft.PeftModel.from_pretrained(reference(source), folder / "ours"),
        "peft's, attached": lambda: loadstone.load(folder / "peft", merge_lora=False),
        "peft's, merged": lambda: merged("peft"),
    }
    if adapter_name != "tokens of the head":
        steps["converted, in transformers"] = converted
    yield from ((name, step, expected) for name, step in steps.items())
    if base_name in OLD_NAMES:
        respell(folder / "peft", OLD_NAMES[base_name])
        yield "old names, attached", steps["peft's, attached"], expected
        yield "old names, merged", steps["peft's, merged"], expected


def assert_logits(model, expected):
    with torch.no_grad():
        torch.testing.assert_close(run(model), expected, rtol=1e-4, atol=1e-4)
