"""What torchrun, Slurm, Open MPI and Intel MPI tell a process about its place. Imports no torch."""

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
# Each is the same for all the ranks of one launch.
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
    def first(column: int) -> str | None:
        """srun sets Intel MPI's rank and size, and only its own local variables."""
        return next((n[column] for n in _LAUNCHERS.values() if environment.get(n[column])), None)

    local_rank = _count(environment, name) if (name := first(2)) else 0
    local_size = _on_this_node(environment, name) if (name := first(3)) else None
    for launcher, (rank, size, *_) in _LAUNCHERS.items():
        if environment.get(rank) and environment.get(size):
            found = LaunchInfo(
                launcher,
                _count(environment, rank),
                _count(environment, size),
                local_rank,
                local_size,
            )
            if found.rank >= found.world_size:
                raise OptionError(f"{rank}={found.rank} is not below {size}={found.world_size}.")
            return found
    return LaunchInfo(local_rank=local_rank, local_size=local_size)


def _count(environment: Mapping[str, str], name: str) -> int:
    text = environment[name].strip()
    if text == "-1" and name == "LOCAL_RANK":  # What older scripts set for "not distributed".
        return 0
    if not (text.isascii() and text.isdigit()):
        raise OptionError(f"The variable {name} is {text!r}, which is no whole number.")
    return int(text)


def _on_this_node(environment: Mapping[str, str], name: str) -> int:
    """Slurm writes "4(x2),3": each node's count, with repeats folded."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment[name])
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))] or [1]
    node = environment.get("SLURM_NODEID", "")
    return counts[int(node)] if node.isdigit() and int(node) < len(counts) else max(counts)


def rendezvous(here: LaunchInfo, environment: Mapping[str, str] = os.environ) -> tuple[str, str]:
    """The host and the port at which rank 0 listens."""
    host = environment.get("MASTER_ADDR") or _first_host(here, environment)
    job = [environment[name] for name in _JOB_IDS if name in environment]
    if not job and here.launcher != "torchrun" and here.local_size == here.world_size:
        job = [str(os.getppid())]
    port = _PORTS[zlib.crc32(" ".join(job).encode()) % len(_PORTS)] if job else 29500
    return host, environment.get("MASTER_PORT") or str(port)


def _first_host(here: LaunchInfo, environment: Mapping[str, str]) -> str:
    if here.world_size in (1, here.local_size):
        return "127.0.0.1"
    through_mpi = here.launcher in ("Open MPI", "Intel MPI")
    nodes = environment.get("SLURM_STEP_NODELIST")
    # mpirun starts its daemons in a step that leaves out its own node, which has rank 0.
    if nodes and environment.get("SLURM_STEP_NUM_TASKS") == str(here.world_size):
        return _first_of(nodes)
    if through_mpi and importlib.util.find_spec("mpi4py"):
        world = importlib.import_module("mpi4py.MPI").COMM_WORLD
        return str(world.bcast(socket.gethostname()))
    if nodes := environment.get("SLURM_JOB_NODELIST"):
        return _first_of(nodes)
    listed = Path(environment.get("PBS_NODEFILE", ""))
    if hosts := listed.read_text().split() if listed.is_file() else None:
        return hosts[0]
    raise OptionError(
        f"{here.launcher} started {here.world_size} ranks, and nothing says where rank 0 runs. Set "
        "MASTER_ADDR to its host name on every rank" + ", or install mpi4py" * through_mpi + "."
    )


def _first_of(nodes: str) -> str:
    """The first host of a Slurm list such as ``rack[1-2]n[03,07],login``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
