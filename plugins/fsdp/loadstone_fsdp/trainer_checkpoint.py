"""``Trainer`` checkpoint folders, replaced so that a kill leaves the old one or the new."""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch.distributed as dist
from transformers.trainer import SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from loadstone import CheckpointError
from loadstone_fsdp.dcp_storage import METADATA_NAME, as_checkpoint_error, fsync, lock_folder
from loadstone_fsdp.process_group import fail_together, is_main_rank

#: The subfolder of a checkpoint that `save_state` writes.
STATE_FOLDER = "state"
# Trainer pushes nothing to the Hub whose name begins with an underscore.
_NEW, _OLD = "_saving", "_replaced"
# These are not copied, since one that this run does not write again would be taken for its own.
_PER_RUN_FILES = (TRAINER_STATE_NAME, SCHEDULER_NAME, SCALER_NAME, "rng_state*.pth")
# These are large, and are replaced only by renames, so both checkpoints can share them.
_LINKED_SUFFIXES = (".safetensors", ".distcp")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replace(folder: Path, group: dist.ProcessGroup | None) -> Iterator[Path]:
    """Give a temporary folder that takes the place of `folder` once all ranks have written.

    It starts as a copy, so that files which the user has put in a checkpoint stay there.
    """
    output = folder.parent
    new = output / _NEW / folder.name
    with ExitStack() as stack:
        with fail_together(group), as_checkpoint_error(f"Cannot save to {folder}"):
            if is_main_rank(group):
                stack.enter_context(lock_folder(output))
                _clean_up(output)
                stack.callback(_clean_up, output)
                _copy(folder, new)
        yield new
        if group is not None:
            dist.barrier(group)
        with fail_together(group), as_checkpoint_error(f"Cannot save to {folder}"):
            if is_main_rank(group):
                _commit(new, folder)
                stack.close()


def recover(output: Path) -> None:
    """Finish a replacement that was killed between its two renames."""
    if (output / _OLD).is_dir():
        with as_checkpoint_error(f"Cannot save to {output}"), lock_folder(output, wait=True):
            _clean_up(output)


def _copy(folder: Path, new: Path) -> None:
    def link_or_copy(source: str, target: str) -> None:
        if source.endswith(_LINKED_SUFFIXES):
            with suppress(OSError):  # Some file systems have no hard links.
                return os.link(source, target)
        shutil.copy2(source, target)
        return None

    if not folder.exists():
        new.mkdir(parents=True)
        return
    shutil.copytree(folder, new, symlinks=True, copy_function=link_or_copy)
    for pattern in _PER_RUN_FILES:
        for path in new.glob(pattern):
            path.unlink()


def _commit(new: Path, folder: Path) -> None:
    for path in (*new.rglob("*"), new):
        if not path.is_symlink():
            if (earlier := folder / path.relative_to(new)).exists():
                with suppress(PermissionError):  # Some file systems have no modes.
                    shutil.copymode(earlier, path)
            fsync(path)
    if not folder.exists():
        new.rename(folder)
    elif not _try_exchange(new, folder):
        (folder.parent / _OLD).mkdir()
        folder.rename(folder.parent / _OLD / folder.name)
        new.rename(folder)
    fsync(folder.parent)


def _try_exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically, as Linux can on local file systems, and say whether it worked."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0


def _clean_up(output: Path) -> None:
    # An old checkpoint is moved away only when the new one is complete.
    for old in list((output / _OLD).glob("*")):
        new, folder = output / _NEW / old.name, output / old.name
        if new.exists() and not folder.exists():
            new.rename(folder)
    for name in (_OLD, _NEW):
        shutil.rmtree(output / name, ignore_errors=True)


def is_resumable(folder: Path) -> bool:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return (folder / STATE_FOLDER / METADATA_NAME).is_file() and (folder / SCHEDULER_NAME).is_file()


def find_last_resumable(output: Path) -> Path:
    steps = {
        int(found[1]): folder
        for folder in output.glob("checkpoint-*")
        if (found := re.fullmatch(r"checkpoint-(\d+)", folder.name)) and is_resumable(folder)
    }
    if not steps:
        raise CheckpointError(f"{output} has no finished checkpoint with an optimizer's state.")
    return steps[max(steps)]
