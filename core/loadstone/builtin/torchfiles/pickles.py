"""An interpreter of pickles that builds only containers, scalars and inert stand-ins.

Python's unpickler is unsafe even with `find_class` restricted: it allocates what a length prefix
or a memo index asks for, and overflows the C stack when it hashes a deeply nested tuple. Here time
and memory are linear in the number of instructions, which is limited.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from loadstone import CheckpointError
from loadstone.builtin.torchfiles import standins
from loadstone.builtin.torchfiles.standins import Call, Global, damaged, is_key

MAX_BYTES = 100_000_000
MAX_NESTING = 1_000
MAX_STACK = 1_000_000

# Real checkpoints average about three bytes an instruction, and are far below both limits.
_BYTES_PER_INSTRUCTION = 5
_BETWEEN_CHECKS = 1 << 12
_MAX_LINE = 1_000
_HIGHEST_PROTOCOL = 5


def check_size(size: int, where: str, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise CheckpointError(f"{where} has a pickle of {size:,} bytes; the limit is {limit:,}.")


class Unpickler:
    """Reads the pickles, of protocols 2 to 5, that follow one another in a stream of `size` bytes.

    A persistent id becomes ``Call("persistent", id)``, and is also listed in `persistent`.
    """

    def __init__(self, stream: IO[bytes], size: int, where: str, limit: int = MAX_BYTES):
        self.persistent: list[Call] = []
        self._stream = stream
        self._size = size
        self._where = where
        self._limit = limit
        self._instructions = 0
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, object] = {}

    def load(self) -> object:
        self._stack, self._marks, self._memo = [], [], {}
        read = self._stream.read
        try:
            while True:
                for _ in range(_BETWEEN_CHECKS):
                    code = read(1)
                    if code == pickle.STOP:
                        (result,) = self._stack
                        return result
                    _INSTRUCTIONS[code](self)
                self._spend(_BETWEEN_CHECKS)
        except (LookupError, ValueError, struct.error) as error:
            cause = f"its pickle makes no sense at byte {self._stream.tell():,}"
            raise damaged(self._where, cause) from error

    def _spend(self, instructions: int) -> None:
        self._instructions += instructions
        check_size(self._stream.tell(), self._where, self._limit)
        for what, used, limit in (
            ("instructions", self._instructions, self._limit // _BYTES_PER_INSTRUCTION),
            ("levels of nesting", len(self._marks), MAX_NESTING),
            ("unattached values", len(self._stack), MAX_STACK),
        ):
            if used > limit:
                raise CheckpointError(
                    f"{self._where} has a pickle that is past the limit of {limit:,} {what}."
                )

    def _number(self, width: int, signed: bool = False) -> int:
        # A short read means that the stream has ended, which the next instruction notices.
        return int.from_bytes(self._stream.read(width), "little", signed=signed)

    def _bytes(self, width: int) -> bytes:
        count = self._number(width)
        if count > _MAX_LINE:
            if self._stream.tell() + count > self._size:
                raise ValueError("a length passes the end")
            check_size(self._stream.tell() + count, self._where, self._limit)
        return self._stream.read(count)

    def _text(self, width: int) -> str:
        return self._bytes(width).decode("utf-8", "surrogatepass")

    def _python2_text(self, width: int) -> str:
        return self._bytes(width).decode("utf-8", "backslashreplace")

    def _line(self) -> str:
        line = self._stream.readline(_MAX_LINE)
        if not line.endswith(b"\n"):
            raise ValueError("a line does not end")
        return line[:-1].decode()

    def _protocol(self) -> None:
        if self._number(1) > _HIGHEST_PROTOCOL:
            raise ValueError("unknown protocol")

    def _mark(self) -> None:
        self._marks.append(self._stack)
        self._stack = []

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._marks.pop()
        return items

    def _last(self, count: int) -> list[Any]:
        items = self._stack[-count:]
        if len(items) < count:
            raise ValueError("the stack is too short")
        del self._stack[-count:]
        return items

    def _remember(self, index: int) -> None:
        self._memo[index] = self._stack[-1]

    def _extend(self, items: list[Any]) -> None:
        if isinstance(self._stack[-1], list):
            self._stack[-1].extend(items)
        elif not isinstance(self._stack[-1], Call):
            raise ValueError("not a list")

    def _set_items(self, items: list[Any]) -> None:
        if isinstance(self._stack[-1], dict):
            self._stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))
        elif not isinstance(self._stack[-1], Call):
            raise ValueError("not a dict")

    def _build(self) -> None:
        state = self._stack.pop()
        if isinstance(self._stack[-1], Call):
            self._stack[-1].state = state
        elif not isinstance(self._stack[-1], dict):
            raise ValueError("not an object")

    def _global(self, module: object, name: object) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError("not a name")
        return standins.find(module, name, self._where)

    def _call(self, function: object, args: object) -> object:
        if not isinstance(function, Global) or not isinstance(args, tuple):
            raise ValueError("not a call")
        if function.name in standins.MAPPINGS:
            return self._mapping(args)
        if function.name == "torch.Size":
            return args[0]
        if function.name == "builtins.getattr":
            match args:  # How protocol 2 names a class within a class.
                case (Global(outer), str(inner)):
                    return self._global(outer, inner)
            raise standins.needs_code(function.name, self._where)
        return Call(function.name, args)

    def _mapping(self, args: tuple[object, ...]) -> dict[object, object]:
        # Python 2 gave an OrderedDict its items as an argument.
        pairs = args[0] if args and isinstance(args[0], list) else []
        if pairs:
            self._spend(len(pairs))
        if not all(isinstance(pair, list | tuple) for pair in pairs):
            raise ValueError("not pairs")
        return {_key(key): value for key, value in pairs}

    def _persistent(self) -> Call:
        key = self._stack.pop()
        if not isinstance(key, tuple):
            raise ValueError("not a storage")
        self.persistent.append(Call("persistent", key))
        return self.persistent[-1]


def _key(key: object) -> object:
    """A key that is cheap to hash. Only strings and small numbers ever name a weight."""
    if is_key(key) or isinstance(key, Call) or (type(key) is int and key.bit_length() < 32):
        return key
    return Call("key", (key,))


def _push(make: Callable[[Unpickler], object], machine: Unpickler) -> None:
    value = make(machine)  # First, since it may close a mark and so change the stack.
    machine._stack.append(value)


_VALUES: dict[bytes, Callable[[Unpickler], object]] = {
    pickle.NONE: lambda m: None,
    pickle.NEWTRUE: lambda m: True,
    pickle.NEWFALSE: lambda m: False,
    pickle.INT: lambda m: int(m._line()),
    pickle.BININT: lambda m: m._number(4, signed=True),
    pickle.BININT1: lambda m: m._number(1),
    pickle.BININT2: lambda m: m._number(2),
    pickle.LONG1: lambda m: int.from_bytes(m._bytes(1), "little", signed=True),
    pickle.LONG4: lambda m: Call("builtins.int", (m._bytes(4),)),
    pickle.BINFLOAT: lambda m: struct.unpack(">d", m._stream.read(8))[0],
    pickle.SHORT_BINUNICODE: lambda m: m._text(1),
    pickle.BINUNICODE: lambda m: m._text(4),
    pickle.BINUNICODE8: lambda m: m._text(8),
    pickle.SHORT_BINSTRING: lambda m: m._python2_text(1),
    pickle.BINSTRING: lambda m: m._python2_text(4),
    pickle.SHORT_BINBYTES: lambda m: m._bytes(1),
    pickle.BINBYTES: lambda m: m._bytes(4),
    pickle.BINBYTES8: lambda m: m._bytes(8),
    pickle.BYTEARRAY8: lambda m: m._bytes(8),
    pickle.EMPTY_TUPLE: lambda m: (),
    pickle.EMPTY_LIST: lambda m: [],
    pickle.EMPTY_DICT: lambda m: {},
    pickle.EMPTY_SET: lambda m: Call("builtins.set", ()),
    pickle.FROZENSET: lambda m: Call("builtins.frozenset", (m._marked(),)),
    pickle.TUPLE: lambda m: tuple(m._marked()),
    pickle.TUPLE1: lambda m: (m._stack.pop(),),
    pickle.TUPLE2: lambda m: tuple(m._last(2)),
    pickle.TUPLE3: lambda m: tuple(m._last(3)),
    pickle.BINGET: lambda m: m._memo[m._number(1)],
    pickle.LONG_BINGET: lambda m: m._memo[m._number(4)],
    pickle.GLOBAL: lambda m: m._global(m._line(), m._line()),
    pickle.STACK_GLOBAL: lambda m: m._global(*m._last(2)),
    pickle.INST: lambda m: m._call(m._global(m._line(), m._line()), tuple(m._marked())),
    pickle.REDUCE: lambda m: m._call(*m._last(2)),
    pickle.NEWOBJ: lambda m: m._call(*m._last(2)),
    pickle.NEWOBJ_EX: lambda m: m._call(*m._last(3)[:2]),
    pickle.BINPERSID: Unpickler._persistent,
}
_INSTRUCTIONS: dict[bytes, Callable[[Unpickler], object]] = {
    **{code: partial(_push, make) for code, make in _VALUES.items()},
    pickle.PROTO: Unpickler._protocol,
    pickle.FRAME: lambda m: m._number(8),
    pickle.MARK: Unpickler._mark,
    pickle.POP: lambda m: m._stack.pop(),
    pickle.POP_MARK: Unpickler._marked,
    pickle.BINPUT: lambda m: m._remember(m._number(1)),
    pickle.LONG_BINPUT: lambda m: m._remember(m._number(4)),
    pickle.MEMOIZE: lambda m: m._remember(len(m._memo)),
    pickle.APPEND: lambda m: m._extend(m._last(1)),
    pickle.APPENDS: lambda m: m._extend(m._marked()),
    pickle.ADDITEMS: lambda m: m._extend(m._marked()),
    pickle.SETITEM: lambda m: m._set_items(m._last(2)),
    pickle.SETITEMS: lambda m: m._set_items(m._marked()),
    pickle.BUILD: Unpickler._build,
}
