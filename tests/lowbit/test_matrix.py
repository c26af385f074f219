"""Each encoding with each feature, beside a dense model with the same values in one process."""

import peft
import pytest
import torch
from torch.distributed.tensor import distribute_tensor

import loadstone
from tests.fsdp.training import assert_same, batch, train
from tests.lowbit.encoded_models import EncodedSource
from tests.lowbit.encodings import ENCODINGS, SCHEMES

SOURCES = [
    *(EncodedSource(name, tied=index % 2 == 0) for index, name in enumerate(ENCODINGS)),
    *(EncodedSource(name, "mixtral") for name in ("mxfp4", "q4_k", "act_order")),
]
each_source = pytest.mark.parametrize(
    "source", SOURCES, ids=[f"{each.encoding}-{each.model_type}" for each in SOURCES]
)


def logits(model):
    with torch.no_grad():
        return model(batch(0)["input_ids"]).logits


def encodings(model):
    return {e.name: e.encoding for e in loadstone.report(model).entries if e.encoding}


def assert_holds(model, dense):
    for name, expected in dense.named_parameters(remove_duplicate=False):
        module, _, attribute = name.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(module), attribute) + 0, expected), name


def assert_reopens(folder, source):
    model = loadstone.load(folder, dtype="float32")
    assert encodings(model) == encodings(source.load())
    assert model.config.tie_word_embeddings == source.tied
    assert_holds(model, source.dense())


@each_source
def test_one_process_computes_saves_converts_and_dequantizes(source, tmp_path):
    model, dense = source.load(), source.dense()
    assert len(encodings(model)) == {"llama": 9, "mixtral": 8}[source.model_type] - source.tied
    assert_holds(model, dense)
    assert_same([logits(model)], logits(dense))
    assert model.num_parameters() == dense.num_parameters()
    loadstone.save(model, tmp_path / "saved")
    loadstone.convert("encoded", tmp_path / "converted", plugins=[source])
    for name in ("saved", "converted"):
        assert_reopens(tmp_path / name, source)
    loadstone.convert(tmp_path / "saved", tmp_path / "dense", dequantize=True)
    assert_holds(type(dense).from_pretrained(tmp_path / "dense"), dense)


def _tensor_parallel(source, folder):
    model = source.load(strategy="tp")
    loadstone.save(model, folder)
    entries = loadstone.report(model).entries
    cuts = [each.region.bounds[-1] for each in entries if each.encoding and each.shard == "row"]
    return logits(model), cuts


@each_source
@pytest.mark.parametrize("size", [2, 3])
def test_tensor_parallel_computes_and_saves_the_same(ranks, source, size, tmp_path):
    found = ranks(size).run(_tensor_parallel, source, tmp_path)
    assert_same([each[0] for each in found], logits(source.dense()))
    assert found[1][1] == [(width // size, 2 * width // size) for width in (192, 384)]
    assert_reopens(tmp_path, source)


def _lora():
    targets = ["q_proj", "o_proj"]
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets)


def _start_adapters(model):
    for name, weight in model.named_parameters():
        if "lora_" in name:
            values = torch.sin(torch.arange(weight.numel()) * len(name)).view(weight.shape) / 8
            if hasattr(weight, "placements"):
                values = distribute_tensor(values, weight.device_mesh, weight.placements)
            weight.data.copy_(values)
    return model


def _fsdp(source, folder):
    loadstone.save(source.load(strategy="fsdp"), folder)
    model = source.load(strategy="fsdp", lora=_lora())
    return train(_start_adapters(model), tp=1, steps=range(1))


@each_source
def test_fsdp_trains_a_lora_and_saves_the_same(ranks, source, tmp_path):
    found = ranks(2).run(_fsdp, source, tmp_path)
    alone = _start_adapters(peft.get_peft_model(source.dense(), _lora()))
    assert_same(found, train(alone, steps=range(1)))
    assert_reopens(tmp_path, source)


def _quantized_shards(folder, scheme, output):
    loadstone.save(loadstone.load(folder, quantize=scheme, strategy="tp"), output)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_ranks_and_convert_round_as_one_process_does(ranks, scheme, tmp_path):
    EncodedSource("fp8_row").dense().save_pretrained(folder := tmp_path / "dense")
    expected = loadstone.load(folder, quantize=scheme).state_dict()
    ranks(2).run(_quantized_shards, folder, scheme, tmp_path / "ranks")
    loadstone.convert(folder, tmp_path / "converted", quantize=scheme)
    for name in ("ranks", "converted"):
        found = loadstone.load(tmp_path / name).state_dict()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
