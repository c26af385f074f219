"""An interpreter of pickles that builds only containers, scalars and inert records.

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
from loadstone.builtin.torchfiles import records
from loadstone.builtin.torchfiles.records import Call, Global, damaged, is_key

MAX_BYTES = 100_000_000
MAX_NESTING = 1_000
MAX_STACK = 1_000_000

# Real checkpoints average about three bytes an instruction, and are far below both limits.
_BYTES_PER_INSTRUCTION = 5
_CHECK_INTERVAL = 1 << 12
_MAX_LINE = 1_000
_HIGHEST_PROTOCOL = 5


def check_pickle_size(size: int, where: str, limit: int = MAX_BYTES) -> None:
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
                for _ in range(_CHECK_INTERVAL):
                    code = read(1)
                    if code == pickle.STOP:
                        (result,) = self._stack
                        return result
                    _INSTRUCTIONS[code](self)
                self._check_limits(_CHECK_INTERVAL)
        except (LookupError, ValueError, struct.error) as error:
            cause = f"its pickle makes no sense at byte {self._stream.tell():,}"
            raise damaged(self._where, cause) from error

    def _check_limits(self, instructions: int) -> None:
        self._instructions += instructions
        check_pickle_size(self._stream.tell(), self._where, self._limit)
        for what, used, limit in (
            ("instructions", self._instructions, self._limit // _BYTES_PER_INSTRUCTION),
            ("levels of nesting", len(self._marks), MAX_NESTING),
            ("unattached values", len(self._stack), MAX_STACK),
        ):
            if used > limit:
                raise CheckpointError(
                    f"{self._where} has a pickle that is past the limit of {limit:,} {what}."
                )

    def _read_int(self, width: int, signed: bool = False) -> int:
        # A short read means that the stream has ended, which the next instruction notices.
        return int.from_bytes(self._stream.read(width), "little", signed=signed)

    def _read_bytes(self, width: int) -> bytes:
        count = self._read_int(width)
        if count > _MAX_LINE:
            if self._stream.tell() + count > self._size:
                raise ValueError("a length passes the end")
            check_pickle_size(self._stream.tell() + count, self._where, self._limit)
        return self._stream.read(count)

    def _read_text(self, width: int, errors: str = "surrogatepass") -> str:
        return self._read_bytes(width).decode("utf-8", errors)

    def _read_line(self) -> str:
        line = self._stream.readline(_MAX_LINE)
        if not line.endswith(b"\n"):
            raise ValueError("a line does not end")
        return line[:-1].decode()

    def _check_protocol(self) -> None:
        if self._read_int(1) > _HIGHEST_PROTOCOL:
            raise ValueError("unknown protocol")

    def _push_mark(self) -> None:
        self._marks.append(self._stack)
        self._stack = []

    def _pop_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._marks.pop()
        return items

    def _pop(self, count: int) -> list[Any]:
        items = self._stack[-count:]
        if len(items) < count:
            raise ValueError("the stack is too short")
        del self._stack[-count:]
        return items

    def _memoize(self, index: int) -> None:
        self._memo[index] = self._stack[-1]

    def _extend(self, items: list[Any]) -> None:
        if isinstance(self._stack[-1], list):
            self._stack[-1].extend(items)
        elif not isinstance(self._stack[-1], Call):
            raise ValueError("not a list")

    def _set_items(self, items: list[Any]) -> None:
        if isinstance(self._stack[-1], dict):
            self._stack[-1].update(zip(map(_safe_key, items[::2]), items[1::2], strict=True))
        elif not isinstance(self._stack[-1], Call):
            raise ValueError("not a dict")

    def _build(self) -> None:
        state = self._stack.pop()
        if isinstance(self._stack[-1], Call):
            self._stack[-1].state = state
        elif not isinstance(self._stack[-1], dict):
            raise ValueError("not an object")

    def _find_global(self, module: object, name: object) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError("not a name")
        return records.find_global(module, name, self._where)

    def _read_global(self) -> Global:
        return self._find_global(self._read_line(), self._read_line())

    def _call(self, function: object, args: object) -> object:
        if not isinstance(function, Global) or not isinstance(args, tuple):
            raise ValueError("not a call")
        if function.name in records.MAPPINGS:
            return self._make_dict(args)
        if function.name == "torch.Size":
            return args[0]
        if function.name == "builtins.getattr":
            match args:  # How protocol 2 names a class within a class.
                case (Global(outer), str(inner)):
                    return self._find_global(outer, inner)
            raise records.needs_code_error(function.name, self._where)
        return Call(function.name, args)

    def _make_dict(self, args: tuple[object, ...]) -> dict[object, object]:
        # Python 2 gave an OrderedDict its items as an argument.
        pairs = args[0] if args and isinstance(args[0], list) else []
        if pairs:
            self._check_limits(len(pairs))
        if not all(isinstance(pair, list | tuple) for pair in pairs):
            raise ValueError("not pairs")
        return {_safe_key(key): value for key, value in pairs}

    def _load_persistent(self) -> Call:
        key = self._stack.pop()
        if not isinstance(key, tuple):
            raise ValueError("not a storage")
        self.persistent.append(Call("persistent", key))
        return self.persistent[-1]


def _safe_key(key: object) -> object:
    """A key that is cheap to hash. Only strings and small numbers ever name a weight."""
    if is_key(key) or isinstance(key, Call) or (type(key) is int and key.bit_length() < 32):
        return key
    return Call("key", (key,))


def _push(make: Callable[[Unpickler], object], unpickler: Unpickler) -> None:
    value = make(unpickler)  # This comes first, since popping a mark replaces the stack.
    unpickler._stack.append(value)


_VALUES: dict[bytes, Callable[[Unpickler], object]] = {
    pickle.NONE: lambda u: None,
    pickle.NEWTRUE: lambda u: True,
    pickle.NEWFALSE: lambda u: False,
    pickle.INT: lambda u: int(u._read_line()),
    pickle.BININT: lambda u: u._read_int(4, signed=True),
    pickle.BININT1: lambda u: u._read_int(1),
    pickle.BININT2: lambda u: u._read_int(2),
    pickle.LONG1: lambda u: int.from_bytes(u._read_bytes(1), "little", signed=True),
    pickle.LONG4: lambda u: Call("builtins.int", (u._read_bytes(4),)),
    pickle.BINFLOAT: lambda u: struct.unpack(">d", u._stream.read(8))[0],
    pickle.SHORT_BINUNICODE: lambda u: u._read_text(1),
    pickle.BINUNICODE: lambda u: u._read_text(4),
    pickle.BINUNICODE8: lambda u: u._read_text(8),
    pickle.SHORT_BINSTRING: lambda u: u._read_text(1, "backslashreplace"),  # From Python 2.
    pickle.BINSTRING: lambda u: u._read_text(4, "backslashreplace"),
    pickle.SHORT_BINBYTES: lambda u: u._read_bytes(1),
    pickle.BINBYTES: lambda u: u._read_bytes(4),
    pickle.BINBYTES8: lambda u: u._read_bytes(8),
    pickle.BYTEARRAY8: lambda u: u._read_bytes(8),
    pickle.EMPTY_TUPLE: lambda u: (),
    pickle.EMPTY_LIST: lambda u: [],
    pickle.EMPTY_DICT: lambda u: {},
    pickle.EMPTY_SET: lambda u: Call("builtins.set", ()),
    pickle.FROZENSET: lambda u: Call("builtins.frozenset", (u._pop_mark(),)),
    pickle.TUPLE: lambda u: tuple(u._pop_mark()),
    pickle.TUPLE1: lambda u: (u._stack.pop(),),
    pickle.TUPLE2: lambda u: tuple(u._pop(2)),
    pickle.TUPLE3: lambda u: tuple(u._pop(3)),
    pickle.BINGET: lambda u: u._memo[u._read_int(1)],
    pickle.LONG_BINGET: lambda u: u._memo[u._read_int(4)],
    pickle.GLOBAL: Unpickler._read_global,
    pickle.STACK_GLOBAL: lambda u: u._find_global(*u._pop(2)),
    pickle.INST: lambda u: u._call(u._read_global(), tuple(u._pop_mark())),
    pickle.REDUCE: lambda u: u._call(*u._pop(2)),
    pickle.NEWOBJ: lambda u: u._call(*u._pop(2)),
    pickle.NEWOBJ_EX: lambda u: u._call(*u._pop(3)[:2]),
    pickle.BINPERSID: Unpickler._load_persistent,
}
_INSTRUCTIONS: dict[bytes, Callable[[Unpickler], object]] = {
    **{code: partial(_push, make) for code, make in _VALUES.items()},
    pickle.PROTO: Unpickler._check_protocol,
    pickle.FRAME: lambda u: u._read_int(8),
    pickle.MARK: Unpickler._push_mark,
    pickle.POP: lambda u: u._stack.pop(),
    pickle.POP_MARK: Unpickler._pop_mark,
    pickle.BINPUT: lambda u: u._memoize(u._read_int(1)),
    pickle.LONG_BINPUT: lambda u: u._memoize(u._read_int(4)),
    pickle.MEMOIZE: lambda u: u._memoize(len(u._memo)),
    pickle.APPEND: lambda u: u._extend(u._pop(1)),
    pickle.APPENDS: lambda u: u._extend(u._pop_mark()),
    pickle.ADDITEMS: lambda u: u._extend(u._pop_mark()),
    pickle.SETITEM: lambda u: u._set_items(u._pop(2)),
    pickle.SETITEMS: lambda u: u._set_items(u._pop_mark()),
    pickle.BUILD: Unpickler._build,
}
