import subprocess
import sys

import pytest
import torch

import loadstone
from loadstone import Backend, LoadstoneWarning, OptionError, PluginError, PluginManager, hookimpl
from tests.models import assert_identical, outputs, reference, tiny
from tests.rounding import assert_close


def plugin(**hooks):
    return type("Toy", (), {name: staticmethod(hookimpl(f)) for name, f in hooks.items()})()


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, source):
        info = tmp_path / f"loadstone_{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: loadstone-{name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[loadstone]\n{name} = loadstone_{name}\n")
        (tmp_path / f"loadstone_{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_importing_discovering_and_help_import_no_torch():
    script = (
        "import sys, loadstone, loadstone.cli; "
        "assert all(p.status == 'active' for p in loadstone.PluginManager().plugins); "
        "loadstone.cli.app(['run', '--help'], standalone_mode=False); "
        "print('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1] == "False", result.stderr


def test_every_public_name_exists():
    assert all(getattr(loadstone, name) is not None for name in loadstone.__all__)
    assert sorted(loadstone.__all__) == sorted(n for ns in loadstone._HOMES.values() for n in ns)


def test_an_installed_plugin_is_found_and_a_tie_names_both_packages(install, llama, monkeypatch):
    source = (
        "import loadstone, torch\n@loadstone.hookimpl\n"
        "def select_device(): return loadstone.Backend('acme', torch.device('cpu'))"
    )
    install("acme", source)
    with pytest.raises(PluginError, match=r"\(from loadstone-acme\) and 'cpu' \(from loadstone\)"):
        loadstone.plan(llama)
    monkeypatch.setenv("LOADSTONE_DISABLE_PLUGINS", "cpu")
    assert PluginManager().select_device(loadstone.LoadRequest("x")).name == "acme"


def test_a_broken_plugin_is_skipped_and_listed(install, llama):
    install("broken", "import a_package_that_is_absent")
    with pytest.warns(LoadstoneWarning, match="'broken'.*a_package_that_is_absent"):
        manager = PluginManager()
    assert [info.status for info in manager.plugins if info.name == "broken"] == ["failed"]
    assert_identical(loadstone.load(llama, plugins=manager), reference(llama))
    with pytest.raises(OptionError, match="device 'broken'.*a_package_that_is_absent"):
        loadstone.load(llama, device="broken", plugins=manager)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"select_devise": lambda: None}, "no hook 'select_devise'.*'select_device'"),
        ({"select_device": lambda device="cpu": None}, "never receive 'device'"),
        ({"select_device": lambda *, device: None}, "never receive 'device'"),
        ({"quantize": lambda: 1 / 0, "wrap_model": lambda modle: None}, "modle"),
        ({}, "no function marked"),
    ],
)
def test_a_malformed_plugin_is_refused_whole(llama, hooks, message):
    manager = PluginManager()
    with pytest.raises(PluginError, match=message):
        manager.register(plugin(**hooks))
    assert loadstone.plan(llama, quantize="int4", plugins=manager).entries


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda: 1 / 0, "'Toy' failed in wrap_model: ZeroDivisionError"),
        (lambda: False, "'Toy' answered wrap_model with a bool"),
    ],
)
def test_a_failing_hook_names_its_plugin(llama, hook, message):
    with pytest.raises(PluginError, match=message):
        loadstone.plan(llama, plugins=[plugin(wrap_model=hook)])


def test_a_manager_replaces_the_installed_plugins(llama):
    with pytest.raises(OptionError, match="No installed plugin provides device"):
        loadstone.plan(llama, plugins=PluginManager(discover=False))


def test_a_checkpoint_need_not_come_from_files():
    model = tiny()
    config = model.config.to_dict() | {"architectures": ["LlamaForCausalLM"]}
    checkpoint = loadstone.Checkpoint(model.state_dict(), name="toy", config=config)
    toy = plugin(resolve_checkpoint=lambda source: checkpoint if source == "toy://" else None)
    loaded = loadstone.load("toy://", plugins=[toy])
    assert_identical(loaded, model)
    assert loaded.lm_head.weight.data_ptr() != model.lm_head.weight.data_ptr()


def test_a_backend_decides_dtypes_groups_memory_and_uploads(llama):
    uploads, free = [], [1 << 30]
    backend = Backend(
        "toy",
        torch.device("cpu"),
        priority=1,
        dtypes=[torch.float32],
        group_size=64,
        free_memory=lambda: free[0],
        upload=lambda block: uploads.append(block.shape) or block,
    )
    plugins = [plugin(select_device=lambda: backend)]
    model = loadstone.load(llama, quantize="int4", plugins=plugins)
    entry = loadstone.report(model)["model.layers.0.mlp.up_proj.weight"]
    assert (entry.encoding, entry.kernel) == ("int4/g64", "dequantize")
    assert len(uploads) == 14
    on_kernels = loadstone.load(llama, quantize=loadstone.Quantization(group_size=64))
    assert_close(outputs(model), outputs(on_kernels))
    with pytest.raises(OptionError, match="toy has no float16"):
        loadstone.load(llama, device="toy", dtype="float16", plugins=plugins)
    free[0] = 1000
    with pytest.raises(loadstone.ResourceError, match="on cpu"):
        loadstone.load(llama, quantize="int4", plugins=plugins)
