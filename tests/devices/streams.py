"""A device runtime on the CPU whose copies land late, as a real device's may.

A non-blocking copy only joins its stream's queue, and reads its source when it runs. A stream runs
in order, when something waits for it or by chance, so streams overtake each other.
"""

import contextlib
import random
import threading
from collections import deque

import torch
from torch.overrides import TorchFunctionMode

from loadstone.devices.upload import UploadStreams

_METADATA = {"__get__", "__getitem__", "__len__", "as_strided", "is_contiguous", "numel", "view"}


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.queued

    def synchronize(self):
        self.stream.run(self.position)


class Stream:
    def __init__(self, runtime):
        self.runtime, self.queue, self.queued = runtime, deque(), 0

    def record_event(self):
        return Event(self)

    def synchronize(self):
        self.run(self.queued)

    def run(self, position):
        with self.runtime.lock:
            while self.queue and self.queued - len(self.queue) < position:
                number, target, source = self.queue.popleft()
                target[:] = source
                self.runtime.landed.append(number)


class Runtime(TorchFunctionMode):
    def __init__(self, monkeypatch, seed=0):
        self.lock, self.chance = threading.RLock(), random.Random(seed)
        self.local = threading.local()
        self.streams, self.landed, self.buffers, self.issued, self.deepest = [], [], {}, 0, 0
        for_thread = UploadStreams.for_thread

        @contextlib.contextmanager
        def watched(streams):
            with for_thread(streams) as uploader, self:
                yield uploader

        monkeypatch.setattr(UploadStreams, "for_thread", watched)

    def set_device(self, device):
        self.local.device = device

    def device(self, device):
        return contextlib.nullcontext()

    def Stream(self, device):
        assert self.local.device == device
        self.streams.append(stream := Stream(self))
        return stream

    def set_stream(self, stream):
        self.local.stream = stream

    def synchronize(self, device):
        for stream in self.streams:
            stream.synchronize()

    def empty_cache(self):
        assert self.is_idle

    @property
    def is_idle(self):
        return not any(stream.queue for stream in self.streams)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, stream = kwargs or {}, self.local.stream
        if func.__name__ == "copy_" and kwargs.get("non_blocking"):
            return self._enqueue(stream, *args)
        if func.__name__ not in _METADATA:
            # An operator on the device comes after the copies that its stream has queued.
            with self.lock:
                tensors = [each for each in args if torch.is_tensor(each)]
                if any(t.untyped_storage().data_ptr() not in self.buffers for t in tensors[:1]):
                    stream.synchronize()
                elif func.__name__ != "copy_" and len(tensors) > 1:
                    raise AssertionError(f"{func.__name__} computes on a pinned buffer")
        result = func(*args, **kwargs)
        if "pin_memory" in kwargs:
            self.buffers[result.data_ptr()] = result
        return result

    def _enqueue(self, stream, target, source):
        assert source.untyped_storage().data_ptr() in self.buffers, "not from a pinned buffer"
        with self.lock:
            target.fill_(0xFF)
            stream.queue.append((self.issued, target.numpy(), source.numpy()))
            stream.queued, self.issued = stream.queued + 1, self.issued + 1
            self.deepest = max(self.deepest, len(stream.queue))
            if self.chance.random() < 0.3:
                other = self.chance.choice(self.streams)
                other.run(other.queued - len(other.queue) + 1)
        return target
