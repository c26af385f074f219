"""Tiny generated models, and the comparison with transformers that most tests end in."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = torch.tensor([[3, 14, 15, 92, 65, 35, 8, 9]])

_SMALL = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_ENCODER_DECODER = {
    "d_model": 64,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96,
    "decoder_start_token_id": 1,
}
FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 4}),
    "mistral": ("MistralForCausalLM", _DECODER),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        _DECODER
        | {"num_experts": 4, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
        | {"shared_expert_intermediate_size": 96},
    ),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "opt": (
        "OPTForCausalLM",
        {"hidden_size": 64, "ffn_dim": 96, "num_hidden_layers": 2, "num_attention_heads": 4},
    ),
    "falcon": (
        "FalconForCausalLM",
        {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4},
    ),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}),
    "bert": (
        "BertForMaskedLM",
        {key: value for key, value in _DECODER.items() if key != "num_key_value_heads"},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1, "num_heads": 4}
        | {"decoder_start_token_id": 0},
    ),
    "bart": ("BartForConditionalGeneration", _ENCODER_DECODER),
    "whisper": (
        "WhisperForConditionalGeneration",
        _ENCODER_DECODER | {"num_mel_bins": 8, "max_source_positions": 8},
    ),
}


def randomised(model, seed=0):
    """Move every parameter off its default, since zero biases and unit norms hide faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator) * 0.05)
    return model.eval()


def tiny(family="llama", model_class=None, seed=0, **overrides):
    name, settings = FAMILIES[family]
    kind = getattr(transformers, model_class or name)
    torch.manual_seed(seed)
    return randomised(kind(kind.config_class(**{**_SMALL, **settings, **overrides})), seed)


def saved(folder, family="llama", dtype=torch.float32, shard_size="1GB", **overrides):
    """Save a tiny model with transformers, and return the folder."""
    tiny(family, **overrides).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def reference(folder, kind=None, **options):
    """What transformers loads from a folder."""
    if kind is None:
        names = transformers.AutoConfig.from_pretrained(folder).architectures
        kind = getattr(transformers, names[0])
    return kind.from_pretrained(folder, **options)


def inputs_for(model):
    if model.main_input_name == "input_features":
        shape = 1, model.config.num_mel_bins, 2 * model.config.max_source_positions
        features = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return {"input_features": features.to(model.dtype), "decoder_input_ids": TOKENS}
    if model.config.is_encoder_decoder:
        return {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    return {"input_ids": TOKENS}


def outputs(model):
    with torch.no_grad():
        return model(**inputs_for(model))[0]


def _tensors(model):
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def _ties(model):
    groups = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), set()).add(name)
    return {frozenset(names) for names in groups.values() if len(names) > 1}


def assert_identical(model, expected):
    """The same class, ties, and bits in every parameter and buffer."""
    assert type(model).__name__ == type(expected).__name__
    ours, theirs = _tensors(model), _tensors(expected)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype, name
        assert torch.equal(tensor, theirs[name]), name
    assert _ties(model) == _ties(expected)


def edit_weights(folder, change, name="model.safetensors"):
    """Rewrite a weight file. `change` edits the dict of tensors in place, or returns a new one."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    result = change(tensors)
    (folder / name).unlink()
    save_file(result if isinstance(result, dict) else tensors, folder / name, {"format": "pt"})


def edit_json(path, remove=(), **values):
    data = json.loads(path.read_text()) | values
    path.write_text(json.dumps({key: value for key, value in data.items() if key not in remove}))
