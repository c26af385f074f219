"""Which device a load gets, and what it is told when there is none."""

import importlib.machinery
import json
import os
import sys
import types

import psutil
import pytest
import torch
from typer.testing import CliRunner

import loadstone
from loadstone import Backend, DeviceKind, LoadstoneWarning, OptionError, PluginError
from loadstone.builtin.accelerators import _intel_npus
from loadstone.cli import app
from loadstone.distributed.process_group import start_group
from tests.devices.machines import bare, card, manager_of, offering, pretend, selected
from tests.ranks.workers import Ranks


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    bare(monkeypatch)


def fail(error):
    def function(*args):
        raise error

    return function


def kind(name, priority, count=1, backend=None, dtypes=None, **fields):
    """A kind whose backends are on the meta device, which takes any index."""
    find = (lambda: ["Toy"] * count) if count else fail(OptionError(f"No {name} driver."))
    backend = backend or (lambda index: Backend(name, torch.device("meta", index), dtypes=dtypes))
    return DeviceKind(name, find, backend, priority=priority, **fields)


def choice(*kinds, **options):
    backend = selected(offering(*kinds), **options)
    return backend.name, backend.device.index


def test_the_option_then_the_environment_then_priority(monkeypatch):
    kinds = kind("low", 10, 4), kind("absent", 50, 0), kind("high", 40, 4)
    assert choice(*kinds) == ("high", 0)
    assert choice(*kinds, device=2) == ("high", 2)
    monkeypatch.setenv("LOADSTONE_DEVICE", "low:3")
    assert choice(*kinds) == ("low", 3)
    assert choice(*kinds, device=1) == ("low", 1)
    assert choice(*kinds, device="high:1") == ("high", 1)
    assert choice(*kinds, device=torch.device("cpu")) == ("cpu", None)
    monkeypatch.setenv("LOADSTONE_DEVICE", "absent")
    with pytest.raises(
        OptionError, match="LOADSTONE_DEVICE=absent is not available. No absent dri"
    ):
        choice(*kinds)


def test_only_a_kind_in_the_running_is_probed():
    untouchable = DeviceKind("low", pytest.fail, pytest.fail, priority=5)
    assert choice(untouchable, kind("high", 40))[0] == "high"
    assert choice(untouchable, device="cpu")[0] == "cpu"


@pytest.mark.parametrize(
    ("count", "ranks", "index"),
    [
        (1, {"local_rank": 3, "rank": 3, "world_size": 4}, 0),
        (8, {"local_rank": 5, "rank": 13, "world_size": 16}, 5),
    ],
)
@pytest.mark.parametrize("device", ["auto", "toy"])
def test_the_index_follows_the_local_rank_and_what_is_visible(count, ranks, index, device):
    assert choice(kind("toy", 40, count), device=device, **ranks) == ("toy", index)
    assert choice(kind("toy", 40, count), device="toy:0", **ranks) == ("toy", 0)
    assert choice(device="cpu", **ranks) == ("cpu", None)


@pytest.mark.parametrize("local_rank", [0, 1, 7])
def test_the_current_device_comes_before_the_local_rank(local_rank):
    toy = kind("toy", 40, 4, current=lambda: 2)
    assert choice(toy, local_rank=local_rank) == ("toy", 2)
    assert choice(toy, local_rank=local_rank, device=3) == ("toy", 3)


def test_the_default_device_is_kept_unless_it_is_the_first_and_so_is_that_of_the_group():
    def indices():
        os.environ.pop("LOADSTONE_DEVICE", None)
        toy, found = kind("meta", 40, 4), []
        for default in ("meta:2", "meta:0"):  # torch reports 0 for a GPU that was given no index.
            with torch.device(default):
                found.append(choice(toy, local_rank=1)[1])
        found.append(choice(toy, local_rank=1)[1])
        start_group(Backend("meta", torch.device("meta", 0)))
        found.append(choice(toy, local_rank=1)[1])
        torch.distributed.destroy_process_group()
        torch.distributed.init_process_group("gloo")
        found.append(choice(toy, local_rank=1)[1])
        torch.distributed.group.WORLD.bound_device_id = torch.device("meta", 0)
        return [*found, choice(toy, local_rank=1)[1]]

    with Ranks(1) as alone:
        assert alone.run(indices) == [[2, 1, 1, 0, 1, 0]]


@pytest.mark.parametrize("local_rank", [0, 2])
@pytest.mark.parametrize("device", ["auto", "toy"])
def test_more_local_ranks_than_devices_is_refused_on_each(monkeypatch, local_rank, device):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    for count in (1, 2):
        toy = kind("toy", 40, count, visibility="TOY_VISIBLE")
        with pytest.raises(OptionError, match=f"3 ranks, and has {count} visible toy.*'toy:0'"):
            choice(toy, device=device, local_rank=local_rank)
        assert choice(toy, device="toy:0", local_rank=local_rank) == ("toy", 0)
    assert choice(kind("toy", 40, 3), device=device, local_rank=local_rank) == ("toy", local_rank)
    assert choice(local_rank=local_rank) == ("cpu", None)


@pytest.mark.parametrize(
    ("parent", "shared"),
    [
        ({"TOY_VISIBLE": "1"}, True),
        ({"TOY_VISIBLE": "0,1"}, False),
        ({}, False),
        ({"TOY_VISIBLE": "1", "RANK": "1", "WORLD_SIZE": "2"}, False),
    ],
    ids=["inherited", "narrowed", "set by the launcher", "set by a wrapper of this rank"],
)
def test_one_visible_device_is_a_ranks_own_unless_all_inherit_it(monkeypatch, parent, shared):
    for name, value in {"TOY_VISIBLE": "1", "RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(psutil.Process, "environ", lambda _: parent)
    toy = kind("toy", 40, visibility="TOY_VISIBLE")
    if shared:
        with pytest.raises(OptionError, match="1 visible toy device with TOY_VISIBLE='1'"):
            choice(toy, local_rank=1)
    else:
        assert choice(toy, local_rank=1) == ("toy", 0)


def test_a_bare_index_means_the_best_kind_and_never_the_next():
    assert choice(device=0) == ("cpu", None)
    assert choice(kind("cuda", 40, 0), kind("xpu", 30), device=0) == ("xpu", 0)
    with pytest.raises(OptionError, match="device='1'.* 1 visible high device"):
        choice(kind("high", 40), kind("low", 10, 4), device=1)
    with pytest.raises(OptionError, match="device='1'.* 1 visible cpu device"):
        choice(device=1)


def test_an_index_that_is_hidden_names_the_variable(monkeypatch):
    monkeypatch.setenv("TOY_VISIBLE", "4,5")
    with pytest.raises(OptionError, match="'toy:4'.* 2 visible toy devices with TOY_VISIBLE='4,5'"):
        choice(kind("toy", 40, 2, visibility="TOY_VISIBLE"), device="toy:4")


@pytest.mark.parametrize("device", ["", "cuda:", "cuda:-1", "cuda:0,1", -1, 0.5, "cuda:one"])
def test_a_malformed_device(device):
    with pytest.raises(OptionError, match="is not a device"):
        selected(device=device)


def test_an_unknown_name_gets_a_suggestion(monkeypatch):
    monkeypatch.setenv("LOADSTONE_DEVICE", "CUDA")
    with pytest.raises(OptionError, match=r"'CUDA' \(LOADSTONE_DEVICE=CUDA\). Did you mean 'cuda'"):
        selected()
    with pytest.raises(OptionError, match="'gpu'. A GPU is 'cuda'"):
        selected(device="gpu")


@pytest.mark.parametrize(
    ("fields", "options", "reason"),
    [
        ({"backend": fail(OptionError("It cannot train."))}, {}, "It cannot train"),
        ({"backend": fail(RuntimeError("driver crashed"))}, {}, "driver crashed"),
        ({"dtypes": [torch.float32]}, {"dtype": "float64"}, "high has no float64"),
    ],
)
def test_auto_passes_over_what_cannot_serve_and_says_so(fields, options, reason):
    with pytest.warns(LoadstoneWarning, match=f"passes over high and uses low.*{reason}"):
        assert choice(kind("high", 40, **fields), kind("low", 10), **options)[0] == "low"


def test_a_named_device_is_never_swapped():
    with pytest.raises(OptionError, match="'toy' is not available. It cannot train"):
        choice(kind("toy", 40, backend=fail(OptionError("It cannot train."))), device="toy")
    with pytest.raises(PluginError, match="opening a toy device.*crashed"):
        choice(kind("toy", 40, backend=fail(RuntimeError("crashed"))), device="toy")


def test_an_alias_means_whichever_is_there():
    def npus(intel, ascend):
        both = (
            kind("intel-npu", 20, intel, aliases=["npu"]),
            kind("ascend", 20, ascend, aliases=["npu"]),
        )
        return choice(*both, device="npu")[0]

    assert (npus(0, 1), npus(1, 0), npus(1, 1)) == ("ascend", "intel-npu", "intel-npu")
    with pytest.raises(OptionError, match="No intel-npu driver.*No ascend driver"):
        npus(0, 0)


def test_two_plugins_tie_only_if_both_have_a_device():
    assert selected(offering(kind("a", 20, 0)), offering(kind("b", 20))).name == "b"
    with pytest.raises(PluginError, match="'plugin 2' and 'plugin 3' each claim"):
        selected(offering(kind("a", 20)), offering(kind("b", 20)))


@pytest.mark.parametrize("device", ["cuda", "xpu:1", "npu", "intel-npu", "ascend"])
def test_an_absent_plugin_is_named(device):
    plugin = device.partition(":")[0] if device[:3] in ("cud", "xpu") else "npu"
    with pytest.raises(OptionError, match=f"'{device}' is not.*pip install ./plugins/{plugin}`"):
        selected(device=device)


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_auto_says_when_it_passes_over_an_accelerator_for_lack_of_its_plugin(monkeypatch, name):
    pretend(monkeypatch, name, [card()])
    with pytest.warns(LoadstoneWarning, match=f"passes over {name} and uses cpu.*plugins/{name}"):
        assert selected().name == "cpu"
    with pytest.raises(OptionError, match=f"plugins/{name}"):
        selected(device=0)
    assert selected(device="cpu").name == "cpu"
    theirs = Backend("theirs", torch.device(name, 0), priority=1)
    assert selected(offering(theirs)).name == selected(offering(theirs), device=name).name


def test_an_intel_npu_is_noticed_only_if_it_can_be_opened(tmp_path):
    for node, driver in (("accel0", "amdxdna"), ("accel1", "intel_vpu"), ("accel2", "intel_vpu")):
        (tmp_path / "sys" / node / "device").mkdir(parents=True)
        (tmp_path / "sys" / node / "device/driver").symlink_to(tmp_path / driver)
    for node in ("accel0", "accel1"):
        (tmp_path / node).touch()
    assert _intel_npus(tmp_path / "sys", tmp_path) == [str(tmp_path / "accel1")]


def test_mps_needs_no_plugin(monkeypatch):
    with pytest.raises(OptionError, match="built without MPS"):
        selected(device="mps")
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    backend = selected()
    assert (backend.device, backend.whole_tensors) == (torch.device("mps:0"), True)
    with pytest.warns(LoadstoneWarning, match="mps has no float64"):
        assert selected(dtype="float64").name == "cpu"


def test_xla_is_automatic_only_on_an_accelerator(monkeypatch):
    xla, runtime = types.ModuleType("torch_xla"), types.ModuleType("torch_xla.runtime")
    xla.__spec__ = importlib.machinery.ModuleSpec("torch_xla", None)
    xla.devices = lambda: [torch.device("xla", 0), torch.device("xla", 1)]
    monkeypatch.setitem(sys.modules, "torch_xla", xla)
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", runtime)
    runtime.device_type = lambda: "CPU"
    assert (selected().name, selected(device="xla:1").device.index) == ("cpu", 1)
    runtime.device_type = lambda: "TPU"
    assert selected().device == torch.device("xla:0")


def test_any_other_accelerator_of_torchs_is_used(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mtia"))
    with pytest.raises(OptionError, match="torch supports mtia, but finds no such device"):
        selected(device="mtia")
    monkeypatch.setattr(torch.mtia, "is_available", lambda: True)
    monkeypatch.setattr(torch.mtia, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    assert selected(local_rank=1).device == torch.device("mtia:1")
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 1)
    assert selected().device == torch.device("mtia:1")


def test_a_plan_needs_no_device(llama):
    absent = kind("toy", 40, 0, planned=lambda: Backend("toy", torch.device("cuda"), group_size=64))
    options = {"quantize": "int4", "plugins": [offering(absent)]}
    with pytest.warns(LoadstoneWarning, match="assumes a recent toy device. No toy driver"):
        plan = loadstone.plan(llama, device="toy", **options)
    assert (plan.device, plan["model.layers.0.mlp.up_proj.weight"].encoding) == ("cuda", "int4/g64")
    with pytest.raises(OptionError, match="No toy driver"):
        loadstone.load(llama, device="toy", **options)


def test_the_command_lists_devices_or_why_there_are_none(monkeypatch):
    class Broken:
        @loadstone.hookimpl
        def select_device(self):
            raise KeyError("oops")

    pretend(monkeypatch, "cuda", [card()])
    plain = Backend("plain", torch.device("meta"))
    manager = manager_of(offering(kind("toy", 50, 2), kind("xpu", 30, 0), plain), Broken())
    monkeypatch.setattr("loadstone.cli.plugins.PluginManager", lambda: manager)
    text = " ".join(CliRunner().invoke(app, ["plugins"]).output.split())
    assert "toy 0: Toy 1: Toy cuda 0: cuda:0 Unusable. It needs the plugin loadstone-cuda" in text
    assert "xpu None. No xpu driver. intel-npu None. It needs" in text
    assert "KeyError: 'oops'" in text
    listed = json.loads(CliRunner().invoke(app, ["plugins", "--json"]).output)
    assert listed[2]["backends"] == [
        {"name": "toy", "devices": ["Toy", "Toy"], "problem": None},
        {"name": "xpu", "devices": [], "problem": "No xpu driver."},
        {"name": "plain", "devices": ["meta"], "problem": None},
    ]
