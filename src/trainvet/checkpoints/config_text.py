"""Configs that were saved as Python text, as mmcv and mmengine do. They are parsed, never run."""

import ast
import warnings
from collections.abc import Iterator
from typing import Any


def parse_config(text: str) -> dict[str, Any] | None:
    """Return the top-level assignments under dotted names, or None if there are none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(text).body
        return {
            name: value
            for statement in statements
            if isinstance(statement, ast.Assign)
            and isinstance(target := statement.targets[0], ast.Name)
            for name, value in _entries(target.id, statement.value)
        } or None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _entries(name: str, expression: ast.expr) -> Iterator[tuple[str, Any]]:
    parts: list[tuple[object, ast.expr]]
    match expression:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=[_, *_]):
            parts = [(keyword.arg, keyword.value) for keyword in expression.keywords]
        case ast.Dict(keys=[_, *_]):
            keys = (key and _value(key) for key in expression.keys)
            parts = list(zip(keys, expression.values, strict=True))
        case ast.List(elts=items) | ast.Tuple(elts=items) if any(
            isinstance(item, ast.Call | ast.Dict) for item in items
        ):
            parts = list(enumerate(items))
        case _:
            yield name, _value(expression)
            return
    for key, part in parts:
        yield from _entries(f"{name}.{key}", part)


def _value(expression: ast.expr) -> Any:
    match expression:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Constant(value=int(integer)) if integer.bit_length() > 1024:
            return "an enormous integer"
        case ast.Constant(value=None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            if isinstance(value := _value(operand), int | float):
                return -value
    return ast.unparse(expression)
