"""A header's keys and values, handed out only in the type that the caller expects."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from loadstone import CheckpointError

T = TypeVar("T")
Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Metadata:
    """Keys may start with ``{arch}``, as the constants of the gguf library do.

    `asked` gathers the keys that were asked for, so that the others can be refused.
    """

    where: str
    values: Mapping[str, Any]
    asked: set[str] = field(default_factory=set, compare=False)

    def expand_key(self, key: str) -> str:
        # Only the start is expanded: the rest may come from the file, and repeat the placeholder.
        if not key.startswith("{arch}"):
            return key
        return key.replace("{arch}", str(self.values.get("general.architecture")), 1)

    def raw(self, key: str, default: Any = None) -> Any:
        self.asked.add(name := self.expand_key(key))
        return self.values.get(name, default)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        value = self.raw(key, default)
        if kind is float and type(value) is int:
            value = float(value)
        if value is None:
            return None
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.invalid_error(key)
        return value

    def positive(self, key: str, kind: type[Number], default: Number | None = None) -> Number:
        """A number above zero, which must be there unless it has a default."""
        value = self.get(key, kind, default)
        if value is None:
            raise CheckpointError(
                f"{self.where} lacks {self.expand_key(key)}, which its model needs."
            )
        if value <= 0:
            raise self.invalid_error(key)
        return value

    def array(self, key: str, kind: type[T], length: int | None = None) -> list[T] | None:
        values = self.raw(key)
        if values is None:
            return None
        # All the items of an array have one type.
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise self.invalid_error(key)
        if length not in (None, len(values)):
            raise CheckpointError(
                f"{self.where} is damaged: {key} has {len(values):,} items, not {length:,}."
            )
        return values

    def expect(self, key: str, *allowed: object) -> None:
        """Refuse any other value, for a setting that the model has no field for."""
        if self.raw(key) not in (None, *allowed):
            raise self.invalid_error(key)

    def invalid_error(self, key: str) -> CheckpointError:
        name = self.expand_key(key)
        return CheckpointError(
            f"{self.where} gives {reprlib.repr(self.values.get(name))} as its {name}, which "
            "cannot be used. If the file is not damaged, pass the original model as config=."
        )
