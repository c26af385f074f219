"""From a URL to the store that serves it, with requests that are retried and explained."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

import fsspec

from loadstone import CheckpointError, without_secrets
from loadstone.builtin.objectstore.retrying import retrying
from loadstone.builtin.objectstore.s3 import S3Store
from loadstone.builtin.objectstore.store import Store
from loadstone.builtin.objectstore.web import WebStore

T = TypeVar("T")

_PACKAGES = {
    "s3": "s3fs",
    "s3a": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "http": "aiohttp",
    "https": "aiohttp",
}


class Connection:
    """A store, and `start`, the path in it that the URL names."""

    def __init__(self, url: str):
        self._url = url
        name = without_secrets(url)
        protocols = re.findall(r"(?:^|::)([A-Za-z][\w+.-]*)(?=://|::)", name)
        for protocol in protocols:
            _check_installed(protocol, name)
        if protocols in (["s3"], ["s3a"], ["gs"], ["gcs"]) and _has_user(url):
            raise CheckpointError(
                f"The URL of {name} holds credentials, which {_PACKAGES[protocols[0]]} does "
                "not take from there. Give them in the environment or in fsspec's config."
            )
        self.store, self.start = self.ask(self._open, name)
        self.is_local = "file" in self.store.protocols and len(protocols) == 1
        self.is_web = isinstance(self.store, WebStore)
        self.has_buckets = bool(self.store.protocols & {"s3", "gs"})
        if self.is_local and not Path(self.start).exists():
            self.start = unquote(self.start)  # As Path.as_uri() writes it; fsspec does not decode.

    def _open(self) -> tuple[Store, str]:
        # An instance of our own has no stale listings, and nobody else sees its settings change.
        if self._url.startswith(("http://", "https://")):
            web = WebStore(fsspec.filesystem("http", skip_instance_cache=True), self._url)
            return web, web.start
        fs, path = fsspec.core.url_to_fs(self._url, skip_instance_cache=True)
        is_s3 = type(fs).__module__.startswith("s3fs.")
        return S3Store(fs) if is_s3 else Store(fs), path.rstrip("/")

    def ask(self, action: Callable[[], T], name: str) -> T:
        return retrying(action, name, self._url)


def _has_user(url: str) -> bool:
    return bool(re.match(r"\w+://([^/]*|[^/]*:.*)@", url))


def _check_installed(protocol: str, name: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        if package := _PACKAGES.get(protocol):
            remedy = f"the package {package}: run `pip install {package}`"
        else:
            remedy = f"a package that is not installed: {str(error).rstrip('.')}"
        raise CheckpointError(f"Reading {name} needs {remedy}.") from error
    except ValueError as error:
        raise CheckpointError(
            f"Cannot open {name}: neither a plugin nor fsspec knows the protocol {protocol!r}."
        ) from error
