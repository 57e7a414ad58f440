"""The script's loops around an update: how long each is, where it is, and what ends it early."""

import ast
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from trainvet.loaders.wrappers import length, loader_in
from trainvet.loop.events import Batch
from trainvet.loop.source.expressions import evaluate, last_name, whole_number

# Functions that yield the items of their first argument, and no others.
_PASSES_ON = ("enumerate", "iter", "tqdm", "track", "progress_bar", "log_every")
_COUNTER = re.compile(r"(?i)step|iter|batch|update|idx|count|token|\b(i|it|n|t)\b")
_EARLY_STOPPING = re.compile(r"(?i)patience|early|improv|bad|wait|\bcounter\b")
_EPOCHS = re.compile(r"(?i)(?<!per_)epochs?$")


class Limit(NamedTuple):
    """A test such as `step >= max_steps`, which ends a loop. What is not known is None."""

    counter: int | None
    limit: int | None


class Loop(NamedTuple):
    length: int | None
    position: int | None
    is_over_batches: bool = False
    limits: tuple[Limit, ...] = ()
    may_end_early: bool = False  # for any reason, such as early stopping
    steps_at_end: bool = False  # it also updates after its last batch, however few have accumulated


def read_loop(
    node: ast.For | ast.While, frame: FrameType, batch: Batch | None, *, is_inner: bool
) -> Loop | None:
    """Return the loop's length and limits, or None for one over phases such as ["train", "val"]."""
    exits = list(_exits(node.body, None))
    limits = tuple(limit for test in exits if (limit := _limit_in(test, frame)))
    if is_inner and isinstance(node, ast.For) and limits:
        # A limit on the loop's own variable holds anew in each epoch.
        own = _names_in(node.target)
        if any(test and own & _names_in(test) and _limit_in(test, frame) for test in exits):
            limits = (Limit(None, None),)
    if isinstance(node, ast.While):
        return _while_loop(node, frame, Loop(None, None, False, limits, True))
    items, loop = _items_of(node.iter, frame), Loop(None, None, False, limits, bool(exits))
    if type(items) is range:
        variable = node.target.elts[-1] if isinstance(node.target, ast.Tuple) else node.target
        value = whole_number(ast.Name(last_name(variable), ast.Load()), frame)
        position = items.index(value) if value is not None and value in items else None
        return loop._replace(length=length(items), position=position)
    if type(items) in (list, tuple) and any(type(i) is str and i == "train" for i in items[:4]):
        return None
    if batch and (loader := loader_in(items)) is not None:
        is_own = loader.dataset is batch.of.loader.dataset
        size = length(items) if is_own else None
        return loop._replace(
            length=size,
            position=batch.number,
            is_over_batches=True,
            steps_at_end=_steps_at_end(node),
        )
    return loop


def _steps_at_end(loop: ast.For) -> bool:
    """Whether it has a test such as `(i + 1) % n == 0 or i + 1 == len(loader)` around a step."""
    return any(
        re.search(r"%.* or .*(len\(|last)", ast.unparse(node.test))
        and ".step(" in ast.unparse(node)
        for node in ast.walk(loop)
        if isinstance(node, ast.If)
    )


def _names_in(expression: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}


def _while_loop(node: ast.While, frame: FrameType, loop: Loop) -> Loop:
    test = node.test
    if not (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Lt | ast.LtE)):
        is_endless = isinstance(test, ast.Constant)
        return loop if is_endless else loop._replace(limits=(*loop.limits, Limit(None, None)))
    counter, limit = whole_number(test.left, frame), whole_number(test.comparators[0], frame)
    if "epoch" in last_name(test.left).lower() or _EPOCHS.search(last_name(test.comparators[0])):
        return loop._replace(length=limit, position=counter)
    return loop._replace(limits=(*loop.limits, Limit(counter, limit)))


def _items_of(expression: ast.expr, frame: FrameType) -> Any:
    while isinstance(expression, ast.Call) and expression.args:
        if (function := last_name(expression.func)) == "trange":
            return evaluate(ast.Call(ast.Name("range", ast.Load()), expression.args, []), frame)
        if function not in _PASSES_ON:
            break
        expression = expression.args[0]
    items = evaluate(expression, frame)
    return vars(items).get("iterable") if "tqdm" in type(items).__name__ else items


def _exits(statements: list[ast.stmt], test: ast.expr | None) -> Iterator[ast.expr | None]:
    """Yield the innermost test around each statement that leaves the loop."""
    for statement in statements:
        if isinstance(statement, ast.Break | ast.Return):
            yield test
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            if last_name(statement.value.func) in ("exit", "quit"):
                yield test
        elif isinstance(statement, ast.If):
            yield from _exits([*statement.body, *statement.orelse], statement.test)
        elif isinstance(statement, ast.With | ast.Try):
            yield from _exits(statement.body, test)


def _limit_in(test: ast.expr | None, frame: FrameType) -> Limit | None:
    """Return the limit that a test sets, or None if it is switched off or is about no count."""
    if test is None:
        return Limit(None, None)
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        *guards, test = test.values  # as in `args.max_steps and step >= args.max_steps`
        if any(evaluate(ast.UnaryOp(ast.Not(), guard), frame) for guard in guards):
            return None
    if not _COUNTER.search(text := ast.unparse(test)) or _EARLY_STOPPING.search(text):
        return None
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Gt | ast.GtE | ast.Eq):
        return Limit(whole_number(test.left, frame), whole_number(test.comparators[0], frame))
    return Limit(None, None)
