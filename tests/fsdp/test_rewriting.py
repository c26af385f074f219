"""Replacing a state or a Trainer checkpoint: kills, a second writer, and file modes."""

import contextlib
import json
import os
import shutil
import stat
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from loadstone_fsdp import load_state, save_state

import loadstone
from loadstone import CheckpointError, LoadstoneError
from tests.fsdp.test_trainer import trainer
from tests.fsdp.training import Custom, whole
from tests.models import reference, saved


@contextlib.contextmanager
def before_each_change(action):
    """Call `action` before each rename and deletion, and before each file that torch writes."""
    busy = []

    def preceded(function):
        def changing(*args, **options):
            if not busy:
                busy.append(True)
                action()
                busy.clear()
            return function(*args, **options)

        return changing

    with contextlib.ExitStack() as stack:
        for owner, name in [(os, "rename"), (os, "replace"), (os, "unlink"), (torch, "save")]:
            stack.enter_context(mock.patch.object(owner, name, preceded(getattr(owner, name))))
        yield


def as_kills_leave_it(folder, work):
    """Copies of a folder between the first rank's changes, but for those within `_saving`."""
    copies, seen = [], []

    def copy():
        if int(os.environ.get("RANK", 0)):
            return
        paths = (p for p in folder.rglob("*") if "_saving" not in p.relative_to(folder).parts)
        if (now := {path: path.stat().st_mtime_ns for path in paths}) not in seen:
            seen.append(now)
            copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))

    with before_each_change(copy):
        work()
    copy()
    return copies


def modes_in(folder):
    paths = (path for path in folder.rglob("*") if path.name != ".loadstone.lock")
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}


def make_private(folder):
    for path in folder.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)


@contextlib.contextmanager
def umask(value):
    before = os.umask(value)
    try:
        yield
    finally:
        os.umask(before)


def test_a_killed_save_state_leaves_one_state_and_the_next_tidies_up(tmp_path):
    models, state = [Custom(0), Custom(1)], tmp_path / "state"
    save_state(models[0], None, state, extra={"seed": 0})
    seeds = []
    for copy in as_kills_leave_it(
        state, lambda: save_state(models[1], None, state, extra={"seed": 1})
    ):
        seeds.append(load_state(model := Custom(2), None, copy)["seed"])
        torch.testing.assert_close(model.state_dict(), models[seeds[-1]].state_dict())
        save_state(model, None, copy)
        assert len(list(Path(copy).iterdir())) == 3  # The index, the data and the lock.
    assert seeds == sorted(seeds)
    assert set(seeds) == {0, 1}


def test_a_second_writer_is_refused_at_every_step_of_the_first(tmp_path):
    first, second, refusals = Custom(0), Custom(1), []

    def interfere():
        if (tmp_path / ".saving").exists():
            with pytest.raises(CheckpointError, match="Another save to .* is under way"):
                save_state(second, None, tmp_path)
            refusals.append(True)

    save_state(second, None, tmp_path)
    with before_each_change(interfere):
        save_state(first, None, tmp_path)
    assert len(refusals) > 3
    load_state(second, None, tmp_path)
    torch.testing.assert_close(second.state_dict(), first.state_dict())


def test_all_ranks_are_refused_while_another_process_saves(ranks, tmp_path):
    def refused():
        with pytest.raises(LoadstoneError, match="Another save"):
            save_state(loadstone.distribute(Custom(), "fsdp"), None, tmp_path)
        return True

    answers, pool = [], ranks(2)

    def interfere():
        if (tmp_path / ".saving").exists() and not answers:
            answers.extend(pool.run(refused))

    with before_each_change(interfere):
        save_state(Custom(), None, tmp_path, extra={"by": "first"})
    assert answers == [True, True]
    assert load_state(Custom(), None, tmp_path) == {"by": "first"}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_new_files_follow_the_umask_and_rewritten_ones_keep_their_modes(ranks, llama, tmp_path):
    def run(mask):
        with umask(mask):
            model = loadstone.load(llama, strategy="fsdp")
            trainer(model, tmp_path / "out", 2, max_steps=1, save_strategy="steps").train()
            save_state(model, None, tmp_path / "out" / "state")

    ranks(2).run(run, 0o007)
    assert modes_in(tmp_path / "out") == {(True, 0o770), (False, 0o660)}
    make_private(tmp_path / "out")
    ranks(2).run(run, 0o022)
    assert modes_in(tmp_path / "out") == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("swaps", [True, False], ids=["one step", "two renames"])
def test_a_kill_while_a_checkpoint_is_rewritten_leaves_the_old_or_the_new(ranks, tmp_path, swaps):
    source, output = saved(tmp_path / "base", num_hidden_layers=1), tmp_path / "out"

    def trained(folder, rate):
        settings = {"max_steps": 1, "save_strategy": "steps", "learning_rate": rate}
        return trainer(loadstone.load(source, strategy="fsdp"), folder, 2, **settings)

    def check():
        runs = {rate: trained(output, rate) for rate in (0.01, 0.02)}
        runs[0.01].train()
        (output / "checkpoint-1" / "notes.txt").write_text("mine")
        with contextlib.ExitStack() as stack:
            if not swaps:
                stack.enter_context(
                    mock.patch("loadstone_fsdp.trainer_checkpoint._try_exchange", lambda *_: False)
                )
            copies = as_kills_leave_it(output, runs[0.02].train)
        weights = {rate: run.model.lm_head.weight for rate, run in runs.items()}
        return copies, {rate: whole(weight) for rate, weight in weights.items()}

    def rates_in(copies):
        found, model = [], loadstone.load(source, strategy="fsdp")
        for copy in copies:
            folder = Path(copy, "checkpoint-1")
            assert folder.is_dir() or not swaps or sys.platform != "linux"
            trainer(model, copy, 1)
            found.append(torch.load(folder / "scheduler.pt")["base_lrs"][0])
            log = json.loads((folder / "trainer_state.json").read_text())["log_history"]
            assert log[0]["learning_rate"] == found[-1]
            load_state(model, None, folder / "state")
            assert torch.equal(whole(model.lm_head.weight), weights[found[-1]])
            assert torch.equal(reference(folder).lm_head.weight, weights[found[-1]])
            assert (folder / "notes.txt").read_text() == "mine"
        trained_again = trainer(model, copies[0], 1, max_steps=2, save_strategy="steps")
        trained_again.train(resume_from_checkpoint=True)
        return found

    copies, weights = ranks(2).run(check)[0]
    assert Path(copies[0], "_saving").is_dir()
    [rates] = ranks(1).run(rates_in, copies)
    assert rates == sorted(rates)
    assert set(rates) == {0.01, 0.02}
    for tidy in (output, Path(copies[0])):
        assert not list(tidy.glob("_*"))


def test_the_best_checkpoint_is_known_by_its_real_path_and_old_ones_go(ranks, llama, tmp_path):
    def run():
        each_step = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1}
        worst = {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 2}
        model = loadstone.load(llama, strategy="ddp")
        trainer(model, tmp_path / "out", 2, max_steps=3, **each_step, **worst).train()

    ranks(2).run(run)
    kept = sorted((tmp_path / "out").glob("checkpoint-*"))
    assert [folder.name for folder in kept] == ["checkpoint-1", "checkpoint-3"]
    for folder in kept:
        state = json.loads((folder / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(kept[0])
