"""The progress bars count a low-bit weight that no file holds at its packed size."""

from contextlib import contextmanager

from safetensors.torch import load_file

import loadstone
from loadstone.pipeline import to_model
from loadstone.saving import writer
from tests.lowbit.encoded_models import EncodedSource


def test_loading_and_saving_count_the_bytes_that_are_held_and_written(tmp_path, monkeypatch):
    counts = {}

    @contextmanager
    def progress_bar(label, total, *_):
        steps = []
        yield steps.append
        counts[label] = total, sum(steps)

    for module in (to_model, writer):
        monkeypatch.setattr(module, "progress_bar", progress_bar)
    model = EncodedSource("nf4").load(device="cpu")
    loadstone.save(model, tmp_path)
    held = sum(each.nbytes for each in model.parameters())
    written = sum(each.nbytes for each in load_file(tmp_path / "model.safetensors").values())
    assert counts == {"Loading": (held, held), "Saving": (written, written)}
