"""Long-lived rank processes on loopback, since importing torch takes longer than most tests."""

import multiprocessing
import os
import socket
import time
import traceback
import warnings
from multiprocessing.connection import wait

PATIENCE_SECONDS = 240

# Each process is a fork of one that has done the imports.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.ranks.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_variables(rank, size, port):
    values = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
    return values | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def _serve(connection, variables):
    import cloudpickle
    import torch

    import loadstone

    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", loadstone.LoadstoneWarning)
    warnings.filterwarnings("ignore", "transformers cannot open", loadstone.LoadstoneWarning)
    while job := connection.recv_bytes():
        try:
            function, arguments, options = cloudpickle.loads(job)
            outcome = cloudpickle.dumps((True, function(*arguments, **options)))
        except BaseException:
            outcome = cloudpickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(outcome)


class Ranks:
    """Processes that have a launcher's variables, and no process group until one is started."""

    def __init__(self, size, variables=torchrun_variables):
        self.size, self.alive, port = size, True, free_port()
        self._connections, self._processes = [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(theirs, variables(rank, size, port)))
            process.start()
            theirs.close()
            self._connections.append(ours)
            self._processes.append(process)

    def run(self, function, *arguments, deaths=False, **options):
        """What the function returns on each rank. An exception on any fails the test.

        With `deaths`, a rank whose process ends gives None.
        """
        import cloudpickle

        for connection in self._connections:
            connection.send_bytes(cloudpickle.dumps((function, arguments, options)))
        results, deadline = {}, time.monotonic() + PATIENCE_SECONDS
        try:
            while waiting := [each for each in self._connections if each not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"Ranks {list(map(self._connections.index, waiting))} hang."
                for connection in ready:
                    rank = self._connections.index(connection)
                    try:
                        fine, results[connection] = cloudpickle.loads(connection.recv_bytes())
                    except EOFError:
                        assert deaths, f"Rank {rank} died."
                        fine, results[connection] = True, None
                    assert fine, f"Rank {rank} raised:\n{results[connection]}"
        except BaseException:
            self.close()
            raise
        return [results[connection] for connection in self._connections]

    def close(self):
        self.alive = False
        for process in self._processes:
            process.kill()
            process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
