"""What a calibration will need, and whether it can work, known before any weight is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import OptionError
from loadstone.lowbit.grouped import GroupedEncoding
from loadstone.lowbit.symmetric import SymmetricInt
from loadstone.model.linear import column_dim
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job
from loadstone.planning.precision import CHANGED_BY_MODEL
from loadstone.planning.widths import encoded_bytes, find_width_choices

#: A matrix that sees fewer tokens is rounded to nearest.
MIN_TOKENS = 32
#: The tokens of one forward pass, and the values of a matrix that are rounded at a time.
BATCH_TOKENS = 1024
CHUNK_ELEMENTS = 1 << 24
#: The text on which sensitivity is measured.
PROBE_LENGTH, PROBE_TOKENS = 256, 1024
#: The freed memory that may stay with the process.
SPARE_BYTES = 96 << 20

_WINDOW = 512
_SAMPLE_LENGTHS = (256, 128)
_MIN_SAMPLED_AT_ONCE, _MAX_SAMPLED_AT_ONCE = 8, 32
_CACHE_BYTES = 384 << 20
_FLOAT_BYTES = 4


def is_streamed(job: Job) -> bool:
    """Whether a calibration reads a weight when it is used, rather than holding it."""
    if job.match.origin == "adapter" or job.entry.dense_reason == CHANGED_BY_MODEL:
        return False
    dims = {column_dim(slot.module, slot.attribute) for slot in job.match.slots}
    return 0 not in job.param.shape and dims == {job.param.column_dim}


def rounded_encoding(job: Job) -> SymmetricInt:
    """How the copy that samples holds a weight."""
    return SymmetricInt(4 if job.param.encoding and job.param.input_dim is not None else 8, 32)


def window_length(model: nn.Module) -> int:
    config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
    positions = getattr(config, "max_position_embeddings", None) or math.inf
    # Models like RoBERTa count their positions from two.
    return int(_WINDOW if positions >= _WINDOW else max(1, positions - 2))


def _cache_bytes_per_token(model: Any) -> int:
    config = model.config.get_text_config()
    hidden, heads = getattr(config, "hidden_size", 1), getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or hidden // heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    return int(2 * getattr(config, "num_hidden_layers", 1) * width * _FLOAT_BYTES)


def sample_shape(model: nn.Module, tokens: int) -> tuple[int, int]:
    """How many texts are sampled at once, so that their cache is bounded, and how long they are."""
    for longest in _SAMPLE_LENGTHS:  # A step for a few texts takes hardly less than one for more.
        length = min(longest, window_length(model), tokens)
        count = _CACHE_BYTES // (length * _cache_bytes_per_token(model))
        if count >= _MIN_SAMPLED_AT_ONCE:
            break
    return max(1, min(count, _MAX_SAMPLED_AT_ONCE, -(-tokens // length))), length


def check_can_sample(model: nn.Module) -> None:
    if not (
        isinstance(model, PreTrainedModel)
        and model.can_generate()
        and model.main_input_name == "input_ids"
        and not model.config.is_encoder_decoder
    ):
        raise OptionError(
            f"{type(model).__name__} does not generate text from nothing, so it cannot make its "
            "own data. Give texts, token ids, batches or a file."
        )


def plan_calibration(inputs: LoadInputs, jobs: Sequence[Job]) -> tuple[int, list[str]]:
    """The most memory that the calibration takes, and sentences for the plan."""
    options = inputs.request.quantization
    if options is None or options.calibration is None:
        return 0, []
    targets = [job for job in jobs if job.is_pending]
    if not targets:
        raise OptionError(
            f"There is nothing to calibrate: {inputs.checkpoint.name} is {options.scheme} already."
        )
    for job in targets:
        if type(encoding := job.param.encoding) not in (SymmetricInt, GroupedEncoding):
            raise OptionError(
                f"{job.param.name} would be {job.entry.encoding}, a {type(encoding).__name__}. "
                "Calibration serves only SymmetricInt and GroupedEncoding."
            )
    notes = []
    if find_width_choices(inputs, jobs) is not None:
        notes.append(f"The load chooses each module's width, within {options.max_bytes:,} bytes.")
    held = sum(math.prod(job.param.shape) for job in jobs if not is_streamed(job)) * _FLOAT_BYTES
    needed = _rounding_bytes(targets, options.tokens, options.effort == "full")
    if options.samples_itself:
        check_can_sample(inputs.model)
        cache = math.prod(sample_shape(inputs.model, options.tokens))
        copy = sum(encoded_bytes(j.param, rounded_encoding(j)) for j in jobs if is_streamed(j))
        # The cache grows by copying, which leaves holes of about half its size.
        needed = max(needed, copy + cache * _cache_bytes_per_token(inputs.model) * 3 // 2)
    return held + needed + inputs.request.staging_bytes, notes


def _rounding_bytes(targets: Sequence[Job], tokens: int, has_hessian: bool) -> int:
    """The activations that all tokens have while they wait, and the work on one matrix."""
    shapes = {
        (
            math.prod(job.param.shape[-2:]) // (columns := job.param.shape[job.param.column_dim]),
            columns,
        )
        for job in targets
        if job.param.input_dim is not None
    } or {(1, 1)}
    hidden = min(columns for _, columns in shapes)
    widest = max(columns for _, columns in shapes)
    # A paused pass holds one wide tensor. Its thread's buffers measure as about half as much.
    activations = 3 * tokens * (widest + hidden) // 2 + 3 * BATCH_TOKENS * widest
    work = max(
        has_hessian * columns**2
        + max(has_hessian * columns**2, rows * columns + 4 * min(rows * columns, CHUNK_ELEMENTS))
        for rows, columns in shapes
    )
    return (activations + work) * _FLOAT_BYTES + SPARE_BYTES
