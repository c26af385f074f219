import json

import pytest
import torch
from safetensors.torch import save_file

import loadstone
from loadstone import CheckpointError, LoadstoneWarning
from tests.models import assert_identical, edit_json, reference

CONFIG = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class AcmeConfig(transformers.PreTrainedConfig):
    model_type = "acme"
"""
MODEL = """
import importlib.util, torch, transformers
from .configuration_acme import AcmeConfig
from .parts.scale import FACTOR
{imports}

class AcmeModel(transformers.PreTrainedModel):
    config_class = AcmeConfig

    def __init__(self, config):
        super().__init__(config)
        self.dense = torch.nn.Linear(config.width, 1, bias=False)
        self.post_init()

    def forward(self, x):
        return self.dense(x) * FACTOR
"""


@pytest.fixture
def acme(tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone.model.remote_code.HF_MODULES_CACHE", tmp_path / "modules")

    def write(imports=""):
        folder = tmp_path / "acme"
        (folder / "parts").mkdir(parents=True)
        (folder / "parts" / "scale.py").write_text("FACTOR = 10")
        (folder / "configuration_acme.py").write_text(CONFIG.format(marker=str(folder / "ran")))
        (folder / "modeling_acme.py").write_text(MODEL.format(imports=imports))
        classes = {
            "AutoConfig": "configuration_acme.AcmeConfig",
            "AutoModel": "modeling_acme.AcmeModel",
        }
        config = {"model_type": "acme", "width": 2, "auto_map": classes}
        (folder / "config.json").write_text(json.dumps(config))
        save_file({"dense.weight": torch.tensor([[1.0, 2.0]])}, folder / "model.safetensors")
        return folder

    return write


def test_nothing_runs_unless_trusted(acme):
    folder = acme()
    for function in (loadstone.load, loadstone.plan):
        with pytest.raises(CheckpointError, match="trust_remote_code=True"):
            function(folder)
    assert not (folder / "ran").exists()
    model = loadstone.load(folder, trust_remote_code=True, model_class="AutoModel")
    assert (folder / "ran").exists()
    assert isinstance(model.config, model.config_class)


@pytest.mark.parametrize(
    "imports",
    [
        "try:\n    import flash_attn\nexcept ImportError:\n    pass",
        "if importlib.util.find_spec('flash_attn'):\n    from flash_attn import flash_attn_func",
        "FAST = False\nif FAST:\n    import flash_attn.bert_padding",
        "def fast():\n    import flash_attn",
    ],
)
def test_an_optional_import_is_not_demanded(acme, imports):
    model = loadstone.load(acme(imports), trust_remote_code=True)
    assert model(torch.tensor([1.0, 1.0])).item() == 30


@pytest.mark.parametrize(
    ("imports", "cause"), [("import flash_attn", "needs.*'flash_attn'"), ("def", "SyntaxError")]
)
def test_code_that_cannot_be_imported_says_why(acme, imports, cause):
    with pytest.raises(CheckpointError, match=cause):
        loadstone.load(acme(imports), trust_remote_code=True)


def test_a_reference_cannot_lead_outside_the_folder(acme):
    folder = acme()
    edit_json(folder / "config.json", auto_map={"AutoConfig": "../evil.Config"})
    with pytest.raises(CheckpointError, match="names no class"):
        loadstone.load(folder, trust_remote_code=True)


def test_untrusted_code_and_kernels_give_way_to_the_stock_class(llama):
    expected = reference(llama)
    edit_json(
        llama / "config.json",
        auto_map={"AutoModelForCausalLM": "modeling.LlamaForCausalLM"},
        attn_implementation="someone/kernel",
    )
    (llama / "modeling.py").write_text("raise SystemExit('this ran')")
    with pytest.warns(LoadstoneWarning, match="Ignoring attn_implementation"):
        assert_identical(loadstone.load(llama), expected)
