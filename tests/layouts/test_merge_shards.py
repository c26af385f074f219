import functools
import re

import pytest
import torch
from torch import nn

import loadstone
from loadstone import CheckpointError, LoadstoneWarning, Region, Shard, Step, hookimpl
from tests.llamas import write
from tests.models import assert_identical, randomised, tiny

load = functools.partial(loadstone.load, device="cpu")


@functools.cache
def biased():
    return tiny(attention_bias=True, mlp_bias=True)


def tp_shard(name, tensor, rank, count):
    if re.search(r"[kv]_proj", name) and count > 2:
        return tensor.chunk(2)[rank * 2 // count]
    if re.search(r"([qkv]|gate|up)_proj|embed_tokens|lm_head", name):
        return tensor.tensor_split(count)[rank]
    if re.search(r"(o|down)_proj", name):
        return tensor.tensor_split(count, 1)[rank] if tensor.ndim == 2 else tensor * (rank == 0)
    return tensor


def fsdp_shard(name, tensor, rank, count):
    rows = -(-len(tensor) // count)
    return tensor[rank * rows : (rank + 1) * rows]


def padded_shard(name, tensor, rank, count):
    shard = fsdp_shard(name, tensor, rank, count)
    padding = -(-len(tensor) // count) - len(shard)
    return torch.cat([shard, shard.new_zeros(padding, *shard.shape[1:])])


def replica(name, tensor, rank, count):
    return tensor


def saved(folder, split, count, model=None, file="rank_{rank:02}.safetensors", rename=str):
    model = biased() if model is None else model
    for rank in range(count):
        shards = {rename(n): split(n, t, rank, count) for n, t in model.state_dict().items()}
        write(folder / file.format(rank=rank, count=count), shards)
    if hasattr(model, "config"):
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("split", "count"),
    [
        *[(tp_shard, count) for count in (2, 4, 6)],
        *[(fsdp_shard, count) for count in (2, 3, 12)],
        *[(padded_shard, count) for count in (3, 12)],
        *[(replica, count) for count in (2, 4)],
    ],
)
def test_the_sharding_is_recognised_and_undone(tmp_path, split, count):
    assert_identical(load(saved(tmp_path, split, count)), biased())


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "mixtral", "falcon"])
@pytest.mark.parametrize(("split", "count"), [(fsdp_shard, 4), (padded_shard, 3), (replica, 4)])
def test_other_families(tmp_path, family, split, count):
    model = tiny(family)
    assert_identical(load(saved(tmp_path, split, count, model)), model)


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("consolidated.{rank:02}.pth", ""),
        ("mp_rank_{rank:02}_model_states.pt", ""),
        ("model-rank-{rank}-part-0.safetensors", ""),
        ("rank{rank}.safetensors", ""),
        ("model_world_size_{count}_rank_{rank}.pt", ""),
        ("mp_rank_{rank:02}/model.pt", "mp_rank_*/model.pt"),
    ],
)
def test_the_names_that_tools_give(tmp_path, file, source):
    saved(tmp_path, fsdp_shard, 11, file=file)
    for other in ("optim", "extra_state"):
        write(tmp_path / f"{other}_world_size_11_rank_0.pt", {"step": torch.ones(1)})
    assert_identical(load(tmp_path / source), biased())


def test_a_folder_of_rank_folders_suggests_a_glob(tmp_path):
    with pytest.raises(CheckpointError, match=r"mp_rank_\*/\*\.pt"):
        load(saved(tmp_path, tp_shard, 2, file="mp_rank_{rank:02}/model.pt"))


@pytest.mark.parametrize(("split", "sharding"), [(tp_shard, "tp"), (fsdp_shard, "fsdp")])
def test_other_names_need_to_be_told(tmp_path, split, sharding):
    saved(tmp_path, split, 2, file="part-{rank}.safetensors")
    with pytest.raises(CheckpointError, match="is in both .* checkpoint_sharding="):
        load(tmp_path)
    assert_identical(load(tmp_path, checkpoint_sharding=sharding), biased())


@pytest.mark.parametrize("sharding", [None, "layer"])
def test_ranks_that_hold_different_layers_are_a_union(tmp_path, sharding):
    saved(tmp_path, replica, 0)
    tensors = biased().state_dict()
    for rank in (0, 1):
        own = {name: t for name, t in tensors.items() if ("layers.1." in name) == rank}
        write(tmp_path / f"rank_{rank}.safetensors", own)
    assert_identical(load(tmp_path, checkpoint_sharding=sharding), biased())


def test_a_union_has_no_duplicates(tmp_path):
    with pytest.raises(CheckpointError, match="is in both"):
        load(saved(tmp_path, tp_shard, 2), checkpoint_sharding="layer")


@pytest.mark.parametrize("split", [tp_shard, padded_shard])
@pytest.mark.parametrize(
    "rename", [lambda name: f"module.{name}", lambda name: name.removeprefix("model.")]
)
def test_names_that_later_steps_change(tmp_path, split, rename):
    assert_identical(load(saved(tmp_path, split, 6, rename=rename)), biased())


@pytest.mark.parametrize("split", [tp_shard, fsdp_shard])
@pytest.mark.parametrize(
    ("lost", "message"),
    [(0, "lacks the file of rank 0"), (2, "lacks the file of rank 2"), (3, "file is missing")],
)
def test_a_missing_rank(tmp_path, split, lost, message):
    (saved(tmp_path, split, 4) / f"rank_0{lost}.safetensors").unlink()
    with pytest.raises(CheckpointError, match=message):
        loadstone.plan(tmp_path, device="cpu")


def test_a_stated_world_size_shows_a_missing_last_rank(tmp_path):
    saved(tmp_path, replica, 2, file="model_world_size_3_rank_{rank}.safetensors")
    with pytest.raises(CheckpointError, match="lacks the file of rank 2"):
        loadstone.open_checkpoint(tmp_path)


def test_a_grid_of_ranks_is_refused(tmp_path):
    for replica in (0, 1):
        saved(tmp_path, tp_shard, 2, file=f"dp_rank_{replica}_mp_rank_{{rank}}.safetensors")
    with pytest.raises(CheckpointError, match="several axes"):
        load(tmp_path)
    assert_identical(load(tmp_path / "dp_rank_1_*"), biased())


@pytest.mark.parametrize(
    ("split", "spoilt"),
    [
        (tp_shard, "model.norm.weight"),
        (tp_shard, "model.layers.0.self_attn.o_proj.bias"),
        (tp_shard, "model.layers.1.self_attn.k_proj.weight"),
        (replica, "lm_head.weight"),
    ],
)
def test_replicas_that_disagree_are_an_error_when_read(tmp_path, split, spoilt):
    saved(
        tmp_path,
        lambda n, t, rank, count: split(n, t, rank, count) + (n == spoilt) * (rank == 3),
        4,
    )
    assert loadstone.plan(tmp_path, device="cpu").entries
    with pytest.raises(CheckpointError, match=f"{spoilt} should be the same in rank_0"):
        load(tmp_path)


def test_real_rows_are_not_dropped_as_padding(tmp_path):
    with pytest.raises(CheckpointError, match="not padding"):
        load(saved(tmp_path, fsdp_shard, 4), config={"vocab_size": 126})


def test_a_few_misfits_can_be_initialised_afresh(tmp_path):
    options = {"config": {"vocab_size": 200}, "allow_missing": ["lm_head", "embed_tokens"]}
    with pytest.warns(LoadstoneWarning, match="initialised afresh"):
        model = load(saved(tmp_path, tp_shard, 2), **options)
    assert_identical(model.model.layers, biased().model.layers)


def test_flat_parameters_are_refused(tmp_path):
    for rank in (0, 1):
        write(tmp_path / f"rank_{rank}.safetensors", {"layers.0._flat_param": torch.ones(9)})
    with pytest.raises(CheckpointError, match="flat parameters"):
        load(tmp_path)


def test_the_checkpoint_shows_each_file(tmp_path):
    checkpoint = loadstone.open_checkpoint(saved(tmp_path, tp_shard, 2))
    expected = biased().lm_head.weight[64:]
    assert checkpoint.files == ("rank_00.safetensors", "rank_01.safetensors")
    assert torch.equal(checkpoint.ranks[1]["lm_head.weight"].read(), expected)
    assert torch.equal(checkpoint["rank_01.safetensors:lm_head.weight"].read(), expected)


class ThirdOfThree:
    """Keeps the last third of the columns of `down_proj` and of the rows of `up_proj`."""

    @hookimpl
    def shard_param(self, param):
        dim = {"down_proj": 1, "up_proj": 0}.get(param.name.split(".")[-2])
        if dim is not None and param.attribute == "weight":
            return Shard(Region.whole(param.shape).along(dim, 64, 96))
        return None


@pytest.mark.parametrize(("split", "step"), [(tp_shard, "tp"), (fsdp_shard, "fsdp")])
def test_a_region_reads_only_the_shards_that_it_covers(tmp_path, reads, split, step):
    model = load(saved(tmp_path, split, 4), plugins=[ThirdOfThree()], mmap=False)
    ours, theirs = model.model.layers[1].mlp, biased().model.layers[1].mlp
    assert torch.equal(ours.down_proj.weight, theirs.down_proj.weight[:, 64:])
    assert torch.equal(ours.up_proj.weight, theirs.up_proj.weight[64:])
    entry = next(e for e in loadstone.report(model).entries if "up_proj.weight" in e.name)
    assert (entry.read_bytes, entry.steps) == (32 * 64 * 4, (f"join-{step}-ranks",))
    read = [sum(n for file, _, n in reads if file == f"rank_0{r}.safetensors") for r in (1, 3)]
    assert read[0] < read[1]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.ModuleDict(
            {"first": nn.Linear(8, 24, False), "last": nn.Linear(12, 8, False)}
        )


def gated_shard(name, tensor, rank, count):
    if "first" in name:
        return torch.cat([half.chunk(count)[rank] for half in tensor.chunk(2)])
    return tensor.chunk(count, 1)[rank]


def test_a_fused_weight_is_refused_by_its_name(tmp_path):
    def split(name, tensor, rank, count):
        return tensor.chunk(count)[rank] if "query_key_value" in name else tensor

    with pytest.raises(CheckpointError, match="query_key_value.* fuse several"):
        load(saved(tmp_path, split, 2, tiny("falcon")))


def test_a_fused_weight_is_refused_by_its_shape_until_a_step_unfuses_it(tmp_path):
    def unfuse(tensors, context):
        tensors["gate"], tensors["up"] = tensors.pop("mlp.first.weight").chunk(2)
        return tensors

    def fuse(tensors, context):
        tensors["mlp.first.weight"] = torch.cat([tensors.pop("gate"), tensors.pop("up")])
        return tensors

    class Unfusing:
        @hookimpl
        def adapt_state_dict(self):
            return [Step("unfuse", unfuse, stage="rank"), Step("fuse", fuse)]

    expected = randomised(Gated())
    saved(tmp_path, gated_shard, 2, expected)
    with pytest.raises(CheckpointError, match="mlp.first.weight.* fuse several"):
        load(tmp_path, model_class=Gated)
    options = {"model_class": Gated, "plugins": [Unfusing()]}
    with pytest.raises(CheckpointError, match="do not show how they were cut"):
        load(tmp_path, **options)
    assert_identical(load(tmp_path, checkpoint_sharding="tp", **options), expected)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.score = nn.BatchNorm1d(6), nn.Linear(6, 1)


@pytest.mark.parametrize("split", [fsdp_shard, padded_shard])
def test_fewer_rows_than_ranks_beside_buffers_that_each_rank_has_whole(tmp_path, split):
    def shard(name, tensor, rank, count):
        is_buffer = "running" in name or "tracked" in name
        return tensor + rank if is_buffer else split(name, tensor, rank, count)

    expected = randomised(Small())
    assert_identical(load(saved(tmp_path, shard, 4, expected), model_class=Small), expected)
