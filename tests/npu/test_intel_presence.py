"""Finding an Intel NPU, saying what is missing, and contacting nobody."""

import contextlib
import os
import subprocess
import sys
import types

import loadstone_npu
import pytest
from loadstone_npu.intel import probe, runtime

import loadstone
from loadstone import LoadstoneWarning, OptionError
from loadstone.builtin import accelerators
from loadstone.builtin.accelerators import _intel_npus
from tests.devices.machines import selected

pytestmark = pytest.mark.usefixtures("has_openvino")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="lays out a sysfs")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The root of an empty sysfs and /dev, with no simulation."""
    monkeypatch.delenv("LOADSTONE_NPU_SIMULATE")
    monkeypatch.setattr(probe, "_SYSFS", tmp_path / "sys")
    monkeypatch.setattr(probe, "_DEV", tmp_path / "dev")
    return tmp_path


def plug_in(root, vendor="0x8086", product="0x7d1d", driver=None, node=False):
    device = root / "sys/bus/pci/devices/0000:00:0b.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "device").write_text(f"{product}\n")
    if driver:
        (root / "sys/bus/pci/drivers" / driver).mkdir(parents=True)
        (device / "driver").symlink_to(root / "sys/bus/pci/drivers" / driver)
        (root / "sys/class/accel/accel0").mkdir(parents=True)
        (root / "sys/class/accel/accel0/device").symlink_to(device)
    if node:
        (root / "dev/accel").mkdir(parents=True)
        (root / "dev/accel/accel0").touch()


@on_linux
@pytest.mark.parametrize(
    ("device", "message"),
    [
        ({"product": "0x1234"}, "hardware is missing"),
        ({"vendor": "0x1022", "driver": "amdxdna", "node": True}, "hardware is missing"),
        ({}, "no driver.*intel_vpu"),
        ({"driver": "intel_vpu"}, "accel0 is absent.*--device"),
    ],
)
def test_what_is_missing_is_named_without_asking_openvino(
    machine, llama, monkeypatch, device, message
):
    plug_in(machine, **device)
    monkeypatch.setattr(runtime, "runtime", None)
    with pytest.raises(OptionError, match=f"'intel-npu' is not available.*{message}"):
        loadstone.load(llama, device="intel-npu")
    assert loadstone.report(loadstone.load(llama)).device != "intel-npu"


@on_linux
def test_a_device_file_that_the_user_may_not_open(machine, monkeypatch):
    plug_in(machine, driver="intel_vpu", node=True)
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert "Join the group" in probe.find_obstacle()


@on_linux
def test_openvino_has_the_last_word(machine, llama):
    plug_in(machine, product="0xffff", driver="intel_vpu", node=True)
    if runtime.runtime(False).device_name:
        pytest.skip("this machine has an NPU")
    with pytest.raises(OptionError, match="driver is missing or too old"):
        loadstone.load(llama, device="intel-npu")


@on_linux
def test_the_auto_classes_refuse_where_there_is_no_npu(machine, llama):
    with pytest.raises(OptionError, match="torch_npu.*no Intel NPU.*LOADSTONE_NPU_SIMULATE=1"):
        loadstone_npu.AutoModelForCausalLM.from_pretrained(llama)


@on_linux
def test_a_plan_needs_no_npu(machine, llama, monkeypatch):
    monkeypatch.setattr(runtime, "runtime", None)
    with pytest.warns(LoadstoneWarning, match="assumes"):
        plan = loadstone.plan(llama, device="intel-npu", quantize="int4")
    assert {entry.kernel for entry in plan.entries} == {None, "OpenVINO NPU"}


def test_a_mistyped_switch_is_refused(llama, monkeypatch):
    monkeypatch.setenv("LOADSTONE_NPU_SIMULATE", "off")
    with pytest.raises(OptionError, match="must be 1 or 0"):
        loadstone.load(llama, device="intel-npu")


def registry(tree):
    """``winreg`` over nested dicts, in which None is a key that may not be opened."""

    def open_key(key, path):
        for part in path.split("\\"):
            key = key.get(part)
            if key is None:
                raise OSError(part)
        return contextlib.nullcontext(key)

    def enumerate_key(key, index):
        if index >= len(key):
            raise OSError("No more data is available")
        return list(key)[index]

    root = {"SYSTEM": {"CurrentControlSet": tree}}
    return types.SimpleNamespace(
        HKEY_LOCAL_MACHINE=root,
        OpenKey=open_key,
        EnumKey=enumerate_key,
        QueryInfoKey=lambda key: (len(key), 0, 0),
        QueryValueEx=lambda key, name: (key[name], 1),
    )


def accelerator(identifier):
    drivers = {"Properties": None, "0000": {"MatchingDeviceId": identifier}}
    return {"Control": {"Class": {"{f01a9d53-3ff6-48d2-9f97-c8a7004be10c}": drivers}}}


@pytest.mark.parametrize(
    ("tree", "present"),
    [
        ({}, False),
        (accelerator(r"PCI\VEN_1022&DEV_17F0"), False),
        (accelerator(r"PCI\VEN_8086&DEV_FFFF"), True),
        ({"Enum": {"PCI": {"VEN_8086&DEV_643E&SUBSYS_00000000&REV_04": {}}}}, True),
        ({"Enum": {"PCI": {"VEN_8086&DEV_64A0&SUBSYS_00000000&REV_04": {}}}}, False),
    ],
)
def test_on_windows_the_registry_is_asked(monkeypatch, tree, present):
    monkeypatch.setitem(sys.modules, "winreg", registry(tree))
    monkeypatch.setattr(probe, "sys", types.SimpleNamespace(platform="win32"))
    assert (probe.find_obstacle() is None) == present


def test_on_windows_auto_says_that_it_lacks_the_plugin(monkeypatch):
    monkeypatch.setattr(accelerators, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(accelerators, "_intel_npus", _intel_npus)
    for tree in ({}, accelerator(r"PCI\VEN_1022&DEV_17F0")):
        monkeypatch.setitem(sys.modules, "winreg", registry(tree))
        assert selected().name == "cpu"
    monkeypatch.setitem(sys.modules, "winreg", registry(accelerator(r"PCI\VEN_8086&DEV_7D1D")))
    with pytest.warns(LoadstoneWarning, match="passes over intel-npu.*plugins/npu"):
        assert selected().name == "cpu"


FRESH = """
import os, sys

def offline(event, arguments):
    if event.startswith(("socket.", "urllib.", "subprocess.", "os.fork", "os.posix_spawn")):
        os._exit(3)
    if event == "import" and arguments[0].startswith("openvino_telemetry"):
        os._exit(4)

import loadstone, loadstone_npu
request = loadstone.LoadRequest("-")
[kind] = [kind for kind in loadstone_npu.select_device(request) if kind.name == "intel-npu"]
assert not {"torch", "openvino"} & set(sys.modules)

import torch
sys.addaudithook(offline)
assert "simulated" in kind.find()[0]
encoding = loadstone.SymmetricInt(4, 128)
packing = kind.backend(0).packing(encoding, 16, 256)
stored = {key: torch.empty(shape, dtype=dtype) for key, (shape, dtype) in packing.specs().items()}
packing.write(stored, 0, encoding.encode(torch.ones(16, 256)))
assert packing.linear(stored, torch.ones(1, 256)).eq(256).all()
assert not [name for name in sys.modules if "telemetry" in name or "tools.ovc" in name]

import openvino, types
sys.modules["openvino.tools.ovc"] = types.SimpleNamespace(convert_model="the converter")
assert openvino.convert_model == "the converter"
"""


def test_a_fresh_process_imports_no_telemetry_and_opens_no_socket(tmp_path):
    home = {"HOME": str(tmp_path), "LOCALAPPDATA": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", FRESH], env=os.environ | home, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert not list(tmp_path.iterdir())
