"""What ``loadstone plugins`` says of each backend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loadstone.base.errors import LoadstoneError
from loadstone.devices.backend import Backend
from loadstone.plugins.claims import blaming
from loadstone.plugins.device_selection import Offer, in_force, visible


@dataclass(frozen=True)
class Listed:
    """A backend's devices. `problem` says why it has none, or cannot use those that it has."""

    plugin: str
    name: str
    devices: tuple[str, ...]
    problem: str | None = None


def listed(offers: Sequence[Offer]) -> Iterator[Listed]:
    """Every backend, in the order in which ``"auto"`` tries them."""
    for offer in in_force(offers):
        answer = offer.answer
        if isinstance(answer, Backend):
            yield Listed(offer.plugin, answer.name, (str(answer.device),))
            continue
        devices: tuple[str, ...] = ()
        try:
            devices = tuple(visible(offer.plugin, answer))
            with blaming(offer.plugin, f"opening a {answer.name} device"):
                answer.backend(0)
        except LoadstoneError as error:
            yield Listed(offer.plugin, answer.name, devices, str(error))
        else:
            yield Listed(offer.plugin, answer.name, devices)
