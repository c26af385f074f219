"""How the time of `loadstone.plan` grows with the number of tensors, on tiny Mixtral models."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from transformers import MixtralConfig

import loadstone

WIDTH = 8
# Layers, and experts in each. The model grows both ways, so a cost in either would show.
SIZES = ((10, 31), (32, 102), (100, 331))


def _write(folder: Path, layers: int, experts: int) -> int:
    """Save a checkpoint with each expert's matrices apart, and return its number of tensors."""
    MixtralConfig(
        architectures=["MixtralForCausalLM"],
        vocab_size=WIDTH,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_local_experts=experts,
    ).save_pretrained(folder)
    matrix = np.ones((WIDTH, WIDTH), np.float32)
    layer = {
        "input_layernorm": matrix[0],
        "post_attention_layernorm": matrix[0],
        "block_sparse_moe.gate": np.ones((experts, WIDTH), np.float32),
        **{f"self_attn.{part}_proj": matrix for part in "qkvo"},
        **{f"block_sparse_moe.experts.{e}.w{w}": matrix for e in range(experts) for w in "123"},
    }
    tensors = {"model.embed_tokens": matrix, "model.norm": matrix[0], "lm_head": matrix}
    tensors |= {f"model.layers.{i}.{name}": layer[name] for i in range(layers) for name in layer}
    save_file({f"{name}.weight": tensors[name] for name in tensors}, folder / "model.safetensors")
    return len(tensors)


def _seconds(folder: Path) -> float:
    start = time.perf_counter()
    loadstone.plan(folder, device="cpu")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2, help="the fastest run is shown")
    repeats = parser.parse_args().repeats
    print("| Tensors | Seconds | Microseconds a tensor |\n|---|---|---|")
    for layers, experts in SIZES:
        with tempfile.TemporaryDirectory() as name:
            count = _write(Path(name), layers, experts)
            if (layers, experts) == SIZES[0]:
                _seconds(Path(name))  # The first plan also imports the model's code.
            seconds = min(_seconds(Path(name)) for _ in range(repeats))
        print(f"| {count:,} | {seconds:.2f} | {seconds / count * 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
