"""The names that wrappers around a model, or around its blocks, put in its tensors' names."""

import re

_WRAPPER = re.compile(
    r"(?<![^.])_(orig_mod|(fsdp_wrapped|fpw|checkpoint_wrapped|forward|original)_module)\."
)


def without_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name)
