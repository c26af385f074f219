"""`load_into` for live models that are spread over ranks."""

import os

import pytest
import torch

import loadstone
from loadstone import CheckpointError, LoadstoneError
from tests.fsdp.training import whole
from tests.models import TOKENS, assert_identical, outputs, reference, saved, tiny
from tests.pipeline.test_refresh import lora, with_peft


def local(model):
    named = model.named_parameters()
    return {name: getattr(each, "_local_tensor", each).detach() for name, each in named}


def assert_same_shards(model, expected):
    ours, theirs = local(model), local(expected)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert torch.equal(tensor, theirs[name]), name


@pytest.mark.parametrize(
    ("family", "strategy", "other", "quantize"),
    [
        ("llama", "tp", "fsdp", "int4"),
        ("gpt2", "fsdp", "tp", "int8"),
        ("mixtral", "fsdp", "tp", "int4"),
        ("llama", "fsdp", "ddp", "bnb_nf4_double"),
        ("phi3", "tp", "ddp", None),
        ("llama", "ddp", "hsdp", None),
    ],
)
def test_each_rank_gets_the_shards_of_a_fresh_load(
    ranks, tmp_path, family, strategy, other, quantize
):
    old, new = (saved(tmp_path / str(n), family, seed=n, num_hidden_layers=1) for n in (0, 1))

    def run():
        model, expected = (
            loadstone.load(f, strategy=strategy, quantize=quantize) for f in (old, new)
        )
        places = {name: each.data_ptr() for name, each in local(model).items()}
        sharded = [
            loadstone.load(new, strategy=other, quantize=q) for q in dict.fromkeys([None, quantize])
        ]
        for source in (new, reference(new), *sharded):
            for tensor in local(model).values():
                tensor.zero_()
            loadstone.load_into(model, source)
            assert_same_shards(model, expected)
        assert {name: each.data_ptr() for name, each in local(model).items()} == places
        assert torch.equal(outputs(model), outputs(expected))
        alone = loadstone.load_into(loadstone.load(old, quantize=quantize), sharded[0])
        assert_identical(alone, loadstone.load(new, quantize=quantize))

    ranks(3).run(run)


@pytest.mark.parametrize("strategy", ["fsdp", "tp"])
def test_a_sharded_adapter_is_refreshed_trained_merged_and_saved(ranks, tmp_path, strategy):
    old, new = saved(tmp_path / "old"), saved(tmp_path / "new", seed=1)
    options = {"modules_to_save": ["lm_head"]}
    expected = with_peft(new, **options)
    expected.save_pretrained(tmp_path / "adapter")
    refreshed = outputs(expected)
    expected(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()

    def run():
        model = loadstone.load(old, strategy=strategy, lora=lora(**options))
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        model(TOKENS)  # FSDP keeps its root gathered for a backward pass.
        loadstone.load_into(model, new)
        loadstone.load_into(model, tmp_path / "adapter")
        first = whole(outputs(model))
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        loadstone.save(model, tmp_path / "out")
        return first, outputs(loadstone.load_into(tiny(), model))

    for first, merged in ranks(2).run(run):
        torch.testing.assert_close(first, refreshed)
        torch.testing.assert_close(merged, outputs(expected))
    torch.testing.assert_close(outputs(loadstone.load(tmp_path / "out")), outputs(expected))


def test_all_ranks_refuse_or_fail_together(ranks, llama):
    def run():
        rank = int(os.environ["RANK"])
        model, expected = (loadstone.load(llama, strategy="fsdp", quantize="int4") for _ in "ab")
        with pytest.raises(LoadstoneError, match="the values of"):
            loadstone.load_into(model, tiny(seed=1 + rank))
        source = loadstone.load(llama, strategy="tp")
        with pytest.raises(CheckpointError if rank else LoadstoneError):
            loadstone.load_into(tiny(intermediate_size=32) if rank else model, source)
        assert_same_shards(model, expected)
        if rank:
            source.model.layers[1].mlp.up_proj.weight.data[-1, -1] = torch.nan
        with pytest.raises(LoadstoneError, match="mix of old and new"):
            loadstone.load_into(model, source)
        assert_same_shards(loadstone.load_into(model, llama), expected)

    ranks(2).run(run)
