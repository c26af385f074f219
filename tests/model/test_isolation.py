"""A load beside other threads and forks."""

import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import loadstone
from tests.models import TOKENS, assert_identical, outputs, reference, saved, tiny
from tests.ranks.workers import Ranks
from tests.sweep.compare import differences
from tests.sweep.shrink import tiny_model

PATIENCE = 60


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": False, "seed": 1},
        {"lora": peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), "seed": 1},
    ],
)
def test_another_thread_keeps_its_numbers_and_its_dtype_at_every_step(tmp_path, options):
    tiny_model(transformers.LlavaForConditionalGeneration).save_pretrained(tmp_path)
    seen = []

    def look(*_):
        seen.append(other.submit(lambda: torch.rand(())).result())

    torch.manual_seed(3)
    with ThreadPoolExecutor(1) as other:
        with torch.nn.modules.module.register_module_module_registration_hook(look):
            loadstone.load(tmp_path, dtype="bfloat16", **options)
        look()
    alone = torch.Generator().manual_seed(3)
    assert len(seen) > 100
    assert {each.dtype for each in seen} == {torch.float32}
    assert seen == [torch.rand((), generator=alone) for _ in seen]


@pytest.mark.parametrize(
    "name",
    [
        "XGLMForCausalLM",  # get_default_dtype()
        "Wav2Vec2ForCTC",  # torch.Tensor(size)
        "XLNetLMHeadModel",  # torch.FloatTensor(size)
        "CLIPTextModelWithProjection",  # Hands its own config to _from_config.
        "T5Gemma2ForConditionalGeneration",  # Configs within configs, with dtypes of their own.
    ],
)
def test_dtypes_and_buffers_are_those_of_transformers(tmp_path, name, monkeypatch):
    tiny_model(getattr(transformers, name)).save_pretrained(tmp_path)
    expected = reference(tmp_path, dtype=torch.bfloat16)
    monkeypatch.delattr(torch, "set_default_dtype")
    model = loadstone.load(tmp_path, dtype=torch.bfloat16)
    assert differences(model, expected) == {}
    assert model.config.to_dict() == expected.config.to_dict()


def table(like, dtype):
    return torch.arange(300, dtype=like.dtype), like.to(dtype)


class EveryWay(nn.Module):
    def __init__(self):
        super().__init__()
        steps = torch.arange(300)
        exact = steps.float() / 7
        positions, rounded = table(exact, torch.get_default_dtype())
        dtype = torch.get_default_dtype()
        self.linear = nn.Linear(2, 2, dtype=dtype)
        self.legacy = nn.Parameter(torch.Tensor(2, 3).uniform_())
        buffers = {
            "exact": exact,
            "positions": positions,
            "rounded": rounded,
            "divided": steps / 7,
            "power": 1.01**steps,
            "listed": torch.tensor([0.1, 0.2]),
            "spaced": torch.linspace(0, 1, 9),
            "filled": torch.full((2,), 0.3),
            "chosen": torch.where(steps > 5, 0.1, 0.2),
            "numpy": torch.tensor(exact.numpy()),
            "scaled": torch.Tensor([0.5, 0.25]) * 2,
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)


def test_every_use_of_the_default_dtype_gives_what_torch_gives(tmp_path):
    torch.set_default_dtype(torch.bfloat16)
    try:
        expected = EveryWay()
    finally:
        torch.set_default_dtype(torch.float32)
    save_file(expected.state_dict(), tmp_path / "model.safetensors")
    assert differences(loadstone.load(tmp_path, model_class=EveryWay), expected) == {}


def in_a_child(work):
    """The exit status of a forked child, which an alarm ends if it hangs."""
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        status = 1
        try:
            signal.alarm(PATIENCE)
            work()
            status = 0
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.fixture(scope="module")
def process():
    """One without pytest's threads, and with none of torch's yet."""
    if sys.platform != "linux":
        pytest.skip("forks are safe only on Linux")
    with Ranks(1, lambda *_: {}) as one:
        yield one


def test_a_child_runs_and_loads_after_a_load_and_a_forward_pass(tmp_path, process):
    def scenario(folder):
        torch.set_num_threads(2)
        model = loadstone.load(folder, quantize="int4")
        statuses = [in_a_child(lambda: model(TOKENS))]
        expected = outputs(model)

        def again():
            assert torch.equal(outputs(loadstone.load(folder, quantize="int4")), expected)

        statuses.append(in_a_child(again))
        again()
        return statuses

    assert process.run(scenario, saved(tmp_path, hidden_size=512)) == [[0, 0]]


@pytest.mark.parametrize("pause", ["constructor", "import"])
def test_a_child_loads_though_another_thread_was_in_a_load(llama, tmp_path, process, pause):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(0.5)\nDONE = True")

    def scenario():
        within, forked = threading.Event(), threading.Event()
        sys.path.append(str(tmp_path))

        class Slow(transformers.LlamaForCausalLM):
            def post_init(self):
                first = not within.is_set()
                within.set()
                if pause == "import":
                    assert __import__("slow_to_import").DONE
                elif first:
                    forked.wait(PATIENCE)
                super().post_init()

        def in_the_child():
            assert torch.get_default_dtype() == torch.float32
            assert not ThreadPoolExecutor(1).submit(nn.Linear, 1, 1).result().weight.is_meta
            assert torch.equal(outputs(loadstone.load(llama, model_class=Slow)), expected)

        expected = outputs(tiny())
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(loadstone.load, llama, model_class=Slow, dtype="bf16")
            within.wait(PATIENCE)
            while pause == "import" and "slow_to_import" not in sys.modules:
                forked.wait(0.01)
            status = in_a_child(in_the_child)
            forked.set()
            assert_identical(loading.result(), Slow.from_pretrained(llama, dtype=torch.bfloat16))
        return status

    assert process.run(scenario) == [0]
