"""The contenders of `benchmarks.gpu`, and one run of one of them, in a process of its own."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import loadstone

PROMPT_TOKENS, DECODED_TOKENS = 8, 64
#: A training step takes this many sequences of at most this many tokens.
STEP_SHAPE = 4, 512
WARM_STEPS, TIMED_STEPS = 2, 5

#: Does its imports, which are not timed, and returns the work.
Contender = Callable[[Path, str, torch.device], Callable[[], Any]]


def _loadstone(quantize: str | None) -> Contender:
    def prepare(folder: Path, name: str, device: torch.device) -> Callable[[], Any]:
        load = loadstone.load
        return lambda: load(folder, device=name, quantize=quantize, progress=False)

    return prepare


def _transformers(quantization: Callable[[torch.device], Any] = lambda device: None) -> Contender:
    def prepare(folder: Path, name: str, device: torch.device) -> Callable[[], Any]:
        options = {"device_map": {"": device}, "quantization_config": quantization(device)}
        return lambda: transformers.LlamaForCausalLM.from_pretrained(folder, **options)

    return prepare


def _torchao(device: torch.device) -> Any:
    from torchao.quantization import Int4WeightOnlyConfig

    packing = "plain_int32" if device.type == "xpu" else "tile_packed_to_4d"
    scheme = Int4WeightOnlyConfig(group_size=32, int4_packing_format=packing)
    return transformers.TorchAoConfig(scheme)


def _bitsandbytes(device: torch.device) -> Any:
    importlib.import_module("bitsandbytes")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )


def _fastsafetensors(folder: Path, name: str, device: torch.device) -> Callable[[], Any]:
    fast, accelerate = map(importlib.import_module, ("fastsafetensors", "accelerate"))

    def work() -> Any:
        loader = fast.SafeTensorsFileLoader(fast.SingleGroup(), str(device), nogds=True)
        loader.add_filenames({0: sorted(map(str, folder.glob("*.safetensors")))})
        files = loader.copy_files_to_device()
        with accelerate.init_empty_weights():
            model: Any = transformers.LlamaForCausalLM(
                transformers.LlamaConfig.from_pretrained(folder)
            )
        tensors = {key: files.get_tensor(key) for key in loader.get_keys()}
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
        model.load_state_dict(tensors, assign=True)
        model.tie_weights()
        model.owners = loader, files  # The tensors are views of their memory.
        return model.to(device).eval()

    return work


#: Each contender comes with the package that it needs.
SCENARIOS: dict[str, dict[str, tuple[str, Contender]]] = {
    "int4": {
        "loadstone": ("loadstone", _loadstone("int4")),
        "transformers + torchao": ("torchao", _transformers(_torchao)),
        "transformers + bitsandbytes": ("bitsandbytes", _transformers(_bitsandbytes)),
    },
    "qlora": {
        "loadstone": ("loadstone", _loadstone("nf4")),
        "transformers + bitsandbytes": ("bitsandbytes", _transformers(_bitsandbytes)),
    },
    "bf16": {
        "loadstone": ("loadstone", _loadstone(None)),
        "transformers": ("accelerate", _transformers()),
        "fastsafetensors": ("fastsafetensors", _fastsafetensors),
    },
    "int8": {"loadstone": ("loadstone", _loadstone("int8"))},
}


class Figures(NamedTuple):
    """`seconds` is that of a load, or of a training step. `peak` is in MiB."""

    seconds: float
    peak: float | None
    tokens_per_second: float


def name_of(backend: loadstone.Backend) -> str:
    index = backend.device.index
    return backend.name if index is None else f"{backend.name}:{index}"


def _peak(backend: loadstone.Backend) -> float | None:
    return backend.runtime.max_memory_allocated(backend.device) / 2**20 if backend.runtime else None


def _seconds(work: Callable[[], object], backend: loadstone.Backend) -> float:
    backend.synchronize()
    started = time.perf_counter()
    work()
    backend.synchronize()
    return time.perf_counter() - started


@torch.no_grad()
def _load_and_decode(load: Callable[[], Any], backend: loadstone.Backend) -> Figures:
    prompt, models = torch.arange(PROMPT_TOKENS, device=backend.device)[None], []

    def first_forward() -> None:
        models.append(load())
        models[0](prompt)

    def decode(count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        models[0].generate(prompt, attention_mask=torch.ones_like(prompt), **lengths)

    seconds, peak = _seconds(first_forward, backend), _peak(backend)
    decode(2)  # The kernels for a single token may have yet to be compiled.
    rate = DECODED_TOKENS / _seconds(lambda: decode(DECODED_TOKENS), backend)
    return Figures(seconds, peak, rate)


def _train(load: Callable[[], Any], backend: loadstone.Backend) -> Figures:
    import peft

    base = load()
    length = min(STEP_SHAPE[1], base.config.max_position_embeddings)
    tokens = torch.randint(base.config.vocab_size, (STEP_SHAPE[0], length), device=backend.device)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])

    def steps(count: int) -> None:
        for _ in range(count):
            with torch.autocast(backend.device.type, torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if not loss.isfinite():
            raise RuntimeError(f"The loss is {loss.item()}.")

    steps(WARM_STEPS)
    if backend.runtime is not None:
        backend.runtime.reset_peak_memory_stats(backend.device)
    seconds = _seconds(lambda: steps(TIMED_STEPS), backend) / TIMED_STEPS
    return Figures(seconds, _peak(backend), tokens.numel() / seconds)


def trial(scenario: str, contender: str, folder: Path, device: str) -> Figures:
    backend = loadstone.PluginManager().select_device(loadstone.LoadRequest("-", device=device))
    load = SCENARIOS[scenario][contender][1](folder, name_of(backend), backend.device)
    backend.activate()
    importlib.import_module("transformers.models.llama.modeling_llama")
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 24):
                pass
    warm = torch.ones(8, 8, device=backend.device)
    (warm @ warm).sum().item()
    return (_train if scenario == "qlora" else _load_and_decode)(load, backend)


if __name__ == "__main__":
    scenario, contender, folder, device = sys.argv[1:]
    print(json.dumps(trial(scenario, contender, Path(folder), device)))
