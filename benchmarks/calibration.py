"""Calibrates one model in this process, and prints the time, the memory and the KL divergence."""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import loadstone
from benchmarks import model
from benchmarks.machine import Meter, settle

WINDOW = 512

#: Quantizes, and returns the function that saves the result.
Work = Callable[[], Callable[[str], object]]


def _windows(folder: Path, data: Path, tokens: int) -> list[list[int]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(data.read_text("utf-8"), verbose=False)["input_ids"][:tokens]
    return [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]


def _loadstone(folder: Path, options: argparse.Namespace, figures: dict[str, Any]) -> Work:
    from loadstone import load

    data = _windows(folder, options.data, options.tokens) if options.data else "self"
    quantize = loadstone.Quantization(
        "int4",
        calibration=data,
        effort=options.effort,
        calibration_tokens=options.tokens,
        max_bytes=options.max_mib and options.max_mib << 20,
    )

    def work() -> Callable[[str], object]:
        loaded = load(folder, quantize=quantize, progress=False)
        figures["planned_mib"] = loadstone.report(loaded).peak_bytes >> 20
        return lambda output: loadstone.save(loaded, output, progress=False)

    return work


def _llm_compressor(folder: Path, options: argparse.Namespace, figures: dict[str, Any]) -> Work:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    windows = _windows(folder, options.data, options.tokens)
    data = Dataset.from_dict({"input_ids": windows})
    weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"])

    def work() -> Callable[[str], object]:
        # In bfloat16 it is several times slower on a processor without such instructions.
        dense: Any = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        count = len(windows)
        oneshot(model=dense, dataset=data, recipe=recipe, num_calibration_samples=count)
        return lambda output: dense.save_pretrained(output, save_compressed=True)

    return work


CONTENDERS = {"loadstone": _loadstone, "llm-compressor": _llm_compressor}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", type=Path, help="the files to measure KL on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contender", choices=CONTENDERS, default="loadstone")
    parser.add_argument("--data", type=Path, help="a text to calibrate on, instead of 'self'")
    parser.add_argument("--tokens", type=int, help="needed with --data")
    parser.add_argument("--effort", default="full")
    parser.add_argument("--max-mib", type=int)
    parser.add_argument("--output", help="a folder to keep the result in")
    options = parser.parse_args()
    folder, figures = model.folder_of(options.model), dict[str, Any]()
    work = CONTENDERS[options.contender](folder, options, figures)
    model.import_code(folder)
    settle(folder)
    meter = Meter()
    save = work()
    figures |= {"seconds": round(meter.seconds(), 1), "mib": round(meter.mib())}
    with tempfile.TemporaryDirectory() as scratch:
        save(output := options.output or scratch)
        del save
        figures["size_mib"] = loadstone.plan(output).weight_bytes >> 20
        for text in options.texts:
            found = loadstone.compare(folder, output, text=text, round_activations=False)
            figures[text.name] = round(found.kl, 4)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
