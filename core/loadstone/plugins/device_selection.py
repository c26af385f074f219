"""From ``device=`` and the plugins' answers to one backend. Imports no torch."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from loadstone.base.errors import OptionError, PluginError, did_you_mean, warn
from loadstone.base.request import LoadRequest
from loadstone.devices.backend import Backend, DeviceKind
from loadstone.devices.placement import check_one_for_each_rank, selected_index, visibility_note
from loadstone.plugins.claims import Claim, blame_plugin, highest_priority

Offer = Claim[Backend | DeviceKind]

_VARIABLE = "LOADSTONE_DEVICE"
_FORM = re.compile(r"(?P<bare>[0-9]+)|(?P<name>[^\W\d][^:]*)(?::(?P<index>[0-9]+))?")


@dataclass(frozen=True)
class DeviceRequest:
    """The device that was asked for. `origin` says how, for messages."""

    name: str | None
    index: int | None
    origin: str

    @classmethod
    def of(cls, device: object) -> DeviceRequest:
        """The option, with the environment filling in what it leaves open."""
        given = cls._parse(str(device), f"device={str(device)!r}")
        default = os.environ.get(_VARIABLE, "").strip()
        if given.name is not None or not default:
            return given
        from_variable = cls._parse(default, f"{_VARIABLE}={default}")
        if given.index is None:
            return from_variable
        return cls(from_variable.name, given.index, f"{given.origin} with {from_variable.origin}")

    @classmethod
    def _parse(cls, text: str, origin: str) -> DeviceRequest:
        match = _FORM.fullmatch(text)
        if match is None:
            raise OptionError(
                f"{origin} is not a device. Give 'auto', a name such as 'cpu' or 'cuda', a name "
                "and an index such as 'cuda:1', or an index."
            )
        index = match["bare"] or match["index"]
        name = None if match["name"] == "auto" else match["name"]
        return cls(name, None if index is None else int(index), origin)

    @property
    def is_auto(self) -> bool:
        return self.name is None and self.index is None

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.name, self.index) if part is not None) or "auto"


@dataclass(frozen=True)
class _Refusal:
    name: str
    reason: str
    #: Whether there is such a device, which could not be used.
    present: bool


def ranked_offers(offers: Sequence[Offer]) -> list[Offer]:
    """The offers, best first, less the kinds that a stronger one of the same name replaces."""
    best: dict[str, int] = {}
    ranked = sorted(offers, key=lambda offer: -offer.answer.priority)
    for offer in ranked:
        if isinstance(offer.answer, DeviceKind):
            best.setdefault(offer.answer.name, offer.answer.priority)
    return [
        offer
        for offer in ranked
        if isinstance(offer.answer, Backend) or offer.answer.priority == best[offer.answer.name]
    ]


def visible_devices(plugin: str, kind: DeviceKind) -> Sequence[str]:
    """A kind's devices, of which there is at least one."""
    with blame_plugin(plugin, f"looking for {kind.name} devices"):
        found = kind.find()
    if not found:
        raise OptionError(f"No {kind.name} device is visible{visibility_note(kind)}.")
    return found


def count_devices(offers: Sequence[Offer], name: str) -> int:
    for offer in ranked_offers(offers):
        if isinstance(offer.answer, DeviceKind) and offer.answer.name == name:
            with suppress(OptionError):  # A plan may be for a device that this machine lacks.
                return len(visible_devices(offer.plugin, offer.answer))
    return 1


def choose_backend(
    offers: Sequence[Offer], wanted: DeviceRequest, request: LoadRequest, inactive: str
) -> Backend:
    """The best backend for a device. `inactive` is a sentence on plugins that are not active."""
    candidates = [offer for offer in ranked_offers(offers) if _matches_name(offer.answer, wanted)]
    if not candidates:
        raise _unknown_device(offers, wanted, inactive)
    refusals: list[_Refusal] = []
    for _, equals in itertools.groupby(candidates, lambda offer: offer.answer.priority):
        usable: dict[str, Claim[Backend]] = {}
        for offer in equals:
            if offer.plugin not in usable:
                outcome = _open_backend(offer, wanted, request)
                if isinstance(outcome, Backend):
                    usable[offer.plugin] = Claim(offer.plugin, outcome)
                else:
                    refusals.append(outcome)
        if usable:
            backend = highest_priority(
                [*usable.values()], lambda _: 0, f"device {str(wanted)!r}"
            ).answer
            if wanted.name is None:
                _report_skipped(refusals, backend, wanted, inactive)
            return backend
    if request.headers_only and wanted.name is not None and not any(r.present for r in refusals):
        for offer in candidates:
            if isinstance(offer.answer, DeviceKind) and offer.answer.planned is not None:
                with blame_plugin(offer.plugin, f"planning for {offer.answer.name}"):
                    backend = offer.answer.planned()
                warn(f"This plan assumes a recent {offer.answer.name} device. {_reasons(refusals)}")
                return backend
    raise OptionError(f"{wanted.origin} is not available. {_reasons(refusals)}{inactive}")


def _matches_name(answer: Backend | DeviceKind, wanted: DeviceRequest) -> bool:
    # A plugin that answers with a backend has looked at the name itself.
    return isinstance(answer, Backend) or wanted.name in (None, answer.name, *answer.aliases)


def _unknown_device(offers: Sequence[Offer], wanted: DeviceRequest, inactive: str) -> OptionError:
    kinds = [offer.answer for offer in offers if isinstance(offer.answer, DeviceKind)]
    names = {name for kind in kinds for name in (kind.name, *kind.aliases)}
    source = f" ({wanted.origin})" if _VARIABLE in wanted.origin else ""
    name = (wanted.name or "").lower()
    # Its nearest names, "cpu", "npu" and "xpu", would all mislead.
    hint = " A GPU is 'cuda', 'xpu' or 'mps'." if name == "gpu" else did_you_mean(name, names)
    return OptionError(
        f"No installed plugin provides device {str(wanted)!r}{source}.{hint} "
        f"`loadstone plugins` lists those that are installed.{inactive}"
    )


def _open_backend(offer: Offer, wanted: DeviceRequest, request: LoadRequest) -> Backend | _Refusal:
    answer, count, asked = offer.answer, 0, wanted.index
    try:
        if isinstance(answer, Backend):
            backend = answer
        else:
            count = len(visible_devices(offer.plugin, answer))
            with blame_plugin(offer.plugin, f"opening a {answer.name} device"):
                asked = selected_index(answer) if asked is None else asked
                backend = answer.backend(_index(answer, count, asked, request.local_rank))
                backend = dataclasses.replace(backend, priority=answer.priority)
    except OptionError as error:
        return _Refusal(answer.name, str(error), present=count > 0)
    except PluginError as error:
        # A faulty driver must not keep a machine from using its CPU.
        if not wanted.is_auto:
            raise
        return _Refusal(answer.name, f"{error}.", present=True)
    lacks = backend.dtypes is not None and request.dtype not in ("auto", *backend.dtypes)
    if lacks and wanted.is_auto:
        dtype = str(request.dtype).removeprefix("torch.")
        return _Refusal(backend.name, f"{backend.name} has no {dtype}.", present=True)
    # This is no refusal that "auto" passes over: the ranks would all train on the CPU.
    if isinstance(answer, DeviceKind) and asked is None and backend.device.type != "cpu":
        check_one_for_each_rank(answer, count, request.local_rank)
    return backend


def _index(kind: DeviceKind, count: int, asked: int | None, local_rank: int) -> int:
    if asked is None:
        # A launcher that shows each rank only its own device leaves the local rank as it was.
        return local_rank % count
    if asked >= count:
        there = "is 1 visible" if count == 1 else f"are {count} visible"
        raise OptionError(
            f"There {there} {kind.name} device{'s' * (count > 1)}{visibility_note(kind)}, and "
            "indices start at 0."
        )
    return asked


def _report_skipped(
    refusals: list[_Refusal], backend: Backend, wanted: DeviceRequest, inactive: str
) -> None:
    """Say which devices were passed over. An index is meant for the best, so it never moves on."""
    skipped = [r for r in refusals if r.present and r.name != backend.device.type]
    if skipped and wanted.index is not None:
        raise OptionError(f"{wanted.origin} is not available. {_reasons(skipped)}{inactive}")
    for refusal in skipped:
        warn(
            f"device='auto' passes over {refusal.name} and uses {backend.name}. {refusal.reason}"
            f"{inactive} To choose it without this warning, pass device={backend.name!r} or set "
            f"{_VARIABLE}."
        )


def _reasons(refusals: list[_Refusal]) -> str:
    """The reasons that matter: those of devices that are there, if any is."""
    relevant = [refusal for refusal in refusals if refusal.present] or refusals
    if len({refusal.reason for refusal in relevant}) == 1:
        return relevant[0].reason
    return " ".join(f"For {refusal.name}: {refusal.reason}" for refusal in relevant)
