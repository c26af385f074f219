"""What the offloaded jobs of a plan need."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loadstone.base.device_map import DISK
from loadstone.base.errors import OptionError, join_names
from loadstone.base.request import LoadRequest
from loadstone.base.units import format_bytes
from loadstone.planning.jobs import Job


def count_bytes(jobs: Iterable[Job]) -> int:
    return sum(job.entry.memory_bytes for job in jobs)


def offloaded_blocks(jobs: Sequence[Job]) -> list[list[Job]]:
    """The jobs that are fetched together, in the model's order."""
    blocks: dict[str, list[Job]] = {}
    for job in jobs:
        if job.place is not None and job.is_offloaded and not job.is_sparse:
            blocks.setdefault(job.place.block, []).append(job)
    return list(blocks.values())


def needs_writing(job: Job) -> bool:
    """Whether a weight goes to the disk, and the checkpoint does not have it as it is held."""
    return job.entry.device == DISK and job.spans is None


def check_offload_folder(jobs: Sequence[Job], request: LoadRequest) -> None:
    if request.offload_folder is None and (written := list(filter(needs_writing, jobs))):
        names = join_names([job.param.name for job in written], 3)
        raise OptionError(
            f"{format_bytes(count_bytes(written))} of the weights that go to the disk are not in a "
            f"local file as the model needs them: {names}. "
            "Give offload_folder= for them, or save the model once with `loadstone convert` and "
            "load that folder."
        )
