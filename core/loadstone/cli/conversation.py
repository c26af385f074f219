"""The history and the replies of ``loadstone chat``."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
import torch
from transformers import Cache, StoppingCriteria, StoppingCriteriaList

from loadstone.base.errors import OptionError
from loadstone.cli.generation import ModelTokenizer, Streamer, set_up_streaming
from loadstone.cli.output import print_status

# Old turns are dropped until a reply has at least this share of the model's context.
_REPLY_SHARE = 0.25
# `generate` takes a cache under the name that it returns it by, which differs between releases.
_CACHE_NAMES = {"cache", "past_key_values"}


class ChatTokenizer(ModelTokenizer):
    def check(self, model: Any) -> None:
        if not self.tokenizer.chat_template or model.config.is_encoder_decoder:
            raise OptionError(
                "This model has no chat template. To continue a text, use `loadstone run`."
            )


class _Interrupt(StoppingCriteria):
    """Ends a reply at the next token, so that its cache stays whole."""

    is_asked = False

    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        return torch.full((len(input_ids),), self.is_asked, device=input_ids.device)

    @contextmanager
    def on_ctrl_c(self) -> Iterator[None]:
        """A second Ctrl-C does not wait for that token, and ends the command."""

        def ask(*_: object) -> None:
            self.is_asked = True
            signal.signal(signal.SIGINT, before)

        before = signal.getsignal(signal.SIGINT)
        signal.signal(signal.SIGINT, ask)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


def _can_continue(cache: object) -> bool:
    """Given several new tokens at once, Mamba's layers forget the state that they have cached."""
    return isinstance(cache, Cache) and not any(getattr(cache, "is_linear", ()))


class Conversation:
    def __init__(
        self,
        model: Any,
        found: ModelTokenizer,
        system: str | None,
        limit: int,
        temperature: float | None,
    ):
        self._model, self._tokenizer, self._context = model, found.tokenizer, found.context
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._limit = limit
        set_up_streaming(model, found.tokenizer, temperature)
        self.clear()

    def clear(self) -> None:
        self._turns: list[dict[str, str]] = []
        self._seen: list[int] = []
        self._cached: dict[str, Any] = {}

    def reply(self, message: str) -> None:
        """Print the reply as it comes, and remember as much of it as was printed."""
        turns, ids = self._fit([*self._turns, {"role": "user", "content": message}])
        # A template may rewrite earlier turns, and the cache then holds other tokens.
        is_continued = len(ids) > len(self._seen) and ids[: len(self._seen)] == self._seen
        cached = self._cached if is_continued else {}
        room = self._context - len(ids) if self._context else self._limit
        self._model.generation_config.max_new_tokens = min(self._limit, room)
        inputs, interrupt = torch.tensor([ids], device=self._model.device), _Interrupt()
        with interrupt.on_ctrl_c(), torch.inference_mode():
            outputs = self._model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                streamer=Streamer(self._tokenizer),
                stopping_criteria=StoppingCriteriaList([interrupt]),
                return_dict_in_generate=True,
                **cached,
            )
        self._seen = outputs.sequences[0].tolist()
        is_growing = self._model.generation_config.cache_implementation is None
        names = outputs.keys() & _CACHE_NAMES if is_growing else ()
        self._cached = {name: outputs[name] for name in names if _can_continue(outputs[name])}
        text = self._tokenizer.decode(self._seen[len(ids) :], skip_special_tokens=True)
        self._turns = [*turns, {"role": "assistant", "content": text}]
        if interrupt.is_asked:
            print_status("Stopped.")

    def _fit(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """The latest turns that leave room for a reply, and their tokens."""
        kept, ids, context = turns, self._encode(turns), self._context
        if context is None:
            return kept, ids
        while len(kept) > 1 and context - len(ids) < min(self._limit, _REPLY_SHARE * context):
            ids = self._encode(kept := kept[2:])
        if len(ids) >= context:
            raise OptionError(f"That makes {len(ids)} tokens; the model takes {context} in all.")
        if len(kept) < len(turns):
            print_status(f"The model takes {context} tokens, so it forgets the oldest messages.")
        return kept, ids

    def _encode(self, turns: list[dict[str, str]]) -> list[int]:
        try:
            encoded = self._tokenizer.apply_chat_template(
                [*self._system, *turns], add_generation_prompt=True, return_dict=True
            )
        except jinja2.TemplateError as error:
            raise OptionError(f"The model's chat template refuses this: {error}") from error
        return list(encoded["input_ids"])
