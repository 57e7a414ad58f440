"""What an incident says about itself. It is read without torch."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from trainvet.core.curves import Point
from trainvet.findings import Origin
from trainvet.stats.curves.spikes import Spike

Kind = Literal[
    "loss",  # is not finite
    "gradient",  # is not finite, although the loss is
    "update",  # has left weights that are not finite
    "buffer",  # has stopped being finite, although the loss is
    "overflow",  # a GradScaler skips the step, and it does not look routine
    "spike",  # the loss or the gradient norm leaps, and stays finite
]
MINOR_KINDS: tuple[Kind, ...] = ("spike", "overflow")  # A run always goes on after these.
Action = Literal[
    "stopped",  # trainvet has stopped the script
    "skipped",  # trainvet, a GradScaler or the script has dropped the update
    "continued",
    "ended",  # the script has ended by itself
]


class StoredPart(NamedTuple):
    """A model, optimizer, scheduler or other object whose state is in state.pt."""

    name: str  # the script's, or else its key or its class's name
    key: str | None  # "model", "optimizer" or "scheduler". The others are in `extra`, by name.

    @property
    def variable(self) -> str:
        """The name as an identifier. Parts that share a name are numbered, as in "Adam 2"."""
        return re.sub(r" (?=\d+$)", "_", self.name)


class BadInput(NamedTuple):
    """A field of the batch that holds NaN or Inf."""

    field: str
    value: float
    rows: tuple[int, ...]  # positions in the incident's `samples`


@dataclass(frozen=True, kw_only=True)
class Incident:
    kind: Kind
    action: Action
    step: int
    origin: Origin  # as far as it is known without a replay: the call of `backward` or `step`
    loss: float | None  # of the bad micro-step, without a scaler's factor
    gradient_norm: float | None  # after it, before clipping, and without a scaler's factor
    scale: float = 1.0  # a scaler's factor
    names: tuple[str, ...] = ()  # of the gradients, weights or buffers that are not finite
    spoilt_buffers: tuple[str, ...] = ()  # by this step; the incident has their earlier values
    samples: tuple[Any, ...] | None = None  # the dataset indices of the whole batch
    bad_input: BadInput | None = None
    rank: int | None = None  # whose batch it was, if there are several and that is known
    world_size: int = 1
    curve: tuple[Point, ...] = ()  # the updates before it
    spike: Spike | None = None
    lacks_weights: str | None = None  # why, if it does
    parts: tuple[StoredPart, ...] = ()
    left_out: tuple[str, ...] = ()  # other state that it lacks, each with the reason
    created: str = ""  # in UTC, as ISO 8601
    run: str = ""  # a random name, which the incidents of one process share
    folder: str | None = None  # None if it could not be written. It is not stored.

    @property
    def leap(self) -> float:
        """How many times its usual level a spike has reached, or 0."""
        return abs(self.spike.value / self.spike.level) if self.spike and self.spike.level else 0

    @property
    def resume_arguments(self) -> str:
        """The keywords with which `training.resume` loads all of it, in the script's names."""
        keywords = [f"{part.key}={part.variable}" for part in self.parts if part.key]
        if extra := [f"{part.name!r}: {part.variable}" for part in self.parts if not part.key]:
            keywords.append(f"extra={{{', '.join(extra)}}}")
        return ", ".join(keywords) or "model=model, optimizer=optimizer"
