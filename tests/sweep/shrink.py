"""A tiny model of any transformers class, from its shrunken default config."""

import copy
import re

import torch
from transformers import PreTrainedConfig

from tests.models import randomised
from tests.sweep.settings import SETTINGS

MAX_ELEMENTS = 12_000_000
LAYERS = 4

_DEPTH = re.compile(r"^(n|num)_(\w+_)?layers?$|^(encoder|decoder)_layers$|^(depth|layers)$")
# The first pattern that a field's name matches gives its largest value. Widths differ from each
# other, so that a transposed or swapped weight does not fit by chance.
_LIMITS = [
    (re.compile(pattern), limit)
    for pattern, limit in {
        r"token_(id|index)$|^(pad|bos|eos|unk|mask)_index$": 3,
        r"vocab": 96,
        r"(key_value|kv|key)_heads?$": 2,
        r"heads?$": 4,
        r"head_(dim|size)$|^d_(kv|head)$|kv_channels|rotary_dim": 8,
        r"per_tok|top_?k$": 2,
        r"^(n_group|topk_group|n_groups)$": 1,
        # More than ten, so that experts stacked in alphabetical order would show.
        r"experts?(_num)?$": 12,
        r"intermediate|ffn|d_ff|inner|mlp_(dim|hidden)|^dff$": 48,
        r"position|seq_len|n_ctx|context_length": 64,
        r"lora_rank$|rel_extent|sliding_window_size": 16,
        r"hidden|d_model|n_embd|emb\w*_(dim|size)|(^|_)dim$|width$|^d_embed": 32,
    }.items()
]


class Unbuildable(Exception):
    """The reason that a class has no tiny model."""


def tiny_model(kind, unit=1):
    """A randomised float32 model with a few layers, or else with as many as the default has.

    Widths are multiples of `unit`.
    """
    reasons = []
    for layers in (LAYERS, None):
        try:
            config = _tiny_config(kind, layers, unit)
            with torch.device("meta"):
                empty = kind(copy.deepcopy(config))
            size = sum(tensor.numel() for tensor in (*empty.parameters(), *empty.buffers()))
            if size > MAX_ELEMENTS:
                name, largest = max(empty.named_parameters(), key=lambda item: item[1].numel())
                raise Unbuildable(f"{size:,} elements remain, {largest.numel():,} in {name}")
            torch.manual_seed(0)
            return _with_random_buffers(randomised(kind(config).float()))
        except Exception as error:
            reasons.append(error)
    raise Unbuildable(f"{type(reasons[0]).__name__}: {reasons[0]}") from reasons[0]


def _with_random_buffers(model):
    """Saved buffers move too, or one that was never loaded would look right."""
    for buffer in model.state_dict(keep_vars=True).values():
        if not isinstance(buffer, torch.nn.Parameter) and buffer.is_floating_point():
            buffer.detach().add_(torch.rand(buffer.shape) * 0.05)
    return model


def _tiny_config(kind, layers, unit):
    # Settings come first too, since some default configs are not valid without them.
    config_class = kind.config_class
    try:
        default = config_class()
    except Exception:
        default = config_class(**copy.deepcopy(SETTINGS[config_class.model_type]))
    return config_class(**_with_settings(_shrunk(default, layers, unit), kind.__name__))


def _with_settings(fields, key):
    def merged(fields, settings):
        for key, value in settings.items():
            both = isinstance(value, dict) and isinstance(fields.get(key), dict)
            fields[key] = merged(fields[key], value) if both else value
        return {k: v for k, v in fields.items() if v is not None or k not in settings}

    return merged(fields, copy.deepcopy(SETTINGS.get(key, {})))


def _shrunk(config, layers, unit):
    fields = config.to_dict()
    depths = {v for key, v in fields.items() if type(v) is int and _DEPTH.search(key)}
    for key, value in fields.items():
        part = vars(config).get(key)
        if isinstance(part, PreTrainedConfig):
            fields[key] = _shrunk(part, layers, unit)
        elif type(value) is int and _DEPTH.search(key):
            fields[key] = min(value, layers or value)
        elif isinstance(value, list | tuple) and layers and len(value) in depths:
            fields[key] = [_limited(key, each, unit) for each in _one_of_each(value, layers)]
        else:
            fields[key] = _limited(key, value, unit)
    if fields.get("kv_lora_rank") and "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = fields[
            "num_attention_heads"
        ]  # Latent attention has no groups.
    return _with_settings(fields, config.model_type)


def _limited(key, value, unit):
    if isinstance(value, list | tuple):
        return type(value)(_limited(key, each, unit) for each in value)
    limit = next((limit for pattern, limit in _LIMITS if pattern.search(key)), None)
    if limit is not None and limit >= 16:
        limit += -limit % unit
    return min(value, limit) if type(value) is int and limit is not None else value


def _one_of_each(values, count):
    """The first entries of a list with one for each layer, ending in the kinds that they lack."""
    kept = list(values[:count])
    if all(isinstance(value, str) for value in values):
        absent = [value for value in dict.fromkeys(values) if value not in kept][: count - 1]
        kept[len(kept) - len(absent) :] = absent
    return kept
