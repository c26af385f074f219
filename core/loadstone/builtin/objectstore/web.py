"""A web server, which has no listings and may ignore ranges.

fsspec supplies the session and its settings, but not the requests: it reports every failure as a
missing file, and holds a whole file in memory if the server ignores a range.
"""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from fsspec.asyn import sync

from loadstone.builtin.objectstore.store import Stat, Store, read_body

_TIMEOUT_SECONDS = 15
_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class WebStore(Store):
    """Paths are those of one server. Each request carries the source's user and query."""

    def __init__(self, fs: Any, url: str):
        super().__init__(fs)
        self._url = urlsplit(url)
        self.start = unquote(self._url.path).rstrip("/") or "/"

    def names(self, path: str) -> None:
        return None

    def stat(self, path: str) -> Stat:
        found: Stat = sync(self.fs.loop, self._stat, path)
        return found

    def read(self, path: str, offset: int, buffer: memoryview, expected: Stat) -> bool:
        return bool(sync(self.fs.loop, self._read, path, offset, buffer, expected))

    async def _stat(self, path: str) -> Stat:
        # This is a GET, because the signature of a presigned URL does not cover HEAD.
        async with self._get(path, 0, 1) as response:
            if response.status == 416:
                return Stat(0)
            response.raise_for_status()
            if response.content_type == "text/html":
                return Stat(0, is_folder=True)
            return _parse_headers(response)[1]

    async def _read(self, path: str, offset: int, buffer: memoryview, expected: Stat) -> bool:
        async with self._get(path, offset, len(buffer)) as response:
            response.raise_for_status()
            start, found = _parse_headers(response)
            if found != expected:
                return False
            if start != offset:
                raise NotImplementedError(
                    "the server does not answer range requests, so download the model first"
                )
            await read_body(buffer, response.content.read)
            return True

    @asynccontextmanager
    async def _get(self, path: str, offset: int, count: int) -> AsyncIterator[Any]:
        import aiohttp
        import yarl

        # A signature covers the URL as it was written.
        raw_path = self._url.path if path == self.start else quote(path)
        text = self._url._replace(path=raw_path, fragment="").geturl()
        url = yarl.URL(quote(text, safe="%/:=&?~+!$,;'@()*[]"), encoded=True)
        timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
        options = {"timeout": timeout, **self.fs.kwargs}
        options["headers"] = {
            **options.get("headers", {}),
            "Range": f"bytes={offset}-{offset + count - 1}",
            "Accept-Encoding": "identity",
        }
        session = await self.fs.set_session()
        async with session.get(url, **options) as response:
            yield response


def _parse_headers(response: Any) -> tuple[int, Stat]:
    """The offset at which a response starts, and the size and version of its file."""
    headers = response.headers
    version = (headers.get("ETag") or headers.get("Last-Modified"),)
    if response.status == 206 and (span := _RANGE.fullmatch(headers.get("Content-Range", ""))):
        return int(span[1]), Stat(int(span[2]), version)
    if response.status != 200 or response.content_length is None:
        raise NotImplementedError("the server does not give the size, so download the model first")
    return 0, Stat(response.content_length, version)
