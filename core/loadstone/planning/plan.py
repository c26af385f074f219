"""A plan and a report, as plain data that holds on to no model and no file."""

from __future__ import annotations

import dataclasses
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rich.console import Console, Group
from rich.text import Text

from loadstone.base.device_map import CPU, DISK
from loadstone.base.display import facts, printable, table
from loadstone.base.units import format_bytes
from loadstone.lazy.region import Region
from loadstone.planning.training_memory import TrainingMemory

_INDEX = re.compile(r"(?<![^.])(\d+)(?![^.])")


@dataclass(frozen=True, kw_only=True)
class PlanEntry:
    """What happens to one parameter or buffer.

    Attributes:
        name: its name in the model, before any wrapper.
        tied: its other names.
        shape: its whole shape.
        dtype: the name of its dtype, or of the dtype that a low-bit weight stands for.
        origin: the checkpoint, the class's initialiser or its own computation, or an adapter.
        mismatched_shape: the checkpoint's, if it is initialised because that shape differs.
        sources: the checkpoint tensors that it is made from.
        steps: the layout steps that changed them.
        region: the part that this rank keeps, or the box around it if it is in several spans.
        held_shape: the shape of that part.
        shard: what strategies say of it.
        region_read: the part that it reads, which is larger if a scale needs whole rows.
        encoding: the low-bit encoding, or None if dense.
        kernel: what computes with a low-bit weight; ``"dequantize"`` if no kernel takes it.
        compute_dtype: the dtype in which that computes.
        inference_dtype: what a quicker kernel rounds its inputs to, if one serves inference.
        dense_reason: why a weight stays dense although quantization was asked for.
        device: where a device map keeps it, such as ``"cuda:1"``, ``"cpu"`` or ``"disk"``.
        mapped: whether it is mapped from its file rather than copied.
        read_bytes: the checkpoint bytes that it needs.
        memory_bytes: the memory that it takes once loaded.
        unsplit_bytes: the memory needed for a while by a step that cannot work in blocks.
    """

    name: str
    tied: tuple[str, ...] = ()
    shape: tuple[int, ...]
    dtype: str
    origin: Literal["checkpoint", "initialised", "computed", "adapter"]
    mismatched_shape: tuple[int, ...] | None = None
    sources: tuple[str, ...] = ()
    steps: tuple[str, ...] = ()
    region: Region
    held_shape: tuple[int, ...]
    shard: str | None = None
    region_read: Region
    encoding: str | None = None
    kernel: str | None = None
    compute_dtype: str | None = None
    inference_dtype: str | None = None
    dense_reason: str | None = None
    device: str | None = None
    mapped: bool = False
    read_bytes: int = 0
    memory_bytes: int
    unsplit_bytes: int = 0


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """All that a load will do on one rank. ``print(plan)`` shows it as a table.

    ``plan[name]`` is the entry for a parameter or a buffer, under any of its names, and
    iterating gives the names.
    """

    source: str
    format: str
    layout: str
    model_class: str
    device: str
    dtype: str
    rank: int
    world_size: int
    entries: tuple[PlanEntry, ...]
    changes: tuple[str, ...]
    notes: tuple[str, ...] = ()
    unused: tuple[str, ...]
    warnings: tuple[str, ...]
    staging_bytes: int
    #: What ``mmap="auto"`` copies and ``mmap=True`` would map.
    mappable_bytes: int = 0
    #: The most memory that a calibration takes. It ends before the weights are allocated.
    calibration_bytes: int = 0
    #: The memory of a training step, if ``train=`` asked for it.
    training: TrainingMemory | None = None
    #: The bytes that ``memory=`` gave.
    memory_limit: int | None = None
    #: The place of each module, if ``device_map=`` or ``max_memory=`` was given.
    device_map: Mapping[str, str] | None = None
    #: The memory for the offloaded block that computes, and for the next one.
    prefetch_bytes: int = 0

    def __getitem__(self, name: str) -> PlanEntry:
        for entry in self.entries:
            if name == entry.name or name in entry.tied:
                return entry
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (entry.name for entry in self.entries)

    def __contains__(self, name: object) -> bool:
        return any(name == entry.name or name in entry.tied for entry in self.entries)

    @property
    def read_bytes(self) -> int:
        """The bytes to read from the checkpoint, mapped ones included."""
        return sum(entry.read_bytes for entry in self.entries)

    @property
    def weight_bytes(self) -> int:
        """The size of the loaded model."""
        return sum(entry.memory_bytes for entry in self.entries)

    @property
    def mapped_bytes(self) -> int:
        """The part of `weight_bytes` that is mapped from files, which the system can reclaim."""
        return sum(entry.memory_bytes for entry in self.entries if entry.mapped)

    @property
    def device_bytes(self) -> dict[str, int]:
        """The part of `weight_bytes` that each device holds, or the disk."""
        sizes: dict[str, int] = defaultdict(int)
        for entry in self.entries:
            sizes[entry.device or self.device] += entry.memory_bytes
        return dict(sizes)

    @property
    def unsplit_bytes(self) -> int:
        """The largest read that cannot be split into blocks."""
        return max((entry.unsplit_bytes for entry in self.entries), default=0)

    @property
    def peak_bytes(self) -> int:
        """The most memory that the load needs."""
        in_memory = self.weight_bytes - self.device_bytes.get(DISK, 0)
        loading = in_memory + max(self.staging_bytes, self.prefetch_bytes)
        return max(loading, self.calibration_bytes) + self.unsplit_bytes

    @property
    def needed_bytes(self) -> int:
        """The most memory that the load or any training needs on the device."""
        if self.device == "cpu":
            loading = self.peak_bytes
        else:  # Staging is in the CPU's memory, and so may some weights be.
            sizes = self.device_bytes
            sizes[self.device] = sizes.get(self.device, 0) + self.prefetch_bytes
            weights = max(size for place, size in sizes.items() if place not in (CPU, DISK))
            weights = self.training.weight_bytes if self.training else weights
            loading = max(weights, self.calibration_bytes)
        return max(loading, self.training.peak_bytes if self.training else 0)

    @property
    def fits(self) -> bool | None:
        """Whether `needed_bytes` is within `memory_limit`, or None if there is no limit."""
        return None if self.memory_limit is None else self.needed_bytes <= self.memory_limit

    def to_dict(self) -> dict[str, Any]:
        """The plan and its totals, ready for ``json.dumps``."""
        totals = ("read_bytes", "weight_bytes", "mapped_bytes", "unsplit_bytes", "peak_bytes")
        data = dataclasses.asdict(self) | {total: getattr(self, total) for total in totals}
        data |= {"needed_bytes": self.needed_bytes, "fits": self.fits}
        data |= {"device_bytes": self.device_bytes}
        for entry in data["entries"]:
            entry.update({key: entry[key]["bounds"] for key in ("region", "region_read")})
        return data

    def __rich__(self) -> object:
        return _render(self)

    def __str__(self) -> str:
        stream = io.StringIO()
        Console(file=stream, width=200, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.source!r}: {len(self.entries)} entries>"


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Plan):
    """The plan that ran.

    Attributes:
        timings: the seconds spent on ``plan``, ``download``, any ``calibrate`` and ``read``, and
            their ``total``. Reading that is done during a download counts as ``download``.
        engines: after `convert`, why each serving engine cannot open the result, or None if it can.
    """

    timings: Mapping[str, float]
    engines: Mapping[str, str | None] | None = None


def _render(plan: Plan) -> Group:
    """The plan as a table, with repeated layers folded into one row."""
    rows: dict[tuple[str, ...], list[PlanEntry]] = defaultdict(list)
    for entry in plan.entries:
        template = _INDEX.sub("#", entry.name, count=1)
        rows[template, _shape(entry), entry.encoding or entry.dtype, _notes(entry)].append(entry)
    body = [
        (
            _folded(entries),
            shape,
            stored,
            format_bytes(sum(entry.read_bytes for entry in entries)),
            format_bytes(sum(entry.memory_bytes for entry in entries)),
            notes,
        )
        for (_, shape, stored, notes), entries in rows.items()
    ]
    columns = ("Tensor", "Shape", "Held as", "Read", "Memory", "Notes")
    warnings = [Text(f"Warning: {printable(warning)}", "yellow") for warning in plan.warnings]
    return Group(
        facts(_heading(plan)),
        table(columns, body, right=("Read", "Memory")),
        facts(_totals(plan)),
        *(Text(printable(note)) for note in plan.notes),
        *([facts(plan.training.describe())] if plan.training else []),
        *([facts([("Fits", _verdict(plan, plan.memory_limit))])] if plan.memory_limit else []),
        *warnings,
    )


def _verdict(plan: Plan, limit: int) -> str:
    who = f"rank {plan.rank}" if plan.world_size > 1 else "it"
    need = f"{format_bytes(plan.needed_bytes)}, {plan.needed_bytes / limit:.0%}"
    return f"{'Yes' if plan.fits else 'No'}: {who} needs {need} of {format_bytes(limit)}"


def _folded(entries: Sequence[PlanEntry]) -> str:
    if len(entries) == 1:
        return entries[0].name
    runs: list[list[int]] = []
    for index in sorted(int(_INDEX.findall(entry.name)[0]) for entry in entries):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    spans = spans if len(spans) <= 4 else [*spans[:2], "...", spans[-1]]
    return _INDEX.sub("{" + ",".join(spans) + "}", entries[0].name, count=1)


def _shape(entry: PlanEntry) -> str:
    whole = "x".join(map(str, entry.shape)) or "scalar"
    if entry.held_shape != entry.region.shape:
        return f"{'x'.join(map(str, entry.held_shape))} in spans of {whole}"
    return whole if entry.region.shape == entry.shape else f"{entry.region} of {whole}"


def _notes(entry: PlanEntry) -> str:
    notes = [
        entry.origin if entry.origin != "checkpoint" else "",
        f"dense: {entry.dense_reason}" if entry.dense_reason else "",
        "dequantized" if entry.kernel == "dequantize" else "",
        f"tied to {', '.join(_INDEX.sub('#', name) for name in entry.tied[:2])}" * bool(entry.tied),
        entry.shard or "",
        f"on {entry.device}" if entry.device else "",
        "mapped" * entry.mapped,
        *entry.steps,
    ]
    return "; ".join(filter(None, notes))


def _heading(plan: Plan) -> list[tuple[str, str]]:
    lines = [
        ("Source", f"{plan.source} ({plan.format}, {plan.layout} layout)"),
        ("Model", f"{plan.model_class} in {plan.dtype} on {plan.device}"),
    ]
    kernels = {f"{e.kernel} in {e.compute_dtype}" for e in plan.entries if e.kernel}
    rounded = {entry.inference_dtype for entry in plan.entries} - {None}
    kernels |= {f"with {dtype} inputs for inference" for dtype in rounded}
    if kernels:
        lines.append(("Kernels", ", ".join(sorted(kernels))))
    if plan.world_size > 1:
        lines.append(("Rank", f"{plan.rank} of {plan.world_size}"))
    if plan.changes:
        lines.append(("Changes", ", ".join(plan.changes)))
    return lines


def _totals(plan: Plan) -> list[tuple[str, str]]:
    sizes = plan.device_bytes
    parts = [f"{format_bytes(plan.weight_bytes - sizes.get(DISK, 0))} of weights"]
    if plan.mapped_bytes:
        parts[0] += f" ({format_bytes(plan.mapped_bytes)} mapped)"
    if plan.prefetch_bytes > plan.staging_bytes:
        parts.append(f"{format_bytes(plan.prefetch_bytes)} for offloaded blocks")
    elif plan.staging_bytes:
        parts.append(f"{format_bytes(plan.staging_bytes)} of staging")
    if plan.unsplit_bytes:
        parts.append(f"{format_bytes(plan.unsplit_bytes)} that cannot be split")
    if plan.calibration_bytes:
        parts[-1] += f", or {format_bytes(plan.calibration_bytes)} to calibrate"
    lines = [
        ("To read", format_bytes(plan.read_bytes)),
        ("Memory", f"{format_bytes(plan.peak_bytes)} at most: {' + '.join(parts)}"),
    ]
    if plan.device_map is not None:
        lines.append(("Places", ", ".join(f"{format_bytes(n)} on {at}" for at, n in sizes.items())))
    if isinstance(plan, Report):
        lines.append(("Seconds", ", ".join(f"{k} {v:.2f}" for k, v in plan.timings.items())))
    return lines
