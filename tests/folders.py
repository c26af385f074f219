"""Comparing a model with itself after a save, and one saved folder with another."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import loadstone
from tests.models import TOKENS, outputs, randomised
from tests.sweep.shrink import tiny_model


def encodings(model):
    return {e.name: e.encoding for e in loadstone.report(model).entries if e.encoding}


def task_outputs(model):
    """The first output of a model for any task."""
    if type(model).__name__.endswith("MultipleChoice"):
        with torch.no_grad():
            return model(TOKENS.view(1, 2, -1)).logits
    return outputs(model)


def reloaded(model, folder):
    loadstone.save(model, folder)
    return loadstone.load(folder, device=model.device)


def assert_same_state(model, expected):
    """The same codes, scales and dense tensors, computing the same bits."""
    assert type(model) is type(expected)
    assert encodings(model) == encodings(expected)
    ours, theirs = model.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype, name
        assert torch.equal(tensor, theirs[name]), name
    assert torch.equal(outputs(model.cpu()), outputs(expected.cpu()))


def forbid_rounding(monkeypatch):
    monkeypatch.setattr(loadstone.SymmetricInt, "encode", lambda *_: pytest.fail("rounded again"))


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def tiny_moe(kind):
    """Every token goes to every expert, so that a rounding error cannot change the route."""
    model_class = getattr(transformers, f"{kind}ForCausalLM")
    config = tiny_model(model_class).config
    if kind == "DeepseekV3":
        config.num_key_value_heads = config.num_attention_heads
    config.num_experts_per_tok = getattr(config, "num_local_experts", 12)
    torch.manual_seed(0)
    return randomised(model_class(config))


def word_tokenizer(words, **options):
    vocabulary = {word: at for at, word in enumerate(["<unk>", "<s>", "</s>", *words])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)
