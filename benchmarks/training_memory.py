"""The peak that `loadstone.plan` gives for a training step, beside that of real ones, on Linux."""

import argparse
import multiprocessing
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile
from transformers import LlamaForCausalLM  # noqa: F401  Imports are no part of the growth.

import loadstone
from loadstone import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"lora": peft.LoraConfig(r=16, target_modules="all-linear")}
METHODS: dict[str, dict[str, Any]] = {"full": {}, "lora": LORA, "qlora": LORA | {"quantize": "nf4"}}
CASES = [*METHODS, *(f"{method}+checkpointing" for method in METHODS), "full+fsdp", "qlora+fsdp"]


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) << 10


def _local_bytes(tensor: torch.Tensor) -> int:
    return getattr(tensor, "_local_tensor", tensor).nbytes


def _measure(options: dict[str, Any], step: loadstone.Training) -> tuple[int, int]:
    """The peak of live tensors, and the growth of the peak RSS over a load and two steps."""
    before = _resident("VmRSS")
    model = load(MODEL, **options).train()
    if step.gradient_checkpointing:
        with warnings.catch_warnings(action="ignore"):  # The newer name is not in every release.
            model.gradient_checkpointing_enable({"use_reentrant": False})
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    ids = torch.randint(model.config.vocab_size, (step.batch_size, step.sequence_length))

    def run_step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    run_step()
    run_step()
    growth = _resident("VmHWM") - before
    # The profiler takes memory itself, so it gets a step of its own.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run_step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())])
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    held = sum(map(_local_bytes, (*model.parameters(), *state)))
    return held + int(sizes.cumsum(0).max()), growth


def _rank(case: str, arguments: argparse.Namespace, rank: int, ranks: int, store: str) -> None:
    method, *extras = case.split("+")
    options = dict[str, Any](METHODS[method], device="cpu", dtype="float32", progress=False)
    step = loadstone.Training(
        batch_size=arguments.batch_size,
        sequence_length=arguments.sequence_length,
        gradient_checkpointing="checkpointing" in extras,
    )
    if ranks > 1:
        options["strategy"] = extras[-1]
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // ranks))
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    live, growth = _measure(options, step)
    if ranks > 1:
        dist.destroy_process_group()
    if rank == 0:
        plan = loadstone.plan(MODEL, train=step, world_size=ranks, **options)
        assert plan.training is not None
        tensors, peak = plan.training.tensor_bytes, plan.needed_bytes
        cells = [f"{tensors >> 20:,}", f"{live >> 20:,}", f"{tensors / live - 1:+.1%}"]
        cells += [f"{peak >> 20:,}", f"{growth >> 20:,}", f"{peak / growth - 1:+.1%}"]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="METHOD[+checkpointing][+STRATEGY]")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--sequence-length", type=int, default=256)
    arguments = parser.parse_args()
    print("| Case | Planned tensors | Live tensors | Error | Planned peak | RSS growth | Error |")
    print("|---|---|---|---|---|---|---|", flush=True)
    # Each case gets fresh processes, which forking spares the imports.
    context = multiprocessing.get_context("fork")
    for case in arguments.cases:
        ranks = 2 if case.endswith(("+fsdp", "+ddp", "+tp")) else 1
        with tempfile.TemporaryDirectory() as folder:
            processes = [
                context.Process(
                    target=_rank, args=(case, arguments, rank, ranks, f"{folder}/store")
                )
                for rank in range(ranks)
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        if any(process.exitcode for process in processes):
            raise SystemExit(f"{case} failed.")


if __name__ == "__main__":
    main()
