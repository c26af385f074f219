"""Write the checkpoints in ``checkpoints/`` with each format's own tool, from seeded models.

Run it from the repository's root, in an environment that has the tools. It does not import
Loadstone. The arguments are globs of the names to write, and all are written by default:

    GPTQMODEL_CPU_WORKERS=2 TORCHDYNAMO_DISABLE=1 python -m tests.quantized.generate "gptq-*"

The committed folders were written with gptqmodel 7.7.0, auto-round 0.16.1, autoawq 0.2.9,
bitsandbytes 0.51.0, mlx 0.32.5 and mlx-lm 0.32.2, under transformers 5.27.1 and torch 2.13.0.

Each folder also has ``expected.json``. A dense transformers model is given the weights that the
tool decodes in float32, and the file holds a digest of each of its tensors, and its logits.
"""

import fnmatch
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from tests.models import tiny
from tests.quantized import tools
from tests.quantized.expected import CHECKPOINTS, TOKENS, as_mixtral_was_published, digests

_SIZES = {"vocab_size": 32, "num_hidden_layers": 1, "intermediate_size": 128}
MODELS = {
    "llama": ("llama", _SIZES),
    "tied": ("qwen2", _SIZES | {"tie_word_embeddings": True}),
    "experts": ("mixtral", _SIZES | {"intermediate_size": 64, "num_local_experts": 2}),
    "shared": ("qwen2_moe", _SIZES | {"num_experts": 2, "shared_expert_intermediate_size": 32}),
    "gpt2": ("gpt2", {"vocab_size": 32, "n_layer": 1, "n_positions": 16}),
    # Blocks of 64 cross rows of 96, and an odd row ends within a byte.
    "crossing": ("llama", _SIZES | {"intermediate_size": 96}),
    "odd": ("llama", _SIZES | {"intermediate_size": 33}),
    "small": ("llama", _SIZES | {"hidden_size": 32, "intermediate_size": 42}),
}
# Sorted, as transformers saves them, these patterns would mean something else.
_DYNAMIC = {
    r".*\.mlp\.down_proj": {"bits": 8, "group_size": 64},
    r"+:.*\.mlp\.": {"bits": 2},
    r"-:.*\.up_proj": {},
}
_LAYERS = {
    "model.layers.0.self_attn.q_proj": {"bits": 8},
    "model.layers.0.self_attn.o_proj": {"bits": 16},
    ".*mlp.*": {"bits": 2, "group_size": 64},
}
_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_NESTED = {"bnb_4bit_use_double_quant": True}
_WIDTHS = {"q_proj": 2, "k_proj": 3, "v_proj": 5, "o_proj": 6, "gate_proj": 8, "up_proj": None}
_MODES = {"q_proj": "nvfp4", "k_proj": "mxfp8", "v_proj": "affine"}
CASES = {
    "gptq-4": (tools.gptqmodel, "llama", {}),
    "gptq-4-act-order": (tools.gptqmodel, "llama", {"desc_act": True}),
    "gptq-2-asym": (tools.gptqmodel, "llama", {"bits": 2, "sym": False}),
    "gptq-3-asym-act-order": (
        tools.gptqmodel,
        "llama",
        {"bits": 3, "sym": False, "desc_act": True},
    ),
    "gptq-4-asym": (tools.gptqmodel, "llama", {"sym": False}),
    "gptq-4-asym-v2": (tools.gptqmodel, "llama", {"sym": False, "format": "gptq_v2"}),
    "gptq-8-asym-row": (tools.gptqmodel, "llama", {"bits": 8, "sym": False, "group_size": -1}),
    "gptq-dynamic": (tools.gptqmodel, "llama", {"dynamic": _DYNAMIC}),
    "gptq-experts": (tools.auto_round, "experts", {"format": "auto_gptq"}),
    "gptq-gpt2": (tools.auto_round, "gpt2", {"format": "auto_gptq"}),
    "auto-round-layers": (tools.auto_round, "llama", {"layer_config": _LAYERS}),
    "auto-round-3": (tools.auto_round, "tied", {"bits": 3}),
    "auto-round-asym": (tools.auto_round, "llama", {"sym": False, "bits": 2}),
    "auto-round-gptqmodel": (
        tools.auto_round,
        "llama",
        {"sym": False, "format": "auto_round:gptqmodel"},
    ),
    "auto-round-awq": (tools.auto_round, "llama", {"sym": False, "format": "auto_round:auto_awq"}),
    "awq-gemm": (tools.autoawq, "llama", {"version": "GEMM"}),
    "awq-gemv": (tools.autoawq, "llama", {"version": "GEMV"}),
    "awq-sym-experts": (tools.auto_round, "shared", {"format": "auto_awq"}),
    "bnb-nf4": (tools.bitsandbytes, "llama", _NF4),
    "bnb-fp4-nested-bf16": (
        tools.bitsandbytes,
        "llama",
        {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"} | _NESTED,
    ),
    "bnb-nf4-crossing": (tools.bitsandbytes, "crossing", _NF4),
    "bnb-nf4-odd": (tools.bitsandbytes, "odd", _NF4 | _NESTED),
    "bnb-nf4-gpt2": (
        tools.bitsandbytes,
        "gpt2",
        _NF4 | {"llm_int8_skip_modules": ["lm_head", "c_fc"]},
    ),
    "bnb-int8": (tools.bitsandbytes, "small", {"load_in_8bit": True}),
    "mlx-4-tied": (tools.mlx, "tied", {}),
    "mlx-widths": (tools.mlx, "llama", {"widths": _WIDTHS}),
    "mlx-modes": (tools.mlx, "llama", {"mode": "mxfp4", "modes": _MODES}),
    "mlx-experts": (tools.mlx, "experts", {}),
    "mlx-gpt2": (tools.mlx, "gpt2", {"widths": {"c_fc": None}}),
}


def original(kind):
    """The seeded model. Some of its rows have no negative value, so their zero point is 0."""
    family, sizes = MODELS[kind]
    model = tiny(family, **sizes)
    for name, parameter in model.named_parameters():
        if name.endswith("v_proj.weight"):
            parameter.data[::5].abs_()
    return model.half()


def save_with_tokenizer(model, folder):
    model.save_pretrained(folder)
    words = models.WordLevel({f"w{at}": at for at in range(model.config.vocab_size)}, "w0")
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special)
    tokenizer.save_pretrained(folder)


def dense_model(like, tensors, folder):
    """transformers itself renames and stacks the decoded tensors."""
    like.config.save_pretrained(folder)
    copies = {name: tensor.float().contiguous().clone() for name, tensor in tensors.items()}
    if like.config.model_type == "mixtral":
        copies = {as_mixtral_was_published(name): tensor for name, tensor in copies.items()}
    save_file(copies, folder / "model.safetensors")
    dense, found = type(like).from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not found["missing_keys"], found
    # A transposed or misplaced weight would be 140% off, and 2-bit rounding is up to 60% off.
    for name, tensor in like.state_dict().items():
        assert (dense.state_dict()[name] - tensor).norm() < 0.9 * tensor.norm(), name
    return dense


def write(name, scratch):
    tool, kind, options = CASES[name]
    model, target = original(kind), CHECKPOINTS / name
    save_with_tokenizer(model, scratch / "source")
    decoded = tool(scratch / "source", scratch / "out", **options)
    dense = dense_model(model, decoded, scratch / "dense")

    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    (weights,) = (scratch / "out").rglob("model*.safetensors")
    shutil.copyfile(weights, target / "model.safetensors")
    for each in ("config.json", "quantize_config.json"):
        if (path := weights.with_name(each)).exists():
            (target / each).write_text(path.read_text().replace(str(scratch), ""))
    with torch.no_grad():
        logits = dense(TOKENS).logits[0, -1].tolist()
    expected = {"digests": digests(dense.state_dict()), "logits": logits}
    (target / "expected.json").write_text(json.dumps(expected) + "\n")
    if options.get("load_in_8bit"):
        save_file(dense.state_dict(), target / "decoded.tensors")
    if name == "bnb-nf4":
        model.save_pretrained(target / "original")


if __name__ == "__main__":
    for case in CASES:
        if any(fnmatch.fnmatch(case, pattern) for pattern in sys.argv[1:] or ["*"]):
            with tempfile.TemporaryDirectory() as temporary:
                write(case, Path(temporary))
            print("wrote", case)
