"""A crash of the script, as plain values. Unlike most of this package, it needs no torch."""

from dataclasses import dataclass
from typing import Any, Literal

from trainvet.findings import Origin
from trainvet.user_code.tracebacks import Failure

Stage = Literal[
    "start", "loading", "training", "after an epoch",
    "loading for validation", "validation", "after validation", "testing", "saving",
]  # fmt: skip


@dataclass(frozen=True)
class Crash:
    failure: Failure
    stage: Stage | None = None
    step: int | None = None
    origin: Origin | None = None
    samples: tuple[Any, ...] | None = None
    may_be_from_cut: bool = False
    is_on_short_batch: bool = False  # that was made as short as the loader's last
    is_from_cut: bool = False  # its message has the sizes of a cut pass and of the whole
