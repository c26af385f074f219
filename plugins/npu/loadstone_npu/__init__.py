"""Intel and Ascend NPUs for Loadstone, and Auto classes that use one or refuse."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from loadstone import hookimpl
from loadstone_npu import ascend, intel

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch

    from loadstone import Backend, DeviceKind, LoadRequest, ModelChange, Param
    from loadstone_npu.auto import (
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

__all__ = [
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
]


@hookimpl
def select_device(request: LoadRequest) -> list[DeviceKind]:
    # To torch, "npu" is Ascend, so that comes first.
    return [ascend.device_kind(), intel.device_kind(request)]


@hookimpl
def wrap_model(
    model: torch.nn.Module, params: Sequence[Param], backend: Backend, request: LoadRequest
) -> ModelChange | None:
    if backend.name != intel.NAME:
        intel.check_not_on_npu(model, backend)
        return None
    from loadstone_npu.intel.placement import plan_placement

    return plan_placement(model, params, intel.is_simulated(), intel.is_requested(request))


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'loadstone_npu' has no attribute {name!r}")
        return getattr(importlib.import_module("loadstone_npu.auto"), name)
