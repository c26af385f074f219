"""Load any model checkpoint at any precision, in one pass with bounded memory.

The names below are the whole public surface, for users and for plugins. Each is imported on first
use, so that importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loadstone.api import adapt, distribute, load, load_into, open_checkpoint, plan, report
    from loadstone.auto import (
        AutoModel,
        AutoModelForCausalLM,
        AutoModelForMaskedLM,
        AutoModelForMultipleChoice,
        AutoModelForNextSentencePrediction,
        AutoModelForQuestionAnswering,
        AutoModelForSeq2SeqLM,
        AutoModelForSequenceClassification,
        AutoModelForSpeechSeq2Seq,
        AutoModelForTokenClassification,
    )
    from loadstone.backend import Backend, DeviceKind
    from loadstone.checkpoint import Checkpoint, FileFormat
    from loadstone.errors import (
        CheckpointError,
        LoadstoneError,
        LoadstoneWarning,
        OptionError,
        PluginError,
        RankError,
        ResourceError,
        without_secrets,
    )
    from loadstone.files.blocks import decode_blocks
    from loadstone.files.file import File, LocalFile
    from loadstone.files.folder import Folder
    from loadstone.files.jsonfile import parse_json
    from loadstone.layout import Layout, Step, StepContext
    from loadstone.lazy.region import Region
    from loadstone.lazy.tensor import LazyTensor
    from loadstone.lowbit.encoding import Encoding, Packing
    from loadstone.lowbit.symmetric import SymmetricInt
    from loadstone.model.bridge import mark_data_parallel
    from loadstone.model.conversions import apply_transformers_conversions
    from loadstone.param import Param
    from loadstone.planning.plan import Plan, PlanEntry, Report
    from loadstone.plugins.hookspecs import hookimpl
    from loadstone.plugins.manager import PluginInfo, PluginManager
    from loadstone.quantizer import Dense, Quantizer
    from loadstone.ranks.groups import device_mesh, init_distributed
    from loadstone.ranks.holding import Holding, holding
    from loadstone.request import LoadRequest, Lora, Quantization
    from loadstone.saving.api import convert, save
    from loadstone.strategy import ModelChange, Shard
    from loadstone.units import SAFETENSORS_DTYPES, format_bytes

_HOMES = {
    "api": ("adapt", "distribute", "load", "load_into", "open_checkpoint", "plan", "report"),
    "auto": (
        "AutoModel",
        "AutoModelForCausalLM",
        "AutoModelForMaskedLM",
        "AutoModelForMultipleChoice",
        "AutoModelForNextSentencePrediction",
        "AutoModelForQuestionAnswering",
        "AutoModelForSeq2SeqLM",
        "AutoModelForSequenceClassification",
        "AutoModelForSpeechSeq2Seq",
        "AutoModelForTokenClassification",
    ),
    "backend": ("Backend", "DeviceKind"),
    "checkpoint": ("Checkpoint", "FileFormat"),
    "errors": (
        "CheckpointError",
        "LoadstoneError",
        "LoadstoneWarning",
        "OptionError",
        "PluginError",
        "RankError",
        "ResourceError",
        "without_secrets",
    ),
    "files.blocks": ("decode_blocks",),
    "files.file": ("File", "LocalFile"),
    "files.folder": ("Folder",),
    "files.jsonfile": ("parse_json",),
    "layout": ("Layout", "Step", "StepContext"),
    "lazy.region": ("Region",),
    "lazy.tensor": ("LazyTensor",),
    "lowbit.encoding": ("Encoding", "Packing"),
    "lowbit.symmetric": ("SymmetricInt",),
    "model.bridge": ("mark_data_parallel",),
    "model.conversions": ("apply_transformers_conversions",),
    "param": ("Param",),
    "planning.plan": ("Plan", "PlanEntry", "Report"),
    "plugins.hookspecs": ("hookimpl",),
    "plugins.manager": ("PluginInfo", "PluginManager"),
    "quantizer": ("Dense", "Quantizer"),
    "ranks.groups": ("device_mesh", "init_distributed"),
    "ranks.holding": ("Holding", "holding"),
    "request": ("LoadRequest", "Lora", "Quantization"),
    "saving.api": ("convert", "save"),
    "strategy": ("ModelChange", "Shard"),
    "units": ("SAFETENSORS_DTYPES", "format_bytes"),
}

__all__ = [
    "SAFETENSORS_DTYPES",
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForMultipleChoice",
    "AutoModelForNextSentencePrediction",
    "AutoModelForQuestionAnswering",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForTokenClassification",
    "Backend",
    "Checkpoint",
    "CheckpointError",
    "Dense",
    "DeviceKind",
    "Encoding",
    "File",
    "FileFormat",
    "Folder",
    "Holding",
    "Layout",
    "LazyTensor",
    "LoadRequest",
    "LoadstoneError",
    "LoadstoneWarning",
    "LocalFile",
    "Lora",
    "ModelChange",
    "OptionError",
    "Packing",
    "Param",
    "Plan",
    "PlanEntry",
    "PluginError",
    "PluginInfo",
    "PluginManager",
    "Quantization",
    "Quantizer",
    "RankError",
    "Region",
    "Report",
    "ResourceError",
    "Shard",
    "Step",
    "StepContext",
    "SymmetricInt",
    "adapt",
    "apply_transformers_conversions",
    "convert",
    "decode_blocks",
    "device_mesh",
    "distribute",
    "format_bytes",
    "holding",
    "hookimpl",
    "init_distributed",
    "load",
    "load_into",
    "mark_data_parallel",
    "open_checkpoint",
    "parse_json",
    "plan",
    "report",
    "save",
    "without_secrets",
]
__version__ = "0.1.0"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"loadstone.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'loadstone' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
