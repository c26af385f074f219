"""The work that is timed, by scenario and by contender. The first contender is Loadstone.

Each function does its imports and returns the work, so that importing is not timed.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import readers
from benchmarks.model import GGUF_FILE


@dataclass(frozen=True)
class Paths:
    """The model, what `benchmarks.inputs` made for this scenario, and where to write."""

    model: Path
    made: Path
    output: Path


#: Returns a model to run, what it has read, or None if it writes files.
Work = Callable[[Paths], Any]


def _loadstone(source: str = "model", **options: Any) -> Callable[[], Work]:
    def prepare() -> Work:
        from loadstone import load

        return lambda paths: load(getattr(paths, source), progress=False, **options)

    return prepare


def _convert(source: str = "model", lora: bool = False, **options: Any) -> Callable[[], Work]:
    def prepare() -> Work:
        import peft  # noqa: F401

        from loadstone import convert

        def work(paths: Paths) -> None:
            adapter = paths.made if lora else None
            convert(getattr(paths, source), paths.output, lora=adapter, progress=False, **options)

        return work

    return prepare


def _peft_merge() -> Work:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    def work(paths: Paths) -> None:
        model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(paths.model), paths.made
        )
        model.merge_and_unload().save_pretrained(paths.output)

    return work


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
        return lambda paths: AutoModelForCausalLM.from_pretrained(paths.model, **options)

    return prepare


def _quantized(package: str, **options: Any) -> dict[str, Callable[[], Work]]:
    """Both read a quantized checkpoint. transformers needs `package` for that."""

    def prepare() -> Work:
        from transformers import AutoModelForCausalLM

        importlib.import_module(package)
        return lambda paths: AutoModelForCausalLM.from_pretrained(
            paths.made, device_map="cpu", **options
        )

    return {"loadstone": _loadstone("made"), f"transformers + {package}": prepare}


def _reading(reader: Callable[[], readers.Reader]) -> Callable[[], Work]:
    def prepare() -> Work:
        read = reader()
        return lambda paths: read(paths.model)

    return prepare


@dataclass(frozen=True)
class Scenario:
    """`source` names the path that is in the page cache at the start, or out of it if `cold`.
    `models` is whether any is built."""

    contenders: dict[str, Callable[[], Work]]
    source: str = "model"
    cold: bool = False
    models: bool = True


def _checksums(**options: Any) -> dict[str, Callable[[], Work]]:
    return {
        "no checksum": _loadstone("made", subfolder="plain", **options),
        "CRC-32": _loadstone("made", **options),
        "SHA-256 alone": _loadstone("made", subfolder="sha256", **options),
    }


def _copying(**options: Any) -> dict[str, Callable[[], Work]]:
    return {
        "mapped": _loadstone("made", subfolder="plain", mmap=True, **options),
        "copied": _loadstone("made", subfolder="plain", **options),
    }


# Mapped, like the model in the Hub cache that it is compared with.
_RESIZED = {"loadstone": _loadstone("made", quantize="int4", mmap=True)}
_BF16 = {"loadstone": _loadstone(), "transformers": _transformers()}
_READERS = {
    "loadstone": _reading(readers.loadstone),
    "safetensors": _reading(readers.safetensors),
    "fastsafetensors": _reading(readers.fastsafetensors),
    "Run:ai Model Streamer": _reading(readers.model_streamer),
}

SCENARIOS = {
    "int4": Scenario(
        {
            "loadstone": _loadstone(quantize="int4"),
            "transformers + torchao": _transformers(torchao="int4"),
        }
    ),
    "int8": Scenario(
        {
            "loadstone": _loadstone(quantize="int8"),
            "transformers + torchao": _transformers(torchao="int8"),
        }
    ),
    "q4_k_m": Scenario(_quantized("gguf", gguf_file=GGUF_FILE, dtype="bfloat16"), "made"),
    "nf4": Scenario(_quantized("bitsandbytes"), "made"),
    "gptq": Scenario(_quantized("gptqmodel"), "made"),
    "fp32": Scenario(
        {"loadstone": _loadstone(dtype="float32"), "transformers": _transformers("float32")}
    ),
    "bf16": Scenario(_BF16),
    "bf16-cold": Scenario(_BF16, cold=True),
    "int4-cold": Scenario({"loadstone": _loadstone(quantize="int4")}, cold=True),
    "reload": Scenario(
        {"loadstone": _loadstone("made"), "loadstone, mmap=True": _loadstone("made", mmap=True)},
        "made",
    ),
    "int4-smaller": Scenario(_RESIZED, "made"),
    "int4-larger": Scenario(_RESIZED, "made"),
    "checksums": Scenario(_checksums(), "made"),
    "checksums-int4": Scenario(_checksums(quantize="int4"), "made"),
    "checksums-cold": Scenario(_checksums(), "made", cold=True),
    "copying": Scenario(_copying(), "made"),
    "copying-int4": Scenario(_copying(quantize="int4"), "made"),
    "read": Scenario(
        {
            **_READERS,
            "floor: raw read": _reading(lambda: readers.raw(direct=False)),
            "floor: fresh memory": _reading(readers.fresh_memory),
        },
        models=False,
    ),
    "read-cold": Scenario(
        {**_READERS, "floor: raw read, O_DIRECT": _reading(lambda: readers.raw(direct=True))},
        cold=True,
        models=False,
    ),
    "convert": Scenario({"loadstone": _convert(quantize="int4")}),
    "convert-larger": Scenario({"loadstone": _convert("made", quantize="int4")}, "made"),
    "merge-lora": Scenario({"loadstone": _convert(lora=True), "peft": _peft_merge}),
}
