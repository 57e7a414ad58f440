"""Validate the caller's arguments, and warn at the caller's line."""

import inspect
import math
import numbers
import os
import re
import warnings
from collections.abc import Callable, Collection
from typing import Any

from trainvet.core.errors import UsageError


def choose(what: str, name: object, choices: Collection[str]) -> str:
    """Return the choice that equals `name`, ignoring case."""
    for choice in choices:
        if choice.lower() == str(name).lower():
            return choice
    hint = f"The choices are: {', '.join(choices)}." if choices else "It takes none."
    raise UsageError(f"there is no {what} called {name!r}", hint)


def parameter_names(function: Callable[..., Any], *excluded: str) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in excluded]


def require_non_negative(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        is_exponent_text = isinstance(value, str) and re.fullmatch(r"\d+[eE]-?\d+", value)
        hint = "YAML reads 1e-3 as text; write 1.0e-3 there." if is_exponent_text else ""
        message = f"{name} must be a finite number of at least 0, and is {value!r}"
        raise UsageError(message, hint)
    return float(value)


def warn(problem: str, hint: str = "") -> None:
    """Warn at the user's line, however deep in this package. `plan` reads the two fields."""
    warning = UserWarning(f"{problem} {hint}" if hint else problem)
    vars(warning).update(problem=problem, hint=hint)  # a subclass would print under its own name
    frame, level = inspect.currentframe(), 1
    while frame and os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
