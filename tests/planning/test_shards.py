"""What strategies will rest on: regions, spans and changes, through toy plugins."""

import pytest
import torch
from torch import nn

import loadstone
from loadstone import ModelChange, PluginError, Region, Shard, hookimpl
from tests.models import reference, saved
from tests.rounding import dequantized


class Cut:
    def __init__(self, suffix, dim, start, stop, spans=None):
        self.suffix, self.span, self.spans = suffix, (dim, start, stop), spans

    @hookimpl
    def shard_param(self, param):
        if param.name.endswith(self.suffix):
            return Shard(Region.whole(param.shape).along(*self.span), spans=self.spans)
        return None


@pytest.mark.parametrize("quantize", [None, "int4", "int8"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("family", "module"),
    [("llama", "model.layers.0.mlp.down_proj"), ("gpt2", "transformer.h.0.mlp.c_proj")],
)
def test_a_shard_holds_the_same_values_as_the_whole(tmp_path, family, module, dim, quantize):
    cut = Cut(f"{module}.weight", dim, 32, 64)
    model = loadstone.load(saved(tmp_path, family), quantize=quantize, plugins=[cut])
    whole = reference(tmp_path)
    if quantize:
        dequantized(whole, loadstone.report(model))
    expected = whole.get_submodule(module).weight.narrow(dim, 32, 32)
    assert torch.equal(model.get_submodule(module).weight, expected)
    entry = loadstone.report(model)[f"{module}.weight"]
    needs_whole_rows = quantize == "int8" and dim == (family == "llama")
    assert entry.region_read == (Region.whole(entry.shape) if needs_whole_rows else entry.region)
    assert entry.read_bytes == 4 * entry.region_read.numel


def test_spans_are_joined_in_order_and_padded(llama):
    cut = Cut("k_proj.weight", 0, 0, 32, spans=[range(24, 32), 16, range(4)])
    model = loadstone.load(llama, plugins=[cut])
    whole = reference(llama).model.layers[0].self_attn.k_proj.weight
    expected = torch.cat([whole[24:], torch.zeros(16, 64), whole[:4]])
    assert torch.equal(model.model.layers[0].self_attn.k_proj.weight, expected)
    assert loadstone.report(model)["model.layers.0.self_attn.k_proj.weight"].read_bytes == 12 * 256
    with pytest.raises(loadstone.RankError, match="only a part of .*k_proj.weight"):
        loadstone.save(model, llama / "saved")
    with pytest.raises(loadstone.LoadstoneError, match="loadstone.save"):
        model.save_pretrained(llama / "saved")


def test_initial_weights_are_the_same_whole_or_cut(llama):
    whole = loadstone.load(llama, weights=False, seed=0)
    part = loadstone.load(llama, weights=False, seed=0, plugins=[Cut("proj.weight", 0, 8, 16)])
    for name, parameter in part.named_parameters():
        expected = whole.get_parameter(name)
        assert torch.equal(parameter, expected[8:16] if "proj" in name else expected)


def test_a_plan_for_another_rank_needs_no_process_group(llama):
    class Rows:
        @hookimpl
        def shard_param(self, param, request):
            rows = param.shape[0] // request.world_size
            span = rows * request.rank, rows * (request.rank + 1)
            return Shard(Region.whole(param.shape).along(0, *span))

    plan = loadstone.plan(llama, plugins=[Rows()], world_size=8, rank=7)
    assert plan.read_bytes == loadstone.plan(llama).read_bytes // 8
    assert "[112:128, 0:64] of 128x64" in str(plan)


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        ([Cut("down_proj.weight", 1, 0, 48)], "cuts a group of int4/g32"),
        ([Cut("down_proj.weight", 0, 0, 65)], "outside the shape"),
        (
            [Cut("down_proj.weight", 0, 0, 8), Cut("down_proj.weight", 0, 0, 8)],
            "#1.*#2.* each claim",
        ),
    ],
)
def test_bad_shards_are_refused(llama, cuts, message):
    with pytest.raises(PluginError, match=message):
        loadstone.plan(llama, quantize="int4", plugins=cuts)


class Changes:
    def __init__(self, *changes):
        self.changes = changes

    @hookimpl
    def wrap_model(self):
        yield from self.changes


def test_changes_run_in_stage_order_and_may_rename_everything(llama):
    seen = []

    def note(stage):
        def apply(model):
            seen.append((stage, next(model.parameters()).is_meta))
            return nn.Sequential(model) if stage == "lora" else None

        return ModelChange(stage, apply, stage=stage, strategy="toy")

    plugin = Changes(*map(note, ["loaded", "fsdp", "tensor_parallel", "lora"]))
    assert loadstone.plan(llama, plugins=[plugin]).changes[0] == "lora"
    assert not seen
    wrapper = loadstone.load(llama, strategy="toy", plugins=[plugin])
    assert seen == [("lora", True), ("tensor_parallel", True), ("fsdp", True), ("loaded", False)]
    assert torch.equal(wrapper[0].lm_head.weight, reference(llama).lm_head.weight)
    assert loadstone.report(wrapper).model_class == "LlamaForCausalLM"


def test_a_parameter_that_a_change_leaves_empty_is_named(llama):
    def add(model):
        model.extra = nn.Linear(2, 2, device="meta")

    with pytest.raises(loadstone.LoadstoneError, match="extra.weight.*meta"):
        loadstone.load(llama, plugins=[Changes(ModelChange("add", add, stage="lora"))])
