"""ibm-fms's Llama as the reference for the Meta and FMS layouts, and its weights as files.

Meta's files are made from it by renaming alone, so a wrong permutation cannot cancel out.
"""

import json
import re

import torch
import transformers
from fms.models.llama import LLaMA, LLaMAConfig
from safetensors.torch import save_file

import loadstone
from tests.models import TOKENS, outputs, randomised

HEADS, KV_HEADS, WIDTH, MLP_WIDTH, VOCABULARY = 8, 2, 64, 96, 128
HEAD_SIZE = WIDTH // HEADS
SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
PARAMS = {
    "dim": WIDTH,
    "n_layers": 2,
    "n_heads": HEADS,
    "n_kv_heads": KV_HEADS,
    "multiple_of": 32,
    "norm_eps": 1e-5,
    "vocab_size": -1,
}
_META_NAMES = {
    "base_model.": "",
    "embedding.": "tok_embeddings.",
    "head.": "output.",
    "dec_norm.": "norm.",
    "attn.in_proj.query.": "attention.wq.",
    "attn.in_proj.key.": "attention.wk.",
    "attn.in_proj.value.": "attention.wv.",
    "attn.dense.": "attention.wo.",
    "ff_sub_layer.wg.": "feed_forward.w1.",
    "ff_sub_layer.w1.": "feed_forward.w3.",
    "ff_sub_layer.w2.": "feed_forward.w2.",
    ".ff_ln.": ".ffn_norm.",
    ".ln.": ".attention_norm.",
}


def fms_llama(**settings):
    defaults = {
        "src_vocab_size": VOCABULARY,
        "emb_dim": WIDTH,
        "nheads": HEADS,
        "kvheads": KV_HEADS,
        "nlayers": 2,
        "hidden_grow_factor": MLP_WIDTH / WIDTH,
        "multiple_of": 32,
        "max_expected_seq_len": 512,
        "fused_weights": False,
    }
    torch.manual_seed(0)
    model = LLaMA(LLaMAConfig(**defaults | settings))
    model.reset_parameters()
    model.post_init()
    # Large enough that attention is far from uniform, and so shows the order of a head's rows.
    return randomised(randomised(randomised(model, 1), 2), 3)


def hf_config(**settings):
    return transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=MLP_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        rms_norm_eps=1e-5,
        **settings,
    )


def assert_same_logits(model, expected, tokens=TOKENS):
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, expected(tokens), atol=2e-5, rtol=1e-4)


def assert_same_when_quantized(load, dense, folder):
    """Low-bit weights are those of the same model read from transformers' own files."""
    dense.save_pretrained(folder)
    expected = loadstone.load(folder, device="cpu", quantize="int4")
    assert torch.equal(outputs(load(quantize="int4")), outputs(expected))
    assert not torch.equal(outputs(expected), outputs(dense))


def with_meta_names(tensors):
    def rename(name):
        for old, new in _META_NAMES.items():
            name = name.replace(old, new)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def rank_of(tensors, rank, count, embedding_dim=1):
    """One tensor-parallel rank's part of tensors that have FMS's names."""

    def keys(tensor):
        if count <= KV_HEADS:
            return tensor.chunk(count)[rank]
        return tensor.chunk(KV_HEADS)[rank * KV_HEADS // count]

    def piece(name, tensor):
        if "qkv_fused" in name:
            q, k, v = tensor.split([WIDTH, KV_HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE])
            return torch.cat([q.chunk(count)[rank], keys(k), keys(v)])
        if "wg1_fused" in name:
            return torch.cat([half.chunk(count)[rank] for half in tensor.chunk(2)])
        if re.search(r"\.(key|value)\.", name):
            return keys(tensor)
        if re.search(r"\.(query|wg|w1)\.|^head", name):
            return tensor.chunk(count)[rank]
        if re.search(r"\.(dense|w2)\.", name):
            return tensor.chunk(count, 1)[rank] if tensor.ndim == 2 else tensor * (rank == 0)
        return tensor.chunk(count, embedding_dim)[rank] if "embedding" in name else tensor

    return {name: piece(name, tensor) for name, tensor in tensors.items()}


def write(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    own = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    (save_file if path.suffix == ".safetensors" else torch.save)(own, path)
    return path


def meta_folder(folder, model, ranks=1, embedding_dim=1, **params):
    for rank in range(ranks):
        tensors = with_meta_names(rank_of(model.state_dict(), rank, ranks, embedding_dim))
        tensors["rope.freqs"] = torch.ones(HEAD_SIZE // 2)
        write(folder / f"consolidated.{rank:02}.pth", tensors)
    (folder / "params.json").write_text(json.dumps(PARAMS | params))
    return folder
