import functools

import pytest
import torch

import loadstone
from loadstone import CheckpointError
from tests.llamas import (
    assert_same_logits,
    assert_same_when_quantized,
    fms_llama,
    hf_config,
    rank_of,
    write,
)
from tests.models import TOKENS

BIASED = hf_config(attention_bias=True, mlp_bias=True)

load = functools.partial(loadstone.load, device="cpu", config=BIASED)


@functools.cache
def reference(fused):
    return fms_llama(fused_weights=fused, attn_bias=True, mlp_bias=True)


def before_1_3(name):
    name = name.replace("base_model.embedding", "shared.emb").removeprefix("base_model.")
    return f"shared.{name}" if name.startswith("head.") else name


def before_0_0_6(name):
    return before_1_3(name).replace("in_proj.", "")


def saved_ranks(folder, model, count, rename=str):
    for rank in range(count):
        tensors = rank_of(model.state_dict(), rank, count)
        write(folder / f"rank_{rank:02}.pth", {rename(n): t for n, t in tensors.items()})
    return folder


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(
    ("fused", "rename"),
    [(True, str), (False, str), (True, before_1_3), (False, before_1_3), (False, before_0_0_6)],
)
def test_every_generation_of_names_computes_what_fms_does(tmp_path, fused, rename, count):
    model = load(saved_ranks(tmp_path, reference(fused), count, rename))
    assert_same_logits(model, reference(fused))


def test_tied_heads(tmp_path):
    expected = fms_llama(tie_heads=True, fused_weights=True)
    model = load(saved_ranks(tmp_path, expected, 2), config=hf_config(tie_word_embeddings=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_logits(model, expected)


def test_int4_on_top_of_fused_rank_files(tmp_path):
    source = saved_ranks(tmp_path / "fms", reference(True), 4)
    assert_same_when_quantized(functools.partial(load, source), load(source), tmp_path / "hf")


@pytest.mark.parametrize("count", [2, 3])
def test_fsdp_files_are_joined_before_they_are_unfused(tmp_path, count):
    for rank in range(count):
        tensors = {n: t.chunk(count)[rank] for n, t in reference(True).state_dict().items()}
        write(tmp_path / f"rank_{rank}.pth", tensors)
    assert_same_logits(load(tmp_path), reference(True))
    with pytest.raises(CheckpointError, match="pass checkpoint_sharding='fsdp'"):
        load(tmp_path, checkpoint_sharding="tp")


@pytest.mark.parametrize("sharding", [None, "tp", "fsdp"])
def test_whole_copies(tmp_path, sharding):
    for rank in range(2):
        write(tmp_path / f"rank_{rank}.pth", reference(True).state_dict())
    assert_same_logits(load(tmp_path, checkpoint_sharding=sharding), reference(True))


def test_the_plan_shows_each_step(tmp_path):
    plan = loadstone.plan(saved_ranks(tmp_path, reference(True), 2), device="cpu", config=BIASED)
    entry = next(e for e in plan.entries if e.name == "model.layers.1.self_attn.q_proj.weight")
    assert plan.layout == "fms"
    assert entry.steps == ("fms-unfuse", "fms-names", "meta-names", "join-tp-ranks", "meta-rope")
    assert entry.sources == tuple(
        f"rank_0{rank}.pth:base_model.layers.1.attn.in_proj.qkv_fused.weight" for rank in (0, 1)
    )


def test_the_config_is_asked_for(tmp_path):
    with pytest.raises(CheckpointError, match="Pass config="):
        load(saved_ranks(tmp_path, reference(True), 1), config=None)


def test_a_config_with_other_heads_is_refused(tmp_path):
    config = hf_config()
    config.num_key_value_heads = 4
    with pytest.raises(CheckpointError, match="qkv_fused.* does not fit 8 heads and 4 KV heads"):
        load(saved_ranks(tmp_path, reference(True), 1), config=config)


@pytest.mark.parametrize("fused", [True, False])
def test_a_missing_last_rank_is_named(tmp_path, fused):
    (saved_ranks(tmp_path, reference(fused), 4) / "rank_03.pth").unlink()
    with pytest.raises(CheckpointError, match="rank's file is missing"):
        load(tmp_path)


def test_fused_and_unfused_tensors_together_are_refused(tmp_path):
    write(tmp_path / "both.pth", reference(True).state_dict() | reference(False).state_dict())
    with pytest.raises(CheckpointError, match="has both .*qkv_fused.* and .*query"):
        load(tmp_path)


def test_forcing_it_on_other_names_says_so(llama):
    with pytest.raises(CheckpointError, match="not in the layout 'fms'"):
        load(llama, config=None, layout="fms")


def test_an_fms_model_takes_fms_files_as_they_are(tmp_path):
    model = fms_llama(fused_weights=True, attn_bias=True, mlp_bias=True)
    for parameter in model.parameters():
        parameter.data.zero_()
    loadstone.load_into(model, saved_ranks(tmp_path, reference(True), 1), device="cpu")
    assert torch.equal(model(TOKENS), reference(True)(TOKENS))
