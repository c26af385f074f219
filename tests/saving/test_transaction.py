"""Saving never loses data: kills, full disks, rivals, readers, and the user's own files."""

import errno
import hashlib
import itertools
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import loadstone
from loadstone import CheckpointError, LoadstoneError, LoadstoneWarning, OptionError, ResourceError
from loadstone.saving.transaction import transaction
from loadstone.sources.pending import PendingSave
from tests.models import edit_json, tiny
from tests.saving.editions import (
    SHARDED,
    Edition,
    contents,
    edition_of,
    held,
    hidden_in,
    load,
    same_weights,
    verify,
)
from tests.saving.steps import at_each_step, at_step

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX links, modes and names")
PENDING = "loadstone_pending"
# Each edition has a tokenizer of its own.
pytestmark = pytest.mark.filterwarnings("ignore:.* of another model")


@pytest.fixture(scope="module")
def editions(tmp_path_factory):
    root = tmp_path_factory.mktemp("editions")
    return {
        "whole": Edition.make(root, 11),
        "sharded": Edition.make(root, 12, shard_bytes=SHARDED),
        "whole too": Edition.make(root, 13),
        "sharded too": Edition.make(root, 14, shard_bytes=SHARDED),
        "int4": Edition.make(root, 15, "int4"),
    }


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda handle: None)


@pytest.fixture
def old(editions):
    return editions["whole"]


@pytest.fixture
def new(editions):
    return editions["sharded"]


@pytest.fixture
def folder(tmp_path, old):
    return old.save(tmp_path / "out")


@pytest.fixture(scope="module")
def worker():
    if sys.platform != "linux":
        pytest.skip("forking a process that has imported torch is safe only on Linux")
    with subprocess.Popen(
        [sys.executable, "-m", "tests.saving.steps"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def ask(name, edition, *arguments):
            request = name, (edition.source, edition.quantize, edition.shard_bytes), arguments
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
        process.kill()


def fail(code):
    raise OSError(code, os.strerror(code))


def half_finished(edition, folder):
    """Stop a save just after its commit."""
    kinds = []

    def stop(kind):
        if "replace" in kinds:
            fail(errno.EIO)
        kinds.append(kind)

    with at_each_step(stop), pytest.warns(LoadstoneWarning, match="is saved .* hidden names"):
        return edition.save(folder)


def assert_replaceable(folder, edition):
    """The next save leaves just what it would in a new folder."""
    clean = edition.source.with_name(f"{edition.number}-clean")
    if not clean.exists():
        edition.save(clean)
    assert contents(edition.save(folder)) == contents(clean)


# Kills


@pytest.mark.parametrize(
    ("writer", "before", "after"),
    [
        ("save_with_transformers", "sharded", "sharded too"),
        ("save_with_transformers", "whole", "int4"),
        ("save", "int4", "sharded"),
        ("save", "sharded", "whole"),
    ],
)
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(
    tmp_path, worker, editions, writer, before, after
):
    old, new = editions[before], editions[after]
    found = []
    for copy in map(Path, worker("kill", new, getattr(old, writer)(tmp_path / "out"))):
        found.append(held(copy, old, new).number)
        assert_replaceable(copy, new)
    assert [number for number, _ in itertools.groupby(found)] == [old.number, new.number]
    assert min(found.count(old.number), found.count(new.number)) > 8


def test_a_kill_in_an_empty_folder_leaves_no_model_or_the_new(tmp_path, worker, old):
    (tmp_path / "out").mkdir()
    copies = [Path(copy) for copy in worker("kill", old, tmp_path / "out")]
    assert not (copies[0] / "config.json").exists()
    assert (copies[-1] / "config.json").exists()
    for copy in copies:
        if (copy / "config.json").exists():
            assert held(copy, old) is old
        else:
            with pytest.raises(CheckpointError, match="holds no weights"):
                load(copy)
        assert_replaceable(copy, old)


def test_a_kill_while_finishing_a_dead_writers_save_loses_nothing(folder, worker, editions, new):
    third = editions["whole too"]
    copies = [Path(copy) for copy in worker("kill", third, half_finished(new, folder), 20)]
    assert PENDING in (copies[0] / "config.json").read_text()
    assert PENDING not in (copies[-1] / "config.json").read_text()
    for copy in copies:
        assert held(copy, new) is new
        assert_replaceable(copy, third)


def test_ctrl_c_at_any_step_leaves_one_model_and_no_lock(folder, old, new):
    for number in range(0, 1000, 3):
        copy = shutil.copytree(folder, f"{folder}-{number}")
        try:
            with at_step(number, lambda: signal.raise_signal(signal.SIGINT), ["block", "sync"]):
                new.save(copy)
            break
        except KeyboardInterrupt:
            if held(Path(copy), old, new, for_transformers=False) is old:
                assert contents(Path(copy)) == contents(folder)
            assert_replaceable(Path(copy), new)
    assert number > 15


@posix
def test_all_is_on_the_disk_before_the_commit_and_the_commit_before_any_deletion(folder, new):
    """The order that a power cut needs, which a kill cannot show."""
    log = []
    with (
        at_each_step(log.append),
        mock.patch("os.fsync", lambda handle: log.append(os.fstat(handle).st_ino)),
    ):
        new.save(folder)
    commit, directory = log.index("replace"), folder.stat().st_ino
    assert {path.stat().st_ino for path in folder.glob("[!.]*")} <= set(log[:commit])
    assert log[commit - 1] == log[commit + 1] == directory


# Full disks, and lesser file systems


def test_a_disk_that_fills_at_any_step_is_reported_truthfully(folder, old, new):
    outcomes = []
    while "saved" not in outcomes:
        copy, steps = Path(shutil.copytree(folder, f"{folder}-{len(outcomes)}")), itertools.count()

        def fill(kind, steps=steps):
            if kind != "unlink" and next(steps) >= len(outcomes):
                fail(errno.ENOSPC)

        try:
            with at_each_step(fill):
                new.save(copy)
            outcomes.append("saved")
        except ResourceError as error:
            assert "No space left on device. What it held is unchanged" in str(error)
            assert contents(copy) == contents(folder)
            outcomes.append("refused")
        except LoadstoneWarning as warning:
            assert "The model is saved" in str(warning)
            assert held(copy, new) is new
            assert_replaceable(copy, old)
            outcomes.append("warned")
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["refused", "warned", "saved"]


@pytest.mark.parametrize("size", [10, 5_000, 100_000])
def test_a_real_limit_on_file_size_is_a_resource_error(folder, worker, editions, size):
    before = contents(folder)
    assert worker("limit_file_size", editions["whole too"], folder, size) == 3
    assert contents(folder) == before


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=360k", "tmpfs", disk]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_really_full_disk_leaves_the_old_model(small_disk, editions, old, new):
    folder = old.save(small_disk / "out")
    before = contents(folder)
    with pytest.raises(ResourceError, match="Saving needs .* free"):
        new.save(folder)
    roomy = mock.patch("shutil.disk_usage", return_value=mock.Mock(total=10**9, free=10**9))
    with roomy, pytest.raises(ResourceError, match="No space left"):
        new.save(folder)
    assert contents(folder) == before
    assert held(editions["int4"].save(folder), editions["int4"])


def test_too_little_space_is_refused_before_writing_but_after_tidying(folder, new):
    before, steps = contents(folder), []
    (folder / ".loadstone-0badf00d-3-model.safetensors").write_bytes(b"from a dead writer")
    cramped = mock.patch("shutil.disk_usage", return_value=mock.Mock(total=10**9, free=1000))
    with cramped, at_each_step(steps.append), pytest.raises(ResourceError, match="Saving needs"):
        new.save(folder)
    assert steps == ["unlink"]
    assert contents(folder) == before


def test_a_file_system_without_hard_links_holds_one_model_at_every_step(folder, old, new):
    copies = []

    def copy(kind):
        if kind == "replace":
            copies.append(Path(shutil.copytree(folder, f"{folder}-{len(copies)}")))

    with mock.patch("os.link", lambda *_: fail(errno.EPERM)):
        with at_each_step(copy):
            new.save(folder)
        found = [held(each, old, new, for_transformers=False) for each in copies]
        assert found[0] is old
        assert found[1] is found[-1] is held(folder, new)
        for each in copies:
            assert_replaceable(each, old)


def test_saving_goes_on_where_a_mapped_file_cannot_be_replaced(folder, editions, old):
    replace = os.replace

    def as_on_windows(source, target):
        return fail(errno.EACCES) if target.name == "model.safetensors" else replace(source, target)

    for edition in editions["whole too"], editions["int4"]:
        with mock.patch("os.replace", as_on_windows), pytest.warns(match="hidden names"):
            edition.save(folder)
        assert held(folder, edition)
        assert len(list(folder.glob(".loadstone-*-model.safetensors"))) == 1
    assert_replaceable(folder, old)


@pytest.mark.parametrize("damage", ["unreadable", "cut off"])
def test_a_failed_save_keeps_hidden_files_that_it_cannot_judge(folder, new, old, damage):
    config = half_finished(new, folder) / "config.json"
    text = config.read_text()
    config.write_text(text if damage == "unreadable" else text[:50])
    with (
        mock.patch.object(loadstone.LocalFile, "read_into", side_effect=CheckpointError("EIO")),
        pytest.raises(LoadstoneError, match="unchanged"),
        transaction(folder) as save,
    ):
        save.stage("vocab.txt").write_bytes(b"")
        fail(errno.EIO)
    config.write_text(text)
    assert held(folder, new)
    assert not list(folder.glob("*vocab.txt"))


# Other writers and readers


def test_a_second_process_is_refused(folder, worker, new):
    assert "Another save" in worker("while_saving", new, folder)
    assert held(folder, new)


def test_a_second_thread_is_refused_and_disturbs_nothing(folder, editions, new):
    errors = []
    with ThreadPoolExecutor(1) as pool:
        rival = editions["int4"].save
        with at_step(2, lambda: errors.append(pool.submit(rival, folder).exception())):
            new.save(folder)
    assert isinstance(errors[0], LoadstoneError)
    assert "Another save" in str(errors[0])
    assert held(folder, new)


@posix
@pytest.mark.parametrize("writer", ["save", "save_with_transformers"])
def test_saving_over_a_mapped_folder_leaves_the_live_model_unharmed(tmp_path, new, writer):
    folder = getattr(new, writer)(tmp_path / "out")
    bystander, model = load(folder, mmap=True), load(folder, mmap=True)
    expected = transformers.LlamaForCausalLM.from_pretrained(new.source)
    for shard_bytes in SHARDED, 10**9:
        for each in model, expected:
            each.lm_head.weight.data.add_(1)
        loadstone.save(model, folder, max_shard_bytes=shard_bytes)
        assert same_weights(model, expected)
        assert same_weights(bystander, new.model)
        assert same_weights(transformers.LlamaForCausalLM.from_pretrained(folder), expected)
        assert new.tokenizer.items() <= contents(folder).items()
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize("renames", [1, 4, 6, 100])
def test_a_reader_that_a_save_overtakes_gets_an_error_or_one_model(folder, editions, old, renames):
    """After each of a load's reads in turn, a save runs up to its Nth rename."""
    new, read_into = editions["whole too"], loadstone.LocalFile.read_into
    for number in itertools.count():
        copy, reads, done = (
            Path(shutil.copytree(folder, f"{folder}-{number}")),
            itertools.count(),
            itertools.count(),
        )

        def stall(kind, done=done):
            if kind == "replace" and next(done) >= renames:
                fail(errno.EIO)

        def overtaken(file, ranges, number=number, copy=copy, reads=reads, stall=stall):
            read_into(file, ranges)
            if next(reads) == number:
                with at_each_step(stall), suppress(LoadstoneWarning):
                    new.save(copy)

        with (
            mock.patch.object(loadstone.LocalFile, "read_into", overtaken),
            suppress(CheckpointError),
        ):
            edition_of(load(copy, mmap=True), [old, new])
        if next(done) == 0:
            break
    assert number > 8


@pytest.mark.parametrize("save", [half_finished, Edition.save])
def test_a_reader_that_listed_the_folder_before_the_commit_gets_an_error(tmp_path, editions, save):
    folder, scandir = tmp_path, os.scandir
    editions["whole"].model.config.save_pretrained(folder)
    torch.save(editions["whole"].model.state_dict(), folder / "pytorch_model.bin")

    def then_save(path):
        entries = list(scandir(path))
        with mock.patch("os.scandir", scandir):
            save(editions["whole too"], folder)
        return mock.MagicMock(__enter__=lambda _: entries)

    overtaken = pytest.raises(CheckpointError, match="under way|while it was being read")
    with mock.patch("os.scandir", then_save), overtaken:
        loadstone.open_checkpoint(folder)


def test_a_half_finished_folder_copied_without_hidden_files_is_refused(folder, editions, tmp_path):
    half_finished(editions["whole too"], folder)
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(CheckpointError, match="without its hidden files"):
        load(copy)


def test_a_replaced_file_of_a_half_finished_folder_is_no_source(folder, new):
    with pytest.raises(CheckpointError, match="has replaced model.safetensors"):
        load(half_finished(new, folder) / "model.safetensors")


def test_what_transformers_saves_from_a_half_finished_folder_is_ordinary(folder, tmp_path, new):
    copy = tmp_path / "copy"
    transformers.LlamaForCausalLM.from_pretrained(half_finished(new, folder)).save_pretrained(copy)
    model, before = load(copy, mmap=False), contents(copy)
    assert same_weights(model, new.model)
    with transaction(copy):
        assert contents(copy) == before
    loadstone.save(model, copy)
    assert PENDING not in (copy / "config.json").read_text()


# The user's files


@pytest.mark.parametrize("writer", ["save", "save_with_transformers"])
def test_other_files_stay(tmp_path, editions, old, writer):
    folder, new = getattr(old, writer)(tmp_path / "out"), editions["whole too"]
    names = ["README.md", ".gitattributes", ".loadstone-notes", "notes/model.safetensors"]
    names += ["mine.safetensors", "model.fp16.safetensors", "pytorch_model.bin", "optimizer.pt"]
    (folder / "notes").mkdir()
    for name in names:
        (folder / name).write_text(name)
    assert held(new.save(folder), new)
    assert [(folder / name).read_text() for name in names] == names


@pytest.mark.parametrize("earlier_save", [True, False])
def test_a_tokenizer_config_that_the_user_put_in_the_folder_stays(tmp_path, old, new, earlier_save):
    if earlier_save:
        old.save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "mine"}')
    for _ in range(2):
        with pytest.warns(LoadstoneWarning, match="keeps tokenizer_config.json"):
            old.save(tmp_path)
        assert contents(tmp_path)["tokenizer_config.json"] == b'{"pad_token": "mine"}'
        assert contents(tmp_path)["vocab.json"] == old.tokenizer["vocab.json"]
        assert verify(tmp_path).problems == []
    (tmp_path / "tokenizer_config.json").unlink()
    assert_replaceable(tmp_path, new)


def test_a_model_that_cannot_generate_leaves_no_generation_config(folder, new):
    loadstone.save(tiny("bert"), folder)
    assert not (folder / "generation_config.json").exists()
    assert_replaceable(folder, new)


@posix
@pytest.mark.parametrize("record", ["loadstone.json", "stale", "staged"])
@pytest.mark.parametrize("name", ["../other/a.txt", "{other}/a.txt", "link/a.txt", "link", "."])
def test_no_record_makes_a_save_touch_another_folder(folder, tmp_path, new, record, name):
    other, digest = tmp_path / "other", hashlib.sha256(b"mine").hexdigest()
    other.mkdir()
    (other / "a.txt").write_text("mine")
    (folder / "link").symlink_to(other)
    name = name.format(other=other)
    if record == "loadstone.json":
        edit_json(folder / record, sha256={name: digest})
    else:
        config = half_finished(new, folder) / "config.json"
        tables = json.loads(config.read_text())[PENDING]
        (folder / ".loadstone-00000000-x").write_text("theirs")
        tables[record][name] = digest if record == "stale" else ".loadstone-00000000-x"
        edit_json(config, **{PENDING: PendingSave(tables["staged"], tables["stale"]).record()})
    with warnings.catch_warnings(action="ignore"), suppress(LoadstoneError):
        new.save(folder)
    assert contents(other) == {"a.txt": b"mine"}
    assert (folder / "link").is_symlink()
    assert same_weights(load(folder), new.model)


@posix
def test_links_in_the_folder_are_replaced_and_not_written_through(tmp_path, editions, old):
    blobs, folder = old.save_with_transformers(tmp_path / "blobs"), tmp_path / "snapshot"
    folder.mkdir()
    for path in blobs.iterdir():
        (folder / path.name).symlink_to(path)
    assert_replaceable(folder, editions["whole too"])
    assert contents(blobs) == contents(old.source)
    (folder / "code").symlink_to(blobs)
    with pytest.raises(LoadstoneError, match="code is a link"), transaction(folder) as save:
        save.stage("code/modeling.py")


def test_a_folder_in_a_files_place_is_refused_before_the_commit(folder, new):
    (folder / "tokenizer.json").mkdir()
    before = contents(folder)
    with pytest.raises(LoadstoneError, match="tokenizer.json is a folder"):
        new.save(folder)
    assert contents(folder) == before


# Paths


@pytest.mark.parametrize("path", ["file", "file/below", "nul\0", "x" * 300])
def test_a_path_that_cannot_be_a_folder_is_refused(tmp_path, old, path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(LoadstoneError, match="Cannot save to"):
        old.save(tmp_path / path)
    assert contents(tmp_path) == {"file": b"mine"}


@pytest.mark.parametrize("path", ["~/a b/[c] é", ".", "new/../other"])
def test_odd_paths_are_saved_to(tmp_path, monkeypatch, old, path):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    old.save(path)
    assert held(Path(path).expanduser(), old)
    assert not (tmp_path / "~").exists()


@posix
@pytest.mark.parametrize("source", ["out", "out/model.safetensors", "link", "out/*.safetensors"])
def test_converting_onto_the_source_is_refused(folder, tmp_path, source):
    (tmp_path / "link").symlink_to(folder)
    before = contents(folder)
    with pytest.raises(OptionError, match="holds the source"):
        loadstone.convert(tmp_path / source, folder, quantize="int4")
    assert contents(folder) == before


@posix
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_saved_files_have_the_usual_permissions(tmp_path, new, umask):
    before = os.umask(umask)
    try:
        folder = new.save(tmp_path / "out")
    finally:
        os.umask(before)
    found = {(stat.S_IMODE(s.st_mode), s.st_nlink) for s in map(os.stat, folder.glob("[!.]*"))}
    assert found == {(0o666 & ~umask, 1)}
    assert hidden_in(folder) == set()


# Checksums and versions


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "generation_config.json", "vocab.json"]
)
def test_verify_finds_a_changed_file(folder, name):
    recorded = json.loads((folder / "loadstone.json").read_text())["sha256"]
    data = bytearray((folder / name).read_bytes())
    assert recorded[name] == hashlib.sha256(data).hexdigest()
    data[-4:] = data[-4:] + b" " if name.endswith(".json") else bytes(4)
    (folder / name).write_bytes(data)
    (problem,) = verify(folder).problems
    assert problem.startswith(f"{name} has the sha256")


@pytest.mark.parametrize("name", ["vocab.json", "config.json", "code/modeling.py"])
def test_verify_finds_a_missing_file(folder, name):
    recorded = json.loads((folder / "loadstone.json").read_text())["sha256"]
    edit_json(folder / "loadstone.json", sha256={name: "0" * 64} | recorded)
    (folder / name).unlink(missing_ok=True)
    assert verify(folder).problems == [f"{name} was saved in this folder, and is gone."]


def test_verify_still_checks_the_users_own_list(folder):
    (folder / "SHA256SUMS").write_text(f"{'0' * 64}  model.safetensors\n")
    (problem,) = verify(folder).problems
    assert "SHA256SUMS gives" in problem


def test_verify_explains_a_folder_that_transformers_saved_over(tmp_path, editions, new):
    model = editions["whole too"].model
    model.save_pretrained(editions["int4"].save(tmp_path))
    assert same_weights(load(tmp_path), model)
    result = verify(tmp_path)
    assert result.problems
    assert "another tool such as transformers, delete loadstone.json" in result.notes[0]
    (tmp_path / "loadstone.json").unlink()
    assert verify(tmp_path).problems == []


@pytest.mark.parametrize("finished", [True, False])
def test_a_newer_format_is_neither_read_nor_replaced(folder, old, new, finished):
    if finished:
        edit_json(folder / "loadstone.json", format_version=3)
    else:
        edit_json(half_finished(new, folder) / "config.json", **{PENDING: {"format_version": 3}})
    (folder / ".loadstone-00000000-unknown").write_text("needed by version 3")
    before = contents(folder)
    with pytest.raises(CheckpointError, match="version 3 .* Upgrade Loadstone"):
        load(folder)
    with pytest.raises(CheckpointError, match="newer version .* Upgrade Loadstone"):
        old.save(folder)
    assert contents(folder) == before


_NAMES = st.sampled_from(
    ["README.md", "config.json", "model.safetensors", "../x", "/x", "a/b", "a/\ud800", "x" * 300]
) | st.text(max_size=3)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | st.just("0" * 64) | _NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_NAMES, inner, max_size=2),
    max_leaves=3,
)


def damage(data, record):
    """Set or remove one entry of a record, or of one of its tables."""
    table = data.draw(st.sampled_from([record, *(v for v in record.values() if type(v) is dict)]))
    key = data.draw(st.sampled_from(sorted(table)) | _NAMES)
    if key in table and data.draw(st.booleans()):
        del table[key]
    else:
        table[key] = data.draw(_VALUES)


@pytest.mark.parametrize("name", ["loadstone.json", "config.json"])
def test_a_damaged_record_gives_an_error_or_the_model_and_can_be_saved_over(folder, old, new, name):
    (folder / "README.md").write_text("mine")
    (half_finished if name == "config.json" else Edition.save)(new, folder)
    numbers = itertools.count()

    @settings(derandomize=True, deadline=None, database=None, max_examples=25)
    @given(st.data())
    def check(data):
        copy = Path(shutil.copytree(folder, f"{folder}-{next(numbers)}"))
        record = json.loads((copy / name).read_text())
        damage(data, record.get(PENDING, record))
        cut = data.draw(st.sampled_from([None] * 6 + [0, 40]))
        (copy / name).write_text(json.dumps(record)[:cut])
        with suppress(CheckpointError):
            edition_of(load(copy), [new])
            verify(copy)
        with warnings.catch_warnings(action="ignore", category=LoadstoneWarning):
            old.save(copy)
        assert verify(copy).problems == []
        assert (copy / "README.md").read_text() == "mine"
        assert hidden_in(copy) == set()

    check()
