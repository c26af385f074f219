"""Answers together with the plugin that gave them, and the choice among competing ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from loadstone.base.errors import LoadstoneError, PluginError

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")


@dataclass(frozen=True)
class Claim(Generic[T_co]):
    """One answer to a hook, and the plugin that gave it."""

    plugin: str
    answer: T_co


def highest_priority(
    claims: Sequence[Claim[T]], priority: Callable[[T], int], subject: str
) -> Claim[T]:
    """The one claim of highest priority; a tie names the plugins."""
    best = max(priority(claim.answer) for claim in claims)
    winners = [claim for claim in claims if priority(claim.answer) == best]
    if len(winners) > 1:
        raise PluginError(
            f"{' and '.join(claim.plugin for claim in winners)} each claim {subject}. "
            "Uninstall one, or name it in LOADSTONE_DISABLE_PLUGINS."
        )
    return winners[0]


@contextmanager
def blame_plugin(plugin: str, doing: str) -> Iterator[None]:
    """Give an unexpected exception from a plugin's code the name of that plugin."""
    try:
        yield
    except (LoadstoneError, MemoryError, Warning):
        raise
    except Exception as error:
        raise PluginError(
            f"Plugin {plugin} failed in {doing}: {type(error).__name__}: {error}"
        ) from error
