import pytest

import loadstone
from loadstone import ResourceError
from loadstone.planning import memory
from tests.models import edit_json

GIB = 1 << 30


@pytest.fixture
def available(monkeypatch):
    monkeypatch.setattr(memory, "_held_by_siblings", lambda: 0)
    return lambda count: monkeypatch.setattr(memory, "available_memory", lambda: (count, ""))


def test_a_model_far_larger_than_this_machine_is_planned_and_refused(llama):
    edit_json(llama / "config.json", hidden_size=1 << 17, intermediate_size=1 << 21)
    assert loadstone.plan(llama, weights=False).weight_bytes > 6000 * GIB
    with pytest.raises(ResourceError, match="needs .* TiB.*check_memory=False"):
        loadstone.load(llama, weights=False)


def test_the_refusal_comes_before_reading_and_spares_mapped_pages(llama, available, reads):
    available(100_000)
    with pytest.raises(ResourceError, match="97.7 KiB of memory is available"):
        loadstone.load(llama, mmap=False)
    assert max(offset for _, offset, _ in reads) <= 8
    assert loadstone.report(loadstone.load(llama, mmap=True)).mapped_bytes > 100_000
    assert loadstone.report(loadstone.load(llama, mmap=False, check_memory=False)).mapped_bytes == 0


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("LOCAL_WORLD_SIZE", "8"),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "8"),
        ("MPI_LOCALNRANKS", "8"),
        ("SLURM_STEP_TASKS_PER_NODE", "8(x16),7"),
    ],
)
def test_all_of_a_nodes_ranks_count(llama, available, monkeypatch, variable, value):
    available(4 << 20)
    loadstone.load(llama, mmap=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(ResourceError, match="for the 8 ranks"):
        loadstone.load(llama, mmap=False)


@pytest.mark.parametrize("version", [1, 2])
def test_a_container_limit_counts_and_its_page_cache_does_not(tmp_path, version):
    limit, usage, prefix, mount, group, unlimited = {
        1: (
            "limit_in_bytes",
            "usage_in_bytes",
            "total_",
            "cgroup c rw,memory",
            "4:memory",
            1 << 62,
        ),
        2: ("max", "current", "", "cgroup2 c rw", "0:", "max"),
    }[version]
    (tmp_path / "cgroup").write_text(f"7:cpu:/other\n{group}:/host/pod/app\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 /host {tmp_path}/fs rw shared:1 - {mount}\n")
    for folder, value in (("fs/pod", 100 << 20), ("fs/pod/app", unlimited)):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / f"memory.{limit}").write_text(f"{value}\n")
        (tmp_path / folder / f"memory.{usage}").write_text(f"{90 << 20}\n")
        stats = f"{prefix}active_file {20 << 20}\n{prefix}inactive_file {30 << 20}\nshmem 999\n"
        (tmp_path / folder / "memory.stat").write_text(stats)
    room, reason = memory.available_memory(tmp_path)
    assert room == 60 << 20
    assert "container's limit of 100.0 MiB" in reason
