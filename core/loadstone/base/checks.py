"""Checks of an option's value, whose errors name the option."""

from collections.abc import Iterable

from loadstone.base.errors import OptionError


def expect(option: str, value: object, valid: bool, expected: str) -> None:
    if not valid:
        raise OptionError(f"{option} must be {expected}, not {value!r}.")


def expect_count(option: str, value: object, minimum: int) -> None:
    valid = isinstance(value, int) and not isinstance(value, bool) and value >= minimum
    expect(option, value, valid, f"a whole number of at least {minimum:,}")


def parse_globs(option: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    globs = tuple(value) if isinstance(value, Iterable) else (value,)
    expect(option, value, all(isinstance(g, str) for g in globs), "a glob or a list of globs")
    return tuple(map(str, globs))
