"""Load any model checkpoint at any precision, in one pass with bounded memory.

``__init__.pyi`` lists the public names, beside which there are the Auto classes of the installed
transformers. Each is imported on first use, so that importing this package does not import torch.
"""

import importlib
from typing import Any

import lazy_loader

_get_listed, _, _LISTED = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name.startswith(("Auto", "BitsAndBytes")):
        return getattr(importlib.import_module("loadstone.auto"), name)
    return __dir__() if name == "__all__" else _get_listed(name)


def __dir__() -> list[str]:
    names = dir(importlib.import_module("transformers"))
    return sorted([*_LISTED, *(name for name in names if name.startswith("AutoModel"))])
