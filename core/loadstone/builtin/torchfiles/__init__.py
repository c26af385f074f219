"""Files written by ``torch.save``, and PyTorch distributed checkpoints.

torch's own readers want a whole local file, and some run the code in it. The containers and their
pickles are parsed here instead, so that tensors are read by region from any folder.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from loadstone import FileFormat, Folder, hookimpl

if TYPE_CHECKING:
    from loadstone import LazyTensor


@hookimpl
def resolve_checkpoint() -> list[FileFormat]:
    return [
        FileFormat(
            "torch",
            suffixes=[".bin", ".pth", ".pt", ".ckpt", ".pth.tar"],
            standard_names=["pytorch_model.bin"],
            read=_read_torch_file,
            priority=5,
        ),
        FileFormat(
            "torch-dcp",
            suffixes=[".metadata"],
            standard_names=[".metadata"],
            data_suffixes=[".distcp"],
            read=_read_dcp,
            priority=4,
        ),
    ]


def _read_torch_file(folder: Folder, name: str) -> dict[str, LazyTensor]:
    from loadstone.builtin.torchfiles import state_dict

    return state_dict.read(folder.file(name))


def _read_dcp(folder: Folder, name: str) -> dict[str, LazyTensor]:
    from loadstone.builtin.torchfiles import dcp

    return dcp.read(folder, name)
