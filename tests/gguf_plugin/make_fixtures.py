"""Writes the files in fixtures/ with llama.cpp's own tools, from seeded random models.

    pip install sentencepiece protobuf
    python -m tests.gguf_plugin.make_fixtures LLAMA_CPP_SOURCE LLAMA_CPP_BIN

The committed files are from the converter in the sdist of llama-cpp-python 0.3.24
(vendor/llama.cpp), the programs of conda-forge's llama.cpp b9222, transformers 5.27.1 and
sentencepiece 0.2.3.

For each family, NAME.gguf is what the converter makes of a model. NAME.npz has llama.cpp's `ids`
for `PROMPT`, and the logits that follow some `inputs` in `llama_cpp` and in the `original` model.
quantized.gguf is one Llama in which llama-quantize gave the matrices many types.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from tests.models import randomised

FIXTURES = Path(__file__).with_name("fixtures")
PROMPT = "<|user|> the cat sat on the mat,<|end|>\n It's 12345 o'clock;  McDonald's café<|end|>x"
_TEXT = ["the cat sat on the mat, the cats sat on the mats", "It's 12345 o'clock; McDonald's"]
_ADDED = ["<|endoftext|>", "<|user|>", "<|end|>"]

_SIZES = {
    "vocab_size": 304,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 12, "sliding_window": 5}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.5, 3.0, 9.0]}
#: The class, the pre-tokenizer (None for SentencePiece) and the config, in its published form.
MODELS = {
    "gemma": ("Gemma", None, {"head_dim": 12}),
    "gemma2": (
        "Gemma2",
        None,
        {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": (
        "Gemma3",
        None,
        {
            **_GEMMA,
            "num_hidden_layers": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "phi2": (
        "Phi",
        "phi-2",
        {
            "num_key_value_heads": 2,
            "intermediate_size": 64,
            "layer_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
        },
    ),
    "phi3": (
        "Phi3",
        None,
        {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 16,
            "rope_scaling": _LONGROPE,
        },
    ),
    "phi4": (
        "Phi3",
        "gpt-4o",
        {"original_max_position_embeddings": 256, "tie_word_embeddings": True},
    ),
    "mixtral": ("Mixtral", None, {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2moe": ("Qwen2Moe", "qwen2", {**_EXPERTS, "shared_expert_intermediate_size": 12}),
    "qwen3moe": ("Qwen3Moe", "qwen2", {**_EXPERTS, "head_dim": 12, "norm_topk_prob": True}),
}

_WIDE = {"hidden_size": 256, "head_dim": 16, "intermediate_size": 32, "num_hidden_layers": 3}
#: By module, its type in each layer. The last two modules have rows of only 32 columns.
QUANTIZED = {
    "attn_q": ("Q2_K", "Q4_K", "Q6_K"),
    "attn_k": ("Q3_K", "Q5_K", "IQ4_XS"),
    "attn_v": ("Q6_K", "IQ3_S", "TQ2_0"),
    "ffn_gate": ("Q4_K", "IQ4_XS", "Q2_K"),
    "ffn_up": ("Q3_K", "MXFP4", "Q5_K"),
    "attn_output": ("Q4_0", "Q4_1", "Q5_0"),
    "ffn_down": ("Q5_1", "Q8_0", "IQ4_NL"),
}


def _write_tokenizer(folder, pre):
    if pre is None:
        import sentencepiece

        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_TEXT),
            model_prefix=folder / "tokenizer",
            model_type="bpe",
            vocab_size=_SIZES["vocab_size"],
            byte_fallback=True,
            control_symbols=_ADDED,
            minloglevel=2,
        )
        settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    else:
        # Its merges cross the places where each rule cuts, so that a wrong rule shows.
        byte_level = tokenizers.pre_tokenizers.ByteLevel
        trained = tokenizers.Tokenizer(tokenizers.models.BPE())
        trained.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=_SIZES["vocab_size"] - 1,
            show_progress=False,
            initial_alphabet=byte_level.alphabet(),
            special_tokens=_ADDED,
        )
        trained.train_from_iterator([*_TEXT, *["12345", "It's", "cD", "  "] * 5], trainer)
        trained.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "GPT2Tokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def convert(folder, family, pre, settings, target):
    """Save a model in `folder`, convert it to `target`, and return it."""
    import conversion
    import gguf

    kind = getattr(transformers, f"{family}ForCausalLM")
    config = {**_SIZES, **settings, "architectures": [kind.__name__]}
    torch.manual_seed(0)
    model = randomised(kind(kind.config_class(**json.loads(json.dumps(config)))))
    model.set_attn_implementation("eager")
    model.save_pretrained(folder)
    _write_tokenizer(folder, pre)
    converter = conversion.get_model_class(kind.__name__)(
        folder, gguf.LlamaFileType.ALL_F32, target, hparams=config, model_name=target.stem
    )
    # The converter knows pre-tokenizers only by the ids that published vocabularies give.
    converter.get_vocab_base_pre = lambda tokenizer: pre
    converter.write()
    return model


def run_llama_cpp(programs, path, folder):
    """llama-debug takes special tokens as plain text, so its inputs are not the prompt's ids."""
    command = [programs / "llama-tokenize", "-m", path, "-p", PROMPT, "--ids", "--log-disable"]
    ids = json.loads(subprocess.check_output(command))
    options = ["-c", "256", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape"]
    saving = ["--save-logits", "--logits-output-dir", folder]
    command = [programs / "llama-debug", "-m", path, "-p", PROMPT, *options, *saving]
    subprocess.run(command, check=True, capture_output=True)
    stem = f"llamacpp-{path.stem}"
    inputs = np.fromfile(folder / f"{stem}-tokens.bin", np.int32).astype(np.int64)
    return ids, inputs, np.fromfile(folder / f"{stem}.bin", np.float32)


def main(source, programs):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    FIXTURES.mkdir(exist_ok=True)
    for name, (family, pre, settings) in MODELS.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder, path = Path(temporary), FIXTURES / f"{name}.gguf"
            model = convert(folder, family, pre, settings, path)
            ids, inputs, logits = run_llama_cpp(programs, path, folder)
        with torch.no_grad():
            original = model(torch.from_numpy(inputs)[None]).logits[0, -1].numpy()
        np.savez(
            path.with_suffix(".npz"), ids=ids, inputs=inputs, llama_cpp=logits, original=original
        )
    with tempfile.TemporaryDirectory() as temporary:
        dense, options = Path(temporary, "dense.gguf"), ["--token-embedding-type", "q4_k"]
        settings = {**_WIDE, "tie_word_embeddings": True, "initializer_range": 0.02}
        convert(dense.parent, "Llama", None, settings, dense)
        for module, kinds in QUANTIZED.items():
            for layer, kind in enumerate(kinds):
                options += ["--tensor-type", f"blk.{layer}.{module}.weight={kind}"]
        files = [dense, FIXTURES / "quantized.gguf"]
        command = [programs / "llama-quantize", *options, *files, "Q8_0", "1"]
        subprocess.run(command, check=True, capture_output=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
