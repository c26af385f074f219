"""Writing a ``Trainer`` checkpoint aside, so that a kill leaves the old one or the new."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch.distributed as dist
from transformers.trainer import SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from loadstone import CheckpointError
from loadstone_fsdp.disk import exchanged, flush, sole_writer
from loadstone_fsdp.failures import together

# Trainer pushes nothing to the Hub whose name begins with an underscore.
_NEW, _OLD = "_saving", "_replaced"
# What a run does not write again must not pass for its own.
_OF_ONE_RUN = (TRAINER_STATE_NAME, SCHEDULER_NAME, SCALER_NAME, "rng_state*.pth")
# These are large, and are replaced only by renames, so both checkpoints can share them.
_LINKED = (".safetensors", ".distcp")


@contextmanager
def staged(folder: Path, group: dist.ProcessGroup | None) -> Iterator[Path]:
    """A folder of the same name, which takes the place of `folder` once all ranks have written.

    It starts as a copy, so that files which the user has put in a checkpoint stay there.
    """
    output, first = folder.parent, group is None or group.rank() == 0
    new = output / _NEW / folder.name
    with ExitStack() as stack:
        with together(group), _plain_failures(folder):
            if first:
                stack.enter_context(sole_writer(output))
                _tidy(output)
                stack.callback(_tidy, output)
                _copy(folder, new)
        yield new
        if group is not None:
            dist.barrier(group)
        with together(group), _plain_failures(folder):
            if first:
                _commit(new, folder)
                stack.close()


def recover(output: Path) -> None:
    """Finish a replacement that was killed between its two renames."""
    if (output / _OLD).is_dir():
        with _plain_failures(output), sole_writer(output, waits=True):
            _tidy(output)


def _copy(folder: Path, new: Path) -> None:
    def share(source: str, target: str) -> None:
        if source.endswith(_LINKED):
            with suppress(OSError):  # Some file systems have no hard links.
                return os.link(source, target)
        shutil.copy2(source, target)
        return None

    if not folder.exists():
        new.mkdir(parents=True)
        return
    shutil.copytree(folder, new, symlinks=True, copy_function=share)
    for pattern in _OF_ONE_RUN:
        for path in new.glob(pattern):
            path.unlink()


def _commit(new: Path, folder: Path) -> None:
    for path in (*new.rglob("*"), new):
        if not path.is_symlink():
            if (earlier := folder / path.relative_to(new)).exists():
                with suppress(PermissionError):  # Some file systems have no modes.
                    shutil.copymode(earlier, path)
            flush(path)
    if not folder.exists():
        new.rename(folder)
    elif not exchanged(new, folder):
        (folder.parent / _OLD).mkdir()
        folder.rename(folder.parent / _OLD / folder.name)
        new.rename(folder)
    flush(folder.parent)


def _tidy(output: Path) -> None:
    # An old checkpoint is moved away only when the new one is complete.
    for old in list((output / _OLD).glob("*")):
        new, folder = output / _NEW / old.name, output / old.name
        if new.exists() and not folder.exists():
            new.rename(folder)
    for name in (_OLD, _NEW):
        shutil.rmtree(output / name, ignore_errors=True)


@contextmanager
def _plain_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot save to {folder}: {error}") from error
