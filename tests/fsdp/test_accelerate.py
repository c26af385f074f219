"""A plain accelerate loop, against the same loop in one process with ``from_pretrained``."""

import io
import runpy
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import accelerate
import loadstone_fsdp
import peft
import pytest
import torch
import torch.distributed as dist
from loadstone_fsdp import FSDP
from loadstone_tp import TensorParallel
from safetensors.torch import load_file

import loadstone
from loadstone import CheckpointError, LoadstoneWarning, OptionError
from loadstone.testing import tiny_checkpoint
from tests.fsdp import loops
from tests.fsdp.loops import fresh_accelerate, isolated
from tests.fsdp.training import assert_same
from tests.models import reference, saved
from tests.ranks.workers import Ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "accelerate_loop.py"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    source = saved(folder / "llama", tie_word_embeddings=True)
    return source, loops.with_adapter(source, folder / "adapter")


@isolated
def expected(files, kind, **options):
    model = loops.load_reference(*files, kind)
    return loops.run(loops.prepare(model, **options)), model


@isolated
def first_half(files, kind, strategy, folder, tp=1):
    prepared = loops.prepare(loops.load(*files, kind, strategy), tp > 1, tp)
    curve = loops.run(prepared, stop=2)
    prepared[0].save_state(folder / "checkpoint")
    return curve


@isolated
def second_half(files, kind, strategy, folder, tp=1):
    prepared = loops.prepare(loops.load(*files, kind, strategy), tp > 1, tp)
    accelerator, model = prepared[:2]
    rescaled = pytest.warns(LoadstoneWarning, match="step_scheduler_with_optimizer=False")
    with rescaled if strategy and tp == 1 and accelerator.num_processes != 2 else nullcontext():
        accelerator.load_state(folder / "checkpoint")
    # Each run's scheduler steps once for each of its own copies.
    prepared[-1].scheduler.gamma = 0.7 ** (tp / accelerator.num_processes)
    curve = loops.run(prepared, start=2)
    accelerator.save_model(model, folder / "weights")
    accelerator.unwrap_model(model).save_pretrained(
        folder / "final",
        is_main_process=accelerator.is_main_process,
        state_dict=accelerator.get_state_dict(model),
    )
    return curve


def check_saved(files, kind, folder, trained):
    weights = load_file(folder / "weights" / "model.safetensors")
    fresh = loops.load(*files, kind)
    assert not fresh.load_state_dict(weights, strict=False).unexpected_keys
    assert len(weights) == len(fresh.state_dict()) - 1  # The head is tied.
    if kind == "dense":
        final = reference(folder / "final")
    else:
        final = peft.PeftModel.from_pretrained(
            loops.load_reference(*files, kind).unload(), folder / "final"
        )
    tokens = torch.arange(3, 11)[None]
    assert_same([each(tokens).logits for each in (fresh, final)], trained(tokens).logits)


@pytest.mark.parametrize(
    ("kind", "strategy", "then"),
    [
        ("qlora", None, 1),
        ("qlora", "ddp", 1),
        ("dense", "fsdp", 3),
        ("qlora", "fsdp", 1),
        ("qlora", "tp", 2),
    ],
)
def test_a_loop_trains_resumes_and_saves(ranks, files, tmp_path, kind, strategy, then):
    tp = 2 if strategy == "tp" else 1
    first = ranks(2).run(first_half, files, kind, strategy, tmp_path, tp)
    second = ranks(then).run(second_half, files, kind, strategy, tmp_path, tp)
    curve, trained = expected(files, kind)
    assert_same(first, curve[:2])
    assert_same(second, curve[2:])
    check_saved(files, kind, tmp_path, trained)


def test_tensor_parallel_groups_count_as_one_process_each(ranks, files, tmp_path):
    first = ranks(4).run(first_half, files, "dense", [TensorParallel(size=2), FSDP()], tmp_path, 2)
    second = ranks(2).run(second_half, files, "dense", "ddp", tmp_path)
    curve, _ = expected(files, "dense")
    assert_same(first, curve[:2])
    assert_same(second, curve[2:])


def test_mixed_precision_autocasts_the_forward_pass(ranks, files):
    @isolated
    def run():
        model, dtypes = loadstone.load(files[0], strategy="fsdp"), set()
        model.lm_head.register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype))
        loops.run(loops.prepare(model, mixed_precision="bf16"), stop=1)
        return dtypes

    assert ranks(2).run(run) == [{torch.bfloat16}] * 2


def test_what_the_stock_class_would_get_wrong_is_refused_by_prepare(ranks, files):
    def run():
        for strategy, options, problem in [
            ("tp", {"cpu": True}, "another batch"),
            ("fsdp", {}, "sees 1 of this model's 2 ranks"),
            (FSDP(param_dtype="fp16"), {"cpu": True}, "would not scale the loss"),
            ("ddp", {"cpu": True, "dynamo_backend": "eager"}, "would not compile"),
        ]:
            model = loadstone.load(files[0], strategy=strategy)
            refused = pytest.raises(OptionError, match=f"{problem}.*loadstone_fsdp.Accelerator")
            with fresh_accelerate(), refused:
                accelerate.Accelerator(**options).prepare(model)
        with fresh_accelerate(), pytest.raises(OptionError, match="loaded with strategy="):
            loadstone_fsdp.Accelerator(loadstone.load(files[0]))

    ranks(2).run(run)


def test_no_save_or_load_silently_misses_the_shards(ranks, files, tmp_path):
    @isolated
    def run():
        loops.prepare(loadstone.load(files[0]))[0].save_state(tmp_path / "plain")
        accelerator, model, *_ = prepared = loops.prepare(loadstone.load(files[0], strategy="fsdp"))
        with pytest.raises(CheckpointError, match="saved without a prepared model"):
            accelerator.load_state(tmp_path / "plain")

        earlier = {k: v.clone() for k, v in accelerator.get_state_dict(model).items()}
        loops.run(prepared, stop=1)
        with pytest.raises(loadstone.LoadstoneError, match="only the weights that it holds"):
            model.save_pretrained(tmp_path, is_main_process=not dist.get_rank(), state_dict=earlier)

        second = accelerate.Accelerator(cpu=True)
        second.prepare(model)
        with pytest.raises(OptionError, match="cannot load shards"):
            second.load_state(tmp_path / "plain")
        second.save_state(tmp_path / "second")

        other = loadstone.load(files[0], strategy="fsdp")
        loadstone_fsdp.Accelerator(other).load_state(tmp_path / "second")
        return loadstone.full_state_dict(other), loadstone.full_state_dict(model)

    main, other = ranks(2).run(run)
    torch.testing.assert_close(*main, rtol=0, atol=0)
    assert main[0].keys() == reference(files[0]).state_dict().keys()
    assert other == ({}, {})


@pytest.mark.parametrize("strategy", ["fsdp", "tp"])
def test_full_state_dicts_are_those_of_one_process(ranks, tmp_path, strategy):
    first, second = (saved(tmp_path / str(seed), "mixtral", seed=seed) for seed in (0, 1))

    def run():
        model = loadstone.load(first, strategy=strategy)
        model.load_state_dict(load_file(second / "model.safetensors"))
        low_bit = loadstone.load(first, strategy=strategy, quantize="nf4")
        return loadstone.full_state_dict(model), loadstone.full_state_dict(low_bit)

    whole = reference(second).state_dict(), loadstone.load(first, quantize="nf4").state_dict()
    torch.testing.assert_close(ranks(2).run(run)[0], whole, rtol=0, atol=0)


def test_the_example_resumes_on_another_number_of_ranks(tmp_path):
    source = tiny_checkpoint(tmp_path / "model")

    @isolated
    def run(folder, steps):
        main, printed = runpy.run_path(str(EXAMPLE))["main"], io.StringIO()
        torch.manual_seed(0)
        with redirect_stdout(printed):
            main(tmp_path / folder, str(source), steps)
        return torch.tensor([float(line.split()[-1]) for line in printed.getvalue().splitlines()])

    def on(size, *arguments):
        with Ranks(size) as own:  # The example ends its process group.
            return own.run(run, *arguments)[0]

    curve = on(1, "whole", 4)
    assert curve[-1] < curve[0]
    assert_same([torch.cat([on(2, "resumed", 2), on(1, "resumed", 4)])], curve)
    assert (tmp_path / "resumed" / "adapter" / "adapter_model.safetensors").is_file()
