"""The estimate of a training step, beside the allocator's record of a real one."""

import json
import math
import warnings

import peft
import pytest
import torch
import transformers
from loadstone_fsdp import DDP, FSDP
from torch.profiler import ProfilerActivity, profile

import loadstone
from loadstone import Lora, OptionError, Training
from tests.cli.test_commands import cli  # noqa: F401
from tests.models import saved

BATCH = {"batch_size": 4, "sequence_length": 48}
TOLERANCE = 0.05


def lora(**fields):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | fields)


def measured_peak(model, step):
    """The model's bytes, and the most that the allocator held during two real steps."""
    if step.gradient_checkpointing:
        with warnings.catch_warnings(action="ignore"):
            model.gradient_checkpointing_enable({"use_reentrant": False})
    trained = [param for param in model.train().parameters() if param.requires_grad]
    optimizer = {
        "adamw_torch_fused": lambda: torch.optim.AdamW(trained, fused=True),
        "adamw_torch": lambda: torch.optim.AdamW(trained),
        "adafactor": lambda: transformers.Adafactor(trained),
        "sgd": lambda: torch.optim.SGD(trained),
    }[step.optimizer]()
    shape = (step.batch_size, step.sequence_length)
    ids = torch.randint(3, 100, shape, generator=torch.Generator().manual_seed(0))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(2):
            for _ in range(1 + step.gradient_accumulation):
                with torch.autocast("cpu", torch.bfloat16, enabled=step.autocast is not None):
                    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    held = (getattr(param, "_local_tensor", param) for param in model.parameters())
    return sum(param.nbytes for param in held) + int(sizes.cumsum(0).max())


@pytest.mark.parametrize(
    ("family", "options", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"gradient_checkpointing": True, "gradient_accumulation": True}),
        ("llama", {}, {"batch_size": 1, "sequence_length": 4, "optimizer": "adamw_torch"}),
        ("llama", {}, {"batch_size": 1, "sequence_length": 4, "optimizer": "adafactor"}),
        ("llama", {"attn_implementation": "eager", "freeze": "mlp"}, {"optimizer": "sgd"}),
        ("llama", {"lora": lora(modules_to_save=["norm"])}, {"autocast": "bf16"}),
        ("llama", {"lora": lora(), "quantize": "nf4"}, {}),
        ("mixtral", {}, {}),
        ("mixtral", {"lora": lora()}, {"gradient_checkpointing": True}),
        ("mixtral", {"config": {"_experts_implementation": "eager"}}, {}),
        ("gpt2", {}, {}),
        ("t5", {}, {}),
    ],
)
def test_the_peak_is_that_of_a_real_step(tmp_path, family, options, settings):
    source, step = saved(tmp_path, family), Training(**BATCH | settings)
    planned = loadstone.plan(source, device="cpu", train=step, **options).training
    model = loadstone.load(source, device="cpu", **options)
    trained = [param for param in model.parameters() if param.requires_grad]
    assert planned.trainable_parameters == sum(param.numel() for param in trained)
    assert planned.gradient_bytes == sum(param.nbytes for param in trained)
    assert planned.tensor_bytes == pytest.approx(measured_peak(model, step), rel=TOLERANCE)


def real_rank(source, strategy, options, step):
    model = loadstone.load(source, device="cpu", strategy=strategy, **options)
    return measured_peak(model, step)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("fsdp", {}),
        (FSDP(reshard_after_forward=False, activation_checkpointing=True), {}),
        (FSDP(param_dtype="bf16", reduce_dtype="fp32"), {}),
        ("fsdp", {"lora": lora(), "quantize": "nf4"}),
        (DDP(), {}),
        ("tp", {}),
    ],
)
def test_each_ranks_peak_is_that_of_a_real_step(ranks, tmp_path, strategy, options):
    source, step = saved(tmp_path, num_hidden_layers=4), Training(sequence_length=48)
    for rank, measured in enumerate(ranks(2).run(real_rank, source, strategy, options, step)):
        plan = loadstone.plan(
            source, device="cpu", strategy=strategy, world_size=2, rank=rank, train=step, **options
        )
        # When gloo's threads free their buffers varies from run to run.
        assert plan.training.tensor_bytes == pytest.approx(measured, rel=0.15)


@pytest.fixture
def experts(tmp_path):
    """Only the config of a model whose every stack of experts has terabytes."""
    sizes = {"hidden_size": 1 << 14, "moe_intermediate_size": 1 << 14, "num_experts": 1 << 12}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, dtype="bfloat16", **sizes)
    config.save_pretrained(tmp_path)
    return tmp_path


def test_a_config_is_enough_and_nothing_is_allocated(experts):
    options = {"strategy": "fsdp", "world_size": 8, "lora": lora(r=1024), "device": "cpu"}
    state = torch.get_rng_state()
    plan = loadstone.plan(experts, train=True, memory="80GiB", **options)
    assert torch.equal(state, torch.get_rng_state())
    adapters = sum(math.prod(each.shape) for each in plan.entries if each.origin == "adapter")
    assert adapters > 1 << 38
    assert plan.training.gradient_bytes == adapters * 4 // 8
    assert plan.training.gathered_bytes > 3 * 2 << 40
    assert plan.fits is False
    assert "from the config alone" in plan.warnings[-1]
    with pytest.raises(loadstone.CheckpointError, match="holds no weights"):
        loadstone.plan(experts, **options)


def test_an_accelerator_keeps_no_attention_scores_for_dropout(tmp_path):
    def activations(device, length):
        step = Training(sequence_length=length, gradient_checkpointing=True)
        with warnings.catch_warnings(action="ignore"):
            return loadstone.plan(source, device=device, train=step).training.activation_bytes

    source = saved(tmp_path, attention_dropout=0.1)
    assert activations("cuda", 8192) == pytest.approx(2 * activations("cuda", 4096), rel=0.01)
    assert activations("cpu", 8192) > 3 * activations("cpu", 4096)


def test_offloaded_shards_leave_the_device(llama):
    with warnings.catch_warnings(action="ignore"):
        options = {"device": "cuda", "world_size": 2, "train": True}
        kept = loadstone.plan(llama, strategy="fsdp", **options).training
        moved = loadstone.plan(llama, strategy=FSDP(cpu_offload=True), **options).training
    assert moved.gradient_bytes == moved.optimizer_bytes == 0
    assert moved.offloaded_bytes + moved.weight_bytes == (
        kept.weight_bytes + kept.gradient_bytes + kept.optimizer_bytes
    )


def test_a_strategy_that_does_not_simulate_itself_is_named(llama):
    class Plugin:
        @loadstone.hookimpl
        def wrap_model(self):
            return loadstone.ModelChange("own", lambda _: None, stage="fsdp", strategy="own")

    plan = loadstone.plan(llama, strategy="own", plugins=[Plugin()], train=True)
    assert "'own' does not simulate itself" in plan.warnings[-1]


def test_a_plan_takes_and_refuses_the_adapters_that_a_load_does(llama, tmp_path):
    options = {"strategy": "fsdp", "world_size": 2}
    with pytest.raises(OptionError, match="come from the base's weights"):
        loadstone.plan(llama, lora=lora(use_dora=True), **options)
    loadstone.load(llama, lora=lora(use_dora=True)).save_pretrained(adapter := tmp_path / "dora")
    plan = loadstone.plan(llama, lora=Lora(adapter, trainable=True), train=True, **options)
    assert any("magnitude" in name for name in plan)


def test_what_cannot_be_estimated_is_refused(llama, tmp_path):
    with pytest.raises(OptionError, match="Nothing in this model trains"):
        loadstone.plan(llama, train=True, freeze="*")
    with pytest.raises(OptionError, match="reads tokens"):
        loadstone.plan(saved(tmp_path / "whisper", "whisper"), train=True)
    with pytest.raises(OptionError, match="fails on 1 x 1024 tokens"):
        loadstone.plan(saved(tmp_path / "bert", "bert"), train=True)
    with pytest.raises(OptionError, match=r"It is for plan\(\)"):
        loadstone.load(llama, train=True)


@pytest.mark.parametrize(
    ("given", "count"), [("80GiB", 80 << 30), ("1.5 gb", 15 * 10**8), (4096, 4096), ("7", 7)]
)
def test_memory_takes_sizes(given, count):
    assert loadstone.LoadRequest("source", memory=given).memory_bytes == count


def test_the_command_gives_what_the_function_does(cli, llama):  # noqa: F811
    flags = ["--strategy", "fsdp", "--world-size", 2, "--train", "--batch-size", 3]
    flags += ["--lora", "r=2,target_modules=q_proj,v_proj,lora_dropout=0.1"]
    flags += ["--sequence-length", 16, "--optimizer", "adamw_8bit", "--gradient-checkpointing"]
    step = Training(
        batch_size=3, sequence_length=16, optimizer="adamw_8bit", gradient_checkpointing=True
    )
    adapter = lora(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    plan = loadstone.plan(llama, strategy="fsdp", world_size=2, lora=adapter, train=step)
    code, out, _ = cli("plan", llama, *flags, "--memory", plan.needed_bytes, "--json")
    assert (code, json.loads(out)["fits"]) == (0, True)
    assert json.loads(out)["training"] == plan.to_dict()["training"]
    code, out, _ = cli("plan", llama, *flags, "--memory", plan.needed_bytes - 1)
    assert code == 1
    assert "No: rank 0 needs" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 2", "Without --train"),
        ("--world-size 2", "Without --strategy"),
        ("--tp 2 --strategy fsdp", "is short for"),
        ("--memory lots", "such as 80GiB"),
        ("--memory 0", "such as 80GiB"),
        ("--train --optimizer lion", "adamw_torch_fused"),
        ("--train --sequence-length 0", "at least 1"),
        ("--lora rank=4", "no field"),
        ("--lora {r", "not valid JSON"),
        ("--lora r=4,target_modules=absent", "absent"),
    ],
)
def test_wrong_flags_are_explained(cli, llama, flags, message):  # noqa: F811
    code, _, error = cli("plan", llama, *flags.split())
    assert code == 1
    assert message in error
