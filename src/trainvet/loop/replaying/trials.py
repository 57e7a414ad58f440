"""A trial is one forward and backward pass of the script's loop. These records need no torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from trainvet.loop.replaying.outcome import Replayed
    from trainvet.loop.tracing.cause import Cause
    from trainvet.user_code.tracebacks import Failure


class Trial(NamedTuple):
    """Which batch the script gets. It means the same in every start of the script."""

    batch: Literal["bad", "good", "mixed", "changed"]  # the last: "bad" as the script makes it now
    rank: int
    first_step: int = 0  # the script's own loop runs up to it
    has_stored_modes: bool = False  # otherwise the script sets train and eval mode
    has_own_random_state: bool = False  # otherwise it has that of the bad step
    # For a mixed batch: of which zipped loader, by which of its mixers, and with which bad rows.
    part: int = 0
    mixer: int = 0
    rows: frozenset[int] = frozenset()
    shift: int = 0  # of the innocent rows, so that other ones make way for the bad ones


class Tried(NamedTuple):
    fails: bool | None  # None if the script did not get through it, for another reason
    loss: float | None = None
    gradient_norm: float | None = None
    cause: Cause | None = None
    had_other_modes: bool = False  # than the incident's step


class History(NamedTuple):
    """What one start of the script hands to the next."""

    tried: Mapping[Trial, Tried]
    ends_script: bool = False  # a trial that fails does, or leaves a bad value in its variables


class Answer(NamedTuple):
    replayed: Replayed
    history: History | None = None  # if the script has ended before the search
    failure: Failure | None = None  # by which it has


class UntriedError(Exception):
    """The search cannot go on without this trial."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
