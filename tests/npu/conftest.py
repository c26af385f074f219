import importlib.util

import pytest
import torch

from tests.devices.machines import bare


@pytest.fixture
def has_openvino():
    # Not importorskip: a plain `import openvino` would send telemetry.
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("openvino is not installed; the plugin takes it on x86 Linux and Windows")


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("npu-cache")


@pytest.fixture(autouse=True)
def simulated(monkeypatch, cache):
    bare(monkeypatch)  # Or "auto" would take a GPU, where there is one.
    monkeypatch.setenv("LOADSTONE_NPU_SIMULATE", "1")
    monkeypatch.setenv("LOADSTONE_NPU_CACHE", str(cache))


@pytest.fixture(autouse=True)
def one_thread():
    """torch's idle threads spin on the cores that the simulation needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def runs(monkeypatch, has_openvino):
    """Each inference that OpenVINO is asked for, as the shape and type of each of its inputs."""
    from loadstone_npu.intel.runtime import openvino

    log, request = [], openvino().InferRequest
    infer = request.infer

    def recording(self, *args, **options):
        log.append([(tuple(t.shape), t.element_type.get_type_name()) for t in self.input_tensors])
        return infer(self, *args, **options)

    monkeypatch.setattr(request, "infer", recording)
    return log
