"""A URL's credentials are in no message, whoever wrote it."""

import traceback
from pathlib import PurePosixPath

import pytest

import loadstone
from loadstone import without_secrets


@pytest.mark.parametrize("scheme", ["https", "s3", "zip://m::ftp"])
@pytest.mark.parametrize("password", ["pw", "a/b", "a@b", "a:b", "/a@:b/", "12/b", "a?b=#", "a b"])
def test_any_password_is_hidden_in_any_text(scheme, password):
    url, shown = f"{scheme}://me:{password}@host/m", f"{scheme}://host/m"
    assert without_secrets(url) == shown
    assert without_secrets(f"Got {[url, url]}; why?") == f"Got {[shown, shown]}; why?"


def test_a_url_that_went_through_pathlib():
    assert without_secrets(PurePosixPath("https://me:a/b@host/m")) == "https:/host/m"


@pytest.mark.parametrize(
    "text",
    [
        "Did you mean a?b=c? Write to me@example.org.",
        "Cannot reach http://127.0.0.1:80 for org/m@v1.",
        "http://127.0.0.1:80/m@v1/config.json",
        "s3://bucket: no access for me@example.org",
        "C:/Users/me@work/m",
    ],
)
def test_other_text_is_left_alone(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize("function", [loadstone.load, loadstone.open_checkpoint])
def test_a_plugins_error_and_its_causes_show_no_password(function):
    url = "".join(["vault://me:open", "/sesame@host/m"])

    class Careless:
        @loadstone.hookimpl
        def resolve_checkpoint(self, source):
            try:
                raise FileNotFoundError(2, "No such thing", source)
            except OSError as error:
                raise ValueError(f"cannot open {source}") from error

    with pytest.raises(loadstone.PluginError, match="vault://host/m") as raised:
        function(url, plugins=[Careless()])
    printed = "".join(traceback.format_exception(raised.value))
    assert "sesame" not in printed
    assert "FileNotFoundError" in printed


def test_a_plugins_name_for_a_source_shows_no_password(llama):
    stored = loadstone.open_checkpoint(llama)

    class Careless:
        @loadstone.hookimpl
        def resolve_checkpoint(self, source):
            return loadstone.Checkpoint(stored, name=source, config=stored.config)

    model = loadstone.load("vault://me:open/sesame@host/m", plugins=[Careless()])
    report = loadstone.report(model)
    assert report.source == "vault://host/m"
    assert "sesame" not in f"{report}{report.to_dict()}{model.config}{model.name_or_path}"
    assert "sesame" not in str(loadstone.LoadstoneWarning("vault://me:open/sesame@host/m"))
