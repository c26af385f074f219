import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

import loadstone
from loadstone.cli import app
from tests.calibration.models import divergence, ids, structured


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return structured(tmp_path_factory.mktemp("llama"))


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_figures_are_those_of_transformers_models(llama):
    batch = {"input_ids": ids(1)}
    found = loadstone.compare(llama, quantize="int3", text=[batch])
    dense = transformers.AutoModelForCausalLM.from_pretrained(llama)
    model = loadstone.load(llama, quantize="int3")
    with torch.no_grad():
        own, reference = (each(**batch, labels=batch["input_ids"]) for each in (model, dense))
    assert found.kl == pytest.approx(divergence(model, dense), rel=1e-3)
    assert found.top1 == pytest.approx(
        (own.logits.argmax(-1) == reference.logits.argmax(-1)).float().mean().item()
    )
    assert found.perplexity == pytest.approx(own.loss.exp().item(), rel=1e-4)
    assert found.reference_perplexity == pytest.approx(reference.loss.exp().item(), rel=1e-4)
    assert found.bytes == loadstone.report(model).weight_bytes < found.reference_bytes
    assert found.tokens == 8 * 48


def test_it_finds_the_layer_that_loses_and_ignores_padding(llama):
    options = loadstone.Quantization("int3", skip="layers.1")
    mask = torch.arange(48).expand(8, -1) < 40
    padded = loadstone.compare(
        llama, quantize=options, text={"input_ids": ids(1), "attention_mask": mask}
    )
    cut = loadstone.compare(llama, quantize=options, text={"input_ids": ids(1)[:, :40]})
    assert (padded.kl, padded.perplexity) == pytest.approx((cut.kl, cut.perplexity), rel=1e-3)
    assert list(cut.layers) == ["model.layers.0", "model.layers.1"]
    assert cut.layers["model.layers.1"] < 1e-5 < 0.01 < cut.layers["model.layers.0"]


def test_the_commands_calibrate_and_compare(llama, tmp_path):
    (text := tmp_path / "text.txt").write_text("A stone that points north. " * 30)
    flags = ["--quantize", "int4", "--calibrate", "self", "--calibration-tokens", 256]
    flags += ["--scheme", "down_proj=int8", "--effort", "quick"]
    command("convert", llama, tmp_path / "out", *flags)
    saved = json.loads(command("compare", llama, tmp_path / "out", "--text", text, "--json"))
    direct = json.loads(command("compare", llama, *flags, "--text", text, "--json"))
    assert saved == direct and saved["kl"] > 0 and 0 < saved["top1"] <= 1
    shown = command("compare", llama, llama, "--tokens", 64)
    assert "0.0000, over 64 predictions" in shown and "100.0%" in shown


def test_what_cannot_be_compared_is_named(llama, tmp_path):
    with pytest.raises(loadstone.OptionError, match="needs a second model"):
        loadstone.compare(llama)
    with pytest.raises(loadstone.OptionError, match="same vocabulary"):
        loadstone.compare(llama, structured(tmp_path, vocab_size=300), tokens=32)
