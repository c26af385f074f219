"""The forms that data comes in, each as token ids or as the arguments of a forward pass."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from loadstone.base.errors import OptionError

#: Token ids, the keywords of a forward pass, or its one argument.
Item = list[int] | dict[str, Any] | torch.Tensor

_TEXT_KEYS = {"input_ids", "attention_mask", "token_type_ids", "labels"}
# ShareGPT's names for the roles of a chat.
_ROLES = {"human": "user", "gpt": "assistant"}


def read_items(data: Any, tokenizer: Callable[[], Any], characters: int) -> Iterator[Item]:
    """Of a text file, only the first `characters` are read."""
    if isinstance(data, str | os.PathLike):
        data = _read_file(Path(data).expanduser(), characters)
    is_ids = isinstance(data, list | tuple) and bool(data) and _is_id(data[0])
    if is_ids or isinstance(data, Mapping | torch.Tensor | np.ndarray):
        data = [data]
    for item in data:
        yield from _parse(item, tokenizer)


def _read_file(path: Path, characters: int) -> Iterator[Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() not in (".jsonl", ".ndjson"):
                yield file.read(characters)
                return
            for number, line in enumerate(file, 1):
                try:
                    yield json.loads(line) if line.strip() else ""
                except json.JSONDecodeError as error:
                    raise OptionError(
                        f"Line {number} of {path} is not JSON: {error.msg}."
                    ) from None
    except UnicodeDecodeError:
        raise OptionError(f"{path} is not UTF-8 text. Give a .txt or a .jsonl file.") from None
    except (OSError, ValueError) as error:
        raise OptionError(
            f"Cannot read {str(path)!r:.200}: {getattr(error, 'strerror', error)}. A string is "
            "taken for the path of a file; give texts as a list."
        ) from None


def _is_id(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def _parse(item: Any, tokenizer: Callable[[], Any]) -> Iterable[Item]:
    match item:
        case str():
            return [list(tokenizer()(item, verbose=False)["input_ids"])] if item.strip() else []
        case None | []:
            return []
        case np.ndarray() if item.dtype.kind in "UO":
            return _parse(item.tolist(), tokenizer)
        case torch.Tensor() | np.ndarray():
            values = torch.as_tensor(item)
            return [values if values.is_floating_point() else values.flatten().tolist()]
        case [first, *_] if _is_id(first):
            return [list(map(int, item))]
        case [torch.Tensor() as inputs, *_]:  # The inputs and the labels, as a DataLoader gives.
            return [inputs if inputs.ndim > 1 else inputs[None]]
        case [{"role": _} | {"from": _}, *_]:
            return [_parse_chat(item, tokenizer())]
        case [str() | [*_], *_]:
            return (found for each in item for found in _parse(each, tokenizer))
        case Mapping():
            return _parse_row(item, tokenizer)
    raise OptionError(f"The data must be texts, chats, token ids or batches, not {item!r:.100}.")


def _parse_row(row: Mapping[str, Any], tokenizer: Callable[[], Any]) -> Iterable[Item]:
    # torch's default collation gives a list of columns for a list of ids.
    row = {k: torch.stack(v, 1) if _is_list_of(v, torch.Tensor) else v for k, v in row.items()}
    arrays = {key for key, value in row.items() if isinstance(value, torch.Tensor | np.ndarray)}
    if "input_ids" in row and arrays <= _TEXT_KEYS:
        return _parse_ids(row)
    if any(row[key].ndim > 1 for key in arrays):
        return [tree_map_only(np.ndarray, torch.as_tensor, row)]
    if "text" in row:
        return _parse(row["text"], tokenizer)
    chats = [value for value in row.values() if _is_list_of(value, Mapping)]
    if chats := [each for each in chats if {"role", "from"} & each[0].keys()] or chats:
        return _parse([turn for chat in chats for turn in chat], tokenizer)
    if texts := [each for each in row.values() if isinstance(each, str)]:
        return _parse("\n".join(texts), tokenizer)
    raise OptionError(f"A row of the data has no text, messages or input_ids: {row!r:.100}.")


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _parse_ids(row: Mapping[str, Any]) -> Iterable[Item]:
    """Padding is taken out. A batch stays one if that leaves its rows of one length."""
    ids, mask = row["input_ids"], row.get("attention_mask")
    is_batch = getattr(ids, "ndim", 0) > 1
    if not is_batch and (not len(ids) or np.ndim(ids[0]) == 0):
        ids, mask = [ids], None if mask is None else [mask]
    runs = [torch.as_tensor(each, device="cpu").long() for each in ids]
    if mask is not None:
        kept = (torch.as_tensor(each, device="cpu").bool() for each in mask)
        runs = [run[flags] for run, flags in zip(runs, kept, strict=True)]
    if is_batch and len(set(map(len, runs))) == 1:
        return [{"input_ids": torch.stack(runs)}]
    return [run.tolist() for run in runs]


def _parse_chat(turns: list[Any], tokenizer: Any) -> list[int]:
    try:
        messages = [
            {"role": _ROLES.get(each["from"], each["from"]), "content": each["value"]}
            if "from" in each
            else each
            for each in turns
        ]
        return list(tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"])
    except Exception as error:
        raise OptionError(f"Cannot apply the chat template to the data: {error}") from error
