"""The lines of the script that build a scheduler and that step it."""

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainvet.loop.frames import Site, is_users_file, users_frames
from trainvet.loop.source.expressions import last_name
from trainvet.loop.source.syntax import nodes_in

_LIKE_A_SCHEDULER = re.compile(r"(?i)sch|lr|decay|warm|anneal")
_STEPS = ("step", "step_update")  # the second is timm's


class SchedulerLines(NamedTuple):
    built: list[Site]
    stepped: list[Site]  # under one of its names
    may_be_stepped: list[Site]  # under another name


def script_files(folder: str) -> list[str]:
    """Return the user's files that are running, and then those of the project that are imported."""
    running = [frame.f_code.co_filename for frame in users_frames()]
    folders = tuple({folder + os.sep, *(os.path.dirname(file) + os.sep for file in running[:1])})
    modules = (module for module in list(sys.modules.values()) if type(module) is type(sys))
    imported = (str(vars(module).get("__file__")) for module in modules)
    own = (file for file in imported if file.startswith(folders) and file.endswith(".py"))
    return list(dict.fromkeys([*running, *filter(is_users_file, own)]))


def find_lines(files: Iterable[str], kind: str, names: Iterable[str]) -> SchedulerLines:
    """Find a scheduler's lines, by the name of its class and by the script's names for it."""
    lines, known = SchedulerLines([], [], []), set(names)

    def is_named(node: ast.AST) -> bool:
        return ast.unparse(node).removeprefix("self.") in known

    for file, node in _nodes(files, ("step", kind, *known)):
        if isinstance(node, ast.Assign):
            targets = (part for each in node.targets for part in getattr(each, "elts", [each]))
            if any(map(is_named, targets)):
                lines.built.append(Site(file, node.lineno))
        elif isinstance(node, ast.Call) and last_name(node.func) == kind:
            lines.built.append(Site(file, node.lineno))
        elif isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            if method.attr in _STEPS and is_named(method.value):
                lines.stepped.append(Site(file, node.lineno))
            elif method.attr in _STEPS and _LIKE_A_SCHEDULER.search(ast.unparse(method.value)):
                lines.may_be_stepped.append(Site(file, node.lineno))
    return lines


def _nodes(files: Iterable[str], words: tuple[str, ...]) -> Iterator[tuple[str, ast.AST]]:
    for file in files:
        text = "".join(linecache.getlines(file))
        if any(word in text for word in words):
            nodes = sorted(nodes_in(file, ast.Assign, ast.Call), key=lambda node: node.lineno)
            yield from ((file, node) for node in nodes)
