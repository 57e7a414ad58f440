"""The pickle machine, protocols 0 to 5, building inert records.

Python's own unpickler cannot be made safe from outside: it sizes its memo by the largest index
that a file names, hashes the keys that a file builds, and lets cached extension codes bypass
`find_class`.

This module can run every opcode. Where `_opcodes.c` was built, that runs the common ones instead.
"""

from __future__ import annotations

import codecs
import importlib
import struct
import warnings
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Callable
from typing import Any, NamedTuple

from trainvet.core import errors, limits
from trainvet.core.storage import ByteSource, Window
from trainvet.core.tree import Blob
from trainvet.sources.bounds import read_up_to
from trainvet.sources.pickles import number_runs
from trainvet.sources.pickles.records import (
    Call,
    Dict,
    Global,
    NumberTuple,
    Persistent,
    Python2String,
    Set,
    unpacked,
)
from trainvet.sources.scope import Scope
from trainvet.sources.unsupported import JOBLIB_ARRAYS, JOBLIB_HINT, not_read

try:
    _native: Any = importlib.import_module("trainvet.sources.pickles._opcodes")
except ImportError:
    _native = None

_MAX_INLINE_BYTES = 4096  # longer strings stay in the file
_WINDOW_BYTES = 1 << 16  # read at once, and run between two checks of the limits
_FIRST_WINDOW_BYTES = 1 << 13  # of a pickle, and after a long string: little may follow
_MARGIN_BYTES = _MAX_INLINE_BYTES + 16  # enough for any opcode but a long line or a run of numbers
_BYTES_PER_VALUE = 72  # Python's overhead for a string, and its slot in a list
_BYTES_PER_MEMO_SLOT = 16
_BYTES_PER_SCATTERED_ENTRY = 96
_OPCODES_PER_PICKLE = 50  # the cost of starting one, since a file can hold millions
_OPCODES_PER_LINE = 1  # this and the next three price slow steps that take few bytes
_OPCODES_PER_FRAME_IN_RUN = 3
_OPCODES_PER_ESCAPED_STRING = 8
_DIGITS_PER_OPCODE = 32
# Switching to C and back costs several opcodes, so a file that alternates gets Python for most.
_OPCODES_PER_SWITCH = 12
_FREE_SWITCHES = 16  # in each window
_MAX_NAME_BYTES = 1024
_MAX_MARKS = 100_000
_CUT_OFF = "it ends in the middle of a pickle"
_FLOAT = struct.Struct(">d")
_INT = struct.Struct("<i")
_APPENDS, _FRAME, _STOP, _TUPLE = b"e\x95.t"


class Loaded(NamedTuple):
    value: object
    end: int
    persistent_ids: list[object]


class Session:
    """The state that all pickles in one file share, including nested ones."""

    def __init__(self, scope: Scope, *, has_bare_sizes: bool = False) -> None:
        self.scope = scope
        # Whether a torch.Size is left as its tuple, which saves memory where there are many.
        self.has_bare_sizes = has_bare_sizes
        self.spend_opcodes, self.spend_nodes = scope.spend_opcodes, scope.spend_nodes
        self.names: dict[str, Global] = {}
        self.is_opcode_seen = bytearray(256)
        self.protocol = 0
        self.max_line_bytes = limits.HEADER.value
        self.filled_classes: dict[str, None] = {}  # classes that get items, except list and dict
        self.legacy_preamble = b""  # the pickles that began the last legacy torch file
        self.packed_bytes = 0  # in arrays of numbers
        self.shapes: list[object] = [None] * _native.SHAPES if _native else []  # the C's cache

    def load(self, source: ByteSource, start: int = 0) -> Loaded:
        self.spend_opcodes(_OPCODES_PER_PICKLE)
        return _Machine(self, source, start).run()


class _Machine:
    def __init__(self, session: Session, source: ByteSource, start: int) -> None:
        self.session = session
        self.source = source
        # The bytes from `base` on. Any opcode that starts before `stop` has its operands there.
        self.window, self.base, self.at, self.stop = b"", start, 0, 0
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        # Picklers number their entries in order. Once one does not, new entries are scattered.
        self.memo: list[Any] = []
        self.scattered: dict[int, Any] = {}
        self.persistent_ids: list[object] = []
        self.opcodes = self.nodes = self.held = self.packed = 0  # in this window

    def run(self) -> Loaded:
        loaded = None
        while loaded is None:
            if self.at >= self.stop:
                self._slide()
            try:
                loaded = self._run_window()
            finally:  # a pickle that fails was work too, and an archive can hold many
                self._check_limits()
        return loaded

    def _check_limits(self) -> None:
        self.session.spend_opcodes(self.opcodes)
        self.session.spend_nodes(self.nodes)
        self.session.scope.hold(self.held + self.packed)
        self.session.packed_bytes += self.packed
        self.opcodes = self.nodes = self.held = self.packed = 0
        if len(self.marks) > _MAX_MARKS:
            raise limits.DEPTH.exceeded()

    def _slide(self) -> None:
        """Move the window to the current position."""
        # What is left is kept, since going back is slow in compressed data.
        self.base, self.at, rest = self.base + self.at, 0, self.window[self.at :]
        size = _WINDOW_BYTES if rest else _FIRST_WINDOW_BYTES
        self.window = rest + read_up_to(self.source, self.base + len(rest), size)
        if not self.window:
            raise errors.TruncatedFileError(_CUT_OFF)
        is_last = self.base + len(self.window) == self.source.size
        self.stop = len(self.window) - (0 if is_last else _MARGIN_BYTES)

    def _run_window(self) -> Loaded | None:
        is_seen, native_opcodes = self.session.is_opcode_seen, _native.OPCODES if _native else b""
        base, opcode = self.base, 0
        next_switch = -_FREE_SWITCHES * _OPCODES_PER_SWITCH
        try:
            while self.at < self.stop and self.base == base:
                if self.opcodes >= next_switch and self.window[self.at] in native_opcodes:
                    next_switch += _OPCODES_PER_SWITCH
                    self._run_natively()
                    if self.at >= self.stop:
                        break
                opcode = self.window[self.at]
                self.at += 1
                self.opcodes += 1
                if action := _ACTIONS.get(opcode):
                    is_seen[opcode] = 1
                    action(self)
                elif opcode == _STOP:
                    return Loaded(self.stack.pop(), self.base + self.at, self.persistent_ids)
                else:
                    raise self._refusal(bytes([opcode]))
        except (IndexError, KeyError, ValueError, TypeError, struct.error) as error:
            if self.base + self.at >= self.source.size and opcode != _STOP:
                raise errors.TruncatedFileError(_CUT_OFF) from None
            raise self._invalid(f"opcode {bytes([opcode])!r}: {type(error).__name__}") from None
        return None

    def _run_natively(self) -> None:
        """Run opcodes in C, up to one that it leaves to Python."""
        self.stack, self.at, opcodes, nodes, held, packed = _native.run(
            self.window,
            self.at,
            self.stop,
            self.stack,
            self.marks,
            self.memo,
            not self.scattered,
            self.persistent_ids,
            self.session.shapes,
            self.session.is_opcode_seen,
            self.session.has_bare_sizes,
        )
        self.opcodes += opcodes
        self.nodes += nodes
        self.held += held
        self.packed += packed

    def _refusal(self, opcode: bytes) -> errors.TrainvetError:
        if opcode in _UNSUPPORTED:
            message = f"its pickle uses {_UNSUPPORTED[opcode]}"
            return errors.UnsupportedError(message, "Save it again with torch.save.")
        return self._invalid(f"{opcode!r} is not an opcode")

    def _invalid(self, detail: str) -> errors.TrainvetError:
        position = min(self.base + self.at, self.source.size)
        return errors.DamagedFileError(f"its pickle is not valid near byte {position:,} ({detail})")

    # Operands. A short read at the end of the file fails at the next opcode at the latest.

    def read(self, size: int) -> bytes:
        start = self.at
        self.at = start + size
        return self.window[start : self.at]

    def unsigned(self, size: int) -> int:
        start = self.at
        self.at = start + size
        return int.from_bytes(self.window[start : self.at], "little")

    def byte(self) -> int:
        self.at += 1
        return self.window[self.at - 1]

    def line(self, limit: int = _MAX_NAME_BYTES) -> bytes:
        self.session.spend_opcodes(_OPCODES_PER_LINE)
        parts = []
        while (end := self.window.find(b"\n", self.at, self.at + limit)) < 0:
            parts.append(self.read(min(limit, len(self.window) - self.at)))
            limit -= len(parts[-1])
            if not limit:
                raise ValueError
            self._slide()
        parts.append(self.window[self.at : end])
        self.at = end + 1
        return b"".join(parts)

    def long_line(self) -> bytes:
        line = self.line(self.session.max_line_bytes)
        self.session.scope.hold(len(line) + _BYTES_PER_VALUE)  # at once, since it can be long
        return line

    def length_prefixed(self, length_bytes: int, is_text: bool) -> bytes | Blob:
        size = self.unsigned(length_bytes)
        if size <= _MAX_INLINE_BYTES:
            self.held += size + _BYTES_PER_VALUE
            return self.read(size)
        start = self.base + self.at
        if start + size > self.source.size:
            raise errors.TruncatedFileError(_CUT_OFF)
        self.at += size
        return Blob(Window(self.source, start, size), is_text)

    def since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.marks.pop()
        return items

    def top(self, count: int) -> tuple[Any, ...]:
        items = tuple(self.stack[-count:])
        if len(items) < count:
            raise IndexError
        del self.stack[-count:]
        return items

    # Actions.

    def push_new(self, record: object) -> None:
        self.nodes += 1
        self.stack.append(record)

    def mark(self) -> None:
        if start := number_runs.START.match(self.window, self.at):
            self.numbers(of_floats=start[1] is not None)
        else:
            self.marks.append(self.stack)
            self.stack = []

    def numbers(self, *, of_floats: bool) -> None:
        """Read the numbers after a mark. They stay packed if they are a list's or a long tuple."""
        read_run, session = (_native or number_runs).read_run, self.session
        start = self.base + self.at
        values, self.at = read_run(self.window, self.at, of_floats)
        while True:
            if self.at >= self.stop:
                self._slide()
            elif self.window[self.at] == _FRAME:
                session.spend_opcodes(_OPCODES_PER_FRAME_IN_RUN)
                session.is_opcode_seen[_FRAME] = 1
                self.at += 9
                continue
            more, end = read_run(self.window, self.at, of_floats)
            if not more and self.window[self.at] != _FRAME:
                break
            values += more
            self.at = end
            session.scope.require_room(len(values) * values.itemsize)
        following = self.window[self.at]
        if following == _APPENDS and self.stack and type(self.stack[-1]) is list:
            self.stack[-1].append(values)
        elif following == _TUPLE and len(values) > limits.MAX_RANK:
            self.push_new(NumberTuple(values))
        else:
            self.marks.append(self.stack)
            self.stack = list(unpacked([values], session.scope))
            return
        size = self.base + self.at - start
        self.opcodes += number_runs.OPCODES_PER_RUN + size // number_runs.BYTES_PER_OPCODE
        self.packed += len(values) * values.itemsize
        self.held += _BYTES_PER_VALUE
        self.at += 1

    def pop(self) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self.since_mark()

    def protocol(self) -> None:
        self.session.protocol = self.unsigned(1)
        if self.session.protocol > 5:
            raise self._invalid(f"protocol {self.session.protocol}")

    def text(self, length_bytes: int) -> None:
        data = self.length_prefixed(length_bytes, True)
        self.stack.append(data.decode("utf-8", "surrogatepass") if type(data) is bytes else data)

    def python2_string(self, length_bytes: int) -> None:
        data = self.length_prefixed(length_bytes, False)
        self.held += _BYTES_PER_VALUE  # a subclass of str takes as much again
        self.stack.append(data if isinstance(data, Blob) else Python2String(data, "latin-1"))

    def quoted_string(self) -> None:
        data: Any = self.long_line()[1:-1]
        if b"\\" in data:
            self.session.spend_opcodes(_OPCODES_PER_ESCAPED_STRING)
            with warnings.catch_warnings(action="ignore"):
                data = codecs.escape_decode(data)[0]
        self.held += _BYTES_PER_VALUE
        self.stack.append(Python2String(data, "latin-1"))

    def decimal(self) -> None:
        digits = self.line(2 * limits.MAX_INTEGER_BYTES).removesuffix(b"L")
        self.session.spend_opcodes(len(digits) // _DIGITS_PER_OPCODE)
        self.held += len(digits)
        self.stack.append(digits == b"01" if digits in (b"00", b"01") else int(digits))

    def long(self, length_bytes: int) -> None:
        size = self.unsigned(length_bytes)
        if size > limits.MAX_INTEGER_BYTES:
            raise self._invalid(f"an integer of {size:,} bytes")
        self.held += size + _BYTES_PER_VALUE
        self.stack.append(int.from_bytes(self.read(size), "little", signed=True))

    def put(self, index: int) -> None:
        # Python's integers hash to themselves only below 2**61; above, they could collide.
        if not 0 <= index < 2**32:
            raise ValueError
        if index < len(self.memo):
            self.memo[index] = self.stack[-1]
        elif index == len(self.memo) and not self.scattered:
            self.memo.append(self.stack[-1])
            self.held += _BYTES_PER_MEMO_SLOT
        else:
            self.scattered[index] = self.stack[-1]
            self.held += _BYTES_PER_SCATTERED_ENTRY

    def get(self, index: int) -> None:
        is_in_order = 0 <= index < len(self.memo)
        self.stack.append(self.memo[index] if is_in_order else self.scattered[index])

    def name(self, module: object, name: object) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError
        if self.session.protocol < 3:
            renamed = IMPORT_MAPPING.get(module, module), name
            module, name = NAME_MAPPING.get((module, name), renamed)
        full = f"{module}.{name}"
        if full not in self.session.names:
            if "joblib" in module and name in JOBLIB_ARRAYS:
                raise not_read(JOBLIB_ARRAYS[name], JOBLIB_HINT)
            self.session.spend_nodes()
            self.session.scope.hold(len(full))
            self.session.names[full] = Global(str(module), full)
        return self.session.names[full]

    def name_from_lines(self) -> Global:
        return self.name(self.line().decode(), self.line().decode())

    def call(self, function: object, args: Any, keywords: object = None) -> None:
        if isinstance(args, NumberTuple):
            args = tuple(unpacked([args.values], self.session.scope))
        record = Call(function, args)
        record.keywords = keywords if isinstance(keywords, Dict) else None
        is_bare = self.session.has_bare_sizes and record.name == "torch.Size" and len(args) == 1
        self.push_new(args[0] if is_bare else record)

    def call_marked(self) -> None:
        function, *args = self.since_mark()
        self.call(function, tuple(args))

    def build(self) -> None:
        state = self.stack.pop()
        # On anything else, such as a class, real pickle would change it for the whole process.
        if isinstance(self.stack[-1], Call):
            self.stack[-1].state = state

    def append(self, items: list[Any] | tuple[Any, ...]) -> None:
        target = self.stack[-1]
        if isinstance(target, list):
            target += items
        elif isinstance(target, Set):
            target.items += items
        elif isinstance(target, Call):
            self.session.filled_classes[target.name] = None
            target.appended = target.appended or []
            target.appended += items
        else:
            raise TypeError

    def assign(self, items: list[Any] | tuple[Any, ...]) -> None:
        target = self.stack[-1]
        if isinstance(target, Dict):
            target.items += _paired(items)
        elif isinstance(target, Call):
            self.session.filled_classes[target.name] = None
            target.assigned = target.assigned or []
            target.assigned += _paired(items)
        else:
            raise TypeError

    def persistent(self, identifier: object) -> None:
        self.persistent_ids.append(identifier)
        self.push_new(Persistent(identifier))


def _paired(items: list[Any] | tuple[Any, ...]) -> list[Any]:
    if len(items) % 2:
        raise ValueError
    return list(items)


_UNSUPPORTED = {
    b"\x82": "an extension code, whose meaning is not in the file",
    b"\x83": "an extension code, whose meaning is not in the file",
    b"\x84": "an extension code, whose meaning is not in the file",
    b"\x97": "out-of-band buffers, whose data is not in the file",
}

# All but STOP. The comments give each opcode's name in pickletools.
_ACTIONS_BY_BYTE: dict[bytes, Callable[[_Machine], object]] = {
    b"\x80": _Machine.protocol,  # PROTO
    b"\x95": lambda m: m.read(8),  # FRAME
    b"(": _Machine.mark,  # MARK
    b"0": _Machine.pop,  # POP
    b"1": _Machine.since_mark,  # POP_MARK
    b"2": lambda m: m.stack.append(m.stack[-1]),  # DUP
    b"N": lambda m: m.stack.append(None),  # NONE
    b"\x88": lambda m: m.stack.append(True),  # NEWTRUE
    b"\x89": lambda m: m.stack.append(False),  # NEWFALSE
    b"I": _Machine.decimal,  # INT
    b"L": _Machine.decimal,  # LONG
    b"K": lambda m: m.stack.append(m.byte()),  # BININT1
    b"M": lambda m: m.stack.append(m.unsigned(2)),  # BININT2
    b"J": lambda m: m.stack.append(_INT.unpack(m.read(4))[0]),  # BININT
    b"\x8a": lambda m: m.long(1),  # LONG1
    b"\x8b": lambda m: m.long(4),  # LONG4
    b"F": lambda m: m.stack.append(float(m.line())),  # FLOAT
    b"G": lambda m: m.stack.append(_FLOAT.unpack(m.read(8))[0]),  # BINFLOAT
    b"S": _Machine.quoted_string,  # STRING
    b"U": lambda m: m.python2_string(1),  # SHORT_BINSTRING
    b"T": lambda m: m.python2_string(4),  # BINSTRING
    b"V": lambda m: m.stack.append(m.long_line().decode("raw-unicode-escape")),  # UNICODE
    b"\x8c": lambda m: m.text(1),  # SHORT_BINUNICODE
    b"X": lambda m: m.text(4),  # BINUNICODE
    b"\x8d": lambda m: m.text(8),  # BINUNICODE8
    b"C": lambda m: m.stack.append(m.length_prefixed(1, False)),  # SHORT_BINBYTES
    b"B": lambda m: m.stack.append(m.length_prefixed(4, False)),  # BINBYTES
    b"\x8e": lambda m: m.stack.append(m.length_prefixed(8, False)),  # BINBYTES8
    b"\x96": lambda m: m.stack.append(m.length_prefixed(8, False)),  # BYTEARRAY8
    b"\x98": lambda m: None,  # READONLY_BUFFER
    b")": lambda m: m.stack.append(()),  # EMPTY_TUPLE
    b"\x85": lambda m: m.push_new((m.stack.pop(),)),  # TUPLE1
    b"\x86": lambda m: m.push_new(m.top(2)),  # TUPLE2
    b"\x87": lambda m: m.push_new(m.top(3)),  # TUPLE3
    b"t": lambda m: m.push_new(tuple(m.since_mark())),  # TUPLE
    b"]": lambda m: m.push_new([]),  # EMPTY_LIST
    b"l": lambda m: m.push_new(m.since_mark()),  # LIST
    b"}": lambda m: m.push_new(Dict([])),  # EMPTY_DICT
    b"d": lambda m: m.push_new(Dict(_paired(m.since_mark()))),  # DICT
    b"\x8f": lambda m: m.push_new(Set("set", [])),  # EMPTY_SET
    b"\x91": lambda m: m.push_new(Set("frozenset", m.since_mark())),  # FROZENSET
    b"a": lambda m: m.append(m.top(1)),  # APPEND
    b"e": lambda m: m.append(m.since_mark()),  # APPENDS
    b"\x90": lambda m: m.append(m.since_mark()),  # ADDITEMS
    b"s": lambda m: m.assign(m.top(2)),  # SETITEM
    b"u": lambda m: m.assign(m.since_mark()),  # SETITEMS
    b"p": lambda m: m.put(int(m.line())),  # PUT
    b"q": lambda m: m.put(m.byte()),  # BINPUT
    b"r": lambda m: m.put(m.unsigned(4)),  # LONG_BINPUT
    b"\x94": lambda m: m.put(len(m.memo) + len(m.scattered)),  # MEMOIZE
    b"g": lambda m: m.get(int(m.line())),  # GET
    b"h": lambda m: m.get(m.byte()),  # BINGET
    b"j": lambda m: m.get(m.unsigned(4)),  # LONG_BINGET
    b"c": lambda m: m.push_new(m.name_from_lines()),  # GLOBAL
    b"\x93": lambda m: m.push_new(m.name(*m.top(2))),  # STACK_GLOBAL
    b"R": lambda m: m.call(*m.top(2)),  # REDUCE
    b"\x81": lambda m: m.call(*m.top(2)),  # NEWOBJ
    b"\x92": lambda m: m.call(*m.top(3)),  # NEWOBJ_EX
    b"i": lambda m: m.call(m.name_from_lines(), tuple(m.since_mark())),  # INST
    b"o": _Machine.call_marked,  # OBJ
    b"b": _Machine.build,  # BUILD
    b"P": lambda m: m.persistent(m.line().decode()),  # PERSID
    b"Q": lambda m: m.persistent(m.stack.pop()),  # BINPERSID
}
_ACTIONS = {opcode[0]: action for opcode, action in _ACTIONS_BY_BYTE.items()}
