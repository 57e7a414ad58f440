"""Reading JSON within the limits."""

import json
from collections.abc import Callable
from typing import Any

from trainvet.core import limits
from trainvet.core.errors import DamagedFileError
from trainvet.core.storage import ByteSource
from trainvet.core.tree import Document
from trainvet.sources.scope import Scope

_UNCOUNTED = bytes(byte for byte in range(256) if byte not in b"[{,")


def read_json(
    file: ByteSource, scope: Scope, parse: Callable[[bytearray], Any] = json.loads
) -> dict[str, Any]:
    return parse_object(read_within_limits(file, scope), "it", parse)


def read_within_limits(file: ByteSource, scope: Scope) -> bytearray:
    """Read JSON text, and check the limits by counting its brackets and commas."""
    limits.HEADER.check(file.size)
    scope.hold(file.size)
    text = file.read(0, file.size)
    marks = text.translate(None, _UNCOUNTED)
    commas = marks.count(b",")
    scope.spend_nodes(len(marks) - commas)
    scope.spend_opcodes(commas)
    return text


def parse_object(text: bytearray, what: str, parse: Callable[[bytearray], Any]) -> dict[str, Any]:
    try:
        value = parse(text)
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{what} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise DamagedFileError(f"{what} is not a JSON object")
    return value


def json_document(file: ByteSource, scope: Scope) -> Document:
    from trainvet.sources.live.objects import open_live

    return Document(open_live(read_json(file, scope)).root, "JSON")
