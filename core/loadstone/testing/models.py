"""Generated models that are small enough to build in every test."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from loadstone.base.errors import OptionError, did_you_mean

_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
# A token for each byte. No small number of ranks divides the total, which shows uneven shards.
_VOCABULARY = len(_SPECIAL) + 256
_TOKENS = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "max_position_embeddings": 512}
_T5 = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 2, "num_heads": 4}
_FAMILIES: dict[str, tuple[str, dict[str, int]]] = {
    "bert": ("BertForMaskedLM", _ENCODER),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512}),
    "llama": ("LlamaForCausalLM", _DECODER),
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 4}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "t5": ("T5ForConditionalGeneration", {**_T5, "decoder_start_token_id": 0}),
}


def tiny_model(model_type: str = "llama", *, seed: int = 0, **config: Any) -> Any:
    """A transformers model of two narrow layers, in float32 and eval mode.

    Every parameter is random, since zero biases and unit norms hide faults. The same arguments give
    the same model, and torch's generator is left as it was.

    Args:
        model_type: ``"llama"``, ``"qwen2"`` (biases), ``"mixtral"`` (experts), ``"gpt2"``
            (``Conv1D`` and a tied head), ``"bert"`` or ``"t5"``.
        config: overrides, such as ``hidden_size=128``.
    """
    if model_type not in _FAMILIES:
        raise OptionError(
            f"There is no tiny {model_type!r}.{did_you_mean(model_type, _FAMILIES)} "
            f"The model types: {', '.join(_FAMILIES)}."
        )
    name, sizes = _FAMILIES[model_type]
    kind = getattr(transformers, name)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = kind(kind.config_class(**{**_TOKENS, **sizes, **config}))
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


def tiny_checkpoint(
    folder: str | os.PathLike[str], model_type: str = "llama", *, seed: int = 0, **config: Any
) -> Path:
    """Save `tiny_model` with transformers, beside a tokenizer of bytes, and return the folder."""
    model = tiny_model(model_type, seed=seed, **config)
    if model.config.vocab_size < _VOCABULARY:
        raise OptionError(f"The tokenizer needs a vocab_size of at least {_VOCABULARY}.")
    model.save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def _byte_tokenizer() -> Any:
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens = [*_SPECIAL.values(), *sorted(splitter.alphabet())]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL)
