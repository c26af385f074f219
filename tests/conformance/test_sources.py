import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import close_session, constants

from loadstone.testing import SourceSuite
from tests.builtin.hub_server import Hub
from tests.builtin.loopback import bypass_proxies, files_of
from tests.gguf_plugin.writing import write


class TestLocal(SourceSuite):
    plugin = "local"

    @pytest.fixture
    def source(self, model, tmp_path):
        model.save_pretrained(tmp_path)
        return tmp_path


class TestSafetensors(SourceSuite):
    plugin = "safetensors"

    @pytest.fixture
    def source(self, model, tmp_path):
        model.save_pretrained(tmp_path, max_shard_size="1MB")
        return tmp_path


class TestTorchFile(SourceSuite):
    plugin = "torch"

    @pytest.fixture
    def source(self, model, tmp_path):
        model.config.save_pretrained(tmp_path)
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
        return tmp_path


@pytest.mark.filterwarnings("ignore:torch.distributed is")
class TestDistributedCheckpoint(SourceSuite):
    plugin = "torch"

    @pytest.fixture
    def source(self, model, tmp_path):
        model.config.save_pretrained(tmp_path)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
        return tmp_path


class TestGguf(SourceSuite):
    plugin = "gguf"

    @pytest.fixture
    def source(self, model, tmp_path):
        return write(tmp_path / "tiny.gguf", model)


class TestObjectStore(SourceSuite):
    plugin = "objectstore"

    @pytest.fixture
    def source(self, model, tmp_path):
        model.save_pretrained(tmp_path)
        store = fsspec.filesystem("memory")
        store.pipe(files_of(tmp_path, "/conformance/tiny/"))
        yield "memory://conformance/tiny"
        store.rm("/conformance", recursive=True)


class TestHub(SourceSuite):
    plugin = "hub"

    @pytest.fixture
    def options(self, tmp_path):
        return {"cache_dir": tmp_path / "cache", "token": False}

    @pytest.fixture
    def source(self, model, tmp_path, monkeypatch):
        model.save_pretrained(tmp_path / "model")
        hub = Hub()
        hub.publish("org/tiny", files_of(tmp_path / "model"))
        bypass_proxies(monkeypatch)
        monkeypatch.setattr("loadstone.builtin.hub.repo.PAUSES", (0, 0))
        for name, value in {
            "ENDPOINT": hub.api.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.api.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_ENDPOINT", hub.api.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        with hub.api, hub.cdn:
            close_session()
            yield "org/tiny"
            close_session()
