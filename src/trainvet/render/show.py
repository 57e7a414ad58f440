"""`show` in the terminal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from trainvet.contents.show import ShowResult
from trainvet.core.words import count, listing, size
from trainvet.render.findings import draw_findings, draw_verdict
from trainvet.render.terminal import Line, Terminal
from trainvet.render.tree import draw_tree


def draw(result: ShowResult, terminal: Terminal) -> Iterator[Line]:
    yield from _header(result, terminal)
    yield []
    yield from draw_tree(result.outline, result.findings, terminal)
    yield from draw_findings(result, terminal)
    measured = sum(tensor.measured.summary is not None for tensor in result.tensors)
    checked = [f"every value of {count(measured, 'tensor')}"] * bool(measured)
    checked += [count(result.checksums, "checksum")] * bool(result.checksums)
    yield from draw_verdict(
        result, terminal, f"Checked {' and '.join(checked)}." if checked else ""
    )


def _header(result: ShowResult, terminal: Terminal) -> Iterator[Line]:
    if result.file:
        yield from terminal.whole(result.file, "bold")
    tensors, elements = Counter[str](), Counter[str]()
    for tensor in result.tensors:
        tensors[tensor.dtype] += 1
        elements[tensor.dtype] += math.prod(tensor.shape) if tensor.same_as is None else 0
    facts = [result.format, *([size(result.size)] if result.size is not None else [])]
    facts.append(count(len(result.tensors), "tensor"))
    if devices := list(dict.fromkeys(tensor.device for tensor in result.tensors)):
        facts[-1] += f" on {listing(devices)}"
        facts.append(count(elements.total(), "element"))
    if shared := sum(tensor.same_as is not None for tensor in result.tensors):
        facts[-1] += f" ({count(shared, 'tensor')} shared)"
    if result.only:
        facts.append(f"only {listing(result.only)}")
    yield from terminal.wrap(" · ".join(facts), 0)
    rows = [
        [
            (dtype, ""),
            (count(tensors[dtype], "tensor") + " " * (tensors[dtype] == 1), "dim"),
            (count(number, "element") + " " * (number == 1), "dim"),
        ]
        for dtype, number in elements.most_common()
    ]
    if rows:
        yield from terminal.table(rows, right=(1, 2), indent=2)
    for key, value in result.metadata.items():
        text = f"  metadata {key}: {value}"
        yield [(text if terminal.shows_all else terminal.cut(text, terminal.width), "dim")]
