"""The code samples of a Markdown page.

Every ``python`` and ``sh`` block is a sample. They run in order, in one folder and one namespace.
Words after the language, which readers do not see, say how:

``hub``           It downloads a model, so it runs only in the test that has the marker ``hub``.
``device=NAME``   It is left out on a machine without that device.
``ranks=N``       Python that runs on N ranks, each with a new namespace.
``file=PATH``     It is written there instead of being run. Any language may have this.
``fails``         It must raise, or end with a status other than 0.
``skip="WHY"``    It is never run. Python is still compiled.
``output``        Each of its lines must occur in what the sample before it printed.
"""

import shlex
from dataclasses import dataclass

from markdown_it import MarkdownIt

RUN = ("python", "sh")
FLAGS, SETTINGS = {"hub", "fails", "output"}, {"device", "ranks", "file", "skip"}


@dataclass(frozen=True)
class Sample:
    page: str
    line: int
    language: str
    marks: dict
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def compiled(self):
        """With the page's own line numbers, for tracebacks."""
        return compile("\n" * self.line + self.code, self.page, "exec")


def samples_of(page):
    found = []
    for token in MarkdownIt().parse(page.read_text("utf-8")):
        if token.type != "fence":
            continue
        language, *words = shlex.split(token.info) or [""]
        marks = dict(word.partition("=")[::2] for word in words)
        sample = Sample(str(page), token.map[0] + 1, language, marks, token.content)
        for mark, value in marks.items():
            if mark not in (SETTINGS if value else FLAGS):
                raise ValueError(f"{sample}: {mark!r} is no mark, or its value is wrong.")
        if language in RUN or marks:
            found.append(sample)
    return found
