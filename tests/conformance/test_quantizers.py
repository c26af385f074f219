import pytest

from loadstone.testing import QuantizerSuite, tiny_model


class TestInt4(QuantizerSuite):
    plugin, quantize, max_error = "symmetric", "int4", 0.1


class TestInt8(QuantizerSuite):
    plugin, quantize, max_error = "symmetric", "int8", 0.01

    @pytest.fixture
    def model(self):
        return tiny_model("gpt2")
