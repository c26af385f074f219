"""Load any model checkpoint at any precision, in one pass with bounded memory.

The names below are the whole public surface, for users and for plugins. Each is imported on first
use, so that importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from loadstone.base.version import __version__ as __version__

if TYPE_CHECKING:
    from loadstone.api import (
        adapt,
        convert,
        distribute,
        init_distributed,
        load,
        load_into,
        mark_data_parallel,
        open_checkpoint,
        plan,
        report,
    )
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
    from loadstone.base.errors import (
        CheckpointError,
        LoadstoneError,
        LoadstoneWarning,
        OptionError,
        PluginError,
        RankError,
        ResourceError,
        without_secrets,
    )
    from loadstone.base.request import LoadRequest, Lora, Quantization
    from loadstone.base.units import SAFETENSORS_DTYPES, format_bytes
    from loadstone.checkpoint import Checkpoint, FileFormat
    from loadstone.devices.backend import Backend, DeviceKind
    from loadstone.distributed.process_group import device_mesh
    from loadstone.files.file import File, LocalFile
    from loadstone.files.folder import Folder
    from loadstone.files.jsonfile import parse_json
    from loadstone.lazy.blocks import decode_blocks
    from loadstone.lazy.region import Region
    from loadstone.lazy.tensor import LazyTensor
    from loadstone.lowbit.encoding import Encoding, Packing
    from loadstone.lowbit.symmetric import SymmetricInt
    from loadstone.model.conversions import apply_transformers_conversions
    from loadstone.model.holding import Holding, holding
    from loadstone.planning.plan import Plan, PlanEntry, Report
    from loadstone.plugins.hookspecs import hookimpl
    from loadstone.plugins.layout import Layout, Step, StepContext
    from loadstone.plugins.manager import PluginInfo, PluginManager
    from loadstone.plugins.param import Param
    from loadstone.plugins.quantizer import Dense, Quantizer
    from loadstone.plugins.strategy import ModelChange, Shard
    from loadstone.saving.api import save

_HOMES = {
    "api": (
        "adapt",
        "convert",
        "distribute",
        "init_distributed",
        "load",
        "load_into",
        "mark_data_parallel",
        "open_checkpoint",
        "plan",
        "report",
    ),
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
    "devices.backend": ("Backend", "DeviceKind"),
    "checkpoint": ("Checkpoint", "FileFormat"),
    "base.errors": (
        "CheckpointError",
        "LoadstoneError",
        "LoadstoneWarning",
        "OptionError",
        "PluginError",
        "RankError",
        "ResourceError",
        "without_secrets",
    ),
    "lazy.blocks": ("decode_blocks",),
    "files.file": ("File", "LocalFile"),
    "files.folder": ("Folder",),
    "files.jsonfile": ("parse_json",),
    "plugins.layout": ("Layout", "Step", "StepContext"),
    "lazy.region": ("Region",),
    "lazy.tensor": ("LazyTensor",),
    "lowbit.encoding": ("Encoding", "Packing"),
    "lowbit.symmetric": ("SymmetricInt",),
    "model.conversions": ("apply_transformers_conversions",),
    "plugins.param": ("Param",),
    "planning.plan": ("Plan", "PlanEntry", "Report"),
    "plugins.hookspecs": ("hookimpl",),
    "plugins.manager": ("PluginInfo", "PluginManager"),
    "plugins.quantizer": ("Dense", "Quantizer"),
    "distributed.process_group": ("device_mesh",),
    "model.holding": ("Holding", "holding"),
    "base.request": ("LoadRequest", "Lora", "Quantization"),
    "saving.api": ("save",),
    "plugins.strategy": ("ModelChange", "Shard"),
    "base.units": ("SAFETENSORS_DTYPES", "format_bytes"),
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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"loadstone.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'loadstone' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
