"""Where fresh values come from when no seed is given."""

import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import loadstone
from tests.models import saved

pytestmark = pytest.mark.filterwarnings("ignore:.*initialised afresh", "ignore:.*does not use")

HEAD = {"model_class": "AutoModelForSequenceClassification"}
FRESH = {
    "score.weight": HEAD,
    "lm_head.weight": {"weights": False},
    "q_proj.lora_A.default.weight": {"lora": peft.LoraConfig(target_modules=["q_proj"])},
}


def fresh(folder, name="score.weight", **options):
    model = loadstone.load(folder, **FRESH[name], **options)
    return next(p for key, p in model.named_parameters() if key.endswith(name)).tolist()


@pytest.mark.parametrize("name", FRESH)
def test_fresh_values_follow_torchs_seed(llama, name):
    runs = []
    for seed in (1, 1, 2):
        transformers.set_seed(seed)
        runs.append([fresh(llama, name), fresh(llama, name, seed=None)])
    assert runs[0] == runs[1]
    assert len({str(values) for values in (*runs[0], *runs[2])}) == 4


@pytest.mark.parametrize("name", FRESH)
def test_a_given_seed_ignores_torchs_and_leaves_it_alone(llama, name):
    torch.manual_seed(1)
    first = fresh(llama, name, seed=0)
    state = torch.manual_seed(2).get_state()
    assert fresh(llama, name, seed=0) == first != fresh(llama, name, seed=1)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_generator_is_untouched_unless_something_is_fresh(llama, tmp_path):
    state = torch.get_rng_state()
    loadstone.load_into(loadstone.load(llama), llama)
    loadstone.plan(llama, weights=False)
    loadstone.convert(llama, tmp_path / "out", quantize="int4")
    assert torch.equal(torch.get_rng_state(), state)


def test_convert_writes_the_head_that_load_gives(llama, tmp_path):
    torch.manual_seed(5)
    loadstone.convert(llama, tmp_path / "out", **HEAD)
    written, following = load_file(tmp_path / "out" / "model.safetensors"), fresh(llama)
    torch.manual_seed(5)
    assert written["score.weight"].tolist() == fresh(llama) != following


def test_loads_that_overlap_get_different_heads(llama):
    both = threading.Barrier(2, timeout=60)

    class Meeting:
        @loadstone.hookimpl
        def wrap_model(self):
            both.wait()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: fresh(llama, plugins=[Meeting()]), range(2))
    assert first != second


def test_ranks_with_different_seeds_take_the_first_ones(tmp_path, ranks):
    def on_each(folder):
        torch.manual_seed(7 + int(os.environ["RANK"]))
        with warnings.catch_warnings(action="ignore"):
            return fresh(folder, strategy="tp")

    results = ranks(2).run(on_each, saved(tmp_path))
    torch.manual_seed(7)
    assert results == [fresh(tmp_path)] * 2
