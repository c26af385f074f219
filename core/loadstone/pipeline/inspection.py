"""What a checkpoint is and what is wrong with it, from headers alone."""

from __future__ import annotations

import dataclasses
import warnings
from dataclasses import dataclass, field
from typing import Any

from loadstone.base.errors import LoadstoneError, LoadstoneWarning, without_secrets
from loadstone.base.request import LoadRequest
from loadstone.base.units import dtype_name
from loadstone.layouts.converter import LayoutConverter
from loadstone.lazy.blocks import Decoded
from loadstone.lazy.tensor import node_of
from loadstone.pipeline.from_checkpoint import local_inputs
from loadstone.planning.config import has_config
from loadstone.planning.planner import make_plan
from loadstone.plugins.manager import manager_for
from loadstone.sources.resolve import open_source, weight_files


@dataclass
class Inspection:
    """Filled in as far as the checkpoint allows. A problem would stop a load; a note would not."""

    source: str
    format: str | None = None
    layout: str | None = None
    steps: list[str] = field(default_factory=list)
    model_class: str | None = None
    files: dict[str, int] = field(default_factory=dict)
    dtypes: dict[str, dict[str, int]] = field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def inspect(request: LoadRequest) -> Inspection:
    found = Inspection(without_secrets(request.source))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LoadstoneWarning)
        try:
            _fill(found, dataclasses.replace(request, headers_only=True))
        except LoadstoneError as error:
            found.problems.append(str(error))
    ours = (str(each.message) for each in caught if issubclass(each.category, LoadstoneWarning))
    found.notes += dict.fromkeys(ours)
    return found


def _fill(found: Inspection, request: LoadRequest) -> None:
    plugins = manager_for(request.plugins)
    checkpoint = open_source(request, plugins)
    found.format = checkpoint.format
    found.files = {name: file.size for name, file in weight_files(checkpoint).items()}
    for name, tensor in checkpoint.items():
        dtype, size = dtype_name(tensor.dtype), tensor.nbytes
        if coded := next((n for n in node_of(tensor).walk() if isinstance(n, Decoded)), None):
            dtype, size = coded.kind, coded.inputs[0].nbytes
        found.tensors[name] = {"shape": list(tensor.shape), "dtype": dtype}
        totals = found.dtypes.setdefault(dtype, {"tensors": 0, "elements": 0, "bytes": 0})
        totals["tensors"] += 1
        totals["elements"] += tensor.numel()
        totals["bytes"] += size

    converter = LayoutConverter(checkpoint, request, plugins)
    found.layout = converter.layout.answer.name
    if not has_config(request, converter) and request.model_class is None:
        found.notes.append("There is no config, so the tensors were not checked against a model.")
        return
    inputs = local_inputs(request, plugins, checkpoint=checkpoint)
    found.model_class = type(inputs.model).__name__
    found.steps = inputs.adapted.history.steps
    found.notes += make_plan(inputs).summary.warnings
