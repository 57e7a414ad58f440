"""What the names in a script's source say about where it validates and saves."""

import ast
import re
from collections.abc import Iterator
from typing import Literal

from trainvet.loop.frames import Site, site_of, users_frames
from trainvet.loop.source.expressions import last_name, whole_number
from trainvet.loop.source.syntax import loops_around

Stage = Literal["validation", "save"]

_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
_HELD_OUT_ARGUMENT = re.compile(r"(?i)\w\([^=()]*?(?<![a-z])x?(val|valid|test)(?![a-z])")
_SAVES = re.compile(r"(?!.*(image|img|fig|plot|sample))(\w*_)?save(_\w+)?")
_VALIDATES = re.compile(
    r"(?!.*train)(on_|run_|_)?(val|valid|validate|validation|eval|evaluate|test)(_\w+)?"
)


def stage_named(name: str) -> Stage | None:
    """Return the stage that a name such as `evaluate` or `save_every` belongs to."""
    if _SAVES.fullmatch(name.lower()):
        return "save"
    return "validation" if _VALIDATES.fullmatch(name.lower()) else None


def intervals() -> Iterator[tuple[Stage, int]]:
    """Yield ("save", 500) for `if step % 500 == 0: save(...)` in the innermost running loop."""
    running = ((frame, loops_around(site_of(frame))) for frame in users_frames())
    frame, loops = next(((frame, loops) for frame, loops in running if loops), (None, []))
    if frame is None:
        return
    for branch in (node for node in ast.walk(loops[-1]) if isinstance(node, ast.If)):
        called = [node.func for node in ast.walk(branch) if isinstance(node, ast.Call)]
        for divisor in _divisors(branch.test):
            if interval := whole_number(divisor, frame):
                stages = (stage_named(last_name(name)) for name in (divisor, *called))
                yield from ((stage, interval) for stage in stages if stage)


def _divisors(test: ast.expr) -> Iterator[ast.expr]:
    operations = (node for node in ast.walk(test) if isinstance(node, ast.BinOp))
    return (node.right for node in operations if isinstance(node.op, ast.Mod))


def is_named_validation(site: Site) -> bool:
    names = (frame.f_code.co_name for frame in users_frames())
    function = next((name for name in names if name not in _COMPREHENSIONS), "")
    return stage_named(function) == "validation" or names_held_out_data(site.source)


def names_held_out_data(call: str) -> bool:
    return bool(_HELD_OUT_ARGUMENT.search(call))
