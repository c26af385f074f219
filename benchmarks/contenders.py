"""The work that is timed, by scenario and by contender. The first contender is Loadstone.

Each function does its imports and returns the work, so that importing is not timed.
"""

from collections.abc import Callable
from typing import Any

Work = Callable[[str], Any]


def _loadstone(**options: Any) -> Callable[[], Work]:
    def prepare() -> Work:
        from loadstone import load

        return lambda folder: load(folder, progress=False, **options)

    return prepare


def _transformers(dtype: str = "auto", torchao: str | None = None) -> Callable[[], Work]:
    def prepare() -> Work:
        from transformers import AutoModelForCausalLM, TorchAoConfig

        options: dict[str, Any] = {"dtype": dtype}
        if torchao is not None:
            from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
            from torchao.quantization import Int8WeightOnlyConfig

            int4 = PrototypeInt4WeightOnlyConfig(group_size=32)
            scheme = int4 if torchao == "int4" else Int8WeightOnlyConfig()
            options["quantization_config"] = TorchAoConfig(scheme)
        return lambda folder: AutoModelForCausalLM.from_pretrained(folder, **options)

    return prepare


SCENARIOS: dict[str, dict[str, Callable[[], Work]]] = {
    "int4": {
        "loadstone": _loadstone(quantize="int4"),
        "transformers + torchao": _transformers(torchao="int4"),
    },
    "int8": {
        "loadstone": _loadstone(quantize="int8"),
        "transformers + torchao": _transformers(torchao="int8"),
    },
    "bf16": {"loadstone": _loadstone(), "transformers": _transformers()},
    "fp32": {"loadstone": _loadstone(dtype="float32"), "transformers": _transformers("float32")},
}
