"""Ranks that load together, through a toy strategy: they agree, wait, and fail together."""

import dataclasses
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import loadstone
from loadstone import ModelChange, Region, Shard, hookimpl
from tests.models import assert_identical, reference, saved
from tests.ranks.workers import Ranks


class Rows:
    """Cuts every parameter by rows, and calls `mishap` on rank 1 at a moment of the load."""

    def __init__(self, moment=None, mishap=None):
        self.moment, self.mishap = moment, mishap

    def reach(self, moment):
        if moment == self.moment and dist.get_rank() == 1:
            self.mishap()

    @hookimpl
    def shard_param(self, param, request):
        rows = param.shape[0]
        edges = (rows * (request.rank + step) // request.world_size for step in (0, 1))
        return Shard(Region.whole(param.shape).along(0, *edges))

    @hookimpl
    def wrap_model(self):
        self.reach("planning")
        return ModelChange("rows", lambda _: self.reach("end"), stage="loaded", strategy="rows")


def load(source, plugin=None, *others, **options):
    return loadstone.load(source, strategy="rows", plugins=[plugin or Rows(), *others], **options)


def failure(*args, **options):
    with pytest.raises(loadstone.LoadstoneError) as caught:
        load(*args, **options)
    return str(caught.value)


@pytest.mark.parametrize("moment", ["planning", "end"])
def test_a_rank_that_raises_fails_all_and_is_named(ranks, llama, moment):
    messages = ranks(3).run(failure, llama, Rows(moment, lambda: 1 / 0))
    assert all("division by zero" in message for message in messages)
    assert all(messages[rank].startswith("Rank 1 failed while loading") for rank in (0, 2))


def test_a_slow_rank_is_waited_for_however_long_it_is_busy(ranks, llama):
    def slowly():
        from loadstone.distributed import rank_group

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rank_group, "DEAD_AFTER_SECONDS", 2)
            return load(llama, Rows("planning", lambda: time.sleep(3))).lm_head.weight

    assert torch.equal(torch.cat(ranks(3).run(slowly)), reference(llama).lm_head.weight)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_rank_that_is_killed_while_loading_ends_the_others(llama):
    def killed():
        from loadstone.distributed import rank_group

        rank_group.DEAD_AFTER_SECONDS = 3
        return failure(llama, Rows("planning", die))

    with Ranks(3) as pool:
        first, _, last = pool.run(killed, deaths=True)
    assert "Rank 1 died while loading" in first
    assert first == last


def test_a_rank_that_dies_before_it_loads_ends_the_others(llama):
    def killed():
        loadstone.init_distributed(timeout=200)
        dist.barrier()
        return die() if dist.get_rank() == 1 else failure(llama)

    with Ranks(2) as pool:
        assert "Rank 1 ended before it began loading" in pool.run(killed, deaths=True)[0]


def test_a_failure_is_forgotten_though_the_launchers_store_outlives_the_group(llama):
    def twice(port):
        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        store = dist.TCPStore("127.0.0.1", port)
        place = {"rank": int(os.environ["RANK"]), "world_size": 2}
        dist.init_process_group("gloo", store=store, **place)
        failure(llama, Rows("planning", lambda: 1 / 0))
        dist.barrier()
        dist.destroy_process_group()
        # Not gloo again, which might read a rank's old address from the store.
        dist.init_process_group("fake", store=store, **place)
        return len(load(llama).lm_head.weight)

    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with Ranks(2) as pool:
        assert pool.run(twice, server.port) == [64, 64]


class Extra:
    @hookimpl
    def quantize(self):
        return None


@pytest.mark.parametrize(
    ("differing", "message"),
    [
        (
            lambda f: failure(f, dtype="bf16"),
            "their dtype (rank 0, 2: auto; rank 1: torch.bfloat16)",
        ),
        (lambda f: failure(f, Rows(), Extra()), "the plugin 'Extra' (rank 0, 2: nothing; rank 1"),
        (lambda f: failure(f, config={"rms_norm_eps": 0.5}), "the config's rms_norm_eps"),
        (lambda f: failure(f.parent / "other"), "differ in the values of model."),
    ],
)
def test_ranks_that_were_asked_for_different_things_all_say_how(ranks, llama, differing, message):
    saved(llama.parent / "other", seed=1)
    results = ranks(3).run(lambda: (differing if os.environ["RANK"] == "1" else failure)(llama))
    assert all(message in each for each in results)


def test_all_ranks_take_the_first_ones_commit_when_a_branch_moves(ranks, tmp_path):
    commits = {name: saved(tmp_path / name, seed=seed) for seed, name in enumerate("ab")}

    class Branch(loadstone.Folder):
        name = "acme:model"

        def __init__(self, commit):
            self.commit = commit

        revision = property(lambda self: self.commit)

        def names(self):
            return [path.name for path in commits[self.commit].iterdir()]

        def file(self, name):
            return loadstone.LocalFile(commits[self.commit] / name)

    class Host:
        @hookimpl
        def resolve_checkpoint(self, request):
            return Branch(request.revision or "ab"[request.rank])

    rows = ranks(2).run(lambda: load("acme:model", Rows(), Host()).lm_head.weight)
    assert torch.equal(torch.cat(rows), reference(commits["a"]).lm_head.weight)


def test_a_folder_may_be_frozen_and_keeps_nothing_of_the_load(ranks, llama):
    def load_frozen():
        @dataclasses.dataclass(frozen=True)
        class Frozen(loadstone.Folder):
            name: str

            def names(self):
                listing = " ".join(path.name for path in llama.iterdir())
                return self.ask_once("names", listing.encode).decode().split()

            def file(self, name):
                return loadstone.LocalFile(llama / name)

        folder = Frozen("acme:model")

        class Host:
            @loadstone.hookimpl
            def resolve_checkpoint(self, request):
                return folder

        weight = load("acme:model", Rows(), Host()).lm_head.weight
        assert vars(folder) == {"name": "acme:model"}
        return weight

    assert torch.equal(torch.cat(ranks(2).run(load_frozen)), reference(llama).lm_head.weight)


def test_a_load_with_no_strategy_waits_for_nobody(ranks, llama):
    def alone():
        loadstone.init_distributed()
        return loadstone.report(loadstone.load(llama)).rank if dist.get_rank() == 1 else None

    assert ranks(2).run(alone) == [None, 1]


def test_parts_are_saved_as_one_folder_and_a_failure_reaches_every_rank(ranks, llama, tmp_path):
    def save():
        model = load(llama)
        loadstone.save(model, tmp_path / "saved")
        with pytest.raises(loadstone.LoadstoneError, match="config.json is a file"):
            loadstone.save(model, llama / "config.json")

    ranks(3).run(save)
    assert_identical(reference(tmp_path / "saved"), reference(llama))


LAUNCHERS = {
    "Open MPI": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK "
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "Intel MPI": "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "Slurm": "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_STEP_TASKS_PER_NODE",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_group_starts_under_each_launcher_and_accelerate_sees_it(llama, launcher):
    def variables(rank, size, port):
        names = LAUNCHERS[launcher].split()
        return dict(zip(names, [rank, size, rank, size], strict=True)) | {"MASTER_PORT": port}

    def start():
        import accelerate

        rows = len(load(llama).lm_head.weight)
        state = accelerate.PartialState(cpu=True)
        return rows, state.process_index, state.num_processes, os.environ["LOCAL_RANK"]

    with Ranks(2, variables) as pool:
        assert pool.run(start) == [(64, 0, 2, "0"), (64, 1, 2, "1")]
