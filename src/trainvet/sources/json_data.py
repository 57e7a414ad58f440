"""Reading JSON within the limits."""

import json
from typing import Any

from trainvet.core import limits
from trainvet.core.errors import DamagedFileError
from trainvet.core.storage import ByteSource
from trainvet.core.tree import Document
from trainvet.sources.scope import Scope


def read_json_text(file: ByteSource, scope: Scope) -> bytearray:
    """Read JSON text, and check it against the limits by counting its brackets and commas."""
    limits.HEADER.check(file.size)
    scope.hold(file.size)
    text = file.read(0, file.size)
    scope.spend_nodes(text.count(b"[") + text.count(b"{"))
    scope.spend_opcodes(text.count(b","))
    return text


def read_json(file: ByteSource, scope: Scope) -> dict[str, Any]:
    try:
        value = json.loads(read_json_text(file, scope))
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"it is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise DamagedFileError("it is not a JSON object")
    return value


def json_document(file: ByteSource, scope: Scope) -> Document:
    from trainvet.sources.live.objects import open_live

    return Document(open_live(read_json(file, scope)).root, "JSON")
