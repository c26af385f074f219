"""What is planned and what is refused, with no process group."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from loadstone_fsdp import DDP, FSDP, HSDP

import loadstone
from loadstone import Backend, OptionError, Region, hookimpl
from tests.models import reference, saved


def test_each_of_eight_ranks_plans_to_read_only_its_rows(llama):
    plans = [loadstone.plan(llama, strategy="fsdp", world_size=8, rank=rank) for rank in range(8)]
    assert not dist.is_initialized()
    assert plans[3]["lm_head.weight"].region == Region(((48, 64), (0, 64)))
    total = sum(parameter.nbytes for parameter in reference(llama).parameters())
    assert [plan.read_bytes for plan in plans] == [total // 8] * 8
    assert "2 LlamaDecoderLayer" in str(plans[0])


def test_hsdp_plans_the_same_rows_for_each_copy(llama):
    plan = loadstone.plan(llama, strategy=HSDP(shard_size=2), world_size=8, rank=5)
    assert plan["lm_head.weight"].region.bounds[0] == (64, 128)
    assert "2 shards in each of 4 copies" in plan.notes[0]


def test_the_variable_names_classes_unless_an_option_does(llama, monkeypatch):
    monkeypatch.setenv("FSDP_TRANSFORMER_CLS_TO_WRAP", "LlamaMLP,LlamaAttention")
    assert "2 LlamaAttention, 2 LlamaMLP." in loadstone.plan(llama, strategy="fsdp").notes[0]
    assert "time: 2 LlamaMLP." in loadstone.plan(llama, strategy=FSDP(wrap="LlamaMLP")).notes[0]
    monkeypatch.setenv("FSDP_TRANSFORMER_CLS_TO_WRAP", "BertLayer")
    with pytest.raises(OptionError, match="CLS_TO_WRAP names 'BertLayer'.*LlamaDecoderLayer"):
        loadstone.plan(llama, strategy="fsdp")


def test_a_low_bit_conv1d_is_cut_by_its_outputs(tmp_path):
    plan = loadstone.plan(saved(tmp_path, "gpt2"), strategy="fsdp", world_size=2, quantize="int4")
    assert plan["transformer.h.0.mlp.c_fc.weight"].held_shape == (64, 128)


class Tiny:
    """A device with room for the computed buffers and little else."""

    @hookimpl
    def select_device(self):
        return Backend("tiny", torch.device("meta"), priority=99, free_memory=lambda: 4096)


def test_offloaded_shards_are_loaded_into_the_memory_of_the_cpu(llama, monkeypatch):
    from loadstone_fsdp import sharding, strategy

    monkeypatch.setattr(sharding, "apply_fsdp", lambda *args, **options: None)
    monkeypatch.setattr(sharding, "as_dtensor", lambda values, empty: values)
    monkeypatch.setattr(strategy, "_apply_ddp", lambda *args, **options: None)
    with pytest.raises(loadstone.ResourceError):
        loadstone.load(llama, strategy="fsdp", plugins=[Tiny()])
    model = loadstone.load(llama, strategy=FSDP(cpu_offload=True), plugins=[Tiny()])
    assert torch.equal(model.lm_head.weight, reference(llama).lm_head.weight)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (lambda: FSDP(wrap="LlamaLayer"), "'LlamaLayer'.*Its classes: .*LlamaDecoderLayer"),
        (lambda: FSDP(wrap=lambda name, module: False), "accepts no module"),
        (lambda: FSDP(wrap=[3]), "wrap must be classes"),
        (lambda: FSDP(unsharded="cross_attn"), "'cross_attn', which matches no parameter"),
        (lambda: FSDP(unsharded=torch.nn.Linear(1, 1)), "no part of this model"),
        (lambda: FSDP(min_params=0), "min_params must be"),
        (lambda: FSDP(cpu_offload="yes"), "True or False"),
        (lambda: DDP(param_dtype="int8"), "param_dtype must be"),
        (lambda: DDP(mesh=[0, 1]), "a DeviceMesh"),
        (lambda: HSDP(shard_size=3), "cannot divide 8"),
        (lambda: "hsdp", r"HSDP\(shard_size=\)"),
        (lambda: ["fsdp", "ddp"], "wrap the model twice"),
        (lambda: FSDP, r"write FSDP\(\)"),
    ],
)
def test_bad_options_are_refused_by_name(llama, strategy, message):
    with pytest.raises(OptionError, match=message):
        loadstone.plan(llama, strategy=strategy(), world_size=8)


def test_a_plan_does_not_keep_its_model_alive(llama):
    models = []

    class Watcher:
        @hookimpl
        def wrap_model(self, model):
            models.append(weakref.ref(model))

    plan = loadstone.plan(llama, strategy="fsdp", world_size=2, plugins=[Watcher()])
    gc.collect()
    assert "2 shards" in plan.notes[0]
    assert [model() for model in models] == [None]
