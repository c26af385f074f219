"""Small models that fit each other's configs, so that a mixture of two would load unnoticed."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

import loadstone
from loadstone.base.request import make_request
from loadstone.sources import verification
from tests.models import edit_json, tiny

_REPLACED = ".loadstone.replaced"
WHOLE, SHARDED = 10**9, 120_000
PLUGINS = loadstone.PluginManager()  # Finding plugins is half the time of so small a load.


def load(folder, **options):
    return loadstone.load(folder, device="cpu", progress=False, plugins=PLUGINS, **options)


def verify(folder):
    request = make_request(folder, options={"progress": False})
    return verification.verify(loadstone.open_checkpoint(folder, plugins=PLUGINS), request)


def hidden_in(folder):
    return {path.name for path in folder.glob(".*")} - {".loadstone.lock", _REPLACED}


def contents(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != ".loadstone.lock")
    files = (path for path in files if _REPLACED not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def same_weights(model, expected):
    ours, theirs = model.state_dict(), expected.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


@dataclass
class Edition:
    """A model, whose number shows in its config, its generation config and its tokenizer."""

    number: int
    source: Path
    quantize: str | None
    shard_bytes: int
    model: torch.nn.Module
    tokenizer: dict[str, bytes]

    @classmethod
    def make(cls, root, number, quantize=None, shard_bytes=WHOLE):
        source = root / str(number)
        model = tiny(seed=number, num_hidden_layers=1, max_position_embeddings=100 + number)
        model.save_pretrained(source, max_shard_size=shard_bytes)
        edit_json(source / "generation_config.json", ["_from_model_config"], max_length=number)
        names = ["tokenizer_config.json", "vocab.json" if number % 2 else "tokenizer.json"]
        tokenizer = dict.fromkeys(names, json.dumps({"number": number}).encode())
        for name, data in tokenizer.items():
            (source / name).write_bytes(data)
        loaded = load(source, quantize=quantize, mmap=False)
        assert quantize or same_weights(loaded, model)
        return cls(number, source, quantize, shard_bytes, loaded, tokenizer)

    def save(self, folder):
        loadstone.save(self.model, folder, max_shard_bytes=self.shard_bytes, progress=False)
        return folder

    def save_with_transformers(self, folder):
        return shutil.copytree(self.source, folder)


def edition_of(model, editions):
    """The one edition that a model is, in its weights and all of its settings."""
    (edition,) = (e for e in editions if model.config.max_position_embeddings == 100 + e.number)
    assert same_weights(model, edition.model)
    assert model.generation_config.max_length == edition.number
    return edition


def held(folder, *editions, for_transformers=True):
    """The edition that a folder holds, for every reader."""
    checkpoint = loadstone.open_checkpoint(folder, plugins=PLUGINS)
    edition = edition_of(load(folder, mmap=False), editions)
    for name, data in edition.tokenizer.items():
        assert checkpoint.json(name) == json.loads(data)
    assert verify(folder).problems == []
    if for_transformers and not edition.quantize:
        theirs = transformers.LlamaForCausalLM.from_pretrained(folder)
        assert theirs.config.max_position_embeddings == 100 + edition.number
        assert same_weights(theirs, edition.model)
    return edition
