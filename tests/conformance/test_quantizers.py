import pytest

from loadstone.testing import QuantizerSuite, tiny_model


class TestInt4(QuantizerSuite):
    plugin, quantize, max_error = "symmetric", "int4", 0.1


class TestInt8(QuantizerSuite):
    plugin, quantize, max_error = "symmetric", "int8", 0.01

    @pytest.fixture
    def model(self):
        return tiny_model("gpt2")


class _Scheme(QuantizerSuite):
    plugin = "schemes"


class TestInt3(_Scheme):
    quantize, max_error = "int3", 0.2


class TestAsymInt4(_Scheme):
    quantize, max_error = "asym_int4", 0.09


class TestNf4(_Scheme):
    quantize, max_error = "nf4", 0.1


class TestFp8(_Scheme):
    quantize, max_error = "fp8", 0.03


class TestMxfp4(_Scheme):
    quantize, max_error = "mxfp4", 0.12


class TestNvfp4(_Scheme):
    quantize, max_error = "nvfp4", 0.105
