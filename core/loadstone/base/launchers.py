"""The rank and world size that torchrun, Slurm or MPI gives a process. This imports no torch."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from loadstone.base.errors import OptionError

# The variables for the rank, the world size, the local rank and the local size. A launcher that
# runs inside another comes first. A Slurm batch script has SLURM_PROCID and SLURM_NTASKS though it
# has launched no ranks, so the size is that of the step, which only srun sets.
_LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "Open MPI": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "Intel MPI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
}
# Each of these variables has the same value on all the ranks of one launch.
_JOB_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "PBS_JOBID", "LSB_JOBID")
_PORTS = range(20000, 30000)


@dataclass(frozen=True)
class LaunchInfo:
    """`local_size`, the ranks on this machine, is None if the launcher does not say."""

    launcher: str | None = None
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int | None = None


def launch_info(environment: Mapping[str, str] = os.environ) -> LaunchInfo:
    # srun sets Intel MPI's rank and size but only its own local variables, so each of the four
    # variables is looked up on its own.
    _, _, local_ranks, local_sizes = zip(*_LAUNCHERS.values(), strict=True)
    name = next(filter(environment.get, local_ranks), None)
    local_rank = _parse_count(environment, name) if name else 0
    name = next(filter(environment.get, local_sizes), None)
    local_size = _parse_local_size(environment, name) if name else None
    for launcher, (rank_name, size_name, *_) in _LAUNCHERS.items():
        if environment.get(rank_name) and environment.get(size_name):
            rank, size = _parse_count(environment, rank_name), _parse_count(environment, size_name)
            if rank >= size:
                raise OptionError(f"{rank_name}={rank} is not below {size_name}={size}.")
            return LaunchInfo(launcher, rank, size, local_rank, local_size)
    return LaunchInfo(local_rank=local_rank, local_size=local_size)


def _parse_count(environment: Mapping[str, str], name: str) -> int:
    text = environment[name].strip()
    if text == "-1" and name == "LOCAL_RANK":  # Older scripts set this for "not distributed".
        return 0
    if not (text.isascii() and text.isdigit()):
        raise OptionError(f"The variable {name} is {text!r}, which is no whole number.")
    return int(text)


def _parse_local_size(environment: Mapping[str, str], name: str) -> int:
    """Slurm gives every node's count and folds repeats, so "4(x2),3" means 4, 4 and 3."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment[name])
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))] or [1]
    node = environment.get("SLURM_NODEID", "")
    return counts[int(node)] if node.isdigit() and int(node) < len(counts) else max(counts)


def rendezvous(launch: LaunchInfo, environment: Mapping[str, str] = os.environ) -> tuple[str, str]:
    """The host and the port at which rank 0 listens."""
    host = environment.get("MASTER_ADDR") or _find_main_host(launch, environment)
    job = [environment[name] for name in _JOB_IDS if name in environment]
    if not job and launch.launcher != "torchrun" and launch.local_size == launch.world_size:
        job = [str(os.getppid())]
    port = _PORTS[zlib.crc32(" ".join(job).encode()) % len(_PORTS)] if job else 29500
    return host, environment.get("MASTER_PORT") or str(port)


def _find_main_host(launch: LaunchInfo, environment: Mapping[str, str]) -> str:
    if launch.world_size in (1, launch.local_size):
        return "127.0.0.1"
    is_mpi = launch.launcher in ("Open MPI", "Intel MPI")
    nodes = environment.get("SLURM_STEP_NODELIST")
    # mpirun starts its daemons in a step that leaves out its own node, which has rank 0.
    if nodes and environment.get("SLURM_STEP_NUM_TASKS") == str(launch.world_size):
        return _first_slurm_host(nodes)
    if is_mpi and importlib.util.find_spec("mpi4py"):
        world = importlib.import_module("mpi4py.MPI").COMM_WORLD
        return str(world.bcast(socket.gethostname()))
    if nodes := environment.get("SLURM_JOB_NODELIST"):
        return _first_slurm_host(nodes)
    node_file = Path(environment.get("PBS_NODEFILE", ""))
    if node_file.is_file() and (hosts := node_file.read_text().split()):
        return hosts[0]
    hint = ", or install mpi4py" if is_mpi else ""
    raise OptionError(
        f"{launch.launcher} started {launch.world_size} ranks, and nothing says where rank 0 runs. "
        f"Set MASTER_ADDR to its host name on every rank{hint}."
    )


def _first_slurm_host(nodes: str) -> str:
    """The first host of a Slurm list such as ``rack[1-2]n[03,07],login``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
