"""Times loading onto the accelerator that is here, against whichever peers are installed.

It works offline, on a generated model with the shape of Llama 3.1 8B. Each run is a fresh process
with a warm page cache, and is timed from an initialised device to the end of the first forward.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import loadstone

SHAPE: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
SHARD_BYTES = 5_000_000_000
PROMPT_TOKENS, DECODED_TOKENS = 8, 32
#: How many times faster than the fastest peer Loadstone aims to be.
GOALS = {"bf16": 1, "int4": 5}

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
        model.load_state_dict(
            {key: files.get_tensor(key) for key in loader.get_keys()}, assign=True
        )
        model.owners = loader, files  # The tensors are views of their memory.
        return model.to(device).eval()

    return work


#: Each contender comes with the package that it needs.
SCENARIOS: dict[str, dict[str, tuple[str, Contender]]] = {
    "bf16": {
        "loadstone": ("loadstone", _loadstone(None)),
        "transformers": ("accelerate", _transformers()),
        "fastsafetensors": ("fastsafetensors", _fastsafetensors),
    },
    "int4": {
        "loadstone": ("loadstone", _loadstone("int4")),
        "transformers + torchao": ("torchao", _transformers(_torchao)),
        "transformers + bitsandbytes": ("bitsandbytes", _transformers(_bitsandbytes)),
    },
    "int8": {"loadstone": ("loadstone", _loadstone("int8"))},
}


def generate(folder: Path, shape: dict[str, Any], device: torch.device) -> int:
    """Write a checkpoint of random weights a shard at a time, and return how many there are."""
    config = transformers.LlamaConfig(**shape, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(config).state_dict()
    places, size = {}, 0
    for key, tensor in empty.items():
        places[key] = f"model-{size // SHARD_BYTES + 1:05}.safetensors"
        size += 2 * tensor.numel()
    for file in dict.fromkeys(places.values()):
        shard = {
            key: torch.empty_like(tensor, dtype=torch.bfloat16, device=device)
            .normal_(0, 0.02)
            .cpu()
            for key, tensor in empty.items()
            if places[key] == file
        }
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return size // 2


def name_of(backend: loadstone.Backend) -> str:
    index = backend.device.index
    return backend.name if index is None else f"{backend.name}:{index}"


def trial(scenario: str, contender: str, folder: Path, backend: loadstone.Backend) -> None:
    """One run, in this process. Prints its figures as JSON."""
    device = backend.device
    work = SCENARIOS[scenario][contender][1](folder, name_of(backend), device)
    backend.activate()
    importlib.import_module("transformers.models.llama.modeling_llama")
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 24):
                pass
    prompt, warm = torch.arange(PROMPT_TOKENS, device=device)[None], torch.ones(8, 8, device=device)
    (warm @ warm).sum().item()
    started = time.perf_counter()
    model = work()
    with torch.no_grad():
        output = model(prompt, use_cache=True)
        backend.synchronize()
        loaded = time.perf_counter()
        peak = backend.runtime.max_memory_allocated(device) / 2**20 if backend.runtime else None
        for _ in range(DECODED_TOKENS):
            output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
        backend.synchronize()
    print(json.dumps([loaded - started, peak, DECODED_TOKENS / (time.perf_counter() - loaded)]))


def compare(scenario: str, folder: Path, device: str, runs: int) -> None:
    contenders = SCENARIOS[scenario]
    figures: dict[str, list[list[Any]]] = {name: [] for name in contenders}
    absent = {
        name: f"{package} is not installed"
        for name, (package, _) in contenders.items()
        if importlib.util.find_spec(package) is None
    }
    for name in [*contenders] * runs:
        if name in absent:
            continue
        arguments = ["--device", device, "--trial", scenario, name, str(folder)]
        result = subprocess.run(
            [sys.executable, "-m", "benchmarks.gpu", *arguments],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode == 0:
            figures[name].append(json.loads(result.stdout.splitlines()[-1]))
        elif name == "loadstone":
            sys.exit(f"Loadstone failed in {scenario}:\n{result.stderr}")
        else:
            print(result.stderr, file=sys.stderr)
            absent[name] = "failed"
    seconds = {}
    for name, each in figures.items():
        if name in absent:
            print(f"| {scenario} | {name} | {absent[name]} | | |")
            continue
        columns = list(zip(*each, strict=True))
        seconds[name] = statistics.median(columns[0])
        cells = (
            "" if None in column else f"{statistics.median(column):,.2f}" for column in columns
        )
        print(f"| {scenario} | {name} | {' | '.join(cells)} |", flush=True)
    ours = seconds.pop("loadstone")
    if seconds and scenario in GOALS:
        ratio = f"{min(seconds.values()) / ours:.2f}x (the goal is {GOALS[scenario]}x)"
        print(f"| {scenario} | fastest peer / loadstone | {ratio} | | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)}; by default all")
    parser.add_argument("--device", default="auto", help="as in loadstone.load, such as cuda:1")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--config", type=json.loads, default={}, help="JSON, for another shape")
    parser.add_argument("--scratch", help="where the model is written; it takes 16 GB")
    parser.add_argument("--trial", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    request = loadstone.LoadRequest("a model", device=options.device)
    try:
        backend = loadstone.PluginManager().select_device(request)
    except loadstone.OptionError as error:
        sys.exit(str(error))
    if options.trial:
        trial(options.trial[0], options.trial[1], Path(options.trial[2]), backend)
    elif backend.name == "cpu" and options.device == "auto":
        print("There is no accelerator to measure. `loadstone plugins` says why.")
    else:
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            count = generate(Path(scratch), SHAPE | options.config, backend.device)
            name = backend.name
            if backend.runtime is not None:
                backend.runtime.empty_cache()
                name = backend.runtime.get_device_name(backend.device)
            print(f"{count / 1e9:.2f}B parameters on {name}; medians of {options.runs}.\n")
            print("| Scenario | Contender | Seconds | Peak in torch's allocator, MiB | Tokens/s |")
            print("|---|---|---|---|---|")
            for scenario in options.scenarios or SCENARIOS:
                compare(scenario, Path(scratch), name_of(backend), options.runs)


if __name__ == "__main__":
    main()
