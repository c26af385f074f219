"""A plugin's encoding is saved by its class's name, and no folder can make other code run."""

import enum
import json
import sys
from dataclasses import dataclass
from importlib import metadata

import pytest
import torch

import loadstone
from loadstone import CheckpointError, Encoding, LoadstoneError, Packing, Quantizer, hookimpl
from loadstone.lowbit.serialization import encoding_to_json
from tests.folders import assert_same_state, encodings, reloaded, tiny_moe
from tests.lowbit.encodings import ENCODINGS
from tests.models import edit_json, edit_weights

pytestmark = pytest.mark.filterwarnings("ignore:transformers cannot open")
UP = "model.layers.1.mlp.up_proj.weight"


class Layout(enum.Enum):
    ROWS = "rows"
    COLUMNS = "columns"
    PADDED = "padded"


@dataclass(frozen=True)
class Grid:
    step: float
    dtype: torch.dtype = torch.int8


@dataclass(frozen=True)
class Fixed(Encoding):
    """``value = code * step``."""

    grid: Grid
    layout: Layout = Layout.ROWS
    extra: object = (b"\xff", None)
    name = "fixed/all"
    column_unit = 1

    def encode(self, rows):
        return {"codes": (rows / self.grid.step).round().clamp(-127, 127).to(self.grid.dtype)}

    def decode(self, fields):
        return fields["codes"].float() * self.grid.step

    def cut(self, fields, start, stop):
        return {"codes": fields["codes"][:, start:stop]}

    def canonical(self, rows, columns):
        return Codes(self, rows, columns)


@dataclass(frozen=True)
class Codes(Packing):
    def specs(self):
        shape = {
            Layout.ROWS: (self.rows, self.columns),
            Layout.COLUMNS: (self.columns, self.rows),
            Layout.PADDED: (self.round_up(self.rows, 50), self.columns),
        }
        return {"all_packed": (shape[self.encoding.layout], torch.int8)}

    def _matrix(self, stored):
        codes = stored["all_packed"]
        return codes.T if self.encoding.layout is Layout.COLUMNS else codes

    def write(self, stored, start, fields):
        self._matrix(stored)[start : start + len(fields["codes"])] = fields["codes"]
        self._matrix(stored)[self.rows :] = 0

    def read(self, stored, start, stop):
        return {"codes": self._matrix(stored)[start:stop]}


class Gives:
    def __init__(self, encoding):
        self.encoding = encoding

    @hookimpl
    def quantize(self):
        return Quantizer("own", lambda param, options, backend: self.encoding)


def options_for(encoding):
    return {"quantize": "own", "plugins": [Gives(encoding)]}


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("has_stacks", [False, True])
def test_a_plugins_encoding_comes_back(llama, tmp_path, layout, has_stacks):
    source, options = llama, options_for(Fixed(Grid(0.01), layout))
    if has_stacks:
        tiny_moe("GptOss").save_pretrained(source := tmp_path / "moe")
    model = loadstone.load(source, device="cpu", **options)
    assert set(encodings(model).values()) == {"fixed/all"}
    assert_same_state(reloaded(model, tmp_path / "saved"), model)
    loadstone.convert(source, tmp_path / "out", **options)
    assert_same_state(loadstone.load(tmp_path / "out", device="cpu"), model)


def test_a_subclass_that_only_rounds_in_its_own_way_needs_no_plugin(llama, tmp_path):
    class Halved(loadstone.SymmetricInt):
        def encode(self, rows):
            return super().encode(rows / 2)

    model = loadstone.load(llama, device="cpu", **options_for(Halved(4, 32)))
    assert_same_state(reloaded(model, tmp_path / "out"), model)
    assert json.loads((tmp_path / "out" / "loadstone.json").read_text())["format_version"] == 1


@pytest.mark.parametrize("extra", [print, [1], float("nan"), loadstone.Region(())], ids=repr)
def test_an_encoding_that_json_cannot_hold_is_refused_before_any_download(
    llama, tmp_path, monkeypatch, extra
):
    monkeypatch.setattr("loadstone.pipeline.run.Downloads", lambda *_: pytest.fail("too late"))
    with pytest.raises(LoadstoneError, match="fixed/all cannot be saved"):
        loadstone.convert(llama, tmp_path / "out", **options_for(Fixed(Grid(0.01), extra=extra)))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ENCODINGS)
def test_json_gives_each_encoding_back(name):
    encoding = ENCODINGS[name](256)
    assert loadstone.encoding_from_json(encoding_to_json(encoding)) == encoding


MODULE = """
import dataclasses, loadstone

@dataclasses.dataclass(frozen=True)
class Own(loadstone.SymmetricInt):
    pass
"""


@pytest.fixture
def package(tmp_path, monkeypatch, request):
    """An imported package, whose modules with an encoding have not been imported."""
    name = f"acme_{abs(hash(request.node.name))}"
    (tmp_path / name).mkdir()
    for module in ("__init__", "__main__", "late"):
        (tmp_path / name / f"{module}.py").write_text("" if module == "__init__" else MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    __import__(name)
    yield name
    for module in [each for each in sys.modules if each.startswith(name)]:
        del sys.modules[module]


def install(monkeypatch, package):
    entry = metadata.EntryPoint("acme", package, "loadstone")
    monkeypatch.setattr(metadata, "entry_points", lambda group: [entry])


def test_a_module_of_an_installed_plugin_is_imported(package, monkeypatch):
    install(monkeypatch, package)
    found = loadstone.encoding_from_json({"class": f"{package}.late:Own", "fields": {"bits": 4}})
    assert found == sys.modules[f"{package}.late"].Own(4)


@pytest.mark.parametrize("case", ["not a plugin", "disabled", "__main__"])
def test_no_other_module_is_imported(package, monkeypatch, case):
    module = f"{package}.{'__main__' if case == '__main__' else 'late'}"
    if case != "not a plugin":
        install(monkeypatch, package)
    if case == "disabled":
        del sys.modules[package]
    with pytest.raises(CheckpointError, match=f"the plugin that provides the package '{package}'"):
        loadstone.encoding_from_json({"class": f"{module}:Own", "fields": {"bits": 4}})
    assert module not in sys.modules


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"class": "pathlib:Path"}, "pathlib:Path is unknown"),
        ({"class": "loadstone.base.request:Lora"}, "Lora is unknown"),
        ({"class": "__main__:Mine"}, "Define that class"),
        ({"scales": {"class": "loadstone.lowbit.grouped:FieldSpec", "fields": {}}}, "unknown"),
        ({"scales": {"dtype": "load"}}, "damaged"),
        ({"scales": 3}, "cannot have the encoding"),
        ({"offset": 3}, "not a whole weight"),
        ({"bits": 9}, "damaged: bits must be"),
        ({"colour": "red"}, "damaged.*colour"),
        ({"group_size": 16}, r"proj.weight_scale is torch.float32 \[.*nf4/g16"),
    ],
    ids=str,
)
def test_a_description_that_is_wrong_is_refused(llama, tmp_path, change, message):
    loadstone.convert(llama, out := tmp_path / "out", quantize="nf4")
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    description = config["loadstone"]["encodings"]["group_0"]
    (description if "class" in change else description["fields"]).update(change)
    edit_json(out / "config.json", quantization_config=config)
    with pytest.raises(CheckpointError, match=message):
        loadstone.plan(out)


@pytest.mark.parametrize("part", ["_packed", "_scale", "_shape"])
def test_an_absent_part_is_named(llama, tmp_path, part):
    loadstone.convert(llama, tmp_path / "out", quantize="nf4")
    edit_weights(tmp_path / "out", lambda tensors: tensors.pop(UP + part))
    with pytest.raises(CheckpointError, match=f"lacks {UP}{part}"):
        loadstone.plan(tmp_path / "out")
