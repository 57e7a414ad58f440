"""The value of an expression of the script's source in a running frame, if that is safe to get."""

import ast
import math
from types import FrameType
from typing import Any

from torch import Tensor

_PLAIN_NODES = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.List, ast.Tuple, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_PURE_FUNCTIONS = (range, len, int, float, min, max, round, math.ceil, math.floor)
_PURE_METHODS = ((Tensor, "size"), (dict, "get"))


def evaluate(expression: ast.expr, frame: FrameType) -> Any:
    """Return its value, or None if it raises or calls more than `len`, `range` and the like."""
    for node in ast.walk(expression):
        is_pure = isinstance(node, ast.Call) and _is_pure(evaluate(node.func, frame))
        if not (is_pure or isinstance(node, _PLAIN_NODES)):
            return None
    code = compile(ast.fix_missing_locations(ast.Expression(expression)), "<expression>", "eval")
    try:
        return eval(code, frame.f_globals, frame.f_locals)
    except Exception:
        return None


def _is_pure(function: Any) -> bool:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
    is_method = any(isinstance(owner, kind) and name == pure for kind, pure in _PURE_METHODS)
    return is_method or any(function is pure for pure in _PURE_FUNCTIONS)


def whole_number(expression: ast.expr, frame: FrameType) -> int | None:
    value = evaluate(expression, frame)
    return int(value) if type(value) in (int, float) and math.isfinite(value) else None


def last_name(expression: ast.expr) -> str:
    """Return "step" for `step` or `self.state.step`."""
    return getattr(expression, "id", None) or getattr(expression, "attr", "")
