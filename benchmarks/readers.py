"""Ways to read every tensor of a folder into memory of its own, and the floors beneath them."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.machine import BLOCK, cores, huge_pages, touched, weight_bytes, weight_files

Reader = Callable[[Path], Any]

_DIRECT_THREADS = 8
_DIRECT_BLOCK = 8 << 20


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


def raw(direct: bool) -> Reader:
    """Reads the files into one small buffer for each thread, and keeps nothing."""
    own, size = threading.local(), _DIRECT_BLOCK if direct else BLOCK

    def blocks(folder: Path) -> Iterator[tuple[int, int]]:
        for path in weight_files(folder):
            handle = os.open(path, os.O_DIRECT if direct else os.O_RDONLY)
            yield from ((handle, at) for at in range(0, os.fstat(handle).st_size, size))

    def start() -> None:
        own.buffer = huge_pages(size)

    def read(folder: Path) -> None:
        with ThreadPoolExecutor(_DIRECT_THREADS if direct else cores(), initializer=start) as pool:
            list(pool.map(lambda at: os.preadv(at[0], [own.buffer], at[1]), blocks(folder)))

    return read


def fresh_memory() -> Reader:
    """Touches as much fresh memory as the files hold, and reads nothing."""
    return lambda folder: touched(weight_bytes(folder))
