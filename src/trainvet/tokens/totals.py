"""The totals of a field of tokens over many samples, in bounded memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from trainvet.core.paths import path_json
from trainvet.core.tree import Path

# The labels are the input's own tokens, those behind mask tokens, a class for each token, or
# another text.
Task = Literal["causal", "masked", "tags", "target"]
Sign = Literal[
    "no labels",
    "no text",  # the row is all padding
    "mask all 0",
    "mask inverted",
    "text hidden",
    "padding shown",
    "padding trained",
    "padded apart",  # the ids on one side, and the labels on the other
    "labels fed",  # to the decoder, each at the position that is to predict it
    "double bos",
    "bos in answer",
    "beyond vocabulary",
    "ignored in ids",
    "end masked",  # a stop token that is part of the text follows a trained one, and is not trained
    "end padded",  # likewise, but it is taken for padding
]
Count = Literal[
    "positions",
    "padding",
    "trained",
    "ignored",  # positions whose label is negative
    "rows with labels",
    "rows with a trained end",
    "rows with a masked start",
    "rows with a trained prompt",
    "trained in prompts",
    "samples with an end",  # before they are collated
    "packed rows",
    "cut rows",  # by the collate function
    "cut tokens",
]
MAX_SAMPLES = 10_000
MIN_PADDED_SHARE = 0.25  # of rows that end in a run of one token, for that to be taken for padding
_MAX_FIELDS = 32
_NEAR_LENGTHS, _MIN_PILE = 4, 3


class Example(NamedTuple):
    samples: tuple[Any, ...]  # several, if it is not known which of them the row is from
    number: int  # of the tokens concerned
    tokens: tuple[int, ...]


@dataclass(slots=True)
class Flagged:
    """The rows that show one sign."""

    example: Example
    rows: int
    samples: list[Any]  # of the rows that were traced to one


class Truncation(NamedTuple):
    rows: int
    told_by: Literal["collator", "ending", "length"]
    tokens: int | None = None  # that were cut off


@dataclass(slots=True, eq=False)
class TokenField:
    """Its API: `path`, `task`, `rows`, `tokens`, `lengths`, `trained`, `padded` and `truncated`."""

    path: Path
    mask_path: Path | None = None
    labels_path: Path | None = None
    lengths: Counter[int] = field(default_factory=Counter)  # of the rows, without padding
    unfinished: Counter[int] = field(default_factory=Counter, repr=False)  # without a stop token
    counts: Counter[Count] = field(default_factory=Counter, repr=False)
    # The rows for each reading of the labels, with its offset.
    tasks: Counter[tuple[Task, int | None]] = field(default_factory=Counter, repr=False)
    flagged: dict[Sign, Flagged] = field(default_factory=dict, repr=False)
    is_guess: bool = field(default=False, repr=False)  # they may be any sequences of integers

    def merge(self, other: Self) -> None:
        self.is_guess |= other.is_guess
        self.mask_path = self.mask_path or other.mask_path
        self.labels_path = self.labels_path or other.labels_path
        for name in ("lengths", "unfinished", "counts", "tasks"):
            getattr(self, name).update(getattr(other, name))
        for sign, new in other.flagged.items():
            known = self.flagged.setdefault(sign, Flagged(new.example, 0, []))
            known.rows += new.rows
            if len(new.example.samples) < len(known.example.samples):
                known.example = new.example
            known.samples += new.samples[: MAX_SAMPLES - len(known.samples)]

    def shift(self, start: int) -> None:
        """Turn positions in a batch into positions in the stream."""
        for flagged in self.flagged.values():
            flagged.samples = [start + sample for sample in flagged.samples]
            samples = tuple(start + sample for sample in flagged.example.samples)
            flagged.example = flagged.example._replace(samples=samples)

    @property
    def _reading(self) -> tuple[Task | None, int | None]:
        """The task and the offset of most rows."""
        if self.tasks and self.has_labels:
            return self.tasks.most_common(1)[0][0]
        return None, None

    @property
    def task(self) -> Task | None:
        return self._reading[0]

    @property
    def offset(self) -> int | None:
        return self._reading[1]

    @property
    def has_labels(self) -> bool:
        return 2 * self.counts["rows with labels"] >= self.rows

    @property
    def is_packed(self) -> bool:
        return self.counts["packed rows"] > 0

    @property
    def rows(self) -> int:
        return self.lengths.total()

    @property
    def tokens(self) -> int:
        return self.counts["positions"] - self.counts["padding"]

    @property
    def median(self) -> int:
        left = self.rows / 2
        return next(n for n in sorted(self.lengths) if (left := left - self.lengths[n]) <= 0)

    @property
    def trained(self) -> float | None:
        """The share of the real tokens that have a label."""
        return self.counts["trained"] / max(self.tokens, 1) if self.has_labels else None

    @property
    def padded(self) -> float:
        """The share of all positions that are padding."""
        return self.counts["padding"] / self.counts["positions"]

    @property
    def truncated(self) -> Truncation | None:
        """The rows that were cut off, or None if all are packed or equally long."""
        if self.counts["cut rows"]:
            return Truncation(self.counts["cut rows"], "collator", self.counts["cut tokens"])
        longest = max(self.lengths)
        at_limit, unfinished = self.lengths[longest], self.unfinished[longest]
        if self.is_packed or not (shorter := self.rows - at_limit):
            return None
        if self.unfinished.total() - unfinished < shorter / 10:
            return Truncation(unfinished, "ending")
        near = max(self.lengths[longest - step] for step in range(1, _NEAR_LENGTHS + 1))
        return Truncation(at_limit if at_limit >= max(_MIN_PILE, 2 * near + 1) else 0, "length")

    def to_dict(self) -> dict[str, Any]:
        cut = self.truncated
        return {
            "path": path_json(self.path),
            "task": self.task,
            "label_offset": self.offset,
            "packed": self.is_packed,
            "rows": self.rows,
            "tokens": self.tokens,
            "lengths": {"min": min(self.lengths), "median": self.median, "max": max(self.lengths)},
            "trained": self.trained,
            "padded": self.padded,
            "truncated": cut and {"share": cut.rows / self.rows, **cut._asdict()},
        }


@dataclass(slots=True)
class TokenTotals:
    of_samples: dict[Path, TokenField] = field(default_factory=dict)
    of_batches: dict[Path, TokenField] = field(default_factory=dict)  # from a custom collate_fn

    @property
    def fields(self) -> list[TokenField]:
        """The fields that the model gets: those after collating, if there are any."""
        fields = (self.of_batches or self.of_samples).values()
        # A few rows of tags or of masked tokens may have been taken for a text of their own.
        labels = {
            f.labels_path for f in fields if f.rows and f.has_labels and f.labels_path != f.path
        }
        return [entry for entry in fields if entry.rows and entry.path not in labels]

    @property
    def own_labels(self) -> set[Path | None]:
        """The labels that are the input's own tokens, whose range is judged with those."""
        return {entry.labels_path for entry in self.fields if entry.task == "causal"}

    def add(self, fields: Iterable[TokenField], *, is_batch: bool) -> None:
        known = self.of_batches if is_batch else self.of_samples
        for new in fields:
            if new.path in known:
                known[new.path].merge(new)
            elif len(known) < _MAX_FIELDS:
                known[new.path] = new

    def merge(self, other: Self) -> None:
        self.add(other.of_samples.values(), is_batch=False)
        self.add(other.of_batches.values(), is_batch=True)

    def shift(self, start: int) -> None:
        for entry in (*self.of_samples.values(), *self.of_batches.values()):
            entry.shift(start)
