"""Finding the model that is loaded, and running it."""

import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GGUF_FILE = "model-Q4_K_M.gguf"
PROMPT_TOKENS = 8


def folder_of(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    return Path(snapshot_download(source, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))


def import_code(folder: Path) -> None:
    """Every contender needs it, so it is left out of the time like the other imports."""
    from transformers import AutoConfig, AutoModelForCausalLM

    AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(folder))]


def first_forward(model: Any) -> Any:
    import torch

    torch.set_grad_enabled(False)
    return model(torch.arange(PROMPT_TOKENS)[None], use_cache=True)


def tokens_per_second(model: Any, output: Any, count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
    return count / (time.perf_counter() - started)
