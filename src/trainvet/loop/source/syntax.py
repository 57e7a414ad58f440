"""The lines and syntax nodes of the user's files."""

import ast
import functools
import linecache
from collections.abc import Iterable, Iterator
from typing import Any

from trainvet.loop.frames import Site

LoopNode = ast.For | ast.While


def lines_of(files: Iterable[str]) -> Iterator[tuple[Site, str]]:
    """Yield each line of these files, without its comment."""
    for file in dict.fromkeys(files):
        for number, line in enumerate(linecache.getlines(file), 1):
            yield Site(file, number), line.partition("#")[0]


def nodes_in(file: str, *kinds: type) -> list[Any]:
    """Return the file's nodes of these classes, the outer ones first."""
    return _nodes_in("".join(linecache.getlines(file)), kinds)


@functools.lru_cache(16)
def _nodes_in(source: str, kinds: tuple[type, ...]) -> list[Any]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]
    except SyntaxError:  # such as a notebook's cell with magics
        return []


def loops_around(site: Site) -> list[LoopNode]:
    """Return the loops whose header or body has this line, the outermost first."""
    loops = nodes_in(site.file, ast.For, ast.While)
    return [loop for loop in loops if loop.lineno <= site.line <= loop.end_lineno]
