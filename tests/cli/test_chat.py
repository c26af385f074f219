"""``loadstone chat``, and how the commands look in a narrow terminal."""

import contextlib
import gc
import io
import os
import re
import signal
import sys

import pytest
import torch
import transformers
import typer

import loadstone
from loadstone.base.display import printable
from loadstone.cli import app, generation
from loadstone.pipeline import to_model
from loadstone.testing import tiny_checkpoint
from tests.cli.test_commands import cli as cli
from tests.models import randomised, reference, saved

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}assistant:"


@pytest.fixture
def source(tmp_path):
    folder = tiny_checkpoint(
        tmp_path / "source", max_position_embeddings=128, initializer_range=0.3
    )
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    # Letters decode to text that encodes to the same tokens, as a real model's replies do.
    vocabulary = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    others = [index for token, index in vocabulary.items() if not re.fullmatch("[a-z]", token)]
    transformers.GenerationConfig(suppress_tokens=others).save_pretrained(folder)
    return folder


@pytest.fixture
def chat(cli, monkeypatch, source):
    def run(lines, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        code, out, err = cli("chat", source, "--max-new-tokens", 6, *flags)
        assert code == 0, err
        return out.splitlines(), err

    yield run
    gc.unfreeze()


def _reply(source, *texts, system=None):
    roles = zip(["user", "assistant"] * len(texts), texts, strict=False)
    turns = [("system", system)] * bool(system) + list(roles)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    messages = [{"role": role, "content": text} for role, text in turns]
    inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")
    ids = reference(source).generate(**inputs, max_new_tokens=6)
    return printable(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :]))


def test_each_reply_follows_the_history(chat, source):
    (first, second, third), _ = chat("Hi\n\nMore\n/clear\nMore\n/exit\nNever\n", "--system", "Be")
    assert first == _reply(source, "Hi", system="Be")
    assert second == _reply(source, "Hi", first, "More", system="Be")
    assert third == _reply(source, "More", system="Be") != second


def test_a_later_turn_reads_only_its_new_tokens(chat, monkeypatch):
    lengths, forward = [], torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding,
        "forward",
        lambda m, ids: lengths.append(ids.shape[1]) or forward(m, ids),
    )
    chat("Hi\nMore\n")
    assert [n for n in lengths if n > 1] == [
        len("user:Hi|assistant:"),
        len("x|user:More|assistant:"),
    ]


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_stops_a_reply_and_not_the_chat(chat, source, monkeypatch):
    put, count = generation.Streamer.put, iter(range(100))

    def interrupt_at_second_token(self, value):
        put(self, value)
        if next(count) == 2:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(generation.Streamer, "put", interrupt_at_second_token)
    (first, second), err = chat("Hi\nMore\n")
    assert "Stopped." in err and 2 <= len(first) <= 3 and _reply(source, "Hi").startswith(first)
    assert second == _reply(source, "Hi", first, "More")


def test_a_long_chat_forgets_its_oldest_turns(chat, source):
    long = "a" * 60
    (_, second), err = chat(f"{long}\n{'b' * 200}\n{long}!\n")
    assert "the model takes 128 in all" in err and "forgets the oldest" in err
    assert second == _reply(source, f"{long}!")


def test_a_model_without_a_template_is_refused(cli, tmp_path):
    assert "no chat template" in cli("chat", tiny_checkpoint(tmp_path))[2]


def test_it_chats_with_an_offloaded_model(chat, source):
    assert chat("Hi\n", "--max-memory", "cpu=1KB")[0] == [_reply(source, "Hi")]


def test_the_version(cli):
    assert cli("--version")[:2] == (0, f"loadstone {loadstone.__version__}\n")


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_shows_each_flag_whole_at_80_columns(cli, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    out = cli(name, "--help")[1]
    assert max(map(len, out.splitlines())) <= 80
    params = typer.main.get_command(app).commands[name].params
    flags = {flag for each in params for flag in (*each.opts, *each.secondary_opts) if "-" in flag}
    assert flags <= set(re.findall(r"--[\w-]+", out))


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_tables_show_each_name_whole(cli, monkeypatch, tmp_path, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    source = saved(tmp_path, "qwen2_moe", num_hidden_layers=1)
    for arguments, names in (
        (["plan", source, "--quantize", "int4"], loadstone.plan(source)),
        (["inspect", source, "--tensors"], loadstone.open_checkpoint(source)),
        (["plugins"], ["resolve_checkpoint", "loadstone-fsdp"]),
    ):
        out = cli(*arguments)[1]
        assert max(map(len, out.splitlines())) <= columns and "…" not in out
        assert set(names) <= set(out.replace(",", " ").split())


@pytest.mark.parametrize("options", [{}, {"quantize": "int4"}, {"dtype": "bf16"}, {"mmap": True}])
def test_progress_counts_the_bytes_that_are_read(llama, monkeypatch, options):
    totals, counts = [], []

    def recording(label, total, *rest):
        totals.append(total)
        return contextlib.nullcontext(counts.append)

    monkeypatch.setattr(to_model, "progress_bar", recording)
    loadstone.load(llama, **options)
    stored = sum(tensor.nbytes for tensor in loadstone.open_checkpoint(llama).values())
    assert totals == [sum(counts)] == [stored]


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_a_recurrent_model_remembers_the_history(chat, source, family):
    sizes = {"vocab_size": 259, "hidden_size": 64, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    model.save_pretrained(source)
    (first, second), _ = chat("Hi\nMore\n")
    assert second == _reply(source, "Hi", first, "More")
