"""Models that the user built, and sources that only the first rank can see."""

import dataclasses
import os
import shutil
from contextlib import chdir, suppress

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from loadstone_fsdp import FSDP

import loadstone
from loadstone import LoadstoneError, ModelChange, OptionError, hookimpl
from loadstone.base.request import make_request
from loadstone.sources.relay import RelayingPlugins
from tests.fsdp.training import Custom, assert_same, batch, sharded, train, units, whole
from tests.lowbit import test_native
from tests.models import assert_identical, outputs, reference, saved, tiny
from tests.ranks.workers import Ranks


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_a_custom_model_takes_the_first_ranks_values(ranks, strategy):
    def run():
        rank = int(os.environ["RANK"])
        with torch.device("meta" if rank == 2 else "cpu"):
            model = Custom(seed=rank)
        assert loadstone.distribute(model, strategy) is model
        return train(model, 1), units(model), sharded(model), loadstone.report(model).notes

    results, found, cut, notes = zip(*ranks(3).run(run), strict=True)
    assert_same(results, train(Custom(seed=0)))
    assert "differed from rank 0's" in notes[1][-1]
    if strategy == "fsdp":
        assert found[0] == ["blocks.0", "blocks.1"]
        assert "blocks.0.shift" in cut[0]
        assert not cut[0] & {"blocks.0.gain", "quantizer.weight", "spare.bias"}


def test_a_subclass_keeps_its_mode_its_frozen_parts_and_modules_named_by_object(ranks):
    def build():
        class Doubled(transformers.BartForConditionalGeneration):
            def forward(self, **inputs):
                result = super().forward(**inputs)
                return 2 * result.loss, result.logits

        stock = tiny("bart", dropout=0.0)
        model = Doubled(stock.config)
        model.load_state_dict(stock.state_dict())
        model.model.encoder.layers[0].fc1.requires_grad_(False)
        return model.train()

    def run():
        model = build()
        loadstone.distribute(model, FSDP(unsharded=[model.model.decoder.layers[0].encoder_attn]))
        assert all(each.training for each in model.modules())
        assert not any(".encoder_attn." in name for name in sharded(model))
        return train(model, 1)

    assert_same(ranks(2).run(run), train(build()))


def test_a_low_bit_peft_model_is_sharded_with_the_values_that_it_had(ranks, llama):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")

    def run():
        model = loadstone.load(llama, quantize="int4", lora=config, seed=0)
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        after = loadstone.distribute(model, "fsdp").state_dict()
        assert after.keys() == before.keys()
        assert all(torch.equal(whole(after[name]), before[name]) for name in before)
        assert any(name.endswith("weight_packed") for name in sharded(model))
        with pytest.raises(LoadstoneError, match="cannot be merged"):
            model.merge_and_unload()
        return train(model, 1)

    low_bit, dense = loadstone.load(llama, quantize="int4"), reference(llama)
    for name, parameter in dense.named_parameters():
        parameter.data = low_bit.get_submodule(name.removesuffix(".weight")).weight.detach() + 0
    expected = peft.get_peft_model(dense, config)
    adapter = peft.get_peft_model_state_dict(loadstone.load(llama, lora=config, seed=0))
    peft.set_peft_model_state_dict(expected, adapter)
    assert_same(ranks(2).run(run), train(expected))


@test_native.pytestmark
@pytest.mark.parametrize(("dtype", "option"), [("bf16", False), ("fp32", True), ("bf16", None)])
def test_a_low_bit_model_keeps_its_choice_of_kernel(ranks, llama, dtype, option):
    def run():
        model = loadstone.load(llama, quantize="int4", dtype=dtype, round_activations=option)
        before = outputs(model)
        return torch.equal(outputs(loadstone.distribute(model, "ddp")), before)

    assert all(ranks(2).run(run))


def test_a_meta_model_is_sharded_as_it_is_filled(ranks, tmp_path):
    loadstone.save(Custom(), tmp_path)

    def run():
        with torch.device("meta"):
            model = Custom()
        return train(loadstone.load_into(model, tmp_path, strategy="fsdp"), 1)

    assert_same(ranks(2).run(run), train(Custom()))


class Failing:
    @hookimpl
    def wrap_model(self):
        return ModelChange("fail", lambda _: 1 / 0, stage="loaded")


def test_a_failure_leaves_the_model_as_it_was(ranks, llama):
    def run():
        model = loadstone.load(llama, quantize="int8")
        before = outputs(model)
        with pytest.raises(LoadstoneError, match="division by zero"):
            loadstone.distribute(model, "fsdp", plugins=[Failing()])
        return torch.equal(outputs(model), before) and not units(model)

    assert all(ranks(2).run(run))


def test_a_second_wrap_is_refused(ranks, llama):
    def run():
        for strategy in ("fsdp", "ddp"):
            model = loadstone.load(llama, strategy=strategy)
            with pytest.raises(OptionError, match="a second time"):
                loadstone.distribute(model, "fsdp")
            with pytest.raises(LoadstoneError, match="a second time"):
                torch.nn.parallel.DistributedDataParallel(model)
        with pytest.raises(OptionError, match="a second time"):
            loadstone.distribute(torch.nn.parallel.DistributedDataParallel(Custom()), "fsdp")

    ranks(2).run(run)


def test_what_would_let_the_ranks_drift_apart_is_refused(ranks, llama):
    def run():
        model = loadstone.load(llama, strategy="fsdp")
        model.model.norm.shift = torch.nn.Parameter(torch.zeros(1))
        with pytest.raises(OptionError, match="shift was added after.*adopt_parameters"):
            model(**batch(0))
        model = loadstone.distribute(Custom(), "ddp")
        model.quantizer.bias = new = torch.nn.Parameter(torch.zeros(128))
        with torch.no_grad():
            model(**batch(0))
        assert model.quantizer.bias is new
        with pytest.raises(OptionError, match="quantizer.bias was added after"):
            model(**batch(0))
        model = Custom()
        model.embed.requires_grad_(dist.get_rank() == 0)
        with pytest.raises(LoadstoneError, match="differ in whether embed.weight trains"):
            loadstone.distribute(model, "ddp")

    ranks(2).run(run)


def test_bad_input_is_refused():
    with torch.device("meta"), pytest.raises(OptionError, match="meta device. Use load_into"):
        loadstone.distribute(Custom(), "fsdp")
    with pytest.raises(OptionError, match="needs a torch.nn.Module"):
        loadstone.distribute("gpt2", "fsdp")
    with pytest.raises(OptionError, match="needs a strategy"):
        loadstone.distribute(Custom(), None)


def test_one_process_needs_no_launcher(llama):
    def run():
        models = [loadstone.load(llama, strategy=name) for name in ("fsdp", "hsdp", "ddp")]
        with torch.inference_mode():
            outputs(models[0])
        return list(map(train, models))

    with Ranks(1, lambda *_: {}) as alone:
        assert_same(alone.run(run)[0], train(reference(llama)))


@pytest.fixture
def machines(tmp_path):
    """A working directory for each rank, so that a relative path is as on three machines."""
    for rank in "012":
        (tmp_path / rank).mkdir()
    return lambda: chdir(tmp_path / os.environ["RANK"])


def test_the_first_rank_reads_for_those_that_lack_the_files(ranks, tmp_path, machines):
    folder = saved(tmp_path / "0" / "model", shard_size="100KB")
    (tmp_path / "1" / "model").mkdir()
    shutil.copy(folder / "config.json", tmp_path / "1" / "model")

    def run():
        from loadstone.sources import relay

        with machines(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(relay, "_MESSAGE_BYTES", 5000)
            model = loadstone.load("./model", strategy="fsdp")
        loadstone.save(model, tmp_path / "saved")
        return loadstone.report(model).notes[-1]

    notes = ranks(3).run(run)
    assert all(note.startswith("Rank 0 read files for rank 1, 2.") for note in notes)
    assert "There is no file or folder model" in notes[2]
    assert_identical(reference(tmp_path / "saved"), reference(folder))


def test_the_relay_keeps_to_the_folder_and_the_revision_that_were_opened(llama):
    relaying = RelayingPlugins(loadstone.PluginManager())
    request = make_request(llama, options={})
    relaying.resolve_checkpoint(request)
    (key,) = relaying._folders
    assert relaying.answer(["read", key, "config.json", [(0, 1)]]).item() == ord("{")
    for name in (f"../{llama.name}/config.json", str(llama / "config.json")):
        with pytest.raises(LoadstoneError, match="is not within"):
            relaying.answer(["read", key, name, [(0, 1)]])
    relaying.ask = relaying.answer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(relaying, "_has_all", lambda *_: False)
        relaying.resolve_checkpoint(request)
        with suppress(LoadstoneError):  # A local folder may refuse a revision.
            relaying.resolve_checkpoint(dataclasses.replace(request, revision="other"))
    assert len(relaying.relayed) == 1


def test_only_the_source_that_a_rank_lacks_is_relayed(ranks, llama, tmp_path, machines):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    expected = peft.get_peft_model(reference(llama), config)
    expected.save_pretrained(tmp_path / "0" / "adapter")

    def run():
        with machines():
            model = loadstone.load(llama, strategy="fsdp", lora="./adapter")
        return outputs(model), loadstone.report(model).notes[-1]

    results, notes = zip(*ranks(2).run(run), strict=True)
    assert "This rank took adapter from it" in notes[1]
    assert_same(results, outputs(expected))


def test_what_the_first_rank_cannot_mend_is_still_an_error(ranks, tmp_path, machines):
    folder = saved(tmp_path / "0" / "model")
    shutil.copytree(folder, tmp_path / "1" / "model")
    (tmp_path / "1" / "model" / "model.safetensors").write_bytes(b"")

    def failure(*sources):
        loadstone.init_distributed()
        with machines(), pytest.raises(LoadstoneError) as caught:
            loadstone.load(sources[dist.get_rank()], strategy="fsdp")
        return str(caught.value)

    assert all("is empty" in each for each in ranks(2).run(failure, "./model", "./model"))
    assert all("typo" in e for e in ranks(2).run(failure, "./model", "./typo"))
    assert all(e.startswith("There is no") for e in ranks(2).run(failure, "./typo", "./typo"))


def test_dequantize_refuses_sharded_weights_and_leaves_them_whole(ranks, llama):
    def run():
        model = loadstone.load(llama, quantize="int8", strategy="fsdp")
        with pytest.raises(LoadstoneError, match="dequantize=True"):
            model.dequantize()
        return outputs(model)

    expected = outputs(loadstone.load(llama, quantize="int8"))
    torch.testing.assert_close(ranks(2).run(run), [expected] * 2)
