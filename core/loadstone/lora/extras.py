"""The trained weights that are not LoRA, which some trainers put beside an adapter."""

from __future__ import annotations

import re
from collections.abc import Sequence

from loadstone.base.errors import CheckpointError
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint, FileFormat
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.plugins.claims import Claim
from loadstone.sources.resolve import open_located

# What LLaVA, LongLoRA and the trainers that follow them call the other weights that they train.
EXTRAS = re.compile(
    r"(non_lora_trainables|non_lora_state_dict|trainable_params|mm_projector)\.(safetensors|bin|pt)"
)


class _Whole(Folder):
    """A folder with all its files, though the source singled one out."""

    def __init__(self, folder: Folder):
        self.name, self._folder = folder.name, folder

    def names(self) -> Sequence[str]:
        return self._folder.names()

    def file(self, name: str) -> File:
        return self._folder.file(name)


def extras_in(
    folder: Folder, plugin: str, formats: list[Claim[FileFormat]], request: LoadRequest
) -> list[Checkpoint]:
    found = []
    for name in filter(EXTRAS.fullmatch, folder.names()):
        try:
            found.append(open_located(Claim(plugin, _Whole(folder)), formats, request, name))
        except CheckpointError as error:
            # LLaVA's trainer writes an empty dict when it has trained nothing else.
            if "holds no model weights" not in str(error):
                raise
    return found
