"""What a release saved still opens whole.

`a69a85f/` holds what that commit wrote, by `generate.py`. Never write it again: a change that makes
these tests fail breaks the files that people have.
"""

import contextlib
import gzip
import importlib.util
import json
import shutil
from pathlib import Path

import loadstone_fsdp
import peft
import pytest
import torch
import transformers
from packaging.version import Version

import loadstone
from tests.compatibility.generate import LORA, adamw, facts, step, trainer

KEPT = Path(__file__).parent / "a69a85f"
EXPECTED = json.loads((KEPT / "expected.json").read_text())
# Low-bit kernels round their inputs in ways that depend on the processor.
TOLERANCES = {False: 1e-4, True: 0.03}


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    """A copy as the working directory, from which the adapters name their base."""
    monkeypatch.chdir(copy := shutil.copytree(KEPT, tmp_path / "kept"))
    monkeypatch.setenv("LOADSTONE_DEVICE", "cpu")
    monkeypatch.setenv("LOADSTONE_NPU_SIMULATE", "1")
    monkeypatch.setenv("LOADSTONE_NPU_CACHE", str(tmp_path / "cache"))
    return copy


def assert_computes(model, name, rounds=False):
    found, expected = facts(model)["logits"], EXPECTED[name]["logits"]
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCES[rounds])


def assert_is(model, name, rounds=False):
    assert facts(model)["weights"] == EXPECTED[name]["weights"]
    assert_computes(model, name, rounds)


@pytest.mark.parametrize("name", ["dense", "int4", "sharded", "half-saved"])
def test_a_folder_loads_converts_and_is_saved_in_place(name):
    rounds, folder = name in ("int4", "sharded"), Path(name)
    assert_is(model := loadstone.load(folder), name, rounds)
    loadstone.convert(folder, "converted")
    assert_is(loadstone.load(Path("converted")), name, rounds)
    loadstone.save(model, folder)
    assert_is(loadstone.load(folder), name, rounds)
    assert not list(folder.glob(".loadstone-*"))


@pytest.mark.filterwarnings("ignore:.*does not record whether")
@pytest.mark.parametrize("name", ["adapter", "adapters", "adapters/second"])
def test_an_adapter_finds_its_base_and_attaches_or_merges(name):
    assert_computes(loadstone.load(Path(name)), name)
    assert_computes(attached := loadstone.load(Path(name), merge_lora=False), name)
    loadstone.save(attached, name)
    assert_computes(loadstone.load(Path("dense"), lora=Path(name)), name)


def test_several_adapters_attach_together():
    both = [loadstone.Lora("./adapters"), loadstone.Lora("./adapters/second", name="second")]
    model = loadstone.load("./dense", lora=both, merge_lora=False)
    for name, folder in (("default", "adapters"), ("second", "adapters/second")):
        model.set_adapter(name)
        assert_is(model, folder)


@pytest.mark.skipif(
    any(
        Version(m.__version__) < Version(EXPECTED["versions"][m.__name__])
        for m in (transformers, peft)
    ),
    reason="transformers and peft do not read the pickles of their later releases",
)
@pytest.mark.parametrize("name", ["dense", "int8", "qlora", "auto", "npu"])
def test_a_pickled_model_computes_reports_and_saves(name):
    if name == "npu" and importlib.util.find_spec("openvino") is None:
        pytest.skip("openvino is not installed")
    with gzip.open(path := f"pickles/{name}.pt.gz") as file:
        model = torch.load(file, weights_only=False)
    assert_is(model, path, rounds=name != "dense")
    report = loadstone.report(model)
    assert "q_proj" in str(report)
    assert report.to_dict()["weight_bytes"] > 0
    if name == "auto":
        model.save_low_bit("again")
    else:
        loadstone.save(model, "again")
    if name == "qlora":
        with pytest.raises(loadstone.LoadstoneError, match="convert"):
            model.merge_and_unload()
        again = loadstone.load("./int4", lora="./again")
    else:
        again = loadstone.load("./again")
    assert_is(again, path, rounds=name != "dense")


def test_a_training_state_resumes_with_its_optimizer_and_is_replaced():
    model = loadstone.load("./dense")
    optimizer = adamw(model)
    assert loadstone_fsdp.load_state(model, optimizer, "state") == {"step": 1}
    assert_is(model, "state")
    step(model, optimizer)
    assert_computes(model, "state, a step later")
    loadstone_fsdp.save_state(model, optimizer, "state", extra={"step": 2})
    assert loadstone_fsdp.load_state(model, optimizer, "state") == {"step": 2}
    assert len(list(Path("state").glob("*.distcp"))) == 1


def test_a_trainer_checkpoint_resumes(ranks, kept):
    def resume():
        with contextlib.chdir(kept):
            lora = peft.LoraConfig(**LORA)
            model = loadstone.load("./dense", device="cpu", strategy="fsdp", lora=lora)
            trainer(model, "trainer", rows=1).train(resume_from_checkpoint=True)
            assert_computes(model, "trainer, at its end")

    ranks(2).run(resume)
