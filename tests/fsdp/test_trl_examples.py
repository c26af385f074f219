"""The TRL examples, as scripts, in processes that have done the imports."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

import loadstone
from tests.models import saved
from tests.ranks.workers import Ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = "? <s> </s> The password lighthouse seven green herrings best pet herring dog"


@pytest.mark.parametrize(("name", "strategy"), [("sft", None), ("dpo", "fsdp")])
def test_the_example_lowers_its_loss_and_saves_an_adapter(tmp_path, name, strategy):
    source, folder = saved(tmp_path / "model", num_hidden_layers=1), tmp_path / "adapter"
    vocabulary = {word: index for index, word in enumerate(WORDS.split())}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.save_pretrained(source)

    def run():
        sys.argv = [name, str(folder), f"--model={source}", "--steps=4"]
        sys.argv += [f"--strategy={strategy}"] if strategy else []
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    with Ranks(2) if strategy else Ranks(1, lambda *_: {}) as ranks:
        ranks.run(run)
    logs = json.loads((folder / "checkpoint-4" / "trainer_state.json").read_text())["log_history"]
    assert logs[-1]["loss"] < logs[0]["loss"]
    model = loadstone.load(folder, merge_lora=False)
    assert all(each.any() for name, each in model.named_parameters() if "lora_B" in name)
