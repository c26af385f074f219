import pytest
import transformers

from loadstone import LocalFile
from tests.models import saved
from tests.ranks.workers import Ranks

transformers.logging.disable_progress_bar()


@pytest.fixture
def llama(tmp_path):
    """A folder with a tiny Llama in it, which the test may change."""
    return saved(tmp_path / "llama")


@pytest.fixture(scope="session")
def ranks():
    """``ranks(3).run(function, ...)`` calls a function on three ranks that outlive the test."""
    pools = {}

    def of_size(size):
        if size not in pools or not pools[size].alive:
            pools[size] = Ranks(size)
        return pools[size]

    yield of_size
    for pool in pools.values():
        pool.close()


@pytest.fixture
def reads(monkeypatch):
    """Every range read from a local file, as (file name, offset, length)."""
    log, read_into = [], LocalFile.read_into

    def recording(self, ranges):
        log.extend((self.path.name, offset, len(buffer)) for offset, buffer in ranges)
        read_into(self, ranges)

    monkeypatch.setattr(LocalFile, "read_into", recording)
    return log
