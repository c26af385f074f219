import pytest
import transformers

from loadstone import LocalFile
from tests.models import saved

transformers.logging.disable_progress_bar()


@pytest.fixture
def llama(tmp_path):
    """A folder with a tiny Llama in it, which the test may change."""
    return saved(tmp_path / "llama")


@pytest.fixture
def reads(monkeypatch):
    """Every range read from a local file, as (file name, offset, length)."""
    log, read_into = [], LocalFile.read_into

    def recording(self, ranges):
        log.extend((self.path.name, offset, len(buffer)) for offset, buffer in ranges)
        read_into(self, ranges)

    monkeypatch.setattr(LocalFile, "read_into", recording)
    return log
