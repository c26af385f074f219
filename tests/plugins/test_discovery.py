"""Installed plugins that are sound, broken, too new or disabled."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import loadstone
from loadstone import LoadstoneError, LoadstoneWarning, PluginError, PluginManager
from loadstone.cli import app
from tests.models import assert_identical, reference

SOUND = "import loadstone\n@loadstone.hookimpl\ndef quantize(): return None"
NOT_TO_IMPORT = "raise KeyboardInterrupt('imported')"
FIRST_PARTY = {path.parent.name for path in Path(__file__).parents[2].glob("plugins/*/*.toml")}


@pytest.fixture
def install(tmp_path, monkeypatch):
    names = []

    def install(name, source, *requirements):
        info = tmp_path / f"loadstone_{name}-1.0.dist-info"
        info.mkdir()
        needs = "".join(f"Requires-Dist: {each}\n" for each in requirements)
        (info / "METADATA").write_text(f"Name: loadstone-{name}\nVersion: 1.0\n{needs}")
        (info / "entry_points.txt").write_text(f"[loadstone]\n{name} = loadstone_{name}\n")
        (tmp_path / f"loadstone_{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        names.append(f"loadstone_{name}")

    yield install
    for name in names:
        sys.modules.pop(name, None)


def info_of(manager, name):
    (info,) = (info for info in manager.plugins if info.name == name)
    return info


def test_importing_discovering_help_and_new_plugin_import_no_torch(tmp_path):
    script = f"""
import sys, loadstone, loadstone.cli
active = {{info.name for info in loadstone.PluginManager(strict=True).plugins}}
assert active >= {FIRST_PARTY}, active
names = [each.callback.__name__ for each in loadstone.cli.app.registered_commands]
commands = [[name.replace("_", "-")] for name in names]
for command in [[], *commands]:
    loadstone.cli.app([*command, "--help"], standalone_mode=False)
loadstone.cli.app(["new-plugin", "acme", "--kind", "source"], standalone_mode=False)
heavy = "torch", "transformers", "numpy", "openvino", "gguf", "pytest", "loadstone.testing"
print([name for name in heavy if name in sys.modules])
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.splitlines()[-1:] == ["[]"], result.stderr


def test_an_installed_plugin_is_found_and_a_tie_names_both_packages(install, llama, monkeypatch):
    source = (
        "import loadstone, torch\n@loadstone.hookimpl\n"
        "def select_device(): return loadstone.Backend('acme', torch.device('cpu'))"
    )
    install("acme", source)
    with pytest.raises(PluginError, match=r"\(from loadstone-acme\) and 'cpu' \(from loadstone\)"):
        loadstone.plan(llama, device="cpu")
    monkeypatch.setenv("LOADSTONE_DISABLE_PLUGINS", "cpu")
    assert PluginManager().select_device(loadstone.LoadRequest("x", device="cpu")).name == "acme"


@pytest.mark.parametrize(
    ("hook", "answer", "options"),
    [
        ("quantize", "Quantizer('x', print)", {"quantize": "x"}),
        ("adapt_state_dict", "Layout('x', detect=bool)", {}),
        ("resolve_checkpoint", "Checkpoint({}, name='x')", {}),
        ("shard_param", "Shard(Region(()))", {}),
        ("wrap_model", "ModelChange('x', print, stage='fsdp', strategy='x')", {"strategy": "x"}),
    ],
)
def test_two_claims_on_one_thing_name_both_packages(install, llama, hook, answer, options):
    names = "Checkpoint, Layout, ModelChange, Quantizer, Region, Shard, hookimpl"
    for name in ("one", "two"):
        install(name, f"from loadstone import {names}\n@hookimpl\ndef {hook}(): return {answer}")
    with pytest.raises(PluginError, match=r"loadstone-one\) and 'two' \(from loadstone-two\)"):
        loadstone.plan(llama, **options)


@pytest.mark.parametrize(
    ("source", "requirement", "reason"),
    [
        ("import an_absent_package", "loadstone", "ModuleNotFoundError.*an_absent_package"),
        ("def (", "loadstone", "SyntaxError"),
        ("raise SystemExit('no driver')", "loadstone", "SystemExit: no driver"),
        (SOUND.replace("quantize", "quantise"), "loadstone", "no hook 'quantise'.*'quantize'"),
        (SOUND.replace("()", "(options)"), "loadstone", "does not fit the hooks(?s:.*)options"),
        (NOT_TO_IMPORT, "loadstone>=7", r"broken 1.0 needs loadstone>=7, and this is \d"),
        (NOT_TO_IMPORT, "Loadstone[s3] (<0.0.1); python_version > '3'", "needs loadstone<0.0.1"),
        (NOT_TO_IMPORT, "loadstone >>> 1", "cannot be read"),
    ],
)
def test_a_broken_plugin_is_skipped_listed_and_fatal_if_strict(
    install, source, requirement, reason
):
    install("broken", source, requirement)
    with pytest.warns(LoadstoneWarning, match=f"'broken' .from loadstone-broken. was .*{reason}"):
        manager = PluginManager()
    assert [info.name for info in manager.plugins if info.status != "active"] == ["broken"]
    assert info_of(manager, "broken").status == "failed"
    with pytest.raises(PluginError, match=f"'broken'.*{reason}"):
        PluginManager(strict=True)


def test_only_a_requirement_on_the_core_that_applies_is_checked(install):
    others = "loadstone-tp>=7", "loadstone>=7; extra == 'new'", "loadstone<0; python_version < '3'"
    install("acme", SOUND, f"loadstone=={loadstone.__version__}", *others)
    assert info_of(PluginManager(), "acme").status == "active"


def test_a_broken_plugin_matters_only_to_a_load_that_asks_for_it(install, llama):
    install("broken", "import an_absent_package")
    with pytest.warns(LoadstoneWarning, match="LOADSTONE_DISABLE_PLUGINS=broken"):
        manager = PluginManager()
        listed = json.loads(CliRunner().invoke(app, ["plugins", "--json"]).stdout)
    (entry,) = (each for each in listed if each["name"] == "broken")
    assert entry["status"] == "failed"
    assert "an_absent_package" in entry["reason"]
    assert_identical(loadstone.load(llama, device="cpu", plugins=manager), reference(llama))
    asks = [{option: "broken"} for option in ("device", "quantize", "layout", "strategy")]
    for source, options in [*((llama, each) for each in asks), ("broken://model", {})]:
        with pytest.raises(LoadstoneError, match="'broken'.*is not active") as caught:
            loadstone.load(source, plugins=manager, **options)
        assert str(caught.value).count("an_absent_package") == 1


@pytest.mark.parametrize("value", ["my_acme", "x, loadstone-my-acme", "Loadstone_My_Acme x"])
def test_a_disabled_plugin_is_not_imported(install, monkeypatch, value):
    install("my_acme", NOT_TO_IMPORT)
    monkeypatch.setenv("LOADSTONE_DISABLE_PLUGINS", value)
    info = info_of(PluginManager(strict=True), "my_acme")
    assert (info.status, info.reason) == ("disabled", "named in LOADSTONE_DISABLE_PLUGINS")


def test_an_exception_in_an_installed_hook_names_the_package_and_keeps_its_cause(install, llama):
    install("acme", SOUND.replace("None", "1 / 0"))
    with pytest.raises(PluginError, match=r"loadstone-acme\) failed in quantize") as caught:
        loadstone.plan(llama, quantize="int4")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
