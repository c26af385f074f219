"""A plan as a table, with repeated layers folded into one row."""

from __future__ import annotations

import io
import re
from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console, Group
from rich.text import Text

from loadstone.display import facts, printable, table
from loadstone.planning.plan import Plan, PlanEntry, Report
from loadstone.units import format_bytes

_INDEX = re.compile(r"(?<![^.])(\d+)(?![^.])")


def render(plan: Plan) -> Group:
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
        *warnings,
    )


def as_text(plan: Plan) -> str:
    stream = io.StringIO()
    Console(file=stream, width=200, color_system=None, force_jupyter=False).print(render(plan))
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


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
    if kernels:
        lines.append(("Kernels", ", ".join(sorted(kernels))))
    if plan.world_size > 1:
        lines.append(("Rank", f"{plan.rank} of {plan.world_size}"))
    if plan.changes:
        lines.append(("Changes", ", ".join(plan.changes)))
    return lines


def _totals(plan: Plan) -> list[tuple[str, str]]:
    parts = [f"{format_bytes(plan.weight_bytes)} of weights"]
    if plan.mapped_bytes:
        parts[0] += f" ({format_bytes(plan.mapped_bytes)} mapped)"
    if plan.staging_bytes:
        parts.append(f"{format_bytes(plan.staging_bytes)} of staging")
    if plan.unsplit_bytes:
        parts.append(f"{format_bytes(plan.unsplit_bytes)} that cannot be split")
    lines = [
        ("To read", format_bytes(plan.read_bytes)),
        ("Memory", f"{format_bytes(plan.peak_bytes)} at most: {' + '.join(parts)}"),
    ]
    if isinstance(plan, Report):
        lines.append(("Seconds", ", ".join(f"{k} {v:.2f}" for k, v in plan.timings.items())))
    return lines
