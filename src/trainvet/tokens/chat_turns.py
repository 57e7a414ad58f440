"""The tokens that open the turns of a chat, found by rendering a short one with its template.

The template may come from a folder that nobody vouches for, so it is rendered in Jinja's sandbox,
and stopped if it takes more than a moment.
"""

import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

_TEXTS = ("Question1", "Answer1", "Question2", "Answer2")
_GENERATION_TAG = re.compile(r"{%(-?)\s*(end)?generation\s*(-?)%}")  # transformers' own
_MAX_LINES_RUN = 200_000
_MAX_FACTOR = 1000


class ChatTurns(NamedTuple):
    user: tuple[int, ...]
    assistant: tuple[int, ...]  # as much of its header as tells it from the user's
    end: int | None  # the special token that closes an answer


def chat_turns(
    template: Any,
    names: Mapping[str, str],
    specials: Mapping[int, str],
    encode: Callable[[str], list[int]],
) -> ChatTurns | None:
    """Return the turns, or None if they are not clear. `names` has special tokens by role."""
    if isinstance(template, list):  # as tokenizer_config.json keeps several
        template = {e.get("name"): e.get("template") for e in template if isinstance(e, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str):
        return None
    # A processor's template wants each message as a list of parts.
    text = _render(template, names, str) or _render(template, names, _as_parts)
    gaps = re.split("|".join(_TEXTS), text)
    if len(gaps) != len(_TEXTS) + 1:
        return None
    opening, before_answer, before_question, _, after_answer = gaps
    end = next((id for id in encode(after_answer) if id in specials), None)
    closing = "" if end is None else specials[end]
    user, assistant = (
        tuple(encode(gap.strip().removeprefix(closing).strip()))
        for gap in (before_question, before_answer)
    )
    # Only what also opens the first turn is sure to be the user's header.
    header = user[len(user) - _shared(user[::-1], encode(opening.strip())[::-1]) :]
    user = user if _shared(header[::-1], assistant[::-1]) == len(header) else header
    # An answer's header may go on in several ways, as with and without reasoning.
    assistant = assistant[: _shared(user, assistant) + 1]
    return ChatTurns(user, assistant, end) if user and assistant and user != assistant else None


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of their common start."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _render(template: str, names: Mapping[str, str], content: Callable[[str], Any]) -> str:
    """Return a short chat in this template, or "" if it fails or leaves a message out."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.intercepted_binops = frozenset({"*", "**"})
    environment.binop_table |= {"*": _small_product, "**": _refuse}
    roles = ("user", "assistant") * 2
    messages = [{"role": r, "content": content(t)} for r, t in zip(roles, _TEXTS, strict=True)]
    tokens = {f"{role}_token": text for role, text in names.items()}
    tracer = sys.gettrace()
    try:
        compiled = environment.from_string(_GENERATION_TAG.sub(r"{#\1 \3#}", template))
        sys.settrace(_line_counter())
        text = compiled.render(messages=messages, strftime_now=str, **tokens)
    except Exception:
        return ""
    finally:
        sys.settrace(tracer)
    return text if all(part in text for part in _TEXTS) and "'text'" not in text else ""


def _line_counter() -> Any:
    lines = iter(range(_MAX_LINES_RUN))

    def count(*_: object) -> Any:
        return _refuse() if next(lines, None) is None else count

    return count


def _small_product(*factors: Any) -> Any:
    sizes = (abs(x) if isinstance(x, int | float) else len(x) for x in factors)
    return _refuse() if max(sizes) > _MAX_FACTOR else factors[0] * factors[1]


def _refuse(*_: object) -> Any:
    raise OverflowError("the chat template computes too much")
