"""Experts that each have their own act-order, beside a dense model with the same values."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file

import loadstone
from loadstone import CheckpointError, GroupedEncoding, LazyTensor
from loadstone.lazy.encoded import as_encoded
from loadstone.lazy.tensor import lazy, node_of
from loadstone.lowbit.packed import Packed
from loadstone.saving import tensor_names
from tests.fsdp.training import assert_same, batch
from tests.lowbit.encoded_models import EncodedSource
from tests.lowbit.encodings import ENCODINGS, F16, random_fields, reference_values
from tests.lowbit.test_matrix import assert_holds, assert_reopens, logits
from tests.quantized.editing import assert_decodes_as, edited

SOURCE = EncodedSource("act_order", "mixtral")
DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.mark.parametrize("native", ["0", "1"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_they_compute_without_being_dequantized(implementation, native, monkeypatch):
    monkeypatch.setenv("LOADSTONE_NATIVE", native)
    options = {"experts_implementation": implementation}
    model, dense = SOURCE.load(model_kwargs=options, device="cpu"), SOURCE.dense()
    report = loadstone.report(model)
    assert report[DOWN].kernel == report["model.layers.0.self_attn.o_proj.weight"].kernel
    monkeypatch.delattr(Packed, "dequantize")
    inputs = dense.model.embed_tokens(batch(0)["input_ids"]).detach().requires_grad_()
    found, expected = (each(inputs_embeds=inputs).logits for each in (model, dense))
    assert_same([found], expected)
    assert_same(
        [torch.autograd.grad(found.mean(), inputs)[0]],
        torch.autograd.grad(expected.mean(), inputs)[0],
    )


def test_copies_pickles_and_state_dicts_keep_each_order():
    model, dense, emptied = SOURCE.load(), SOURCE.dense(), SOURCE.load()
    for parameter in emptied.parameters():
        parameter.data.zero_()
    emptied.load_state_dict(model.state_dict())
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), emptied):
        assert_holds(each, dense)
        assert torch.equal(logits(each), logits(model))


def test_each_expert_is_saved_with_its_own_g_idx(tmp_path):
    loadstone.save(SOURCE.load(), tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for expert in range(SOURCE.dense().config.num_local_experts):
        found = stored[f"model.layers.0.block_sparse_moe.experts.{expert}.w2.weight_g_idx"]
        assert found.numpy().tobytes() == ENCODINGS["act_order"](384, expert).group_index


def test_a_stack_that_cannot_be_saved_by_expert_keeps_its_orders_in_the_config(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(tensor_names, "_try_rename", lambda *_: None)
    loadstone.save(SOURCE.load(), tmp_path)
    assert f"{DOWN}_packed" in load_file(tmp_path / "model.safetensors")
    assert_reopens(tmp_path, SOURCE)
    config = json.loads((tmp_path / "config.json").read_text())
    for encoding in config["quantization_config"]["loadstone"]["encodings"].values():
        encoding["fields"].get("members", [None]).pop()
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=r"experts\..* but its encoding describes"):
        loadstone.load(tmp_path)


def test_a_gptq_checkpoint_in_which_only_one_expert_is_out_of_order(tmp_path):
    """Reversing an expert's groups changes no value."""

    def change(tensors):
        expert = "model.layers.0.block_sparse_moe.experts.1.down_proj"
        for part in ("scales", "qzeros", "g_idx"):
            tensors[f"{expert}.{part}"] = tensors[f"{expert}.{part}"].flip(0)

    source = edited("gptq-experts", tmp_path, change)
    loadstone.convert(source, tmp_path / "converted", dtype="float32")
    loadstone.save(loadstone.load(source, dtype="float32"), tmp_path / "saved")
    for folder in (source, tmp_path / "converted", tmp_path / "saved"):
        model = loadstone.load(folder, dtype="float32", device="cpu")
        assert loadstone.report(model)[DOWN].encoding == "int4/g32+act-order"
        assert_decodes_as(model, "gptq-experts")


def _fsdp(folder):
    model = SOURCE.load(strategy="fsdp")
    loadstone.save(model, folder)
    return logits(model)


def test_fsdp_with_unequal_shares_of_the_experts(ranks, tmp_path):
    assert_same(ranks(3).run(_fsdp, tmp_path), logits(SOURCE.dense()))
    assert_reopens(tmp_path, SOURCE)


def matrix(encoding, seed):
    fields = random_fields(encoding, 6, 128, seed)
    values = reference_values(encoding, fields)
    return LazyTensor.from_encoded(encoding, fields, values.shape, torch.float32), values


@pytest.mark.parametrize(
    "view",
    [
        lambda stack: stack,
        lambda stack: stack[1],
        lambda stack: stack[1:, 2:5],
        lambda stack: stack[torch.tensor([2, 0, 2])],
        lambda stack: torch.cat([stack.flip(0), stack]).flatten(0, 1).view(6, 6, 128),
        lambda stack: torch.nn.functional.pad(stack.mT, (2, 1)).mT,
    ],
)
def test_views_keep_each_matrix_with_its_order(view):
    pairs = [matrix(ENCODINGS["act_order"](128, seed), seed) for seed in range(3)]
    stack, values = map(torch.stack, zip(*pairs, strict=True))
    for source in (stack, lazy(as_encoded(node_of(stack))[0])):
        assert torch.equal(lazy(as_encoded(node_of(view(source)))[0]).read(), view(values))


def test_only_whole_matrices_may_differ_and_only_in_their_order():
    first, second = (matrix(ENCODINGS["act_order"](128, seed), seed)[0] for seed in range(2))
    in_order = matrix(GroupedEncoding.integer(4, 64, F16, symmetric=False), 0)[0]
    wider = matrix(GroupedEncoding.integer(5, 64, F16, group_index=[0, 1] * 64), 0)[0]
    for mixed in (
        torch.cat([first, second]),
        torch.stack([first, second], 1),
        torch.stack([first, in_order]),
        torch.stack([first, wider]),
    ):
        assert as_encoded(node_of(mixed)) is None
