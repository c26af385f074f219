"""Ways to read every tensor of a folder into memory of its own, and the floors beneath them."""

import mmap
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Reader = Callable[[Path], Any]

_BLOCK = 2 << 20
_DIRECT_THREADS = 8


def weight_files(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.safetensors")))


def drop_from_cache(folder: Path) -> None:
    for path in weight_files(folder):
        with Path(path).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    buffer = bytearray(_BLOCK)
    for path in weight_files(folder):
        with Path(path).open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def loadstone() -> Reader:
    from loadstone import open_checkpoint

    return lambda folder: open_checkpoint(folder).read()


def safetensors() -> Reader:
    from safetensors.torch import load_file

    # Its default backend would give views of a mapping, and read nothing yet.
    return lambda folder: [load_file(path, backend="pread") for path in weight_files(folder)]


def fastsafetensors() -> Reader:
    import torch  # noqa: F401
    from fastsafetensors import fastsafe_open

    def read(folder: Path) -> Any:
        with fastsafe_open(weight_files(folder), nogds=True, device="cpu") as files:
            return [files.get_tensor(name) for name in files.keys()]  # noqa: SIM118

    return read


def model_streamer() -> Reader:
    from runai_model_streamer import SafetensorsStreamer

    def read(folder: Path) -> Any:
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(weight_files(folder), owned=True)
            return dict(streamer.get_tensors())

    return read


def _huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def raw(direct: bool) -> Reader:
    """Reads the files into one small buffer for each thread, and keeps nothing."""
    own = threading.local()

    def blocks(folder: Path) -> Iterator[tuple[int, int]]:
        for path in weight_files(folder):
            handle = os.open(path, os.O_DIRECT if direct else os.O_RDONLY)
            yield from ((handle, at) for at in range(0, os.fstat(handle).st_size, _BLOCK))

    def start() -> None:
        own.buffer = _huge_pages(_BLOCK)

    def read(folder: Path) -> None:
        with ThreadPoolExecutor(_DIRECT_THREADS if direct else _cores(), initializer=start) as pool:
            list(pool.map(lambda at: os.preadv(at[0], [own.buffer], at[1]), blocks(folder)))

    return read


def fresh_memory() -> Reader:
    """Touches as much fresh memory as the files hold, and reads nothing."""
    import numpy as np

    def touch(folder: Path) -> Any:
        size = sum(Path(path).stat().st_size for path in weight_files(folder))
        pages = np.frombuffer(_huge_pages(size), np.uint8)[:: mmap.PAGESIZE]
        with ThreadPoolExecutor(_cores()) as pool:
            list(pool.map(lambda part: part.fill(1), np.array_split(pages, _cores())))
        return pages

    return touch
