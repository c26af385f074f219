"""Conformance suites for plugins, and tiny models to test with.

Subclass the suite for your kind of plugin, under a name that pytest collects::

    class TestAcme(QuantizerSuite):
        plugin = "acme"
        quantize = "acme"
        max_error = 0.01

The suites need the extra ``testing``. The tiny models do not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from loadstone.testing.models import tiny_checkpoint, tiny_model

if TYPE_CHECKING:
    from loadstone.testing.backend import BackendSuite
    from loadstone.testing.layout import LayoutSuite
    from loadstone.testing.quantizer import QuantizerSuite
    from loadstone.testing.source import SourceSuite
    from loadstone.testing.strategy import StrategySuite

__all__ = [
    "BackendSuite",
    "LayoutSuite",
    "QuantizerSuite",
    "SourceSuite",
    "StrategySuite",
    "tiny_checkpoint",
    "tiny_model",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'loadstone.testing' has no attribute {name!r}")
        kind = name.removesuffix("Suite").lower()
        return getattr(importlib.import_module(f"loadstone.testing.{kind}"), name)
