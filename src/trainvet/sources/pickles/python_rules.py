"""Values of the standard library that pickle writes as calls."""

import struct
from contextlib import suppress

from trainvet.core.tree import Blob, Node, Symbol
from trainvet.sources.pickles.converter import Converter, Rule, text_as_bytes
from trainvet.sources.pickles.records import Call, Global


def _encoded(converter: Converter, call: Call) -> Node:
    if (source := text_as_bytes(call)) is not None:
        return Blob(source, is_text=False)
    match call.args:
        case (str(text), "latin1" | "latin-1"):
            converter.session.spend_opcodes(len(text) // 64)
            with suppress(UnicodeError):
                return text.encode("latin-1")
    return converter.instance(call)


def _bytes(converter: Converter, call: Call) -> Node:
    match call.args:
        case ():
            return b""
        case (data,) if isinstance(node := converter.node(data), bytes | Blob):
            return node
    return _encoded(converter, call)


def _complex(converter: Converter, call: Call) -> Node:
    match call.args:
        case (float(real), float(imaginary)):
            return complex(real, imaginary)
    return converter.instance(call)


def _written_as_call(converter: Converter, call: Call) -> Node:
    if len(call.args) <= 3 and all(arg is None or type(arg) is int for arg in call.args):
        return Symbol(f"{call.name.rpartition('.')[2]}({', '.join(map(str, call.args))})")
    return converter.instance(call)


def _attribute(converter: Converter, call: Call) -> Node:
    """Return the name of a nested class or an enum member."""
    match call.args:
        case (Global(name=owner), str(name)):
            return Symbol(f"{owner}.{name}")
    return converter.instance(call)


def _path(converter: Converter, call: Call) -> Node:
    parts = [part for part in call.args[:256] if isinstance(part, str)]
    if len(parts) < len(call.args):
        return converter.instance(call)
    if parts and parts[0].endswith(("/", "\\")):
        parts[:2] = ["".join(parts[:2])]
    return ("\\" if "Windows" in call.name else "/").join(parts) or "."


def _date_or_time(converter: Converter, call: Call) -> Node:
    """A date is 4 bytes and a time 6. One with a time zone stays an object, to show the zone."""
    packed = converter.node(call.args[0]) if call.args else None
    if not isinstance(packed, bytes) or len(packed) not in (4, 6, 10):
        return converter.instance(call)
    parts = []
    if len(packed) != 6:
        year, month, day = struct.unpack_from(">HBB", packed)
        parts.append(f"{year:04}-{month & 127:02}-{day:02}")
    if len(packed) != 4:
        hour, minute, second = packed[-6:-3]
        fraction = f".{int.from_bytes(packed[-3:]):06}" if any(packed[-3:]) else ""
        parts.append(f"{hour & 127:02}:{minute:02}:{second:02}{fraction}")
    text = " ".join(parts)
    if len(call.args) > 1:
        return converter.instance(Call(call.function, (text, *call.args[1:])))
    return Symbol(text)


RULES: dict[str, Rule] = {
    "_codecs.encode": _encoded,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.complex": _complex,
    "builtins.range": _written_as_call,
    "builtins.slice": _written_as_call,
    "builtins.getattr": _attribute,
    "datetime.timedelta": _written_as_call,
    "datetime.datetime": _date_or_time,
    "datetime.date": _date_or_time,
    "datetime.time": _date_or_time,
    **{
        f"{module}.{prefix}{system}Path": _path
        for module in ("pathlib", "pathlib._local")
        for prefix in ("", "Pure")
        for system in ("Posix", "Windows")
    },
}
