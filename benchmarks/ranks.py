"""Loadstone and its peers on several ranks of this machine, in turns, under torchrun. Linux only.

Times are the slowest rank's, and memory the largest rank's.
"""

import argparse
import gc
import importlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from benchmarks.machine import Meter, compile_sources, settle
from benchmarks.model import DEFAULT, first_forward, folder_of, import_code, tokens_per_second

#: Does its imports, and returns the function that loads a folder.
Contender = Callable[[], Callable[[str], Any]]

_PLUGIN_CODE = {"tp": "loadstone_tp.strategy", "fsdp": "loadstone_fsdp.strategy"}


def _loadstone(**options: Any) -> Contender:
    def prepare() -> Callable[[str], Any]:
        from loadstone_tp import TensorParallel

        from loadstone import load

        importlib.import_module(_PLUGIN_CODE[options["strategy"]])
        own = dict(options)
        if own["strategy"] == "tp":  # These runs only generate, so the head can be split.
            own["strategy"] = TensorParallel(split_head=True)
        return lambda folder: load(folder, progress=False, **own)

    return prepare


def _transformers(int8: bool = False) -> Contender:
    def prepare() -> Callable[[str], Any]:
        from transformers import TorchAoConfig
        from transformers.distributed.configuration_utils import DistributedConfig

        options: dict[str, Any] = {}
        if int8:
            from torchao.quantization import Int8WeightOnlyConfig

            options["quantization_config"] = TorchAoConfig(Int8WeightOnlyConfig())
        options["distributed_config"] = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
        return lambda folder: AutoModelForCausalLM.from_pretrained(folder, **options)

    return prepare


def _load_then_wrap() -> Callable[[str], Any]:
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    def load(folder: str) -> Any:
        model = AutoModelForCausalLM.from_pretrained(folder)
        policy = ModuleWrapPolicy([type(model.model.layers[0])])
        cpu = torch.device("cpu")
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu)

    return load


def _load_then_fully_shard() -> Callable[[str], Any]:
    from torch.distributed.fsdp import fully_shard

    def load(folder: str) -> Any:
        model = AutoModelForCausalLM.from_pretrained(folder)
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
        return model

    return load


@torch.no_grad()
def _touch_every_page(model: Any) -> None:
    """A mapped weight would otherwise count as loaded before any of it is in memory."""
    for parameter in model.parameters():
        own = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        own.view(-1)[:: 4096 // own.itemsize].sum()


SCENARIOS: dict[str, dict[str, Contender]] = {
    "tp": {"loadstone": _loadstone(strategy="tp"), "transformers": _transformers()},
    "tp-int8": {
        "loadstone": _loadstone(strategy="tp", quantize="int8"),
        "transformers + torchao": _transformers(int8=True),
    },
    "fsdp": {
        "loadstone": _loadstone(strategy="fsdp"),
        "loadstone, mmap=False": _loadstone(strategy="fsdp", mmap=False),
        "transformers, then FullyShardedDataParallel": _load_then_wrap,
        "transformers, then fully_shard": _load_then_fully_shard,
    },
}
#: The scenarios that end with a loaded model, not with its first forward pass.
LOAD_ONLY = ("fsdp",)


def _on_rank(scenario: str, contender: str, folder: str, tokens: int) -> None:
    load = SCENARIOS[scenario][contender]()
    import_code(Path(folder))
    dist.init_process_group("gloo")
    gc.collect()
    if dist.get_rank() == 0:
        settle(Path(folder))
    dist.barrier()
    meter = Meter()
    model = load(folder)
    output = None if scenario in LOAD_ONLY else first_forward(model)
    if output is None:
        _touch_every_page(model)
    figures = torch.tensor([meter.seconds(), meter.mib()])
    speed = [] if output is None else [tokens_per_second(model, output, tokens)]
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps([*figures.tolist(), *speed]))
    dist.destroy_process_group()


def _trial(scenario: str, contender: str, options: argparse.Namespace) -> list[float]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node", options.ranks, "-m", __spec__.name]
    command += [scenario, "--contender", contender, "--model", options.model]
    command += ["--tokens", options.tokens]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{contender} failed in {scenario}:\n{result.stderr}")
    figures: list[float] = json.loads(result.stdout.splitlines()[-1])
    print(scenario, contender, figures, file=sys.stderr)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)}; by default all")
    parser.add_argument("--model", default=DEFAULT)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=16, help="how many to decode")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    if options.contender:
        _on_rank(options.scenarios[0], options.contender, options.model, options.tokens)
        return
    options.model = folder_of(options.model)
    compile_sources()

    print("| Scenario | Contender | Seconds | Peak RSS growth of a rank, MiB | Tokens/s |")
    print("|---|---|---|---|---|")
    for scenario in options.scenarios or SCENARIOS:
        names = list(SCENARIOS[scenario])
        turns = [[_trial(scenario, name, options) for name in names] for _ in range(options.runs)]
        for name, runs in zip(names, zip(*turns, strict=True), strict=True):
            seconds, mib, *speed = map(statistics.median, zip(*runs, strict=True))
            cells = (
                scenario,
                name,
                f"{seconds:.2f}",
                f"{mib:,.0f}",
                f"{speed[0]:.2f}" if speed else "",
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
