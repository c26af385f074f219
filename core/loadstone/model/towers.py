"""The parts of a multimodal model that turn images and sound into its language model's inputs."""

from __future__ import annotations

import re

from torch import nn
from transformers import PreTrainedModel

_TOWER_NAME = re.compile(
    r"vision|visual|image|(^|_)(img|vit|mm)(_|$)|video|audio|speech|multi_?modal|projector"
    r"|connector|merger|resampler|qformer|aligner"
)


def tower_modules(model: nn.Module) -> set[nn.Module]:
    """The modules of the towers and their projectors; none, unless there is a language model too.

    Where the language model is a model of its own within this one, everything outside it counts.
    """
    if not isinstance(model, PreTrainedModel):
        return set()
    has_parts = bool(model.config.sub_configs)
    towers: set[nn.Module] = set()
    for name, module in list(model.named_modules())[1:]:
        is_model = has_parts and isinstance(module, PreTrainedModel)
        if _TOWER_NAME.search(name.rpartition(".")[2]) or (is_model and not _takes_text(module)):
            towers.update(module.modules())
    rest = [module for module in model.modules() if module not in towers]
    if not towers or not any(_has_vocabulary(module) for module in rest):
        return set()
    text = type(model.config.get_text_config())
    language = [
        module
        for module in rest
        if isinstance(module, PreTrainedModel) and type(module.config) is text
    ]
    if language and text is not type(model.config):
        inside = {part for module in language for part in module.modules()}
        towers.update(module for module in rest if module not in inside)
    return towers


def _has_vocabulary(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and hasattr(
        module.config.get_text_config(), "vocab_size"
    )


def _takes_text(model: nn.Module) -> bool:
    return any(
        part.main_input_name == "input_ids" and "text" in part.input_modalities
        for part in model.modules()
        if isinstance(part, PreTrainedModel)
    )
