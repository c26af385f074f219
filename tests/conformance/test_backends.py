import pytest

from loadstone.testing import BackendSuite


class TestCpu(BackendSuite):
    plugin = device = "cpu"


class TestMps(BackendSuite):
    plugin, device = "accelerators", "mps"


class TestXla(BackendSuite):
    plugin, device = "accelerators", "xla"


class TestCuda(BackendSuite):
    plugin = device = "cuda"


class TestXpu(BackendSuite):
    plugin = device = "xpu"


class TestAscend(BackendSuite):
    plugin, device = "npu", "ascend"


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return tmp_path_factory.mktemp("npu-cache")


class TestSimulatedIntelNpu(BackendSuite):
    plugin, device = "npu", "intel-npu"

    @pytest.fixture(autouse=True)
    def simulated(self, monkeypatch, graphs):
        monkeypatch.setenv("LOADSTONE_NPU_SIMULATE", "1")
        monkeypatch.setenv("LOADSTONE_NPU_CACHE", str(graphs))
