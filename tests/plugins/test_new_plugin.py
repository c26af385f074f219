import errno
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from loadstone import OptionError, PluginManager
from loadstone.cli import app
from tests.conformance.nested import run_pytest
from tests.plugins.installing import forget, install

HOOKS = {
    "layout": {"adapt_state_dict"},
    "source": {"resolve_checkpoint"},
    "backend": {"select_device"},
    "strategy": {"shard_param", "wrap_model"},
    "quantizer": {"quantize"},
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def new_plugin(*arguments):
    return CliRunner().invoke(app, ["new-plugin", *arguments], catch_exceptions=False)


def test_each_kind_installs_is_discovered_and_passes_its_own_tests(tmp_path, monkeypatch):
    for kind in HOOKS:
        chosen = [] if kind == "layout" else ["--kind", kind]
        assert f"cd loadstone-my-{kind}" in new_plugin(f"my_{kind}", *chosen).stdout
    folders = [Path(f"loadstone-my-{kind}") for kind in HOOKS]
    for check in (["check"], ["format", "--diff"]):
        command = [sys.executable, "-m", "ruff", *check, "--no-cache"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert not result.returncode, result.stdout

    install(folders, site := tmp_path / "site", monkeypatch)
    try:
        found = {info.package: set(info.hooks) for info in PluginManager(strict=True).plugins}
        assert {kind: found[f"loadstone-my-{kind}"] for kind in HOOKS} == HOOKS
        assert len(list(site.glob("loadstone_my_*/py.typed"))) == len(HOOKS)
        outcomes = run_pytest(tmp_path / "scratch", *(folder / "tests" for folder in folders))
    finally:
        forget(site)
    assert not outcomes.failed, "\n".join(outcomes.failed.values())
    assert {name.partition("::")[0] for name in outcomes.passed} == {
        f"TestMy{kind.title()}" for kind in HOOKS
    }
    assert sorted(outcomes.skipped.values()) == [
        "Skipped: my_backend has no grouped_linear for int4/g32 here.",
        "Skipped: my_backend has no grouped_linear for int8/row here.",
        "Skipped: my_backend has no kernel for int4/g32 here.",
        "Skipped: my_backend has no torch.float16.",
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my-plugin", "cannot name a package.*Did you mean 'my_plugin'"),
        ("Acme", "Did you mean 'acme'"),
        ("3d", "starting with a letter.$"),
        ("", "cannot name a package"),
        ("../up", "cannot name a package"),
        ("acme\n", "cannot name a package"),
        ("café", "ASCII.*letter.$"),
        ("class", "keyword"),
        ("a" * 300, "limit is 40"),
        ("loadstone-acme", "Leave 'loadstone' out.*Did you mean 'acme'"),
        ("loadstone", "Leave 'loadstone' out"),
        ("meta", "an installed plugin, from loadstone"),
        ("int4", "a quantizer"),
        ("ddp", "a strategy"),
        ("auto", "a device"),
        ("s3", "s3://"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(tmp_path, name, message):
    with pytest.raises(OptionError, match=message):
        new_plugin(name, "--kind", "source")
    assert list(tmp_path.rglob("*")) == [tmp_path / "work"]


def test_a_package_or_a_module_of_that_name_is_a_clash(tmp_path, monkeypatch):
    (tmp_path / "loadstone_one.py").touch()
    (tmp_path / "loadstone_two-1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(OptionError, match="importable module loadstone_one"):
        new_plugin("one")
    with pytest.raises(OptionError, match="installed package loadstone-two"):
        new_plugin("two")


def test_an_existing_folder_is_left_as_it_is():
    new_plugin("acme")
    Path("loadstone-acme/README.md").write_text("mine")
    with pytest.raises(OptionError, match="./loadstone-acme exists already"):
        new_plugin("acme", "--kind", "backend")
    assert Path("loadstone-acme/README.md").read_text() == "mine"


def test_an_unknown_kind_lists_the_kinds():
    result = new_plugin("acme", "--kind", "adapter")
    assert result.exit_code == 2
    assert all(kind in result.stderr for kind in HOOKS)


def test_a_full_disk_leaves_no_half_written_package(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(OptionError, match="Cannot write ./loadstone-acme: No space"):
        new_plugin("acme")
    assert not list(Path().iterdir())
