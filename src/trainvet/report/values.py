"""Python values as short text."""

from collections.abc import Iterable

from trainvet.core.text import rounded


def value_text(value: object, digits: int = 6) -> str:
    if isinstance(value, float):
        text = rounded(value, digits)
        if value.is_integer() and abs(value) < 2**53 and float(text) != value:
            return repr(value)  # such as a step count
        return text + ".0" if text.lstrip("-").isdecimal() and value.is_integer() else text
    if isinstance(value, complex):
        sign = "-" if value.imag < 0 else "+"
        return f"{rounded(value.real, digits)}{sign}{rounded(abs(value.imag), digits)}j"
    if isinstance(value, list | tuple):
        return f"[{values_text(value, digits)}]"
    if isinstance(value, dict):
        pairs = (f"{key}: {value_text(item, digits)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    return repr(value) if isinstance(value, str | bytes) else str(value)


def values_text(values: Iterable[object], digits: int = 6) -> str:
    return ", ".join(value_text(value, digits) for value in values)
