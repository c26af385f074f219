"""Mean KL divergence of low-bit models from transformers' float32 model, through the kernels."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import loadstone

WINDOWS, LENGTH = 4, 512


def _log_probabilities(model: Any, windows: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat([model(row[None]).logits[0].float().log_softmax(-1) for row in windows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, such as WikiText-2's test split")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", default=["int4", "int8"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    options = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text("utf-8"), verbose=False)["input_ids"]
    if len(tokens) < WINDOWS * LENGTH:
        parser.error(f"{options.text} has {len(tokens)} tokens, and {WINDOWS * LENGTH} are needed")
    windows = torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)
    dense = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    reference = _log_probabilities(dense, windows)

    print("| Scheme | Model dtype | MiB | Mean KL |\n|---|---|---|---|")
    for scheme in options.schemes:
        for dtype in options.dtypes:
            model = loadstone.load(
                options.model, quantize=scheme, dtype=dtype, round_activations=False, progress=False
            )
            gap = reference - _log_probabilities(model, windows)
            mib, divergence = loadstone.report(model).weight_bytes >> 20, reference.exp() * gap
            print(f"| {scheme} | {dtype} | {mib} | {divergence.sum(-1).mean():.4f} |")


if __name__ == "__main__":
    main()
