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
    """The modules of the towers and their projectors, if there is a language model too.

    Where the language model is a model of its own within this one, everything outside it counts.
    """
    if not isinstance(model, PreTrainedModel):
        return set()
    text_config = model.config.get_text_config()
    vocab_size = getattr(text_config, "vocab_size", None)
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    token_embeddings = {each for each in embeddings if each.num_embeddings == vocab_size}
    if not token_embeddings:
        return set()
    towers: set[nn.Module] = set()
    for name, module in list(model.named_modules())[1:]:
        is_model = model.config.sub_configs and isinstance(module, PreTrainedModel)
        is_named = _TOWER_NAME.search(name.rpartition(".")[2])
        is_tower = is_named or (is_model and not _takes_text(module))
        if is_tower and token_embeddings.isdisjoint(module.modules()):
            towers.update(module.modules())
    rest = [module for module in model.modules() if module not in towers]
    models = (module for module in rest if isinstance(module, PreTrainedModel))
    language = [each for each in models if type(each.config) is type(text_config)]
    if towers and language and text_config is not model.config:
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
