"""The JSON header of a safetensors file, as columns.

Nearly every header is spelt exactly as the library spells it. One regular expression then cuts it
up, in half the time and a third of the memory that its dicts and lists would take.
"""

import json
import marshal
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainvet.core.errors import DamagedFileError
from trainvet.core.limits import MAX_ELEMENTS
from trainvet.sources.file_format import RESERVED_NAME
from trainvet.sources.json_data import parse_object

_ENTRY = re.compile(
    r'"([^"\\\x00-\x1f]*+)":\{("dtype":"[A-Z0-9_]++","shape":\[[0-9,]*+\]),'
    r'"data_offsets":\[([0-9]{1,18},[0-9]{1,18})\]\}'
)


class Header(NamedTuple):
    """Each list has an item for each tensor."""

    metadata: Any
    names: list[str]
    starts: list[int]
    stops: list[int]
    # Text stands for a dtype and shape, since a file could choose numbers whose hashes collide.
    form_keys: Sequence[str | bytes]
    forms: dict[Any, dict[str, Any]]  # by that key: the dtype and shape, not yet validated


def parse_header(text: bytearray) -> Header:
    try:
        header = _as_the_library_spells_it(text.decode())
    except (ValueError, RecursionError):
        header = None
    return header or _in_any_spelling(text)


def invalid_entry(name: str) -> DamagedFileError:
    return DamagedFileError(f"its header has no valid dtype, shape and offsets for {name!r}")


def _as_the_library_spells_it(text: str) -> Header | None:
    parts = _ENTRY.split(text)
    names, keys, gaps = parts[1::4], parts[2::4], parts[4:-1:4]
    if not names or gaps.count(",") < len(gaps) or parts[-1].rstrip(" ") != "}":
        return None
    # With an entry in place of them all, what comes before them shows where they stand.
    start = json.loads(parts[0] + '"":0}', object_pairs_hook=_without_repeats)
    metadata = start.pop(RESERVED_NAME, None)
    if start != {"": 0} or len({RESERVED_NAME, *names}) <= len(names):
        return None
    offsets = json.loads(f"[{','.join(parts[3::4])}]")
    forms = {key: json.loads(f"{{{key}}}") for key in set(keys)}
    return Header(metadata, names, offsets[::2], offsets[1::2], keys, forms)


def _in_any_spelling(text: bytearray) -> Header:
    entries = parse_object(text, "its safetensors header", _parse_strictly)
    metadata = entries.pop(RESERVED_NAME, None)
    starts, stops, keys = [], [], []
    for name, entry in entries.items():
        try:
            start, stop = entry["data_offsets"]
            keys.append(marshal.dumps((entry["dtype"], entry["shape"]), 2))  # 1.0 is not 1 in it
        except (KeyError, TypeError, ValueError):
            raise invalid_entry(name) from None
        if not (type(start) is int and type(stop) is int and start >= 0 and stop <= MAX_ELEMENTS):
            raise invalid_entry(name)
        starts.append(start)
        stops.append(stop)
    forms = dict(zip(keys, entries.values(), strict=True))
    return Header(metadata, list(entries), starts, stops, keys, forms)


def _parse_strictly(text: bytearray) -> Any:
    return json.loads(text.decode(), object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("a name occurs twice")
    return mapping
