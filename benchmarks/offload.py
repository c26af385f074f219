"""Generating under a memory cap, with a model of twice that size, beside transformers.

It needs Linux, and the right to make a memory cgroup beneath its own. The page cache counts too.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPT_TOKENS = 32
# This much of the cap is left for Python, its libraries and the activations.
PROCESS_BYTES = 700 << 20
# The shapes of Qwen3-30B-A3B's layers, with as few of them as make about 3 GiB in int4.
EXPERTS = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 8192,
    "hidden_size": 2048,
    "num_hidden_layers": 9,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
CONTENDERS = {"dense": ("loadstone", "transformers"), "experts": ("mmap", "loadstone")}


class _Clock:
    """A streamer that notes when each token came."""

    def __init__(self) -> None:
        self.moments: list[float] = []

    def put(self, value: object) -> None:
        self.moments.append(time.perf_counter())

    def end(self) -> None:
        pass


def _measure(contender: str, source: str, cap: int, tokens: int, scratch: str) -> dict[str, Any]:
    import torch
    import transformers

    import loadstone

    library: Any = transformers if contender == "transformers" else loadstone
    kind, _ = library.AutoModelForCausalLM, transformers.LlamaForCausalLM
    limit = {"cpu": cap - PROCESS_BYTES}
    options: dict[str, Any] = {"device_map": "auto", "max_memory": limit, "offload_folder": scratch}
    started, clock = time.perf_counter(), _Clock()
    model = kind.from_pretrained(source, **({"mmap": True} if contender == "mmap" else options))
    loaded = time.perf_counter()
    prompt = torch.arange(100, 100 + PROMPT_TOKENS)[None]
    # A random model repeats one token if it is greedy, and would keep to the same few experts.
    torch.manual_seed(0)
    sampling = {"do_sample": True, "top_k": 0} if "Moe" in type(model).__name__ else {}
    ids = model.generate(
        prompt, max_new_tokens=tokens, min_new_tokens=tokens, streamer=clock, **sampling
    )
    _, first, *_, last = clock.moments
    return {
        "load": loaded - started,
        "first": first - started,
        "rate": (tokens - 1) / (last - first),
        "ids": ids[0].tolist(),
    }


@contextmanager
def _cgroup(cap: int) -> Iterator[Path]:
    """The file in which a process writes its id, to come under the cap."""
    from loadstone.planning.memory import _cgroups

    own, (limit_file, *_) = next(_cgroups(Path("/proc/self")))
    group = own / f"loadstone-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (group / limit_file).write_text(str(cap))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def _run(contender: str, source: Path, cap: int, tokens: int) -> dict[str, Any] | None:
    """One run in a new process, from a cold disk. None if the cap ended it."""
    for file in source.glob("*.safetensors"):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with _cgroup(cap) as members, tempfile.TemporaryDirectory() as scratch:
        job = json.dumps([contender, str(source), cap, tokens, scratch])
        result = subprocess.run(
            [sys.executable, "-m", "benchmarks.offload", "--job", job],
            preexec_fn=lambda: members.write_text(str(os.getpid())),
            capture_output=True,
            text=True,
        )
    if result.returncode > 0:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1]) if result.returncode == 0 else None


def _source(scenario: str, folder: Path) -> Path:
    if scenario == "dense":
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    if not (folder / "experts" / "config.json").exists():
        import loadstone

        (folder / "shapes").mkdir(parents=True, exist_ok=True)
        (folder / "shapes" / "config.json").write_text(json.dumps(EXPERTS))
        options: dict[str, Any] = {"weights": False, "seed": 0, "quantize": "int4"}
        loadstone.save(loadstone.load(folder / "shapes", **options), folder / "experts")
    return folder / "experts"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(CONTENDERS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=9)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "loadstone-moe"))
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(_measure(*json.loads(arguments.job))))
        return
    for scenario in arguments.scenarios:
        source = _source(scenario, arguments.folder)
        cap = sum(file.stat().st_size for file in source.glob("*.safetensors")) // 2
        runs: dict[str, list[Any]] = {contender: [] for contender in CONTENDERS[scenario]}
        for _ in range(arguments.runs):
            for contender, results in runs.items():
                results.append(_run(contender, source, cap, arguments.tokens))
        texts = {tuple(each["ids"]) for results in runs.values() for each in results if each}
        print(f"\n{scenario}, capped at {cap >> 20:,} MiB; {len(texts)} distinct outputs")
        print("| Contender | Load, s | First token, s | Tokens/s | Killed |\n|---|---|---|---|---|")
        for contender, results in runs.items():
            done = [each for each in results if each]
            keys = ("load", "first", "rate") if done else ()
            cells = [f"{statistics.median(each[key] for each in done):.2f}" for key in keys]
            print(f"| {contender} | {' | '.join(cells or '---')} | {results.count(None)} |")


if __name__ == "__main__":
    main()
