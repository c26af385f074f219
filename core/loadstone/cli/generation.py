"""Text in, text out, for ``loadstone run`` and ``loadstone chat``."""

from __future__ import annotations

import gc
import time
from typing import Any

import torch
from transformers import TextStreamer

from loadstone.base.display import printable
from loadstone.base.errors import CheckpointError, OptionError, without_secrets
from loadstone.base.request import LoadRequest
from loadstone.model.tokenizer import load_tokenizer
from loadstone.plugins.hookspecs import hookimpl
from loadstone.plugins.manager import manager_for


class ModelTokenizer:
    """A plugin that finds the tokenizer while the plan is made, so that a model that could not
    answer is refused before its weights are downloaded."""

    tokenizer: Any = None
    #: The most tokens that the model takes, if it says.
    context: int | None = None
    seconds = 0.0

    @hookimpl
    def wrap_model(self, model: Any, request: LoadRequest) -> None:
        started = time.perf_counter()
        if not model.can_generate() or model.main_input_name != "input_ids":
            raise OptionError(
                f"{type(model).__name__} does not generate text from text, which is all that "
                "this command does. Load it from Python, or choose another --model-class."
            )
        self.tokenizer = tokenizer = load_tokenizer(request, manager_for(request.plugins), model)
        if not set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()):
            raise CheckpointError(
                f"The tokenizer of {without_secrets(request.source)} has no vocabulary: a file "
                "such as tokenizer.json is missing."
            )
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.check(model)
        self.seconds += time.perf_counter() - started

    def check(self, model: Any) -> None:
        """Refuse what else the command cannot do with this model and tokenizer."""


class PromptTokenizer(ModelTokenizer):
    def __init__(self, prompt: str, chat: bool):
        self._prompt, self._chat = prompt, chat
        self.inputs: Any = None
        self.room: int | None = None

    def check(self, model: Any) -> None:
        tokenizer, context = self.tokenizer, self.context
        if self._chat and tokenizer.chat_template:
            messages = [{"role": "user", "content": self._prompt}]
            self.inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        else:
            self.inputs = tokenizer(self._prompt, return_tensors="pt", return_token_type_ids=False)
        length = self.inputs["input_ids"].shape[1]
        if context and length >= context:
            raise OptionError(f"The prompt has {length} tokens; the model takes {context} in all.")
        self.room = context - length if context else None


class Streamer(TextStreamer):
    """Prints text as it comes, and notes when each token did."""

    def __init__(self, tokenizer: Any):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.moments: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.moments.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def set_up_streaming(model: Any, tokenizer: Any, temperature: float | None) -> None:
    settings = model.generation_config
    settings.update(num_beams=1, max_length=None)
    if temperature is not None:
        settings.do_sample = temperature > 0
        settings.temperature = temperature or None
    if settings.pad_token_id is None:
        settings.pad_token_id = tokenizer.pad_token_id or tokenizer.eos_token_id
    gc.freeze()  # A full collection would stall a token while it walks the imported libraries.


def stream(
    model: Any, prompt_tokenizer: PromptTokenizer, limit: int, temperature: float | None
) -> str:
    """Print the answer as it comes, and return a phrase on its speed."""
    set_up_streaming(model, prompt_tokenizer.tokenizer, temperature)
    model.generation_config.max_new_tokens = min(limit, prompt_tokenizer.room or limit)
    streamer = Streamer(prompt_tokenizer.tokenizer)
    with torch.inference_mode():
        model.generate(**prompt_tokenizer.inputs.to(model.device), streamer=streamer)

    # The first moment is the prompt's, and the first token's wait is mostly reading the prompt.
    count = len(streamer.moments) - 1
    timed = streamer.moments[1:] if count > 1 else streamer.moments
    return f"{count} tokens at {(len(timed) - 1) / (timed[-1] - timed[0]):.1f} tokens/s"
