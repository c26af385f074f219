"""What ``loadstone plugins`` says of each backend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loadstone.base.errors import LoadstoneError
from loadstone.devices.backend import Backend
from loadstone.plugins.claims import blame_plugin
from loadstone.plugins.device_selection import Offer, ranked_offers, visible_devices


@dataclass(frozen=True)
class BackendStatus:
    """A backend's devices. `problem` says why it has none, or cannot use those that it has."""

    plugin: str
    name: str
    devices: tuple[str, ...]
    problem: str | None = None


def backend_statuses(offers: Sequence[Offer]) -> Iterator[BackendStatus]:
    """Every backend, in the order in which ``"auto"`` tries them."""
    for offer in ranked_offers(offers):
        answer = offer.answer
        if isinstance(answer, Backend):
            yield BackendStatus(offer.plugin, answer.name, (str(answer.device),))
            continue
        devices: tuple[str, ...] = ()
        try:
            devices = tuple(visible_devices(offer.plugin, answer))
            with blame_plugin(offer.plugin, f"opening a {answer.name} device"):
                answer.backend(0)
        except LoadstoneError as error:
            yield BackendStatus(offer.plugin, answer.name, devices, str(error))
        else:
            yield BackendStatus(offer.plugin, answer.name, devices)
