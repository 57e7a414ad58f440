"""What was observed in single samples, grouped in bounded memory."""

from collections.abc import Collection, Hashable
from typing import Any, Literal, NamedTuple

from trainvet.core.tree import Path
from trainvet.user_code.tracebacks import Failure

MAX_SAMPLES_LISTED = 10_000
_MAX_FAILURES_KEPT, _MAX_OTHERS_KEPT = 1000, 20  # in each group


class LoadFailure(NamedTuple):
    cause: Literal["exception", "crash", "timeout"]
    failure: Failure
    stage: Literal["sample", "batch", "start", "fetch", "collate", "collate a stream"] = "sample"


class NoneSample:
    """A sample is None, and the collate function accepted it."""


class Observation(NamedTuple):
    """Observations with the same `kind`, `field` and `variant` form a group."""

    fact: Any  # such as a LoadFailure, or a Finding from a check of a Sample
    samples: tuple[Any, ...]
    file: str | None = None
    field: Path | None = None
    variant: Hashable = None
    kind: Hashable = None  # by default, the class of the fact
    is_batch: bool = False  # it was seen in the output of a custom collate_fn


def sorted_unique(samples: Collection[Any]) -> tuple[Any, ...]:
    """Sort sample indices without repeats, or keep their order if they cannot be compared."""
    try:
        return tuple(sorted(set(samples)))
    except TypeError:
        return tuple(samples)


class ObservationGroup:
    def __init__(self, first: Observation) -> None:
        self.first = first
        self.total = 0  # of samples
        self._limit = _MAX_FAILURES_KEPT if type(first.fact) is LoadFailure else _MAX_OTHERS_KEPT
        self._observations: list[Observation] = []
        self._samples: dict[Any, None] = {}

    def add(self, observation: Observation) -> None:
        new = [sample for sample in observation.samples if sample not in self._samples]
        if self._observations and not new:  # drawn again, or in another item of the same list
            return
        self.total += len(new)
        self._samples.update(dict.fromkeys(new[: MAX_SAMPLES_LISTED - len(self._samples)]))
        if not self.is_truncated:
            self._observations.append(observation)

    @property
    def is_truncated(self) -> bool:
        return len(self._observations) > self._limit

    @property
    def samples(self) -> tuple[Any, ...]:
        return sorted_unique(self._samples)

    def sorted_observations(self) -> list[Observation]:
        ranks = {sample: rank for rank, sample in enumerate(self.samples)}
        return sorted(
            self._observations, key=lambda o: min((ranks.get(s, 0) for s in o.samples), default=0)
        )
