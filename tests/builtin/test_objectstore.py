import base64
import io
import json
import logging
import os
import shutil
import sys
import traceback
import zipfile
from types import SimpleNamespace

import boto3
import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import ThreadedMotoServer

import loadstone
from loadstone import CheckpointError
from tests.builtin.loopback import (
    Reply,
    Server,
    bypass_proxies,
    dead_url,
    file_reply,
    files_of,
    forwarding,
)
from tests.models import assert_identical, outputs, reference, saved

WEIGHTS = "model.safetensors"
TRIES = 3
# Its embeddings take several requests each.
LARGE = {"vocab_size": 40_000}
DENIED = Reply(403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {
        "one": saved(root / "one"),
        "other": saved(root / "other", seed=1),
        "sharded": saved(root / "sharded", shard_size="150KB"),
        "large": saved(root / "large", **LARGE),
    }
    named = {
        name: SimpleNamespace(folder=folder, files=files_of(folder), model=reference(folder))
        for name, folder in folders.items()
    }
    return SimpleNamespace(root=root, **named)


@pytest.fixture(scope="module", autouse=True)
def only_dummy_credentials(tmp_path_factory):
    nowhere = str(tmp_path_factory.mktemp("aws") / "absent")
    with pytest.MonkeyPatch.context() as patch, dead_url() as dead:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name in list(fsspec.config.conf):
            patch.delitem(fsspec.config.conf, name)
        for name, value in {
            "AWS_ENDPOINT_URL": dead,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": nowhere,
            "AWS_SHARED_CREDENTIALS_FILE": nowhere,
            "BOTO_CONFIG": nowhere,
        }.items():
            patch.setenv(name, value)
        bypass_proxies(patch)
        patch.setattr("loadstone.builtin.objectstore.connection.PAUSES", (0,) * (TRIES - 1))
        yield


@pytest.fixture(scope="module")
def moto(models, only_dummy_credentials):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    client = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{port}")
    client.create_bucket(Bucket="bucket")

    def put(files, prefix="", bucket="bucket"):
        for name, data in files.items():
            client.put_object(Bucket=bucket, Key=prefix + name, Body=data)

    put(files_of(models.root))
    yield SimpleNamespace(port=port, put=put, client=client)
    server.stop()


@pytest.fixture
def s3(moto, monkeypatch):
    """The proxy through which Loadstone reaches moto."""
    with Server(forwarding(moto.port)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def web(models):
    def answer(request):
        data = server.files.get(request.path.lstrip("/"))
        return Reply(404) if data is None else file_reply(request, data, server.ranges)

    server = Server(answer)
    server.files = files_of(models.one.folder, "one/") | files_of(models.sharded.folder, "sharded/")
    server.ranges = True
    with server:
        yield server


@pytest.fixture(params=["s3", "web"])
def remote(request):
    """A server, the URL of its root, and a way to store files there."""
    server = request.getfixturevalue(request.param)
    if request.param == "s3":
        put = request.getfixturevalue("moto").put
        return SimpleNamespace(server=server, url="s3://bucket", put=put)

    def put(files, prefix=""):
        server.files |= {prefix + name: data for name, data in files.items()}

    return SimpleNamespace(server=server, url=server.url, put=put)


@pytest.fixture
def memory(models):
    fs = fsspec.filesystem("memory")
    fs.pipe(files_of(models.one.folder, "/test/one/"))
    fs.pipe(files_of(models.sharded.folder, "/test/sharded/"))
    yield fs
    fs.rm("/test", recursive=True)


def is_weight_read(request):
    return request.path.endswith(WEIGHTS) and bool(request.start)


def test_a_dense_load_fetches_each_byte_about_once(s3, models):
    model = loadstone.load("s3://bucket/large")
    assert_identical(model, models.large.model)
    assert model.name_or_path == "s3://bucket/large"
    size = len(models.large.files[WEIGHTS])
    assert size * 0.99 < s3.sent(WEIGHTS) < size * 1.01
    assert all(r.start is not None for r in s3.log if r.sent and r.path.endswith(WEIGHTS))
    assert len(s3.log) < 2 * len(model.state_dict())


def test_int4_equals_a_local_load(s3, models):
    ours = loadstone.load("s3://bucket/large", quantize="int4")
    local = loadstone.load(models.large.folder, quantize="int4")
    torch.testing.assert_close(ours.state_dict(), local.state_dict(), rtol=0, atol=0)
    assert torch.equal(outputs(ours), outputs(local))
    assert s3.sent(WEIGHTS) < len(models.large.files[WEIGHTS]) * 1.01


def test_a_torch_file(remote, models):
    data = io.BytesIO()
    torch.save(models.large.model.state_dict(), data)
    config = models.large.files["config.json"]
    remote.put({"config.json": config, "pytorch_model.bin": data.getvalue()}, "torch/")
    assert_identical(loadstone.load(f"{remote.url}/torch"), models.large.model)
    assert remote.server.sent(".bin") < data.tell() * 1.1


def test_plan_fetches_only_the_header(s3, models):
    plan = loadstone.plan("s3://bucket/large")
    assert plan.entries == loadstone.plan(models.large.folder, mmap=False).entries
    assert s3.sent(WEIGHTS) <= 1 << 16


@pytest.mark.parametrize(
    ("path", "subfolder"),
    [
        ("/sharded/", None),
        ("", "sharded"),
        (f"/one/{WEIGHTS}", None),
        (f"/sharded/{WEIGHTS}.index.json", None),
    ],
)
def test_folder_subfolder_file_and_index(remote, models, path, subfolder):
    assert_identical(loadstone.load(remote.url + path, subfolder=subfolder), models.one.model)


@pytest.mark.parametrize("root", ["s3://bucket", "memory://test"])
def test_glob(s3, memory, models, root):
    assert_identical(loadstone.load(f"{root}/shard*/model-0000?-*.safetensors"), models.one.model)
    with pytest.raises(CheckpointError, match=rf"No file matches {root}/one/\*\.pth"):
        loadstone.load(f"{root}/one/*.pth")


def test_a_name_with_spaces_brackets_and_accents(remote, models):
    remote.put(models.one.files | {"": b""}, "run [2] é+/")
    assert_identical(loadstone.load(f"{remote.url}/run [2] é+"), models.one.model)


def test_a_model_at_the_top(s3, moto, web, models):
    moto.client.create_bucket(Bucket="top")
    moto.put(models.one.files, bucket="top")
    web.files = models.one.files
    for url in ("s3://top", f"s3://top/{WEIGHTS}", web.url, f"{web.url}/{WEIGHTS}"):
        assert_identical(loadstone.load(url), models.one.model)


def test_a_second_load_sees_new_files(s3, moto, models):
    for version in (models.one, models.other):
        moto.put(version.files, "latest/")
        assert_identical(loadstone.load("s3://bucket/latest"), version.model)


def test_the_endpoint_may_come_from_fsspecs_config(moto, models, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://127.0.0.1:{moto.port}"})
    assert_identical(loadstone.load("s3://bucket/one"), models.one.model)


@pytest.mark.parametrize("path", ["sharded", f"one/{WEIGHTS}"])
def test_credentials_that_may_read_but_not_list(s3, models, path):
    s3.meddle = lambda r, reply: DENIED if "list-type" in r.target or reply.status == 404 else None
    assert_identical(loadstone.load(f"s3://bucket/{path}"), models.one.model)


def spoil(fault, reply):
    if fault == "busy":
        return Reply(503, b"<Error><Code>SlowDown</Code><Message>Slow down</Message></Error>")
    if fault == "dropped":
        reply.cut = len(reply.body) // 2
    if fault == "short":
        reply.body = reply.body[:-1]
        reply.headers["Content-Length"] = len(reply.body)
    return reply


@pytest.mark.parametrize("fault", ["dropped", "short", "busy"])
def test_a_failed_read_is_tried_again(remote, models, fault):
    failed = set()

    def once_each(request, reply):
        if is_weight_read(request) and request.start not in failed:
            failed.add(request.start)
            return spoil(fault, reply)
        return reply

    remote.server.meddle = once_each
    assert_identical(loadstone.load(f"{remote.url}/one"), models.one.model)
    assert len(failed) > 5


@pytest.mark.parametrize("fault", ["dropped", "short", "busy"])
def test_retries_are_bounded(remote, fault):
    remote.server.meddle = lambda r, reply: spoil(fault, reply) if is_weight_read(r) else None
    with pytest.raises(CheckpointError, match=f"Cannot reach .*/one/{WEIGHTS}, after 3 tries"):
        loadstone.load(f"{remote.url}/one")
    starts = [request.start for request in remote.server.log if is_weight_read(request)]
    assert max(map(starts.count, starts)) == TRIES


@pytest.mark.parametrize("change", ["same size", "shorter"])
def test_an_object_that_changes_during_the_load_is_refused(remote, models, change):
    remote.put(models.one.files, "live/")
    new = models.other.files[WEIGHTS][: None if change == "same size" else 100]

    def overwrite_after_the_header(request, reply):
        if request.path.endswith(WEIGHTS) and request.start == 0 and len(reply.body) > 1:
            remote.put({WEIGHTS: new}, "live/")

    remote.server.meddle = overwrite_after_the_header
    with pytest.raises(CheckpointError, match=f"/live/{WEIGHTS} changed while it was being read"):
        loadstone.load(f"{remote.url}/live")


def test_an_object_deleted_during_the_load_is_named(remote):
    gone = Reply(404, b"<Error><Code>NoSuchKey</Code><Message>Gone</Message></Error>")
    remote.server.meddle = lambda request, _: gone if is_weight_read(request) else None
    with pytest.raises(CheckpointError, match=f"/one/{WEIGHTS} was deleted"):
        loadstone.load(f"{remote.url}/one")


@pytest.mark.parametrize("path", ["absent", "one/absent.safetensors"])
def test_a_missing_key(remote, path):
    with pytest.raises(CheckpointError, match=f"^There is no file or folder {remote.url}/{path}"):
        loadstone.load(f"{remote.url}/{path}")


@pytest.mark.parametrize("url", ["s3://absent", "s3://absent/one", "s3://absent/*.safetensors"])
def test_a_missing_bucket(s3, url):
    with pytest.raises(CheckpointError, match="there is no bucket 'absent'"):
        loadstone.load(url)


def test_an_absent_shard_and_an_empty_file_are_named(remote, models):
    *_, last = sorted(name for name in models.sharded.files if name.endswith(".safetensors"))
    remote.put({k: v for k, v in models.sharded.files.items() if k != last}, "partial/")
    with pytest.raises(CheckpointError, match=f"lacks {last}"):
        loadstone.load(f"{remote.url}/partial")
    remote.put(models.one.files | {WEIGHTS: b""}, "empty/")
    with pytest.raises(CheckpointError, match=f"^{remote.url}/empty/{WEIGHTS} is empty"):
        loadstone.load(f"{remote.url}/empty")


def test_denied_access_is_not_retried(remote):
    remote.server.meddle = lambda request, reply: DENIED
    with pytest.raises(CheckpointError, match=f"^Access to {remote.url}/one/{WEIGHTS} is denied"):
        loadstone.load(f"{remote.url}/one/{WEIGHTS}")
    assert len(remote.server.log) == 1
    with pytest.raises(CheckpointError, match=f"^Access to {remote.url}/one is denied"):
        loadstone.load(f"{remote.url}/one")


def test_no_credentials(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(CheckpointError, match="denied .*locate credentials.*anon"):
        loadstone.load("s3://bucket/one")


def test_an_unreachable_endpoint(monkeypatch):
    with dead_url() as dead:
        monkeypatch.setenv("AWS_ENDPOINT_URL", dead)
        for url in ("s3://bucket/one", f"{dead}/one"):
            with pytest.raises(CheckpointError, match=f"^Cannot reach {url}.*Check the connection"):
                loadstone.load(url)


def test_a_missing_package_and_an_unknown_protocol(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(CheckpointError, match="needs the package s3fs: run `pip install s3fs`"):
        loadstone.load("s3://bucket/one")
    with pytest.raises(CheckpointError, match="knows the protocol 'nonesuch'"):
        loadstone.load("nonesuch://bucket/one")


def test_a_web_server_without_ranges(web):
    web.ranges = False
    with pytest.raises(CheckpointError, match=f"{WEIGHTS} .*does not answer range requests"):
        loadstone.load(f"{web.url}/one")


def test_a_web_server_cannot_expand_a_glob(web):
    with pytest.raises(CheckpointError, match="is a glob, and a web server cannot be listed"):
        loadstone.load(f"{web.url}/one/*.safetensors")


def test_a_web_server_that_answers_everything_with_a_page(web, models):
    page = Reply(200, b"<html>", {"Content-Type": "text/html"})
    web.meddle = lambda request, reply: page if reply.status == 404 else None
    assert_identical(loadstone.load(f"{web.url}/sharded"), models.one.model)
    with pytest.raises(CheckpointError, match="holds no weights.*cannot be listed"):
        loadstone.load(f"{web.url}/absent")


def test_credentials_in_a_url_are_sent_and_never_shown(web, models):
    url = web.url.replace("//", "//alice:hunter2hunter2@") + "/one?sig=c2VjcmV0%2Fsig"
    model = loadstone.load(url)
    assert_identical(model, models.one.model)
    basic = "Basic " + base64.b64encode(b"alice:hunter2hunter2").decode()
    assert {request.headers["Authorization"] for request in web.log} == {basic}
    assert {request.target.partition("?")[2] for request in web.log} == {"sig=c2VjcmV0%2Fsig"}

    shown = [repr(loadstone.report(model).to_dict()), repr(model.config), model.name_or_path]
    for status in (400, 403, 404, 500):
        web.meddle = lambda request, reply, status=status: Reply(status)
        with pytest.raises(CheckpointError, match=f"{web.url}/one") as caught:
            loadstone.load(url)
        shown += traceback.format_exception(caught.value)
    assert not [text for text in shown for word in ("alice", "hunter2", "c2Vj") if word in text]


def test_keys_in_an_s3_url_are_refused_unsent(s3):
    with pytest.raises(CheckpointError, match="^The URL of s3://bucket/one holds credentials"):
        loadstone.load("s3://dummy:se/cr+et@bucket/one")
    assert not s3.log


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:p@ss/word@host/m", "sftp://host/m"),
        ("s3://key:12/a?b=c@bucket/m", "s3://bucket/m"),
        ("https://host?sig=a:b@c", "https://host"),
        ("https://token@host/m?secret#part", "https://host/m"),
        ("az://box/m?sv=1&sig=a/b", "az://box/m"),
        ("zip://m::ftp://me:pw@host/a.zip", "zip://m::ftp://host/a.zip"),
        ("http://host:80/m@v1", "http://host:80/m@v1"),
        ("s3://bucket/step=1/model-?.bin", "s3://bucket/step=1/model-?.bin"),
    ],
)
def test_names_leave_out_credentials(url, shown):
    assert loadstone.without_secrets(url) == shown


def test_memory_url(memory, models):
    for url in ("memory://test/sharded", f"memory://test/one/{WEIGHTS}"):
        assert_identical(loadstone.load(url), models.one.model)


@pytest.mark.parametrize(
    ("fault", "message"), [("short", "got .* of .* bytes"), ("rewritten", "changed while")]
)
def test_any_file_system_is_checked(memory, models, monkeypatch, fault, message):
    cat_file = MemoryFileSystem.cat_file

    def faulty(self, path, start=None, end=None):
        if start and fault == "rewritten":
            memory.pipe_file(path, models.other.files[WEIGHTS])
        return cat_file(self, path, start, end - 1 if start and fault == "short" else end)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", faulty)
    with pytest.raises(CheckpointError, match=f"memory://test/one/{WEIGHTS}.*{message}"):
        loadstone.load("memory://test/one")


def test_a_file_url_is_mapped_like_a_path(models, tmp_path):
    folder = shutil.copytree(models.sharded.folder, tmp_path / "my model")
    model = loadstone.load(folder.as_uri(), mmap=True)
    assert_identical(model, models.one.model)
    assert loadstone.report(model).mapped_bytes > 0


def test_a_chained_url(models, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, data in files_of(models.sharded.folder, "model/").items():
            archive.writestr(name, data)
    url = f"zip://model::file://{(tmp_path / 'a.zip').as_posix()}"
    assert_identical(loadstone.load(url), models.one.model)


def test_a_plugin_can_take_a_url_over(models):
    class Own:
        @loadstone.hookimpl
        def resolve_checkpoint(self):
            config = json.loads(models.one.files["config.json"])
            return loadstone.Checkpoint(models.one.model.state_dict(), name="own", config=config)

    assert_identical(loadstone.load("nonesuch://x", plugins=[Own()]), models.one.model)
