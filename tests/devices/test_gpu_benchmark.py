"""The benchmark for accelerators, rehearsed on the CPU with a tiny model."""

import importlib.util
import math
import time

import pytest
import torch

from benchmarks import gpu
from benchmarks.gpu_trial import SCENARIOS, Figures, trial

TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
TINY |= {"num_attention_heads": 2, "max_position_embeddings": 80}
PEER = "transformers + bitsandbytes"


@pytest.fixture
def folder(tmp_path):
    gpu.generate(tmp_path, gpu.SHAPES["smollm2-1.7b"] | TINY, torch.device("cpu"))
    return tmp_path


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_scenario_runs(folder, scenario):
    seconds, peak, rate = trial(scenario, "loadstone", folder, "cpu")
    assert 0 < seconds < math.inf and 0 < rate < math.inf and peak is None


def test_a_missing_peer_is_named_and_the_deadline_is_kept(monkeypatch, folder, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: name == "loadstone" or None)
        entries = gpu.entries_of(["qlora"])
    gpu.measure(entries, folder, "cpu", 3, time.monotonic() + 0.05)
    gpu.print_figures(entries)
    gpu.print_goals(entries)
    printed = capsys.readouterr().out
    assert "| qlora | loadstone | out of time |" in printed
    assert f"| qlora | {PEER} | bitsandbytes is not installed |" in printed
    assert f"| QLoRA step | {PEER} | not measured | 1 |" in printed


def test_a_ratio_above_one_means_that_loadstone_is_better(capsys):
    ours = [Figures(9, 100, 1), Figures(1, 100, 60), Figures(2, 100, 70)]
    runs = {"loadstone": ours, PEER: [Figures(8, 50, 20)], "another": [Figures(1, 1, 1000)]}
    gpu.print_goals([gpu.Entry(s, n, runs=r) for s in ("int4", "qlora") for n, r in runs.items()])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]
    assert [row[2] for row in rows] == ["4.00", "3.00", "4.00", "0.50"]
