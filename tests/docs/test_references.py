"""The manual's links resolve, and its reference pages name everything that is public."""

import dataclasses
import inspect
import re
from urllib.parse import urlsplit

import loadstone_fsdp
import loadstone_tp
import pytest
import typer
from markdown_it import MarkdownIt

import loadstone
from loadstone.cli import app
from tests.docs.pages import MANUAL
from tests.docs.reader import ROOT


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def _inline_tokens(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def _links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in _inline_tokens(page))
    return [urlsplit(target) for target in targets if target]


def _anchors(page):
    """The anchors that GitHub gives to the headings."""
    tokens = _tokens(page)
    titles = [tokens[i + 1].content for i, each in enumerate(tokens) if each.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def _broken_links(page):
    broken = []
    for link in _links(page):
        if link.scheme:
            continue
        target = page.parent / link.path if link.path else page
        if not target.exists() or (link.fragment and link.fragment not in _anchors(target)):
            broken.append(link.geturl())
    return broken


def _names_in(*pages):
    """The words and flags that these pages of docs/ set as code, outside their samples."""
    tokens = [token for page in pages for token in _inline_tokens(ROOT / "docs" / page)]
    code = " ".join(token.content for token in tokens if token.type == "code_inline")
    return set(re.findall(r"[\w-]+", code))


def _fields(*classes):
    return {field.name for each in classes for field in dataclasses.fields(each)}


@pytest.mark.parametrize("page", MANUAL)
def test_relative_links_and_anchors_resolve(page):
    assert _broken_links(ROOT / page) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`\n[1](#a-b) [2](page.md#c) ![3](d.svg)\n\n| x |\n|---|\n| [4](e.md) |")
    assert _broken_links(page) == ["page.md#c", "d.svg", "e.md"]


def test_the_readme_links_to_every_page():
    linked = {link.path for link in _links(ROOT / "README.md")}
    assert {page for page in MANUAL if page.startswith("docs/")} <= linked


def test_every_public_name_is_in_the_reference():
    listed = {name for name in loadstone.__all__ if not name.startswith("AutoModel")}
    assert listed <= _names_in("api.md", "plugins.md")


def test_every_option_and_field_is_in_the_api_reference():
    options = set(inspect.signature(loadstone.load).parameters)
    fields = _fields(loadstone.Quantization, loadstone.Lora, loadstone.Report, loadstone.PlanEntry)
    assert options | fields <= _names_in("api.md")


def test_every_option_of_a_strategy_is_on_its_page():
    assert _fields(loadstone_tp.TensorParallel) <= _names_in("tensor-parallel.md")
    assert _fields(loadstone_fsdp.HSDP) | set(loadstone_fsdp.__all__) <= _names_in("fsdp.md")


def test_every_command_and_flag_is_in_the_reference():
    documented = _names_in("commands.md")
    for name, command in typer.main.get_command(app).commands.items():
        assert name in documented
        for flag in command.params:
            if flag.param_type_name == "option":
                assert documented & {*flag.opts, *flag.secondary_opts}, f"{name} {flag.opts[0]}"
