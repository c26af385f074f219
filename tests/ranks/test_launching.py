"""What the launcher says of a rank that ended, from the record that torchrun keeps of it."""

import signal

import pytest
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure, record

from loadstone.cli.torchrun import _explained


def failure_of(error, file, monkeypatch):
    def work():
        raise error

    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(file))
    monkeypatch.setattr("faulthandler.enable", lambda **_: None)
    with pytest.raises(type(error)):
        record(work)()
    return ProcessFailure(1, 1, 1, str(file))


def test_an_error_comes_with_its_cause(tmp_path, monkeypatch):
    failure = failure_of(ValueError("no such token"), tmp_path / "error.json", monkeypatch)
    text = str(_explained(1, failure))
    assert text.startswith("Rank 1 failed")
    assert text.endswith("ValueError: no such token")


def test_a_closed_pipe_is_no_ranks_fault(tmp_path, monkeypatch):
    failure = failure_of(BrokenPipeError(32, "Broken pipe"), tmp_path / "error.json", monkeypatch)
    assert isinstance(_explained(0, failure), BrokenPipeError)


def test_a_signal_is_named(tmp_path):
    failure = ProcessFailure(1, 1, -signal.SIGKILL, str(tmp_path / "absent.json"))
    assert str(_explained(1, failure)) == "Rank 1 ended with signal SIGKILL."
