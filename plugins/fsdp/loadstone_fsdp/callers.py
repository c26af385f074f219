"""Who is calling a hook, for libraries that tell a model nothing about themselves.

accelerate reads one attribute of a model that it prepares, and otherwise calls only
``state_dict``. The call stack is the only way from there to the ``Accelerator``.
"""

from __future__ import annotations

import inspect
from types import FrameType

ACCELERATOR = "accelerate.accelerator"
CHECKPOINTING = "accelerate.checkpointing"
TRAINER = "transformers.trainer"


def find_caller(module: str, *functions: str) -> FrameType | None:
    """The innermost running call in a module, unless `functions` are given and it is not one."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame if frame and (not functions or frame.f_code.co_name in functions) else None
