"""The keys of an adapter's state dict, and what peft and other wrappers add to a tensor's name."""

import re
from typing import Any

#: The attributes in which torch.compile, activation checkpointing and Fabric keep a module whole.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")
_ALL_WRAPPERS = (*WRAPPER_ATTRIBUTES, "_original_module", "_fsdp_wrapped_module", "_fpw_module")
_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(_ALL_WRAPPERS)})\.")

DELTA_KEY = re.compile(
    r"(?P<module>.+)\.(?:lora_(?:embedding_)?(?P<part>A|B|magnitude_vector)(?:\.default)?"
    r"(?:\.weight|(?P<bias>\.bias))?|token_adapter\.trainable_tokens_(?P<tokens>delta))"
)
BASE_LAYER = re.compile(r"\.(token_adapter\.)?(base_layer|original_module)(?=\.)")
_MODULES_TO_SAVE = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


def key_prefix(config: Any) -> str:
    return "base_model." if config.is_prompt_learning else "base_model.model."


def strip_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name)


def base_name(path: str) -> str:
    """The name of the base's tensor that an adapter changes. `path` is a key without its prefix."""
    if delta := DELTA_KEY.fullmatch(path):
        return f"{delta['module']}.weight"
    return _MODULES_TO_SAVE.sub("", BASE_LAYER.sub("", path))
