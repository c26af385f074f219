import os
import threading
from importlib import metadata
from pathlib import Path

import pytest
import torch
import transformers

from loadstone import OptionError, testing
from loadstone.testing import tiny_checkpoint, tiny_model
from loadstone.testing.ranks import on_ranks
from tests.conformance import (
    test_backends,
    test_layouts,
    test_quantizers,
    test_sources,
    test_strategies,
)
from tests.models import assert_identical, outputs

ROOT = Path(__file__).parents[2]


def test_every_first_party_plugin_has_a_suite():
    modules = test_backends, test_layouts, test_quantizers, test_sources, test_strategies
    suites = [each for module in modules for name, each in vars(module).items() if "Test" in name]
    built_in = metadata.distribution("loadstone").entry_points.select(group="loadstone").names
    ours = built_in | {path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml")}
    assert {suite.plugin for suite in suites} == ours


def test_every_name_of_the_kit_exists():
    assert [getattr(testing, name).__name__ for name in testing.__all__] == testing.__all__


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "mixtral", "gpt2", "bert", "t5"])
def test_tiny_models_are_random_repeatable_and_leave_the_generator_alone(model_type):
    state = torch.get_rng_state()
    model = tiny_model(model_type)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.config.model_type == model_type
    assert all(parameter.std() > 0.01 for parameter in model.parameters())
    assert_identical(model, tiny_model(model_type))
    assert not torch.equal(outputs(model), outputs(tiny_model(model_type, seed=1)))


def test_a_tiny_checkpoint_has_the_model_and_a_tokenizer_for_any_text(tmp_path):
    folder = tiny_checkpoint(tmp_path / "tiny", num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_identical(model, tiny_model(num_hidden_layers=1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert len(tokenizer) == model.config.vocab_size
    assert tokenizer.eos_token_id == model.config.eos_token_id
    assert tokenizer.decode(tokenizer.encode("Zoë, 東京")) == "Zoë, 東京"


def test_what_cannot_be_built_is_refused(tmp_path):
    with pytest.raises(OptionError, match="no tiny 'lama'. Did you mean 'llama'"):
        tiny_model("lama")
    with pytest.raises(OptionError, match="at least 259"):
        tiny_checkpoint(tmp_path, vocab_size=100)


def test_a_rank_that_raises_or_dies_fails_the_test_while_the_other_waits():
    def one_does(what):
        return what() if os.environ["RANK"] == "1" else threading.Event().wait()

    with pytest.raises(AssertionError, match="(?s)Rank 1 raised.*ZeroDivisionError"):
        on_ranks(2, lambda: one_does(lambda: 1 / 0))
    with pytest.raises(AssertionError, match="Rank 1 died"):
        on_ranks(2, lambda: one_does(lambda: os._exit(1)))
    assert on_ranks(2, lambda: os.environ["RANK"]) == ["0", "1"]
