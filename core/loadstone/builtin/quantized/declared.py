"""A checkpoint's account of its quantization, and checks of its tensors against it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from loadstone import CheckpointError, StepContext

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

FLOATS = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Settings:
    """A JSON object whose values are checked as they are read. `label` names it in errors."""

    values: Mapping[str, Any]
    label: str

    @classmethod
    def of(cls, context: StepContext) -> Settings:
        return cls(context.quantization_config, f"{context.checkpoint.name}: quantization_config")

    def error(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.label} has {key}={self.values.get(key)!r}. {reason}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A key with no default is required, and null counts as absent."""
        value = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise CheckpointError(f"{self.label} lacks {key}.")
        if type(value) is not kind:
            raise self.error(key, f"It must be of the type {kind.__name__}.")
        return value

    def positive(self, key: str, default: int | None = None) -> int:
        if not 0 < (value := self.get(key, int, default)) < 1 << 63:
            raise self.error(key, "It must be positive, and fit in 63 bits.")
        return value

    def one_of(self, key: str, choices: Collection[T], default: T | None = None) -> T:
        """Strings are compared in lower case, as the tools that write them do."""
        value: Any = self.get(key, type(next(iter(choices))), default)
        for choice in choices:
            if choice == (value.lower() if isinstance(value, str) else value):
                return choice
        raise self.error(key, f"Only these can be read: {', '.join(map(str, choices))}.")

    def spelling(self, *keys: str) -> str:
        """The first of a setting's names that has a value, or else the first of all."""
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        for key in keys:
            if self.values.get(key):
                raise self.error(key, reason)

    def child(self, key: str) -> Settings:
        return Settings(self.get(key, dict, {}), f"{self.label}[{key!r}]")

    def over(self, defaults: Settings) -> Settings:
        given = {key: value for key, value in self.values.items() if value is not None}
        return replace(self, values={**defaults.values, **given})

    def regex(self, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise CheckpointError(
                f"{self.label} has {pattern!r}, which is not a regular expression: {error}."
            ) from error


def forget_config_key(context: StepContext, key: str) -> None:
    """A config that kept a format's own key would misdescribe any folder saved from the model."""
    for config in (context.config, getattr(context.model, "config", None)):
        if config is not None:
            vars(config).pop(key, None)


class Tensors(dict[str, "torch.Tensor"]):
    """A step's tensors, from which it takes the parts of each weight."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], context: StepContext):
        super().__init__(tensors)
        self.where = context.checkpoint.name

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.where}: {message}")

    def stems(self, *suffixes: str) -> list[str]:
        """What comes before any of the suffixes in a name."""
        found = (name.removesuffix(end) for name in self for end in suffixes if name.endswith(end))
        return list(dict.fromkeys(found))

    def require_any(self, found: Collection[str], what: str) -> None:
        if not found:
            raise self.error(
                f"its config says that it is quantized, but it has no {what}. If its weights "
                "are dense, remove quantization_config from config.json."
            )

    def take(
        self, name: str, dtypes: Sequence[str] = (), shape: Sequence[int | None] | None = None
    ) -> torch.Tensor:
        """Remove a tensor, which must have one of the `dtypes` and fit `shape`, where given."""
        if name not in self:
            raise self.error(f"{name} is missing. It is a part of a quantized weight.")
        tensor = self.pop(name)
        if dtypes and (dtype := str(tensor.dtype).removeprefix("torch.")) not in dtypes:
            raise self.error(f"{name} is {dtype}, and must be {' or '.join(dtypes)}.")
        if shape is not None and (
            tensor.ndim != len(shape)
            or 0 in tensor.shape
            or any(size not in (None, real) for size, real in zip(shape, tensor.shape, strict=True))
        ):
            needed = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.error(
                f"{name} has the shape {list(tensor.shape)}, where the config and the weight's "
                f"other tensors imply [{needed}]. Check the bits and the group size in the config."
            )
        return tensor

    def add(self, name: str, weight: torch.Tensor) -> None:
        if name in self:
            raise self.error(f"{name} is stored both dense and quantized. Keep only one.")
        self[name] = weight
