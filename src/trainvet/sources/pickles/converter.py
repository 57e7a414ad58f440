"""Converting inert records to the tree.

Names in the rule tables become tensors and plain values. Any other call becomes an object with
its class name, arguments and state. Containers are filled from a queue, so that a deep or cyclic
pickle costs no recursion.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from trainvet.core import limits
from trainvet.core.errors import DamagedFileError, LimitError, TruncatedFileError
from trainvet.core.storage import ByteSource, Memory
from trainvet.core.tensor import Tensor, unreadable
from trainvet.core.tree import Blob, Document, Fields, Group, Items, Key, Node, Scalar, Symbol
from trainvet.sources.io.decoded import Latin1Bytes
from trainvet.sources.numpy_arrays import ArrayType
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.records import (
    Call,
    Dict,
    Global,
    NumberTuple,
    Persistent,
    Python2String,
    Set,
    malformed,
    pairs_in,
    unpacked,
)
from trainvet.sources.pickles.safety import pickle_facts
from trainvet.sources.pickles.storages import StorageFinder
from trainvet.sources.scope import Scope

_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
_MAX_RULE_DEPTH = 32  # a tensor inside a parameter inside a subclass is three
_MAX_KEY_PARTS = 16
_MAX_KEY_DEPTH = 3
_MAPPINGS = (
    "builtins.dict",
    "collections.OrderedDict",
    "collections.defaultdict",
    "collections.Counter",
)
_SEQUENCES = (
    "builtins.list",
    "builtins.tuple",
    "builtins.set",
    "builtins.frozenset",
    "collections.deque",
)
# Functions whose first argument is the class of the object that they make.
_CONSTRUCTORS = ("copyreg._reconstructor", "copyreg.__newobj__", "copyreg.__newobj_ex__")

Rule = Callable[["Converter", Call], Node]
# A shape, the strides in bytes, and the bytes that a view spans (None if it is not a valid view).
Geometry = tuple[tuple[int, ...], tuple[int, ...], int | None]
Pairs = Iterable[tuple[object, object]]


class Converter:
    def __init__(
        self,
        session: Session,
        find: StorageFinder | None,
        rules: dict[str, Rule],
        persistent_rule: Callable[[Converter, Persistent], Node],
    ) -> None:
        self._rules, self._persistent_rule = rules, persistent_rule
        self.session = session
        self.find = find
        # By the record's id. The record is kept too, so that its id is not used again.
        self._done: dict[int, tuple[object, Node]] = {}
        self.geometries: dict[tuple[int, int, int], tuple[Geometry, object]] = {}
        self.array_types: dict[int, tuple[ArrayType, object]] = {}
        # Each with its records, or their pairs, and its depth.
        self._unfilled: deque[tuple[Group, Iterable[Any], int]] = deque()
        self._depth = 0
        self._rule_depth = 0
        self._container: Group | None = None
        self._first_uses: dict[str, tuple[Group, int]] = {}
        self.implied_classes: dict[str, None] = {}  # built although no opcode names them
        self.has_partial_tensors = False  # of distributed tensors

    def tree(self, record: object) -> Node:
        root = self.node(record)
        max_depth = limits.DEPTH.value
        while self._unfilled:
            group, records, self._depth = self._unfilled.popleft()
            if self._depth > max_depth:
                raise limits.DEPTH.exceeded()
            self._container = group
            if type(group) is Fields:
                self._fill_mapping(group, records)
            else:
                self._fill_sequence(group, list(records))
        return root

    def add_facts(self, document: Document, *, is_torch_file: bool) -> None:
        """Record how torch.load would treat the pickle, and whether it has only one rank's part."""
        facts = pickle_facts(self.session, self._first_uses, self.implied_classes, is_torch_file)
        if document.pickle:
            document.pickle.add(facts)
        else:
            document.pickle = facts
        if self.has_partial_tensors:
            document.format += ", one rank's part"
            document.unread.append("the other ranks' parts of its tensors are in other files")

    def node(self, record: object) -> Node:
        if type(record) is Call:
            return self._call(record) if record.node is ... else record.node
        if type(record) in _SCALARS:
            return record  # type: ignore[return-value]
        known = self._done.get(id(record))
        if known is None:
            known = self._done[id(record)] = (record, self._convert(record))
        return known[1]

    def _convert(self, record: object) -> Node:
        match record:
            case list():
                return self.sequence("list", record)
            case tuple():
                return self.sequence("tuple", record)
            case Dict():
                return self.mapping(Fields("dict"), pairs_in(record.items))
            case NumberTuple():
                return self.sequence("tuple", [record.values])
            case Set():
                return self.sequence(record.type_name, record.items)
            case Global():
                self._note_use(record.name)
                return Symbol(record.name.removeprefix("builtins."))
            case Persistent():
                return self._persistent_rule(self, record)
            case Python2String():
                with suppress(UnicodeError):
                    return record.encode("latin-1").decode("utf-8")
                return record.encode("latin-1")
            case Blob():
                return record
        raise malformed("a value")

    def _call(self, call: Call) -> Node:
        rule = self._rules.get(call.name)
        if self._rule_depth > _MAX_RULE_DEPTH:
            raise LimitError("a value in its pickle is built from itself", "Do not trust it.")
        self._rule_depth += 1
        try:
            node = rule(self, call) if rule else self.instance(call)
        except TruncatedFileError:
            raise
        except DamagedFileError as error:
            # Show it as it was pickled, and add an unreadable tensor that gives the reason.
            node = self.instance(call, problem=error.message)
        finally:
            self._rule_depth -= 1
        if call.name not in self._first_uses:
            self._note_use(call.name)
        call.node = node
        return node

    def _note_use(self, name: str) -> None:
        if name not in self._first_uses and self._container is not None:
            self._first_uses[name] = (self._container, len(self._container))

    def sequence(self, type_name: str, records: Iterable[object]) -> Items:
        """Return a sequence that will be filled from `records`."""
        items = Items(type_name)
        self._unfilled.append((items, records, self._depth + 1))
        return items

    def mapping(self, fields: Fields, pairs: Pairs) -> Fields:
        """Return `fields`, which will be filled from `pairs`."""
        self._unfilled.append((fields, pairs, self._depth + 1))
        return fields

    def _fill_sequence(self, items: Group, parts: list[Any]) -> None:
        if len(parts) == 1 and type(parts[0]) is array:
            items.nodes = self._taken(parts[0])
            return
        self.session.spend_opcodes(len(parts))
        kinds = {*map(type, parts)}
        if kinds <= _SCALARS:
            items.nodes = parts
        elif array in kinds and (numbers := self._joined(parts, kinds)):
            items.nodes = numbers
        else:
            items.nodes = nodes = []
            # One by one, so that _note_use knows the position.
            for part in unpacked(parts, self.session.scope) if array in kinds else parts:
                nodes.append(self.node(part))

    def _taken(self, run: array[Any]) -> array[Any]:
        """Count a run of numbers as held again, if one list is filling several objects."""
        size = len(run) * run.itemsize
        self.session.packed_bytes -= size
        if self.session.packed_bytes < 0:
            self.session.scope.hold(size)
        return run

    def _joined(self, parts: list[Any], kinds: set[type]) -> array[Any] | None:
        """Return runs of numbers and single ones as one array, or None if they are of two kinds."""
        code = next(part.typecode for part in parts if type(part) is array)
        if not kinds <= {array, float if code == "d" else int}:
            return None
        numbers = array(code)
        try:
            for part in parts:
                numbers.extend(self._taken(part) if type(part) is array else (part,))
        except (TypeError, OverflowError):  # a run of the other kind, or an int beyond 32 bits
            return None
        return numbers

    def _fill_mapping(self, fields: Fields, pairs: Pairs) -> None:
        names, nodes = fields.names, fields.nodes
        for key, record in pairs:
            names.append(key if type(key) is str else self._key(key))
            nodes.append(self.node(record))
        self.session.spend_opcodes(len(names))

    def _key(self, record: object, depth: int = 0) -> Key:
        if type(record) is str or type(record) is int:
            return record
        if isinstance(record, tuple) and len(record) <= _MAX_KEY_PARTS and depth < _MAX_KEY_DEPTH:
            self.session.spend_opcodes(len(record))
            parts = (self._key(part, depth + 1) for part in record)
            return tuple(Symbol(repr(part)) if isinstance(part, tuple) else part for part in parts)
        return self._key_part(record, len(self._container or ()))

    def _key_part(self, record: object, position: int) -> Scalar:
        node = self.node(record)
        if isinstance(node, Blob):
            return node.read(8192)
        if isinstance(node, Tensor):
            return Symbol(f"<Tensor {position}>")
        if isinstance(node, Group):
            # An enum member is a call with one plain argument.
            args = record.args if isinstance(record, Call) else ()
            if len(args) == 1 and isinstance(args[0], str | int):
                return Symbol(f"{node.type_name}({args[0]!r})")
            return Symbol(f"<{node.type_name} {position}>")
        return node

    def instance(self, call: Call, *, problem: str | None = None) -> Group:
        name, args = self._class_of(call)
        if name in _SEQUENCES:
            given = _items_of(args[0]) if args else ()
            return self.sequence(name.rpartition(".")[2], chain(given, call.appended or ()))
        if name in _MAPPINGS:
            return self.mapping(Fields(name.rpartition(".")[2]), _mapping_pairs(call, args))
        if call.appended and not args and call.state is None:
            return self.sequence(name, call.appended)
        fields = Fields(name, "object")
        if problem:
            fields.add("problem", unreadable(problem))
        return self.mapping(fields, _object_pairs(call, args, self.session.scope))

    def _class_of(self, call: Call) -> tuple[str, tuple[object, ...]]:
        function, args = call.function, call.args
        if call.name in _CONSTRUCTORS and args and isinstance(args[0], Global):
            function, args = args[0], args[1:]
            if call.name == "copyreg._reconstructor":  # a base class, and that base's contents
                contents = args[1] if len(args) > 1 else None
                args = () if contents is None else (contents,)
                if isinstance(contents, tuple | NumberTuple):
                    args = tuple(_items_of(contents))
        if isinstance(function, Global):
            return function.name, args
        made = self.node(function)
        return str(made) if isinstance(made, Symbol) else "<result of a call>", (function, *args)

    def bytes_of(self, record: object, size: int | None = None) -> ByteSource:
        """Return the bytes in a record. Passing their `size` saves counting them."""
        if isinstance(record, Python2String):
            return Memory(record.encode("latin-1"))
        if isinstance(record, Call) and (lazy := text_as_bytes(record, size)):
            return lazy
        node = self.node(record)
        if isinstance(node, bytes):
            return Memory(node)
        if isinstance(node, Blob) and not node.is_text:
            return node.source
        raise malformed("an array's data")


def text_as_bytes(call: Call, size: int | None = None) -> ByteSource | None:
    """Protocol 2 has no bytes, and writes them as `_codecs.encode(text, "latin1")`."""
    match call.name, call.args:
        case "_codecs.encode", (Blob(is_text=True, source=source), "latin1" | "latin-1"):
            return Latin1Bytes(source, size)
    return None


def _items_of(record: object) -> Iterable[object]:
    if isinstance(record, NumberTuple):
        return [record.values]
    return record if isinstance(record, list | tuple) else ()


def _attributes(state: object) -> Iterator[tuple[object, object]]:
    """State is a dict, or a dict and a dict of slots, or whatever __getstate__ returned."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    if not all(part is None or _as_pairs(part) is not None for part in parts):
        yield "state", state
        return
    for part in parts:
        yield from _as_pairs(part) or ()


def _as_pairs(record: object) -> Iterator[tuple[object, object]] | None:
    if isinstance(record, Dict):
        return pairs_in(record.items)
    if isinstance(record, Call) and record.name in _MAPPINGS and not record.args:
        return pairs_in(record.assigned)
    return None


def _mapping_pairs(call: Call, args: tuple[object, ...]) -> Iterator[tuple[object, object]]:
    given = args[0] if args else None
    yield from _as_pairs(given) or ()
    # Python 2 built an OrderedDict from a list of pairs.
    if isinstance(given, list):
        for pair in given:
            match pair:
                case [key, value]:
                    yield key, value
    yield from pairs_in(call.assigned)
    for key, value in _attributes(call.state):
        if not (isinstance(key, str) and key == "_metadata"):  # a state dict's module versions
            yield key, value


def _object_pairs(call: Call, args: tuple[object, ...], scope: Scope) -> Pairs:
    yield from enumerate(unpacked([*args, *(call.appended or ())], scope))
    yield from _as_pairs(call.keywords) or ()
    yield from pairs_in(call.assigned)
    # Dicts with attribute access often save each item twice, once as an attribute.
    assigned = {key for key, _ in pairs_in(call.assigned) if isinstance(key, str)}
    for key, value in _attributes(call.state):
        if not (isinstance(key, str) and key in assigned):
            yield key, value
