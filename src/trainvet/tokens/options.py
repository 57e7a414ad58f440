"""What is known beforehand about the tokens of a loader: its tokenizer, and the script's loss."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Self

from trainvet.core.errors import UsageError
from trainvet.tokens.folder import read_tokenizer
from trainvet.tokens.live import held_tokenizer, live_tokenizer
from trainvet.tokens.tokenizer import GIVEN, Tokenizer
from trainvet.user_code.importing import split_spec


class TokenLoss(NamedTuple):
    """What a script's loss was seen to be given."""

    # Whose token a position is asked for: 0 its own, 1 the next. None if it is not of the input.
    offset: int | None
    ignore_index: int
    repeated: frozenset[int]  # tokens that count for it twice in a row, as padding would


@dataclass(frozen=True, slots=True)
class TokenOptions:
    tokenizer: Tokenizer | None = None
    loss: TokenLoss | None = None
    ignored: tuple[int, ...] = ()  # labels that count for nothing, as all negative ones do

    @classmethod
    def of(cls, given: Any) -> Self:
        """Take a command's argument `tokenizer`, in whose place a script's job passes options."""
        if isinstance(given, cls):
            return given
        if given is None:
            return cls()
        if isinstance(given, str | os.PathLike):
            return cls(read_tokenizer(os.fsdecode(given)))
        if tokenizer := live_tokenizer(given, GIVEN):
            return cls(tokenizer)
        hint = (
            "Give a folder, a processor, a tokenizer, or an object with `decode` and `vocab_size`."
        )
        raise UsageError(f"tokenizer is of type {type(given).__name__}", hint)

    @property
    def is_tokenizer_given(self) -> bool:
        return self.tokenizer is not None and self.tokenizer.origin == GIVEN

    def for_loader(
        self, loader: Any, target: Any = None, kept: Iterable[Any] = (), ignored: Iterable[int] = ()
    ) -> Self:
        """Without a tokenizer, take that of the loader's parts, or else of the target's code.

        `kept` has those among the variables of a factory.
        """
        holders = [*holders_in(loader), ("script", list(kept)), ("script", _code_of(target))]
        tokenizer = self.tokenizer or held_tokenizer(holders)
        of_loss = [self.loss.ignore_index] if self.loss else []
        labels = {label for label in (*self.ignored, *ignored, *of_loss) if label >= 0}
        return replace(self, tokenizer=tokenizer, ignored=tuple(labels))


def _code_of(target: Any) -> Any:
    """Return a factory, or the variables of the module that has been imported for a target."""
    if not isinstance(target, str | os.PathLike):
        return target if isinstance(target, FunctionType | partial) else None
    where = split_spec(os.fspath(target))[0]
    file = os.path.abspath(os.path.expanduser(where))
    scopes = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return next(
        (s for s in scopes if s.get("__file__") == file or s.get("__name__") == where), None
    )


def holders_in(loader: Any) -> list[tuple[str, Any]]:
    return [
        ("collator", getattr(loader, "collate_fn", None)),
        ("dataset", getattr(loader, "dataset", None)),
    ]
