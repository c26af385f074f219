"""The parts of a multimodal model that turn images and sound into its language model's inputs."""

from __future__ import annotations

import re

from torch import nn
from transformers import PreTrainedModel

from loadstone.model.classes import head_modules
from loadstone.model.linear import input_dim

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
    has_parts, text = bool(model.config.sub_configs), model.config.get_text_config()
    rows = getattr(text, "vocab_size", None)
    words = {m for m in model.modules() if isinstance(m, nn.Embedding) and m.num_embeddings == rows}
    towers: set[nn.Module] = set()
    for name, module in list(model.named_modules())[1:] if words else ():
        is_model = has_parts and isinstance(module, PreTrainedModel)
        if _TOWER_NAME.search(name.rpartition(".")[2]) or (is_model and not _takes_text(module)):
            parts = set(module.modules())
            towers |= set() if parts & words else parts
    rest = [module for module in model.modules() if module not in towers]
    language = [m for m in rest if isinstance(m, PreTrainedModel) and type(m.config) is type(text)]
    if towers and language and text is not model.config:
        inside = {part for module in language for part in module.modules()}
        towers.update(module for module in rest if module not in inside)
    heads = head_modules(model)
    others = (module for module in model.modules() if module not in towers and module not in heads)
    return towers if any(input_dim(module, "weight") is not None for module in others) else set()


def _takes_text(model: nn.Module) -> bool:
    return any(
        part.main_input_name == "input_ids" and "text" in part.input_modalities
        for part in model.modules()
        if isinstance(part, PreTrainedModel)
    )
