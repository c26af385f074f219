"""A config's ``rope_parameters``, from GGUF's keys and its tensors of frequency factors."""

from __future__ import annotations

import math
from typing import Any

from gguf import Keys

from loadstone import CheckpointError
from loadstone_gguf.header import Header
from loadstone_gguf.metadata import Metadata
from loadstone_gguf.tensors import make_lazy_tensor

Rope = Keys.Rope

OLD_FACTOR = "{arch}.rope.scale_linear"
_YARN = {
    "attention_factor": Rope.SCALING_YARN_ATTN_FACTOR,
    "beta_fast": Rope.SCALING_YARN_BETA_FAST,
    "beta_slow": Rope.SCALING_YARN_BETA_SLOW,
}
#: Without YaRN, these have no effect.
YARN_KEYS = (Rope.SCALING_YARN_EXT_FACTOR, *_YARN.values())
# Llama 3.1 to 3.3 share these frequency factors and this original context length.
_LOW, _HIGH, _TRAINED = 1.0, 4.0, 8192


def rope_parameters(header: Header, rotated: int, *, only_longrope: bool) -> dict[str, Any]:
    """`rotated` dims of each head turn. With `only_longrope`, the class has no other scaling."""
    theta = header.metadata.positive(Rope.FREQ_BASE, float, 10_000.0)
    return {"rope_theta": theta, **_read_scaling(header, theta, rotated // 2, only_longrope)}


def _read_scaling(header: Header, theta: float, pairs: int, only_longrope: bool) -> dict[str, Any]:
    metadata = header.metadata
    kind = metadata.get(Rope.SCALING_TYPE, str) or "linear"
    key = Rope.SCALING_FACTOR if metadata.get(Rope.SCALING_FACTOR, float) else OLD_FACTOR
    factor = metadata.positive(key, float) if metadata.get(key, float) and kind != "none" else 1.0
    attention = metadata.positive(Rope.SCALING_ATTN_FACTOR, float, 1.0)
    context = metadata.positive(Keys.LLM.CONTEXT_LENGTH, int)
    trained = metadata.get(Rope.SCALING_ORIG_CTX_LEN, int) or context
    fixed = _read_factors(header, "rope_freqs.weight", pairs)
    short = fixed or _read_factors(header, "rope_factors_short.weight", pairs)
    long = fixed or _read_factors(header, "rope_factors_long.weight", pairs)

    if kind == "yarn" and not (short or long or only_longrope):
        return _read_yarn(metadata, factor, trained, attention)
    if kind not in ("none", "linear", "longrope") or bool(short) != bool(long):
        raise metadata.invalid_error(Rope.SCALING_TYPE)
    if not short and factor == attention == 1:
        return {"rope_type": "default"}
    if not short and attention == 1 and not only_longrope:
        return {"rope_type": "linear", "factor": factor}
    if fixed and factor == attention == 1 and not only_longrope and _is_llama3(fixed, theta):
        return {
            "rope_type": "llama3",
            "factor": fixed[-1],
            "low_freq_factor": _LOW,
            "high_freq_factor": _HIGH,
            "original_max_position_embeddings": _TRAINED,
        }
    # In transformers, only longrope takes an arbitrary factor for each frequency.
    return {
        "rope_type": "longrope",
        "short_factor": [each * factor for each in short or [1.0] * pairs],
        "long_factor": [each * factor for each in long or [1.0] * pairs],
        "factor": max(context / trained, 1.0),
        "attention_factor": attention,
        "original_max_position_embeddings": trained,
    }


def _read_yarn(metadata: Metadata, factor: float, trained: int, attention: float) -> dict[str, Any]:
    if metadata.get(Rope.SCALING_YARN_EXT_FACTOR, float) not in (None, 1):
        raise metadata.invalid_error(Rope.SCALING_YARN_EXT_FACTOR)
    given = {field: value for field, key in _YARN.items() if (value := metadata.get(key, float))}
    if attention != 1:
        default = yarn_attention_factor(factor)
        given["attention_factor"] = attention * given.get("attention_factor", default)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": trained,
        **given,
    }


def yarn_attention_factor(factor: float) -> float:
    """What llama.cpp and transformers multiply queries and keys by, unless told otherwise."""
    return 1 + 0.1 * math.log(max(factor, 1))


def _read_factors(header: Header, name: str, pairs: int) -> list[float]:
    """The divisor of each frequency. These are the only tensor values that planning reads."""
    info = header.tensors.get(name)
    if info is None:
        return []
    factors: list[float] = make_lazy_tensor(info).tolist() if info.shape == (pairs,) else []
    if not factors or not all(0 < each < math.inf for each in factors):
        raise CheckpointError(
            f"{info.file.name} is damaged: {name} should hold {pairs} numbers above zero."
        )
    return factors


def _is_llama3(factors: list[float], theta: float) -> bool:
    """The file keeps only the outcome of Llama 3's rule, so the rule is tried against it."""
    for index, stored in enumerate(factors):
        turns = _TRAINED / (2 * math.pi * theta ** (index / len(factors)))
        unscaled = min(max((turns - _LOW) / (_HIGH - _LOW), 0), 1)
        if not math.isclose(stored * ((1 - unscaled) / factors[-1] + unscaled), 1, rel_tol=1e-5):
            return False
    return True
