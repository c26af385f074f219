"""Stopping a save at each change that it makes to the disk.

Run as a module, this is a worker that imports torch once, and forks a child for each save that is
to die. It reads one request from each line of its input, and answers with one line.
"""

import gc
import io
import itertools
import json
import os
import shutil
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch

import loadstone
from loadstone.saving.transaction import Transaction


@contextmanager
def at_each_step(action):
    """Call `action(kind)` before each change to the disk, and halfway through each new file."""
    blocks, lock, write_bytes = itertools.count(), threading.Lock(), Path.write_bytes

    def before(kind, function, counts=lambda *_, **__: True):
        def stepping(*args, **kwargs):
            if counts(*args, **kwargs):  # An action may wait for a thread that opens other files.
                with lock:
                    action(kind)
            return function(*args, **kwargs)

        return stepping

    def in_halves(path, data):
        write_bytes(path, data[: len(data) // 2])
        action("write")
        return write_bytes(path, data)

    def sampled_block(file, mode="r", *_, **__):
        return mode == "r+b" and next(blocks) % 8 == 3

    with ExitStack() as stack:
        for owner, name, stand_in in [
            (os, "replace", before("replace", os.replace)),
            (os, "link", before("link", os.link)),
            (os, "fsync", before("sync", lambda handle: None)),
            (os, "unlink", before("unlink", os.unlink, lambda path, **_: os.path.lexists(path))),
            (io, "open", before("block", io.open, sampled_block)),
            (Path, "write_bytes", in_halves),
            (Transaction, "copy", before("write", Transaction.copy)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def at_step(number, action, ignore=()):
    steps = itertools.count()
    return at_each_step(lambda kind: kind not in ignore and next(steps) == number and action())


def _in_child(work):
    """The exit code of a forked child, which is minus the signal if one killed it."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        except loadstone.ResourceError:
            os._exit(3)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill(save, folder, steps=10_000):
    """Copies of a folder, each with a save killed one step later. The last save may finish."""
    copies = []
    for number in range(steps):
        copy = shutil.copytree(folder, f"{folder}-{number}")
        copies.append(copy)

        def work(number=number, copy=copy):
            # A sync changes nothing that another process can see.
            with at_step(number, lambda: os.kill(os.getpid(), signal.SIGKILL), ["sync"]):
                save(copy)

        if (code := _in_child(work)) == 0:
            break
        assert code == -signal.SIGKILL, code
    return copies


def limit_file_size(save, folder, size):
    import resource

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        save(folder)

    return _in_child(work)


def while_saving(save, folder):
    """What a save raises while another process is in the middle of one."""
    (started, start), (finished, finish) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            with at_step(2, lambda: (os.write(start, b"."), os.read(finished, 1))):
                save(folder)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(start)
    os.read(started, 1)
    try:
        save(folder)
    except loadstone.LoadstoneError as error:
        return str(error)
    finally:
        os.write(finish, b".")
        assert os.waitpid(child, 0)[1] == 0


def _serve():
    torch.set_num_threads(1)  # A child of a process that has threads can hang.
    plugins = loadstone.PluginManager()
    for line in sys.stdin:
        name, (source, quantize, shard_bytes), arguments = json.loads(line)
        model = loadstone.load(source, device="cpu", quantize=quantize, plugins=plugins)

        def save(folder, model=model, shard_bytes=shard_bytes):
            loadstone.save(model, folder, max_shard_bytes=shard_bytes, progress=False)

        save(f"{arguments[0]}-warm")  # So that each child finds the late imports done.
        gc.freeze()  # Or a child's collector would copy all of the parent's memory.
        print(json.dumps(globals()[name](save, *arguments)), flush=True)


if __name__ == "__main__":
    _serve()
