"""Repositories on the Hugging Face Hub, kept in the cache that transformers uses."""

import os
import re

from loadstone import Folder, LoadRequest, hookimpl

_REPO_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|json)|[^/]*\.gguf")
# This matches a file or a glob inside a repository.
_PATH_IN_REPO = re.compile(r"(([^/]+)/[^/]+)/((?:[^/]+/)*[^/]*(?:\.[a-z]+|\*))")


@hookimpl
def resolve_checkpoint(source: str, request: LoadRequest) -> Folder | None:
    path_in_repo = ""
    if (match := _PATH_IN_REPO.fullmatch(source)) and not os.path.lexists(match[2]):
        source, path_in_repo = match[1], match[3]
    is_id = _REPO_ID.fullmatch(source) and not re.search(r"--|\.\.|[.-](/|$)", source)
    if not is_id or _FILE.fullmatch(source) or os.path.lexists(source):
        return None
    from loadstone.builtin.hub.folder import HubFolder

    return HubFolder(source, request, path_in_repo)
