"""Data that a model makes for itself, from a quickly rounded copy of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from loadstone.base.errors import OptionError
from loadstone.calibration.batches import Batch, batch_windows
from loadstone.calibration.streamed import Weight, copy_model
from loadstone.execution.executor import Transfer, execute
from loadstone.execution.sinks import PackedSink
from loadstone.lazy.encoded import Encoded
from loadstone.lowbit.packed import Packed
from loadstone.planning.calibration import rounded_encoding, sample_shape
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job

_DECODED_TOKENS = 64


def rounded_copy(inputs: LoadInputs, jobs: Sequence[Job], weights: Sequence[Weight]) -> nn.Module:
    backend, transfers = inputs.backend, []

    def pack(weight: Weight) -> Packed:
        encoding = rounded_encoding(weight.job)
        packing = backend.packing(encoding, weight.rows, weight.columns, bool(weight.stack))
        # An embedding picks rows, and a backend that offloads places its weights itself.
        if backend.offloads or not (packing.is_canonical or weight.job.param.input_dim is not None):
            packing = encoding.canonical(weight.rows, weight.columns)
        packed = Packed.empty(packing, backend.device, weight.stack)
        sink = PackedSink(weight.name, backend.upload, packed, None)
        transfers.append(Transfer(Encoded.of_dense(encoding, weight.source), sink))
        return packed

    model = copy_model(inputs, jobs, weights, pack)
    execute(transfers, inputs.request.staging_bytes, lambda count: None, backend)
    backend.synchronize()
    return model


class _Sampler(LogitsProcessor):
    """Makes greedy decoding draw from the model's distribution, with a generator of its own."""

    def __init__(self, generator: torch.Generator, advance: Callable[[int], None]):
        self._generator, self._advance = generator, advance

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._advance(len(scores))
        sums = scores.float().cpu().softmax(-1).double().cumsum(-1)
        draws = torch.rand(len(sums), 1, generator=self._generator, dtype=sums.dtype, device="cpu")
        picks = torch.searchsorted(sums, draws * sums[:, -1:]).clamp_(max=sums.shape[1] - 1)
        return torch.zeros_like(scores).scatter_(1, picks.to(scores.device), 1.0)


def sample_text(
    model: Any, prefix: Sequence[int], tokens: int, seed: int, advance: Callable[[int], None]
) -> list[Batch]:
    """Each text begins with `prefix` and a random token, and goes on past any end of text."""
    generator = torch.Generator().manual_seed(seed)
    count, length = sample_shape(model, tokens)
    vocabulary = model.config.get_text_config().vocab_size
    texts: list[list[int]] = []
    model.generation_config = GenerationConfig(max_length=length, do_sample=False)
    while (left := -(-tokens // length) - len(texts)) > 0:
        # Tokenizers number the commoner tokens first.
        firsts = (
            torch.rand(min(count, left), generator=generator, dtype=torch.float32, device="cpu")
            ** 2
        )
        rows = [[*prefix, int(first * vocabulary)] for first in firsts]
        prompts = torch.tensor(rows, device=model.device)
        samplers = LogitsProcessorList([_Sampler(generator, advance)])
        mask = torch.ones_like(prompts)
        texts += model.generate(prompts, attention_mask=mask, logits_processor=samplers).tolist()
        advance(prompts.numel())
    return batch_windows(texts)


def needs_decoder_inputs(model: nn.Module, batch: Batch) -> bool:
    is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    given = {"decoder_input_ids", "decoder_inputs_embeds", "labels"} & batch.keywords.keys()
    return bool(is_seq2seq and not given and model.can_generate())  # type: ignore[operator]


def with_decoder_inputs(model: Any, batch: Batch) -> Batch:
    """An encoder-decoder's own answers to a batch serve as the inputs of its decoder."""
    keywords = {
        **batch.keywords,
        **dict(zip([model.main_input_name], batch.positional, strict=False)),
    }
    placed = {
        key: value.to(model.device, torch.float32 if value.is_floating_point() else None)
        for key, value in keywords.items()
    }
    limit = min(_DECODED_TOKENS, getattr(model.config, "max_target_positions", 1 << 30) // 2)
    try:
        answers = model.generate(**placed, max_length=limit + 1, do_sample=False, num_beams=1).cpu()
    except Exception as error:
        raise OptionError(
            f"{type(model).__name__} does not generate from the data: {error} "
            "Give batches that have decoder_input_ids."
        ) from error
    start = model.generation_config.decoder_start_token_id
    if isinstance(start, int) and not answers[:, :1].eq(start).any():
        answers = torch.cat([answers.new_full((len(answers), 1), start), answers], dim=1)
    return Batch({**keywords, "decoder_input_ids": answers})
