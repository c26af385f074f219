"""Conformance suites for plugins, and tiny models to test with.

Subclass the suite for your kind of plugin, under a name that pytest collects::

    class TestAcme(QuantizerSuite):
        plugin = "acme"
        quantize = "acme"
        max_error = 0.01

The suites need the extra ``testing``. The tiny models do not.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
