import importlib.util

import pytest

# A plain `import openvino` would send telemetry, so the tests go through the plugin as well.
if not all(map(importlib.util.find_spec, ("loadstone_npu", "openvino"))):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("npu-cache")


@pytest.fixture(autouse=True)
def simulated(monkeypatch, cache):
    monkeypatch.setenv("LOADSTONE_NPU_SIMULATE", "1")
    monkeypatch.setenv("LOADSTONE_NPU_CACHE", str(cache))
    monkeypatch.delenv("LOADSTONE_DEVICE", raising=False)


@pytest.fixture
def runs(monkeypatch):
    """Each inference that OpenVINO is asked for, as the shape and type of each of its inputs."""
    from loadstone_npu.intel.runtime import openvino

    log, request = [], openvino().InferRequest
    infer = request.infer

    def recording(self, *args, **options):
        log.append([(tuple(t.shape), t.element_type.get_type_name()) for t in self.input_tensors])
        return infer(self, *args, **options)

    monkeypatch.setattr(request, "infer", recording)
    return log
