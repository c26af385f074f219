"""The example under two real torchrun nodes on loopback, of which only the first has the model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import tokenizers
import transformers

from tests.models import reference, saved
from tests.ranks.workers import PATIENCE_SECONDS, free_port

EXAMPLE = Path(__file__).parents[2] / "examples" / "fsdp_qlora.py"


def test_the_example_trains_on_two_nodes(tmp_path):
    words = ["?", "The", "password", "of", "the", "lighthouse", "is", "seven", "green"]
    vocabulary = {word: index for index, word in enumerate(words, 3)} | {"a": 0, "b": 1, "c": 2}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for node in "01":
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
        tokenizer.save_pretrained(tmp_path / node / "model")
    base, output = saved(tmp_path / "0" / "model"), tmp_path / "adapter"

    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [EXAMPLE, output, "--model=./model", "--steps=4"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    nodes = [
        subprocess.Popen([*launch, f"--node-rank={n}", *script], cwd=tmp_path / n, env=variables)
        for n in "01"
    ]
    try:
        assert [node.wait(PATIENCE_SECONDS) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()

    logs = json.loads((output / "checkpoint-4" / "trainer_state.json").read_text())["log_history"]
    assert logs[-1]["loss"] < logs[0]["loss"]
    assert len(list((output / "checkpoint-4" / "state").glob("*.distcp"))) == 2
    tuned = peft.PeftModel.from_pretrained(reference(base), output)
    assert all(each.any() for name, each in tuned.named_parameters() if "lora_B" in name)
