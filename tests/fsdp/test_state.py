"""Saving a sharded model, and resuming under another layout of ranks."""

import os
import pickle

import peft
import pytest
import torch
from loadstone_fsdp import FSDP, load_state, save_state

import loadstone
from loadstone import CheckpointError, LoadstoneError, OptionError
from tests.fsdp.training import Custom, assert_same, batch, sgd, train
from tests.models import assert_identical, outputs, reference, saved


def adam(model, lr=3e-3):
    trainable = [each for each in model.parameters() if each.requires_grad]
    groups = [[each for each in trainable if (each.ndim > 1) == wide] for wide in (True, False)]
    return torch.optim.AdamW([{"params": each} for each in groups], lr=lr, eps=1e-5)


def begin(load, state, tp=1):
    model = load()
    optimizer = adam(model)
    train(model, tp, optimizer, range(2))
    save_state(model, optimizer, state, extra={"step": 2})


def resume(load, state, tp=1, folder=None):
    model = load()
    optimizer = adam(model, lr=1.0)
    result = train(model, tp, optimizer, range(load_state(model, optimizer, state)["step"], 4))
    if folder is not None:
        loadstone.save(model, folder)
    return result


def unbroken(model):
    optimizer = adam(model)
    train(model, None, optimizer, range(2))
    return train(model, None, optimizer, range(2, 4))


def test_two_ranks_save_and_three_resume_and_transformers_opens_the_result(ranks, tmp_path):
    folder, state = saved(tmp_path / "base", tie_word_embeddings=True), tmp_path / "state"
    ranks(2).run(begin, lambda: loadstone.load(folder, strategy=FSDP(unsharded="norm")), state)
    load = lambda: loadstone.load(folder, strategy="fsdp")  # noqa: E731
    results = ranks(3).run(resume, load, state, folder=tmp_path / "tuned")
    expected = unbroken(reference(folder))
    assert_same(results, expected)
    assert_same([reference(tmp_path / "tuned")(**batch(99)).logits], expected["logits"])
    assert_same([resume(lambda: reference(folder), state, None)], expected)


@pytest.mark.parametrize(("first", "then"), [("fsdp", "ddp"), ("ddp", "fsdp")])
def test_a_custom_model_changes_its_strategy(ranks, tmp_path, first, then):
    ranks(3).run(begin, lambda: loadstone.distribute(Custom(), first), tmp_path)
    results = ranks(2).run(resume, lambda: loadstone.distribute(Custom(5), then), tmp_path)
    assert_same(results, unbroken(Custom()))


def test_the_frozen_parts_of_an_adapter_are_in_the_state(tmp_path):
    models = [peft.get_peft_model(Custom(), peft.LoraConfig(target_modules=["up"])) for _ in "ab"]
    frozen = [model.blocks[0].up.lora_A.default.weight.requires_grad_(False) for model in models]
    frozen[0].normal_()
    save_state(models[0], None, tmp_path)
    load_state(models[1], None, tmp_path)
    assert torch.equal(*frozen)


def test_units_that_are_still_gathered_are_saved_unrounded(ranks, llama, tmp_path):
    def run():
        strategy = FSDP(param_dtype="bf16", reshard_after_forward=False)
        model = loadstone.load(llama, strategy=strategy)
        model(**batch(0))
        loadstone.save(model, tmp_path / "saved")

    ranks(2).run(run)
    assert_identical(reference(tmp_path / "saved"), reference(llama))


def test_the_state_of_qlora_holds_only_the_adapter(ranks, llama, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "down_proj"])

    def load():
        return loadstone.load(llama, strategy="fsdp", quantize="int4", lora=config, seed=0)

    ranks(2).run(begin, load, tmp_path / "state")
    assert_same(
        ranks(3).run(resume, load, tmp_path / "state"), ranks(2).run(lambda: unbroken(load()))[0]
    )
    index = torch.distributed.checkpoint.FileSystemReader(tmp_path / "state").read_metadata()
    assert all("lora_" in name for name in index.state_dict_metadata if name != "loadstone")


@pytest.mark.parametrize(("family", "quantize"), [("gpt2", "int4"), ("mixtral", "int8")])
def test_a_sharded_low_bit_model_is_saved_as_one_process_saves_it(
    ranks, tmp_path, family, quantize
):
    folder = saved(tmp_path / "base", family)

    def run():
        model = loadstone.load(folder, strategy="fsdp", quantize=quantize)
        loadstone.save(model, tmp_path / "ranks")
        with pytest.raises(LoadstoneError, match="loadstone.save"):
            model.save_pretrained(tmp_path / "part")

    ranks(3).run(run)
    loadstone.save(loadstone.load(folder, quantize=quantize), tmp_path / "alone")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "ranks" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()


def test_a_save_that_fails_leaves_the_earlier_state_and_a_later_one_replaces_it(
    llama, tmp_path, monkeypatch
):
    model, state = reference(llama), tmp_path / "state"
    save_state(model, None, state, extra={"step": 1})
    train(model)
    with monkeypatch.context() as patch:
        patch.setattr(pickle, "dump", lambda *_: open("/nonexistent/file"))  # noqa: PTH123, SIM115
        with pytest.raises(CheckpointError, match="Cannot save to"):
            save_state(model, None, state, extra={"step": 2})
    assert load_state(model, None, state) == {"step": 1}
    assert_identical(model, reference(llama))
    save_state(model, None, state, extra={"step": 3})
    assert load_state(model, None, state) == {"step": 3}
    assert len(list(state.glob("*.distcp"))) == 1


def test_a_state_that_does_not_fit_is_refused_before_anything_changes(llama, tmp_path):
    model, state = reference(llama), tmp_path / "state"
    save_state(model, adam(model), state)
    other = reference(saved(tmp_path / "other", seed=1))
    before = outputs(other)
    with pytest.raises(CheckpointError, match="no state for SGD: it holds that of AdamW"):
        load_state(other, sgd(other), state)
    with pytest.raises(CheckpointError, match="groups its parameters in another way"):
        load_state(other, torch.optim.AdamW(other.parameters()), state)
    with pytest.raises(OptionError, match="not this model's"):
        load_state(other, adam(model), state)
    assert torch.equal(outputs(other), before)
    with pytest.raises(CheckpointError, match=r"shape \[128, 64\] in .* \[99, 64\]"):
        load_state(reference(saved(tmp_path / "small", vocab_size=99)), None, state)
    with pytest.raises(CheckpointError, match="cannot take for model.layers.0.mlp"):
        load_state(loadstone.load(llama, quantize="int4"), None, state)
    with pytest.raises(CheckpointError, match="holds no finished state"):
        load_state(model, None, llama)
    with pytest.raises(OptionError, match="only plain values"):
        save_state(model, None, state, extra={"model": model.config})


def test_a_damaged_state_is_refused_and_runs_nothing(llama, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model, state = reference(llama), tmp_path / "state"
    save_state(model, None, state)
    os.truncate(next(state.glob("*.distcp")), 100)
    with pytest.raises(CheckpointError, match="absent or cut off"):
        load_state(model, None, state)
    (state / ".metadata").write_bytes(pickle.dumps(Code()))
    with pytest.raises(CheckpointError, match="asks for .*mkdir"):
        load_state(model, None, state)
    assert not (tmp_path / "ran").exists()


def test_optimizer_state_that_cannot_be_cut_anew_is_refused(ranks, llama, tmp_path):
    def run():
        model = loadstone.load(llama, strategy="fsdp")
        optimizer = sgd(model)
        optimizer.state[model.lm_head.weight]["row_var"] = torch.zeros(64, 1)  # As Adafactor's.
        with pytest.raises(OptionError, match="row_var for lm_head.weight"):
            save_state(model, optimizer, tmp_path / "state")
        with pytest.raises(CheckpointError, match="row_var for lm_head.weight .* cannot be cut"):
            load_state(model, sgd(model), tmp_path / "whole")

    optimizer = sgd(alone := reference(llama))
    optimizer.state[alone.lm_head.weight]["row_var"] = torch.zeros(128, 1)
    save_state(alone, optimizer, tmp_path / "whole")
    ranks(2).run(run)


def test_a_folder_that_the_ranks_do_not_share_fails_all(ranks, llama, tmp_path):
    def run():
        model, own = loadstone.load(llama, strategy="fsdp"), tmp_path / os.environ["RANK"]
        with pytest.raises(CheckpointError, match="a folder that all ranks share"):
            save_state(model, None, own)
        save_state(model, None, tmp_path / "0")
        with pytest.raises(LoadstoneError, match="holds no finished state"):
            load_state(model, None, own)

    ranks(2).run(run)
