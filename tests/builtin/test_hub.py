import gc
import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import close_session, constants
from transformers import LlamaForCausalLM

import loadstone
from loadstone import CheckpointError, LoadstoneWarning, OptionError, ResourceError
from loadstone.execution import executor, huge_pages
from loadstone.pipeline import downloads
from tests.builtin.hub_server import STRANGER, TOKEN, Hub
from tests.builtin.loopback import Reply, bypass_proxies, dead_url, files_of
from tests.models import assert_identical, edit_weights, reference, saved

REPO = "org/tiny"
WEIGHTS = "model.safetensors"
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")


def aim(monkeypatch, url):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    # transformers keeps its first client, and that client its endpoint, for the whole process.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("HF_ENDPOINT", url)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {
        "one": saved(root / "one"),
        "other": saved(root / "other", seed=1),
        "sharded": saved(root / "sharded", shard_size="150KB"),
    }
    return SimpleNamespace(
        **{
            name: SimpleNamespace(folder=folder, files=files_of(folder), model=reference(folder))
            for name, folder in folders.items()
        }
    )


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    """A Hub with one repository, an empty cache, no stored token and an empty working folder."""
    home = tmp_path / "hf"
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(home))
    for name, value in {
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("loadstone.builtin.hub.repo.PAUSES", (0, 0))
    bypass_proxies(monkeypatch)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    hub = Hub()
    hub.cache = home / "hub"
    hub.publish(REPO, models.one.files)
    with hub.api, hub.cdn:
        aim(monkeypatch, hub.api.url)
        close_session()
        yield hub
        close_session()


def shards(models):
    return sorted(name for name in models.sharded.files if name.endswith(".safetensors"))


def cached_weights(hub):
    return list(hub.cache.rglob("*.safetensors"))


def test_downloads_one_weight_set_once(hub, models):
    extras = ("pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "original/a.pth")
    hub.publish(REPO, models.sharded.files | {name: name.encode() for name in extras})
    for _ in range(2):
        assert_identical(loadstone.load(REPO), models.sharded.model)
    assert len(shards(models)) > 1
    assert hub.downloads() == shards(models)
    assert not [request for request in hub.api.log if request.path.endswith(extras)]


@pytest.fixture
def last_is_late(hub, models, monkeypatch):
    """The last shard's download waits until weights of the others have been converted."""
    state = SimpleNamespace(converted=threading.Event(), in_time=False, reply=None)
    hub.publish(REPO, models.sharded.files)

    def execute(*arguments, execute=downloads.execute):
        try:
            execute(*arguments)
        finally:
            state.converted.set()

    def delay(request, reply):
        if request.start is None and shards(models)[-1] in request.path:
            state.in_time = state.converted.wait(60)
            return state.reply
        return None

    monkeypatch.setattr(downloads, "execute", execute)
    hub.cdn.meddle = delay
    return state


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"dtype": "float16"}, {"mmap": False}])
def test_shards_are_converted_while_others_download(hub, models, last_is_late, options):
    model = loadstone.load(REPO, **options)
    assert last_is_late.in_time
    expected = loadstone.load(models.sharded.folder, **options)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert hub.downloads() == shards(models)
    assert len(hub.cdn.log) == 2 * len(shards(models))  # A header, and then the file.


def test_a_local_adapter_is_merged_into_shards_while_others_download(
    hub, models, last_is_late, tmp_path, monkeypatch
):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(reference(models.sharded.folder), config).save_pretrained(tmp_path / "lora")
    early = []

    def execute(transfers, *arguments, execute=downloads.execute):
        early.extend(each for each in transfers if each.sink.name.endswith("proj.weight"))
        if early:
            execute(transfers, *arguments)
        else:
            executor.execute(transfers, *arguments)

    monkeypatch.setattr(downloads, "execute", execute)
    model = loadstone.load(REPO, lora=tmp_path / "lora")
    assert last_is_late.in_time
    assert_identical(model, loadstone.load(models.sharded.folder, lora=tmp_path / "lora"))


def test_a_download_that_fails_after_others_were_converted_is_an_error(hub, last_is_late):
    last_is_late.reply = Reply(500)
    with pytest.raises(CheckpointError, match="HTTP 500"):
        loadstone.load(REPO, quantize="int4")
    assert last_is_late.in_time
    assert "loadstone-early" not in [thread.name for thread in threading.enumerate()]


def with_nan(files, names):
    files = dict(files)
    for name in names:
        tensors = safetensors.torch.load(files[name])
        files[name] = safetensors.torch.save({k: v * torch.nan for k, v in tensors.items()})
    return files


def test_a_bad_weight_in_an_early_shard_is_an_error_and_the_download_is_kept(
    hub, models, last_is_late
):
    hub.publish(REPO, with_nan(models.sharded.files, shards(models)[:-1]))
    with pytest.raises(CheckpointError, match="Cannot quantize .* NaN"):
        loadstone.load(REPO, quantize="int4")
    assert last_is_late.in_time
    assert len(cached_weights(hub)) == len(shards(models))


@pytest.mark.parametrize("fault", ["download", "early shard", "cached shard"])
def test_a_failed_load_frees_its_weights_at_once(hub, models, last_is_late, monkeypatch, fault):
    made = []

    def allocate(*arguments, allocate=huge_pages.allocate):
        made.append(weakref.ref(tensor := allocate(*arguments)))
        return tensor

    monkeypatch.setattr(huge_pages, "allocate", allocate)
    last_is_late.reply = Reply(404) if fault == "download" else None
    hub.publish(REPO, with_nan(models.sharded.files, shards(models) if "shard" in fault else ()))
    if fault == "cached shard":
        last_is_late.converted.set()
        loadstone.load(REPO)
        made.clear()
    gc.disable()
    try:
        with suppress(CheckpointError):
            loadstone.load(REPO, quantize="int4")
            pytest.fail("the load succeeded")
        for thread in threading.enumerate():
            if thread.name.startswith("loadstone"):
                thread.join()
        assert made
        assert not [each for each in made if each() is not None]
    finally:
        gc.enable()


def test_a_failed_download_leaves_the_callers_module_as_it_was(hub, models, last_is_late):
    last_is_late.reply = Reply(500)
    last_is_late.converted.set()
    module = reference(models.other.folder)
    with pytest.raises(CheckpointError, match="HTTP 500"):
        loadstone.load_into(module, REPO)
    assert_identical(module, models.other.model)


def test_loads_at_once_share_one_download(hub, models):
    hub.publish(REPO, models.sharded.files)
    both_planning = threading.Barrier(2)

    def meet(request, reply):
        if request.start == 0 and request.path.endswith(shards(models)[0]):
            both_planning.wait(60)

    hub.api.meddle = meet
    with ThreadPoolExecutor(2) as pool:
        for model in pool.map(loadstone.load, [REPO, REPO]):
            assert_identical(model, models.sharded.model)
    assert hub.downloads() == shards(models)
    asked = [request.path for request in hub.api.log if request.method == "HEAD"]
    assert len(asked) == len(set(asked))


def test_revision_is_a_branch_or_a_commit(hub, models):
    commit = hub.publish(REPO, models.other.files, branch="refs/pr/1")
    for offline in (False, True):
        for revision, expected in ((None, "one"), ("refs/pr/1", "other"), (commit, "other")):
            model = loadstone.load(REPO, revision=revision, local_files_only=offline)
            assert_identical(model, getattr(models, expected).model)
    assert hub.downloads() == [WEIGHTS, WEIGHTS]


def test_a_new_commit_replaces_the_cached_one_only_once_its_weights_arrive(hub, models):
    loadstone.load(REPO)
    hub.publish(REPO, models.other.files)
    loadstone.plan(REPO)
    assert_identical(loadstone.load(REPO, local_files_only=True), models.one.model)
    assert_identical(loadstone.load(REPO), models.other.model)
    assert_identical(loadstone.load(REPO, local_files_only=True), models.other.model)


def test_subfolder(hub, models):
    hub.publish(REPO, models.other.files | files_of(models.sharded.folder, "a/b/"))
    for offline in (False, True):
        model = loadstone.load(REPO, subfolder="a/b", local_files_only=offline)
        assert_identical(model, models.sharded.model)
    assert hub.downloads() == [f"a/b/{name}" for name in shards(models)]
    with pytest.raises(CheckpointError, match="org/tiny has no subfolder c"):
        loadstone.load(REPO, subfolder="c")


def test_cache_dir(hub, models, tmp_path):
    assert_identical(loadstone.load(REPO, cache_dir=tmp_path / "my cache"), models.one.model)
    assert len(list((tmp_path / "my cache").rglob(WEIGHTS))) == 1
    assert not hub.cache.exists()


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Cannot write .*file.* cache_dir="):
        loadstone.load(REPO, cache_dir=tmp_path / "file")


@pytest.mark.parametrize("switch", ["local_files_only", "HF_HUB_OFFLINE"])
def test_offline_uses_the_cache_and_asks_nothing(hub, models, monkeypatch, switch):
    def load_offline():
        hub.api.log.clear()
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", switch == "HF_HUB_OFFLINE")
            try:
                return loadstone.load(REPO, local_files_only=switch == "local_files_only")
            finally:
                assert not hub.api.log

    with pytest.raises(CheckpointError, match=f"not in the cache .* {switch} forbids"):
        load_offline()
    loadstone.plan(REPO)
    with pytest.raises(CheckpointError, match="holds no weights.*Only the cache"):
        load_offline()
    loadstone.load(REPO)
    assert_identical(load_offline(), models.one.model)


def test_transformers_reads_what_we_cached(hub, models):
    hub.publish(REPO, models.sharded.files)
    loadstone.load(REPO)
    theirs = LlamaForCausalLM.from_pretrained(REPO, cache_dir=hub.cache, local_files_only=True)
    assert_identical(theirs, models.sharded.model)


def test_we_read_what_transformers_cached(hub, models):
    theirs = LlamaForCausalLM.from_pretrained(REPO, cache_dir=hub.cache)
    hub.cdn.log.clear()
    assert_identical(loadstone.load(REPO, local_files_only=True), theirs)
    assert_identical(loadstone.load(REPO), theirs)
    assert not hub.cdn.log


def test_without_weights_no_weight_file_is_touched(hub):
    assert isinstance(loadstone.load(REPO, weights=False), LlamaForCausalLM)
    assert not hub.cdn.log


def test_plan_reads_headers_by_range(hub, models):
    plan = loadstone.plan(REPO, quantize="int4")
    assert plan.entries == loadstone.plan(models.one.folder, quantize="int4").entries
    assert [request.start for request in hub.cdn.log] == [0]
    assert hub.cdn.sent(WEIGHTS) < len(models.one.files[WEIGHTS]) / 4
    assert not cached_weights(hub)


def test_a_torch_file_is_planned_by_range_and_then_downloaded(hub, models):
    data = io.BytesIO()
    torch.save(models.one.model.state_dict(), data)
    config = models.one.files["config.json"]
    hub.publish(REPO, {"config.json": config, "pytorch_model.bin": data.getvalue()})
    assert loadstone.plan(REPO).read_bytes == loadstone.plan(models.one.folder).read_bytes
    assert not hub.downloads()
    assert_identical(loadstone.load(REPO), models.one.model)
    assert hub.downloads() == ["pytorch_model.bin"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_downloaded_whole(hub, models, tmp_path):
    writer = dcp.FileSystemWriter(tmp_path / "dcp", thread_count=2)
    dcp.save({"model": models.one.model.state_dict()}, storage_writer=writer, no_dist=True)
    files = files_of(tmp_path / "dcp")
    hub.publish(REPO, files | {"config.json": models.one.files["config.json"]})
    loadstone.plan(REPO)
    assert not list(hub.cache.rglob("*.distcp"))
    assert_identical(loadstone.load(REPO), models.one.model)
    assert {path.name for path in hub.cache.glob("*/snapshots/*/*")} == {"config.json", *files}
    assert_identical(loadstone.load(REPO, local_files_only=True), models.one.model)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_missing_tensor_is_refused_before_the_download(hub, llama, ranges):
    edit_weights(llama, lambda tensors: tensors.pop("model.norm.weight"))
    hub.publish(REPO, files_of(llama))
    hub.ranges = ranges
    with pytest.raises(CheckpointError, match="model.norm.weight"):
        loadstone.load(REPO)
    assert not hub.downloads()


def test_too_little_memory_is_refused_before_the_download(hub, monkeypatch):
    monkeypatch.setattr("loadstone.planning.memory.available_memory", lambda: (1000, ""))
    with pytest.raises(ResourceError, match="memory"):
        loadstone.load(REPO, mmap=False)
    assert not hub.downloads()


def test_too_little_disk_is_refused_before_the_download(hub, models, monkeypatch):
    hub.publish(REPO, models.sharded.files)
    needed = sum(len(models.sharded.files[name]) for name in shards(models))
    usage = SimpleNamespace(total=10**9, free=needed - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ResourceError, match="Downloading org/tiny needs .* cache_dir="):
        loadstone.load(REPO)
    assert not hub.downloads()


def test_a_disk_that_reports_no_size_takes_a_download(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=0, free=0))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not enough free disk space")  # huggingface_hub's
        loadstone.load(REPO)
    assert hub.downloads()


def test_without_ranges_a_plan_hangs_up_after_the_header(hub, models):
    hub.ranges = False
    never = threading.Event()

    def withhold_the_end(request, reply):
        reply.cut, reply.hold = 100_000, never

    hub.cdn.meddle = withhold_the_end
    try:
        assert loadstone.plan(REPO).entries == loadstone.plan(models.one.folder, mmap=True).entries
    finally:
        never.set()
    assert not cached_weights(hub)
    hub.cdn.meddle = lambda request, reply: None
    assert_identical(loadstone.load(REPO), models.one.model)


def test_without_ranges_a_header_at_the_end_needs_the_download(hub, models):
    class HeaderAtTheEnd:
        @loadstone.hookimpl
        def resolve_checkpoint(self):
            def read(folder, name):
                file = folder.file(name)
                assert file.read(file.size - 8, 8) == models.one.files[WEIGHTS][-8:]
                return models.one.model.state_dict()

            return loadstone.FileFormat(
                "trailer",
                suffixes=[".safetensors"],
                standard_names=[WEIGHTS],
                read=read,
                priority=99,
            )

    hub.ranges = False
    with pytest.raises(CheckpointError, match="does not answer range requests"):
        loadstone.plan(REPO, plugins=[HeaderAtTheEnd()])
    assert not cached_weights(hub)
    assert_identical(loadstone.load(REPO, plugins=[HeaderAtTheEnd()]), models.one.model)
    assert hub.downloads() == [WEIGHTS]


@pytest.mark.parametrize("fault", ["dropped", "busy", "other bytes"])
def test_a_failed_range_is_tried_again_but_not_for_ever(hub, models, fault):
    def fail(request, reply):
        if len(hub.cdn.log) >= failures:
            return reply
        if fault == "other bytes":
            reply.headers["Content-Range"] = "bytes 8-65543/999999"
        reply.cut = 10 if fault == "dropped" else None
        return Reply(503) if fault == "busy" else reply

    hub.cdn.meddle, failures = fail, 2
    assert loadstone.plan(REPO).entries == loadstone.plan(models.one.folder, mmap=True).entries
    hub.cdn.log.clear()
    failures = 99
    with pytest.raises(CheckpointError, match="Cannot reach the Hub|HTTP 503"):
        loadstone.plan(REPO)
    assert len(hub.cdn.log) == 3


def test_a_download_that_fails_is_an_error_and_can_be_repeated(hub, models):
    hub.publish(REPO, models.sharded.files)
    last = shards(models)[-1]
    hub.cdn.meddle = lambda r, _: Reply(500) if r.start is None and last in r.path else None
    with pytest.raises(CheckpointError, match="HTTP 500"):
        loadstone.load(REPO)
    hub.cdn.meddle = lambda request, reply: None
    assert_identical(loadstone.load(REPO), models.sharded.model)


@pytest.mark.parametrize("access", ["private", "gated"])
@pytest.mark.parametrize("given_by", ["option", "environment"])
def test_the_token_goes_to_the_hub_and_not_to_the_cdn(hub, models, monkeypatch, access, given_by):
    hub.publish("org/secret", models.other.files, access=access)
    if given_by == "environment":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    model = loadstone.load("org/secret", token=f"{TOKEN}\n" if given_by == "option" else None)
    assert_identical(model, models.other.model)
    assert {request.headers["Authorization"] for request in hub.api.log} == {f"Bearer {TOKEN}"}
    assert {request.start for request in hub.cdn.log} == {0, None}
    assert {request.headers["Authorization"] for request in hub.cdn.log} == {None}


def test_token_false_withholds_a_stored_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy_expired")
    loadstone.load(REPO, token=False)
    assert {request.headers["Authorization"] for request in hub.api.log} == {None}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("org/gated", {}, "^org/gated is gated. Ask for access"),
        ("org/gated", {"token": STRANGER}, "^org/gated is gated. Ask for access"),
        ("org/private", {}, "^org/private is private, or does not exist.*hf auth login"),
        ("org/absent", {"token": TOKEN}, "^The Hub has no model org/absent"),
        (REPO, {"revision": "v9"}, "^org/tiny has no branch, tag or commit 'v9'"),
        (REPO, {"token": "hf_dummy_expired"}, "^The Hub rejected your token"),
        (REPO, {"token": True}, "no token is stored"),
        (REPO, {"token": "hf_dummy\nbroken"}, "^token holds a space"),
        (REPO, {"revision": "../main"}, "is not a branch"),
    ],
)
def test_each_refusal_has_its_own_message(hub, models, source, options, message):
    for access in ("gated", "private"):
        hub.publish(f"org/{access}", models.one.files, access=access)
    with pytest.raises((CheckpointError, OptionError), match=message) as caught:
        loadstone.load(source, **options)
    assert "hf_dummy" not in str(caught.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("dead", "^Cannot reach the Hub at http://127.0.0.1"),
        ("busy", r"cannot serve org/tiny now \(HTTP 503\)"),
        ("portal", "^Cannot reach the Hub"),
    ],
)
def test_an_unreachable_hub_falls_back_on_the_cache(hub, models, monkeypatch, fault, message):
    loadstone.load(REPO)
    with dead_url() as dead:
        if fault == "dead":
            aim(monkeypatch, dead)
        hub.api.meddle = lambda *_: Reply(503) if fault == "busy" else Reply(200, b"<html>")
        with pytest.warns(LoadstoneWarning, match="cached copy of org/tiny is used"):
            assert_identical(loadstone.load(REPO), models.one.model)
        shutil.rmtree(hub.cache)
        with pytest.raises(CheckpointError, match=message):
            loadstone.load(REPO)


@pytest.mark.parametrize("offline", [False, True])
def test_a_mistyped_path_is_called_one(hub, tmp_path, offline):
    (tmp_path / "work/models/llama").mkdir(parents=True)
    message = r"^There is no file or folder models/lama\. Did you mean models/llama\?"
    with pytest.raises(CheckpointError, match=message):
        loadstone.load("models/lama", local_files_only=offline)


def test_a_folder_wins_over_an_id_but_its_parent_does_not(hub, models, tmp_path):
    (tmp_path / "work/org").mkdir()
    assert_identical(loadstone.load(REPO), models.one.model)
    shutil.copytree(models.other.folder, tmp_path / "work" / REPO)
    hub.api.log.clear()
    assert_identical(loadstone.load(REPO), models.other.model)
    assert not hub.api.log


@pytest.fixture
def stall(hub):
    """Downloads stop halfway, and stay open until the test is over."""
    state = SimpleNamespace(begun=threading.Event(), over=threading.Event())

    def halfway(request, reply):
        if request.start is None:
            reply.cut, reply.hold = len(reply.body) // 2, state.over
            state.begun.set()

    hub.cdn.meddle = halfway
    yield state
    state.over.set()


@posix_only
def test_ctrl_c_ends_a_download_and_the_next_load_works(hub, models, stall):
    def interrupt():
        if stall.begun.wait(60):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            loadstone.load(REPO)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not cached_weights(hub)
    hub.cdn.meddle = lambda request, reply: None
    assert_identical(loadstone.load(REPO), models.one.model)


@posix_only
def test_ctrl_c_lets_python_exit_while_shards_are_stuck(hub, models, stall):
    hub.publish(REPO, models.sharded.files)
    script = (
        "import loadstone, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"loadstone.load({REPO!r})"
    )
    # With so long a timeout, a process that waited for its downloads would never end.
    environment = os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "1000"}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert stall.begun.wait(180)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert not cached_weights(hub)


def spoiling(name, times):
    """Changes the last byte but one of the first downloads of a file, as a bad proxy might."""
    left = iter(range(times))

    def meddle(request, reply):
        is_download = request.method == "GET" and request.start is None and reply.status == 200
        if is_download and request.path.endswith(name) and next(left, None) is not None:
            reply.body = reply.body[:-2] + b" " + reply.body[-1:]

    return meddle


@pytest.mark.parametrize("name", [WEIGHTS, "/config.json"])
def test_a_damaged_download_is_fetched_again_or_refused_and_never_cached(hub, models, name):
    hub.api.meddle = hub.cdn.meddle = spoiling(name, 3)
    with pytest.raises(CheckpointError, match=f"{name} was damaged on its way"):
        loadstone.load(REPO)
    cached = {path.read_bytes() for path in hub.cache.glob("models--*/blobs/*")}
    assert cached <= set(models.one.files.values())
    assert_identical(loadstone.load(REPO), models.one.model)


def test_a_download_is_checked_although_a_mirror_lists_no_hashes(hub, models):
    def unlisted(request, reply):
        if "/api/" in request.path:
            reply.body = reply.body.replace(b'"lfs"', b'"a"').replace(b'"blobId"', b'"b"')

    hub.api.meddle, hub.cdn.meddle = unlisted, spoiling(WEIGHTS, 1)
    assert_identical(loadstone.load(REPO), models.one.model)
    assert hub.downloads() == [WEIGHTS, WEIGHTS]


@pytest.mark.parametrize("offline", [False, True])
def test_a_download_that_was_interrupted_before_its_check_is_checked_later(
    hub, models, monkeypatch, offline
):
    def interrupt(path, digest):
        if path.name == WEIGHTS:
            raise KeyboardInterrupt
        return True

    hub.cdn.meddle = spoiling(WEIGHTS, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("loadstone.builtin.hub.download._has_digest", interrupt)
        loadstone.load(REPO)
    assert cached_weights(hub)
    if offline:
        with pytest.raises(CheckpointError, match="was damaged"):
            loadstone.load(REPO, local_files_only=True)
    assert_identical(loadstone.load(REPO), models.one.model)


@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "mmap": False}])
def test_damage_in_the_cache_gets_no_fresh_hash(hub, tmp_path, options):
    loadstone.load(REPO)
    blob = cached_weights(hub)[0].resolve()
    blob.write_bytes(blob.read_bytes()[:-4] + bytes(4))
    with pytest.raises(CheckpointError, match=f"is damaged.*Delete {blob}"):
        loadstone.convert(REPO, tmp_path / "copy", **options)
    model = loadstone.load(REPO, **options)
    with pytest.raises(CheckpointError, match="so it is not saved"):
        loadstone.save(model, tmp_path / "copy")


def test_one_server_error_at_each_request_is_retried(hub, models):
    hub.publish(REPO, models.sharded.files)
    seen = set()

    def fail_once(request, reply):
        key = request.method, request.path, request.start
        is_new = key not in seen
        seen.add(key)
        return Reply(502) if is_new else None

    hub.api.meddle = hub.cdn.meddle = fail_once
    assert_identical(loadstone.load(REPO), models.sharded.model)


def test_the_cache_is_mapped_by_its_id_and_by_its_path(hub):
    planned = loadstone.plan(REPO).mapped_bytes
    assert loadstone.report(loadstone.load(REPO)).mapped_bytes == planned > 0
    assert loadstone.plan(cached_weights(hub)[0].parent).mapped_bytes == planned


def test_force_download_replaces_what_differs_from_the_hub(hub, models):
    loadstone.load(REPO)
    for name in (WEIGHTS, "config.json"):
        (cached,) = Path(constants.HF_HUB_CACHE).glob(f"*/snapshots/*/{name}")
        cached.write_bytes(bytes(cached.stat().st_size))
    for _ in range(2):
        assert_identical(loadstone.load(REPO, force_download=True), models.one.model)
    assert hub.downloads() == [WEIGHTS] * 2
