"""Under a strategy, only the main rank asks the Hub for listings and headers."""

import os
import warnings
from collections import Counter

import pytest
import safetensors.torch
import torch
from huggingface_hub import close_session, constants

import loadstone
from loadstone.distributed import shared_answers
from tests.builtin.hub_server import TOKEN, Hub
from tests.builtin.loopback import Reply, dead_url, files_of
from tests.builtin.test_hub import aim
from tests.models import saved
from tests.ranks.workers import Ranks

REPO = "org/tiny"
NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as processes:
        yield processes


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return files_of(saved(tmp_path_factory.mktemp("model") / "tiny", shard_size="150KB"))


@pytest.fixture
def hub(files):
    hub = Hub()
    hub.publish(REPO, files)
    with hub.api, hub.cdn:
        yield hub


def load(urls, caches, tokens=(False, False), sources=(REPO, REPO)):
    """On a rank: one whole weight and the report's notes, or else the error."""
    rank = int(os.environ["RANK"])
    with pytest.MonkeyPatch.context() as patch:
        aim(patch, urls[rank])
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, "127.0.0.1")
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr("loadstone.builtin.hub.repo.PAUSES", ())
        patch.setattr(shared_answers, "_PART_BYTES", 500)  # So that an answer has several parts.
        close_session()
        options = {"cache_dir": caches[rank], "token": tokens[rank], "device": "cpu"}
        try:
            model = loadstone.load(sources[rank], strategy="fsdp", progress=False, **options)
        except loadstone.LoadstoneError as error:
            return error
    return model.get_parameter(NAME).full_tensor().detach(), loadstone.report(model).notes


def assert_loaded(results, files, relayed=False):
    stored = {}
    for name in shards(files):
        stored |= safetensors.torch.load(files[name])
    for result in results:
        assert not isinstance(result, Exception), result
        assert torch.equal(result[0], stored[NAME])
        assert any("read files for rank 1" in note for note in result[1]) == relayed


def shards(files):
    return sorted(name for name in files if name.endswith(".safetensors"))


def listings(hub):
    return sum(request.path.startswith("/api/models/") for request in hub.api.log)


def header_requests(hub):
    return Counter(r.path.rpartition("/")[2] for r in hub.cdn.log if r.start is not None)


def forget(hub):
    hub.api.log.clear()
    hub.cdn.log.clear()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_one_rank_asks_and_each_cache_downloads_once(ranks, hub, files, tmp_path, hosts):
    urls, caches = [hub.api.url] * 2, [tmp_path / host for host in hosts]
    assert_loaded(ranks.run(load, urls, caches), files)
    assert listings(hub) == 1
    assert len(shards(files)) > 1 and header_requests(hub) == Counter(shards(files))
    assert hub.downloads() == sorted(shards(files) * len(set(hosts)))
    assert sum(r.path.endswith("/config.json") for r in hub.api.log) == 2 * len(set(hosts))
    for cache in caches:
        assert loadstone.plan(REPO, cache_dir=cache, local_files_only=True).entries

    forget(hub)
    assert_loaded(ranks.run(load, urls, caches), files)
    assert listings(hub) == len(hub.api.log) == 1 and not hub.cdn.log


def test_headers_come_from_the_main_ranks_cache(ranks, hub, files, tmp_path):
    urls = [hub.api.url] * 2
    ranks.run(load, urls, [tmp_path / "a"] * 2)
    forget(hub)
    assert_loaded(ranks.run(load, urls, [tmp_path / "a", tmp_path / "b"]), files)
    assert listings(hub) == 1 and not header_requests(hub)
    assert hub.downloads() == shards(files)


@pytest.mark.parametrize("failing", ["listing", "header"])
def test_the_main_ranks_failure_reaches_every_rank(ranks, hub, files, tmp_path, failing):
    server, end = (hub.api, "") if failing == "listing" else (hub.cdn, shards(files)[-1])
    server.meddle = lambda request, reply: Reply(429) if request.path.endswith(end) else None
    errors = ranks.run(load, [hub.api.url] * 2, [tmp_path / "a", tmp_path / "b"])
    for error in errors:
        assert isinstance(error, loadstone.CheckpointError) and "HTTP 429" in str(error)
    assert "Rank 0 asked" in str(errors[1])
    assert listings(hub) == 1 and set(header_requests(hub).values()) <= {1}


def test_in_an_outage_every_rank_takes_its_cached_copy(ranks, hub, files, tmp_path):
    urls, caches = [hub.api.url] * 2, [tmp_path / "a", tmp_path / "b"]
    ranks.run(load, urls, caches)
    forget(hub)
    hub.api.meddle = lambda request, reply: Reply(503)

    def load_with_warning():
        with pytest.warns(loadstone.LoadstoneWarning, match="cached copy"):
            return load(urls, caches)

    assert_loaded(ranks.run(load_with_warning), files)
    assert len(hub.api.log) == 1


@pytest.mark.parametrize("lacking", ["network", "token"])
def test_a_rank_that_cannot_download_is_served_by_the_main_rank(
    ranks, hub, files, tmp_path, lacking
):
    hub.publish("org/private", files, access="private")
    sources, caches = ["org/private"] * 2, [tmp_path / "a", tmp_path / "b"]
    ranks.run(load, [hub.api.url] * 2, caches, [TOKEN] * 2, sources)
    # With the small files in its cache, nothing else would show that the rank has no access.
    for path in list(caches[1].rglob("*.safetensors")):
        path.resolve().unlink()
        path.unlink(missing_ok=True)
    (caches[1] / "models--org--private/refs/main").unlink()
    with dead_url() as dead:
        url, token = (dead, TOKEN) if lacking == "network" else (hub.api.url, False)
        urls = [hub.api.url, url]

        def load_quietly():
            with warnings.catch_warnings(action="ignore"):
                return load(urls, caches, [TOKEN, token], sources)

        assert_loaded(ranks.run(load_quietly), files, relayed=True)


def test_a_rank_with_another_source_asks_for_itself(ranks, hub, files, tmp_path):
    hub.publish("org/copy", files)
    results = ranks.run(load, [hub.api.url] * 2, [tmp_path] * 2, sources=[REPO, "org/copy"])
    assert_loaded(results, files)
    assert listings(hub) == 2
