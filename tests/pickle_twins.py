"""Running a pickle with and without the C opcodes. The tests and the fuzzer compare the two."""

from array import array
from unittest import mock

from trainvet.core.errors import LimitError, TrainvetError
from trainvet.core.storage import Memory
from trainvet.core.tree import Blob
from trainvet.sources.pickles import machine
from trainvet.sources.registry import FORMATS
from trainvet.sources.scope import Scope


def flattened(root):
    """Return records as a flat list, which also tells what is shared and what is a cycle."""
    out, numbers, stack = [], {}, [root]
    while stack:
        record = stack.pop()
        if isinstance(record, Blob):
            out.append((record.source.start, record.source.size, record.is_text))
        elif isinstance(record, array):
            out.append((record.typecode, record.tobytes()))
        elif record in (None, ...) or isinstance(record, int | float | str | bytes):
            out.append((type(record), repr(record)))
        elif type(record) is tuple and len(record) <= 8 and all(type(n) is int for n in record):
            out.append(record)  # C makes equal shapes once
        elif id(record) in numbers:
            out.append(numbers[id(record)])
        else:
            numbers[id(record)] = len(numbers)
            slots = getattr(record, "__slots__", None)
            parts = [getattr(record, slot) for slot in slots] if slots else record
            out.append((type(record), len(parts)))
            stack += parts
    return out


def outcome(data):
    """Return all that running a pickle leaves behind, or its error."""
    session = machine.Session(scope := Scope(FORMATS), has_bare_sizes=len(data) % 2 == 1)
    try:
        value, end, identifiers = session.load(Memory(data))
    except TrainvetError as error:
        return type(error), None if isinstance(error, LimitError) else error.message
    spent = scope.opcodes_left, scope.nodes_left, scope.held_left, session.packed_bytes
    facts = session.is_opcode_seen, list(session.names), session.filled_classes
    return flattened([value, identifiers]), end, spent, facts


def assert_twins_agree(data):
    assert machine._native, "the C opcodes were not built"
    in_c = outcome(data)
    with mock.patch.object(machine, "_native", None):
        assert outcome(data) == in_c
