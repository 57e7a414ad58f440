"""`show` in the terminal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from trainvet.commands.show.run import ShowResult
from trainvet.core.text import count, listing, size_text
from trainvet.report.findings import draw_findings, draw_verdict
from trainvet.report.terminal import Line, Terminal
from trainvet.report.tree.text import draw_tree


def draw(result: ShowResult, terminal: Terminal) -> Iterator[Line]:
    yield from _header(result, terminal)
    yield []
    yield from draw_tree(result.outline, result.findings, terminal)
    yield from draw_findings(result, terminal)
    yield from draw_verdict(result, terminal)


def by_dtype(result: ShowResult) -> list[tuple[str, int, int]]:
    """Each dtype with its numbers of tensors and of elements, the largest first."""
    tensors, elements = Counter[str](), Counter[str]()
    for tensor in result.tensors:
        tensors[tensor.dtype] += 1
        elements[tensor.dtype] += math.prod(tensor.shape) if tensor.same_as is None else 0
    return [(dtype, tensors[dtype], number) for dtype, number in elements.most_common()]


def facts(result: ShowResult) -> list[str]:
    found = [result.format, *([size_text(result.size)] if result.size is not None else [])]
    found.append(count(len(result.tensors), "tensor"))
    if devices := list(dict.fromkeys(tensor.device for tensor in result.tensors)):
        found[-1] += f" on {listing(devices)}"
        found.append(count(sum(elements for _, _, elements in by_dtype(result)), "element"))
    if shared := sum(tensor.same_as is not None for tensor in result.tensors):
        found[-1] += f" ({count(shared, 'tensor')} shared)"
    if result.only:
        found.append(f"only {listing(result.only)}")
    return found


def _header(result: ShowResult, terminal: Terminal) -> Iterator[Line]:
    if result.file:
        yield from terminal.whole(result.file, "bold")
    yield from terminal.wrap(" · ".join(facts(result)), 0)
    rows = [
        [
            (dtype, ""),
            (count(tensors, "tensor") + " " * (tensors == 1), "dim"),
            (count(elements, "element") + " " * (elements == 1), "dim"),
        ]
        for dtype, tensors, elements in by_dtype(result)
    ]
    if rows:
        yield from terminal.table(rows, right=(1, 2), indent=2)
    for key, value in result.metadata.items():
        text = f"  metadata {key}: {value}"
        yield [(text if terminal.shows_all else terminal.cut(text, terminal.width), "dim")]
