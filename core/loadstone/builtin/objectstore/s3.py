"""S3, where each response names its version, so that noticing a change costs no request."""

from __future__ import annotations

from typing import Any

from fsspec.asyn import sync

from loadstone.builtin.objectstore.store import Stat, Store, read_body


class S3Store(Store):
    def __init__(self, fs: Any):
        super().__init__(fs)
        # s3fs and botocore each retry too, and the three counts would multiply.
        fs.retries = 1
        fs.config_kwargs = {"retries": {"total_max_attempts": 1}, **fs.config_kwargs}

    def stat(self, path: str) -> Stat:
        info = self.fs.info(path, refresh=True)
        if info["type"] == "directory":
            return Stat(0, is_folder=True)
        return Stat(info["size"], (info["ETag"],))

    def read(self, path: str, offset: int, buffer: memoryview, expected: Stat) -> bool:
        return bool(sync(self.fs.loop, self._read, path, offset, buffer, expected))

    async def _read(self, path: str, offset: int, buffer: memoryview, expected: Stat) -> bool:
        bucket, key, version = self.fs.split_path(path)
        span = f"{offset}-{offset + len(buffer) - 1}"
        options = self.fs.req_kw | ({"VersionId": version} if version else {})
        # In fsspec, a leading underscore marks the asynchronous form of a public method.
        response = await self.fs._call_s3(
            "get_object", Bucket=bucket, Key=key, Range=f"bytes={span}", **options
        )
        body = response["Body"]
        try:
            if (response.get("ETag", ""),) != expected.version:
                return False
            sent = response.get("ContentRange") or f"bytes 0-{expected.size - 1}/{expected.size}"
            if sent != f"bytes {span}/{expected.size}":
                raise ConnectionError(f"asked for bytes {span}, and got {sent}")
            await read_body(buffer, body.read)
            return True
        finally:
            body.close()
