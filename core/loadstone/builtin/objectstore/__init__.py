"""Object stores, web servers and whatever else fsspec reaches, read by byte range."""

import re

from loadstone import Folder, LoadRequest, hookimpl

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")


@hookimpl
def resolve_checkpoint(source: str, request: LoadRequest) -> Folder | None:
    if not _URL.match(source):
        return None
    from loadstone.builtin.objectstore.folder import ObjectFolder

    return ObjectFolder(source, request.subfolder or "")
