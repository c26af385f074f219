import os
from unittest import mock

import pytest

from tests.docs.pages import MANUAL, PAGES
from tests.docs.reader import ROOT, Reader, Unsupported
from tests.docs.samples import samples_of


@pytest.fixture
def follow(tmp_path, monkeypatch):
    def follow(page, prepare=dict, hub=False):
        (tmp_path / "work").mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / "work")
        samples = samples_of(page)
        assert samples
        if not hub:  # A folder that a page lacks must not be looked for on the Hub.
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with mock.patch.dict(os.environ):
            Reader(tmp_path, monkeypatch, prepare(), hub).follow(samples)

    return follow


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_of_a_page_run(follow, page):
    follow(ROOT / page, PAGES[page])


def test_no_page_with_samples_is_left_out():
    assert {page for page in MANUAL if samples_of(ROOT / page)} == {*PAGES}


if ON_THE_HUB := [p for p in PAGES if any("hub" in each.marks for each in samples_of(ROOT / p))]:

    @pytest.mark.hub
    @pytest.mark.parametrize("page", ON_THE_HUB)
    def test_the_samples_that_download_run_too(follow, page):
        follow(ROOT / page, PAGES[page], hub=True)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("```python\n1 / 0\n```", AssertionError, "(?s)page.md:1 fails.*line 2.*ZeroDivision"),
        ("```python fails\n1\n```", AssertionError, "does not fail"),
        ("```python\nprint(1)\n```\n```text output\n2\n```", AssertionError, "no '2'"),
        ("```sh\nloadstone plan ./absent\n```", AssertionError, "no file or folder"),
        ("```sh fails\npip install requests\n```", Unsupported, "pip install requests"),
        ('```python skip="a sketch"\ndef (\n```', SyntaxError, "page.md"),
        ("```python rank=2\n```", ValueError, "'rank' is no mark"),
        ("```python skip\n```", ValueError, "'skip' is no mark"),
    ],
)
def test_a_wrong_sample_is_noticed(follow, tmp_path, text, error, message):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(error, match=message):
        follow(tmp_path / "page.md")


def test_marks_decide_where_a_sample_runs(follow, tmp_path):
    marks = ["", "hub", "device=cpu", "device=absent", 'skip="a sketch"', "ranks=2"]
    code = "import os; open(f'{prefix}%d' + os.environ.get('RANK', ''), 'w').close()"
    blocks = [f"```python {mark}\n{code % number}\n```\n" for number, mark in enumerate(marks)]
    (tmp_path / "page.md").write_text("".join(blocks))
    follow(tmp_path / "page.md", lambda: {"prefix": "ran"})
    assert {path.name for path in tmp_path.glob("work/*")} == {"ran0", "ran2", "ran50", "ran51"}
