import hashlib
import json
import re
import signal
import subprocess
import sys
import warnings

import pytest
import torch

import loadstone
from loadstone.cli import main
from tests.models import edit_weights, saved

COMMAND = [sys.executable, "-m", "loadstone"]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def cli(monkeypatch, capsys):
    monkeypatch.delenv("COLUMNS", raising=False)  # readline sets it for pytest's workers.

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["loadstone", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop, warnings.catch_warnings():
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.hub
def test_run_streams_an_answer_and_reports_its_figures():
    arguments = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--quantize", "int4"]
    arguments += ["--prompt", "Why is the sky blue?", "--max-new-tokens", "40"]
    result = subprocess.run([*COMMAND, "run", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search("light|scatter", result.stdout)
    assert "Loading" in result.stderr
    assert re.search(r"Loaded in [\d.]+ s.*peak memory [\d.]+ .iB.* [\d.]+ tokens/s", result.stderr)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        ("openai-community/gpt2", "Monday, Tuesday, Wednesday,", " Thursday"),
        ("google-t5/t5-small", "translate English to German: The house", "Das Haus"),
    ],
)
def test_run_without_a_chat_template(cli, name, prompt, answer):
    code, out, _ = cli("run", name, "--prompt", prompt, "--max-new-tokens", 3, "--temperature", 0)
    assert code == 0
    assert out.startswith(answer)


def test_run_refuses_what_cannot_answer_before_reading_it(cli, llama, tmp_path, reads):
    assert "no tokenizer" in cli("run", llama, "--prompt", "hi", "--quantize", "int4")[2]
    bert = saved(tmp_path / "bert", "bert")
    assert "does not generate" in cli("run", bert, "--prompt", "hi", "--quantize", "int4")[2]
    assert max(offset for _, offset, _ in reads) <= 8


def test_an_error_has_no_traceback(llama):
    edit_weights(llama, lambda tensors: tensors.pop(UP))
    result = subprocess.run([*COMMAND, "plan", llama], capture_output=True, text=True)
    assert result.returncode == 1
    assert UP in result.stderr
    assert "Traceback" not in result.stderr


def test_ctrl_c_ends_the_command_while_a_read_is_stuck(llama):
    script = (
        "import time, loadstone, loadstone.cli\n"
        "read = loadstone.LocalFile.read_into\n"
        "def stuck(self, ranges):\n"
        "    if len(ranges[0][1]) == 96 * 64 * 4: print(flush=True), time.sleep(600)\n"
        "    read(self, ranges)\n"
        "loadstone.LocalFile.read_into = stuck\n"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "loadstone.cli.main()"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, "verify", llama], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        try:
            assert process.communicate(timeout=120)[1].strip() == "Interrupted."
        finally:
            process.kill()
    assert process.returncode == 130


def test_plan_folds_layers_and_gives_json(cli, llama):
    arguments = ["plan", llama, "--quantize", "int4", "--skip", "layers.0.mlp", "--group-size", 64]
    code, out, _ = cli(*arguments)
    assert code == 0
    assert re.search(r"model\.layers\.\{0-1\}\.self_attn\.q_proj\.weight +64x64 +int4/g64", out)
    assert re.search(r"model\.layers\.0\.mlp\.up_proj\.weight .*dense: skipped", out)
    assert re.search(r"To read +305\.2 KiB", out)
    plan = json.loads(cli(*arguments, "--json")[1])
    assert plan["read_bytes"] == sum(t.nbytes for t in loadstone.open_checkpoint(llama).values())


def test_plugins_lists_the_built_ins(cli):
    listed = {info["name"]: info for info in json.loads(cli("plugins", "--json")[1])}
    assert listed["cpu"]["hooks"] == ["select_device"]
    assert re.search(r"safetensors .*resolve_checkpoint +active", cli("plugins")[1])


@pytest.mark.parametrize("command", [["plan"], ["inspect", "--tensors"], ["verify"]])
def test_names_from_a_checkpoint_stay_text(cli, llama, command):
    name = "[/bold][red]x\x1b[2J"
    edit_weights(llama, lambda tensors: tensors.update({name: torch.tensor(float("nan"))}))
    out = cli(*command, llama)[1]
    assert "[/bold][red]x\\x1b[2J" in out
    assert "\x1b" not in out


def test_inspect_reports_from_headers_alone(cli, llama, reads):
    code, out, _ = cli("inspect", llama, "--json")
    found = json.loads(out)
    assert (code, found["format"], found["layout"], found["problems"]) == (
        0,
        "safetensors",
        "hf",
        [],
    )
    assert found["files"] == {"model.safetensors": (llama / "model.safetensors").stat().st_size}
    assert found["dtypes"] == {"float32": {"tensors": 21, "elements": 78144, "bytes": 312576}}
    assert max(offset for _, offset, _ in reads) <= 8

    edit_weights(llama, lambda tensors: tensors.pop(UP))
    code, out, _ = cli("inspect", llama)
    assert code == 1
    assert re.search(f"(?s)safetensors.*float32.*Problem:.*{UP}", out)
    (llama / "model.safetensors").write_bytes(b"")
    assert "model.safetensors is empty" in cli("inspect", llama)[1]


def test_verify_finds_nans(cli, llama):
    assert cli("verify", llama)[0] == 0
    edit_weights(llama, lambda tensors: tensors[UP][5, :3].fill_(float("nan")))
    code, out, _ = cli("verify", llama)
    assert code == 1
    assert f"{UP} holds 3 NaN" in out


@pytest.mark.parametrize("known", ["SHA256SUMS", "checklist.chk", "cache"])
def test_verify_finds_one_flipped_bit(cli, llama, known):
    path = llama / "model.safetensors"
    data = bytearray(path.read_bytes())
    digest = hashlib.new("md5" if known == "checklist.chk" else "sha256", data).hexdigest()
    if known == "cache":
        (llama / "blobs").mkdir()
        path.symlink_to(path.rename(llama / "blobs" / digest))
    else:
        (llama / known).write_bytes(f"\ufeff{digest} *model.safetensors\r\n".encode())
    assert json.loads(cli("verify", llama, "--json")[1])["files"][0]["matches"] is True
    data[-4] ^= 1
    path.write_bytes(data)
    code, out, _ = cli("verify", llama)
    assert code == 1
    assert re.search(f"model.safetensors has the .* gives {digest}", out)
