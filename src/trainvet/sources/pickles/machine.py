"""The pickle machine, protocols 0 to 5, building inert records.

Python's own unpickler cannot be made safe from outside: it sizes its memo by the largest index
that a file names, hashes the keys that a file builds, and lets cached extension codes bypass
`find_class`.
"""

from __future__ import annotations

import codecs
import re
import struct
import warnings
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Callable
from typing import Any, NamedTuple

from trainvet.core import errors, limits
from trainvet.core.storage import ByteSource, Window
from trainvet.core.tree import Blob
from trainvet.sources.io.local import stream
from trainvet.sources.pickles import fast_paths
from trainvet.sources.pickles.records import Call, Dict, Global, Persistent, Python2String, Set
from trainvet.sources.scope import Scope
from trainvet.sources.unsupported import JOBLIB_ARRAYS, JOBLIB_HINT, not_read

_MAX_INLINE_BYTES = 4096  # longer strings stay in the file
_BYTES_PER_VALUE = 72  # Python's overhead for a string, and its slot in a list
_BYTES_PER_MEMO_ENTRY = 96
_OPCODES_PER_PICKLE = 50  # the cost of starting one, since a file can hold millions
_OPCODES_PER_LINE = 1  # this and the next three price slow steps that take few bytes
_OPCODES_PER_LOOK_AHEAD = 3
_OPCODES_PER_ESCAPED_STRING = 8
_DIGITS_PER_OPCODE = 32
_OPCODES_PER_BATCH = 4096  # between two checks of the limits
_MAX_NAME_BYTES = 1024
_MAX_MARKS = 100_000
_CUT_OFF = "it ends in the middle of a pickle"
_FLOAT = struct.Struct(">d")
_INT = struct.Struct("<i")


class Loaded(NamedTuple):
    value: object
    end: int
    persistent_ids: list[object]


class Session:
    """The state that all pickles in one file share, including nested ones."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.spend_opcodes, self.spend_nodes = scope.spend_opcodes, scope.spend_nodes
        self.names: dict[str, Global] = {}
        self.opcodes_seen: set[bytes] = set()
        self.protocol = 0
        self.max_line_bytes = limits.HEADER.value
        self.filled_classes: dict[str, None] = {}  # classes that get items, except list and dict

    def load(self, source: ByteSource, start: int = 0) -> Loaded:
        self.spend_opcodes(_OPCODES_PER_PICKLE)
        return _Machine(self, source, start).run()


class _Machine:
    def __init__(self, session: Session, source: ByteSource, start: int) -> None:
        self.session = session
        self.source = source
        self.file = stream(source)
        self.file.seek(start)
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.persistent_ids: list[object] = []
        # Filled on each opcode's first use, which also records that the file uses it.
        self.actions: dict[int, Callable[[_Machine], object]] = {}
        self.held = 0  # bytes, in this batch

    def run(self) -> Loaded:
        scope = self.session.scope
        while scope.opcodes_left > 0:
            entries = len(self.memo)
            loaded = self._run_batch(min(scope.opcodes_left, _OPCODES_PER_BATCH))
            scope.hold(self.held + (len(self.memo) - entries) * _BYTES_PER_MEMO_ENTRY)
            self.held = 0
            if loaded:
                return loaded
        raise limits.OPCODES.exceeded()

    def _run_batch(self, limit: int) -> Loaded | None:
        """Run up to `limit` opcodes. The most common ones are inline, to save a call for each."""
        read, scope, memo, marks = self.file.read, self.session.scope, self.memo, self.marks
        stack, actions, from_bytes = self.stack, self.actions, int.from_bytes
        loaded, opcode, spent, made = None, 0, 0, 0
        try:
            for spent in range(limit):  # noqa: B007
                opcode = read(1)[0]  # as a number, which compares faster
                if opcode == 0x72:  # LONG_BINPUT
                    memo[from_bytes(read(4), "little")] = stack[-1]
                elif opcode == 0x4B:  # BININT1
                    stack.append(read(1)[0])
                elif opcode == 0x68:  # BINGET
                    stack.append(memo[read(1)[0]])
                elif opcode == 0x28:  # MARK
                    if stack and type(stack[-1]) is Global and self.try_tensor_fast_path():
                        continue
                    marks.append(stack)
                    stack = self.stack = []
                    if len(marks) > _MAX_MARKS:
                        raise limits.DEPTH.exceeded()
                elif opcode == 0x74:  # TUPLE
                    items = tuple(stack)
                    stack = self.stack = marks.pop()
                    stack.append(items)
                    made += 1
                elif opcode == 0x52:  # REDUCE
                    args = stack.pop()
                    stack.append(Call(stack.pop(), args))
                    made += 1
                elif opcode == 0x2E:  # STOP
                    loaded = Loaded(stack.pop(), self.file.tell(), self.persistent_ids)
                    break
                else:
                    if opcode not in actions:
                        actions[opcode] = self._action_for(bytes([opcode]))
                    actions[opcode](self)
                    stack = self.stack
        except (IndexError, KeyError, ValueError, TypeError, struct.error) as error:
            if self.file.tell() >= self.source.size and opcode != 0x2E:
                raise errors.TruncatedFileError(_CUT_OFF) from None
            raise self._invalid(f"opcode {bytes([opcode])!r}: {type(error).__name__}") from None
        finally:  # a pickle that fails was work too, and an archive can hold many
            scope.opcodes_left -= spent + 1
        scope.spend_nodes(made)
        return loaded

    def _action_for(self, opcode: bytes) -> Callable[[_Machine], object]:
        if opcode in _UNSUPPORTED:
            message = f"its pickle uses {_UNSUPPORTED[opcode]}"
            raise errors.UnsupportedError(message, "Save it again with torch.save.")
        if opcode not in _ACTIONS:
            raise self._invalid(f"{opcode!r} is not an opcode")
        self.session.opcodes_seen.add(opcode)
        return _ACTIONS[opcode]

    def _invalid(self, detail: str) -> errors.TrainvetError:
        position = self.file.tell()
        return errors.DamagedFileError(f"its pickle is not valid near byte {position:,} ({detail})")

    # Operands. A short read at the end of the file fails at the next opcode at the latest.

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.file.read(size), "little")

    def line(self, limit: int = _MAX_NAME_BYTES) -> bytes:
        self.session.spend_opcodes(_OPCODES_PER_LINE)
        line = self.file.readline(limit)
        if not line.endswith(b"\n"):
            raise ValueError
        return line[:-1]

    def long_line(self) -> bytes:
        line = self.line(self.session.max_line_bytes)
        self.session.scope.hold(len(line) + _BYTES_PER_VALUE)  # at once, since it can be long
        return line

    def length_prefixed(self, length_bytes: int, is_text: bool) -> bytes | Blob:
        size = int.from_bytes(self.file.read(length_bytes), "little")
        if size <= _MAX_INLINE_BYTES:
            self.held += size + _BYTES_PER_VALUE
            return self.file.read(size)
        start = self.file.tell()
        if start + size > self.source.size:
            raise errors.TruncatedFileError(_CUT_OFF)
        self.file.seek(size, 1)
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
        self.session.spend_nodes()
        self.stack.append(record)

    def pop(self) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self.since_mark()

    def protocol(self) -> None:
        self.session.protocol = self.unsigned(1)
        if self.session.protocol > 5:
            raise self._invalid(f"protocol {self.session.protocol}")

    def short_text(self) -> None:
        size = self.file.read(1)[0]
        self.held += size + _BYTES_PER_VALUE
        self.stack.append(self.file.read(size).decode("utf-8", "surrogatepass"))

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
        self.stack.append(int.from_bytes(self.file.read(size), "little", signed=True))

    def match_ahead(self, run: re.Pattern[bytes], limit: int) -> re.Match[bytes] | None:
        """Consume and return a match of `run`, if the next bytes match it."""
        data = self.file.read(limit)
        match = run.match(data)
        self.session.spend_opcodes(_OPCODES_PER_LOOK_AHEAD)
        self.file.seek((match.end() if match else 0) - len(data), 1)
        return match

    def try_tensor_fast_path(self) -> bool:
        run = self.match_ahead(fast_paths.TENSOR_CALL, fast_paths.MAX_TENSOR_BYTES)
        call: Any = run and fast_paths.tensor_call(self.stack[-1], run, self.memo)
        if call:
            self.stack[-1] = call
            self.persistent_ids.append(call.args[0].id)
            self.session.spend_nodes(fast_paths.TENSOR_NODES)
        elif run:
            self.file.seek(-run.end(), 1)
        return bool(call)

    def binary_float(self) -> None:
        below = self.marks[-1] if self.marks and not self.stack else None
        is_first_of_list = below and type(below[-1]) is list
        if is_first_of_list and (
            batch := self.match_ahead(fast_paths.FLOAT_BATCH, fast_paths.MAX_FLOAT_BATCH_BYTES)
        ):
            self.since_mark()
            self.session.scope.hold(batch.end())
            self.stack[-1].append(fast_paths.floats_of(batch))
        else:
            self.stack.append(_FLOAT.unpack(self.file.read(8))[0])

    def put(self, index: int) -> None:
        # Python's integers hash to themselves only below 2**61; above, they could collide.
        if not 0 <= index < 2**32:
            raise ValueError
        self.memo[index] = self.stack[-1]

    def memoize(self) -> None:
        self.memo[len(self.memo)] = self.stack[-1]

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
        record = Call(function, args)
        record.keywords = keywords if isinstance(keywords, Dict) else None
        self.push_new(record)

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

# All but those in `_run_batch`. The comments give each opcode's name in pickletools.
_ACTIONS: dict[bytes, Callable[[_Machine], object]] = {
    b"\x80": _Machine.protocol,  # PROTO
    b"\x95": lambda m: m.file.read(8),  # FRAME
    b"0": _Machine.pop,  # POP
    b"1": _Machine.since_mark,  # POP_MARK
    b"2": lambda m: m.stack.append(m.stack[-1]),  # DUP
    b"N": lambda m: m.stack.append(None),  # NONE
    b"\x88": lambda m: m.stack.append(True),  # NEWTRUE
    b"\x89": lambda m: m.stack.append(False),  # NEWFALSE
    b"I": _Machine.decimal,  # INT
    b"L": _Machine.decimal,  # LONG
    b"M": lambda m: m.stack.append(m.unsigned(2)),  # BININT2
    b"J": lambda m: m.stack.append(_INT.unpack(m.file.read(4))[0]),  # BININT
    b"\x8a": lambda m: m.long(1),  # LONG1
    b"\x8b": lambda m: m.long(4),  # LONG4
    b"F": lambda m: m.stack.append(float(m.line())),  # FLOAT
    b"G": _Machine.binary_float,  # BINFLOAT
    b"S": _Machine.quoted_string,  # STRING
    b"U": lambda m: m.python2_string(1),  # SHORT_BINSTRING
    b"T": lambda m: m.python2_string(4),  # BINSTRING
    b"V": lambda m: m.stack.append(m.long_line().decode("raw-unicode-escape")),  # UNICODE
    b"\x8c": _Machine.short_text,  # SHORT_BINUNICODE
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
    b"q": lambda m: m.put(m.file.read(1)[0]),  # BINPUT
    b"\x94": _Machine.memoize,  # MEMOIZE
    b"g": lambda m: m.stack.append(m.memo[int(m.line())]),  # GET
    b"j": lambda m: m.stack.append(m.memo[m.unsigned(4)]),  # LONG_BINGET
    b"c": lambda m: m.push_new(m.name_from_lines()),  # GLOBAL
    b"\x93": lambda m: m.push_new(m.name(*m.top(2))),  # STACK_GLOBAL
    b"\x81": lambda m: m.call(*m.top(2)),  # NEWOBJ
    b"\x92": lambda m: m.call(*m.top(3)),  # NEWOBJ_EX
    b"i": lambda m: m.call(m.name_from_lines(), tuple(m.since_mark())),  # INST
    b"o": _Machine.call_marked,  # OBJ
    b"b": _Machine.build,  # BUILD
    b"P": lambda m: m.persistent(m.line().decode()),  # PERSID
    b"Q": lambda m: m.persistent(m.stack.pop()),  # BINPERSID
}
