"""What the disk under a path is like: how much room it has, and whether it is safe to map."""

from __future__ import annotations

import os
import re
import shutil
import sys
from pathlib import Path

import psutil

_SNAPSHOT = re.compile(r"/models--[^/]+/snapshots/[0-9a-f]{40}/")
_BLOB = re.compile(r"/models--[^/]+/blobs/[0-9a-f]{40,64}$")
# Page faults are very slow on these file systems, and a dropped connection would kill the process.
_NETWORK = ("nfs", "cifs", "smb", "fuse", "lustre", "gpfs", "ceph", "9p", "beegfs", "wekafs", "afs",
            "virtiofs", "gluster", "panfs", "webdav", "davfs", "afpfs", "macfuse")  # fmt: skip


def free_bytes(path: Path) -> int:
    """The room at a path that need not exist yet. Some network file systems report no size."""
    path = path.absolute()
    usage = shutil.disk_usage(next(each for each in (path, *path.parents) if each.is_dir()))
    return usage.free if usage.total else sys.maxsize


def is_on_local_disk(path: Path) -> bool:
    path = path.resolve()
    if path.drive.startswith("\\\\"):
        return False
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    if not mounts:
        return True
    # Of two mounts at one point, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint))
    networked = mount.fstype.lower().startswith(_NETWORK) and mount.fstype != "fuseblk"
    return not networked and "remote" not in mount.opts.split(",")


def is_in_hub_cache(path: Path) -> bool:
    """Whether a path is one of the cache's files, or will be once it is downloaded."""
    if _BLOB.search(path.resolve().as_posix()):
        return True
    if not _SNAPSHOT.search((path.parent.resolve() / path.name).as_posix()):
        return False
    if path.is_symlink():
        return path.readlink().parent.name == "blobs"
    # The cache has links wherever it can, so elsewhere a plain file was put there by other means.
    return sys.platform == "win32" or not path.exists()


def _is_on_read_only_mount(path: Path) -> bool:
    try:
        return sys.platform != "win32" and bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    except OSError:
        return False


def is_safe_to_map(path: Path) -> bool:
    """Whether nothing rewrites a file in place, which would change a model or end its process."""
    return (is_in_hub_cache(path) or _is_on_read_only_mount(path)) and is_on_local_disk(path)
