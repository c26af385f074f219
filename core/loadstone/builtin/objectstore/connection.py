"""The store that serves a URL, and the retrying of requests to it."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

import fsspec

from loadstone import CheckpointError, LoadstoneError, without_secrets
from loadstone.builtin.objectstore.errors import translate_error
from loadstone.builtin.objectstore.s3 import S3Store
from loadstone.builtin.objectstore.store import Store
from loadstone.builtin.objectstore.web import WebStore

T = TypeVar("T")

#: The longest wait, in seconds, before each further try.
PAUSES: tuple[float, ...] = (0.25, 0.5, 1, 2, 4)

_HAS_USER = re.compile(r"\w+://([^/]*|[^/]*:.*)@")
_JITTER = random.SystemRandom()  # This leaves the caller's random state alone.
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
        if protocols in (["s3"], ["s3a"], ["gs"], ["gcs"]) and _HAS_USER.match(url):
            raise CheckpointError(
                f"The URL of {name} holds credentials, which {_PACKAGES[protocols[0]]} does "
                "not take from there. Give them in the environment or in fsspec's config."
            )
        self.store, self.start = self.retry(name, self._open)
        self.is_local = "file" in self.store.protocols and len(protocols) == 1
        self.is_web = isinstance(self.store, WebStore)
        self.has_buckets = bool(self.store.protocols & {"s3", "gs"})
        if self.is_local and not Path(self.start).exists():
            self.start = unquote(self.start)  # Path.as_uri() quotes, and fsspec does not unquote.

    def _open(self) -> tuple[Store, str]:
        # An instance of our own has no stale listings, and nobody else sees its settings change.
        if self._url.startswith(("http://", "https://")):
            web = WebStore(fsspec.filesystem("http", skip_instance_cache=True), self._url)
            return web, web.start
        fs, path = fsspec.core.url_to_fs(self._url, skip_instance_cache=True)
        is_s3 = type(fs).__module__.startswith("s3fs.")
        return S3Store(fs) if is_s3 else Store(fs), path.rstrip("/")

    def retry(self, name: str, request: Callable[..., T], *args: object) -> T:
        """Call ``request(*args)`` until it succeeds or fails for good. Errors mention `name`."""
        pauses = iter(PAUSES)
        while True:
            try:
                return request(*args)
            except (LoadstoneError, MemoryError, Warning):
                raise
            except Exception as error:
                cause = without_secrets(str(error) or type(error).__name__, self._url).rstrip(". ")
                permanent = translate_error(error, name, cause)
            # It is raised out here, since a chained error would print the URL in a traceback.
            if permanent is not None:
                raise permanent
            if (pause := next(pauses, None)) is None:
                raise CheckpointError(
                    f"Cannot reach {name}, after {len(PAUSES) + 1} tries ({cause}). "
                    "Check the connection, the endpoint and any proxy."
                )
            time.sleep(pause * _JITTER.uniform(0.5, 1))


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
