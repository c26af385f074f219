"""The drop-in Auto classes, which load on an NPU or refuse."""

import functools
from typing import Any

import loadstone

_NPUS = ("npu", "intel-npu", "ascend")


@functools.cache
def __getattr__(name: str) -> Any:
    if not name.startswith("AutoModel"):
        raise AttributeError(f"loadstone_npu has no attribute {name!r}", name=name)
    return type(name, (getattr(loadstone, name),), {"devices": _NPUS, "__module__": __name__})
