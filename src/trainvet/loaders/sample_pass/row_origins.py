"""Which sample a row of tokens comes from, although a collate function may sort, drop or join them.

A row whose sample cannot be told has all those of its batch, and none of them is blamed.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from trainvet.core.dtypes import Array
from trainvet.tokens.rows import Column, Rows
from trainvet.tokens.tokenizer import Tokenizer

_WORD = re.compile(r"[a-z]+|\d+|[^\W_]")
_ENOUGH_IN_PLACE = 8  # rows, after which a collate function is trusted to keep the order
_Pairs = Counter[tuple[Any, Any]]  # of neighbouring tokens or words


class Content(NamedTuple):
    """What a sample has before it is collated."""

    columns: Sequence[Column] = ()
    strings: Sequence[str] = ()

    @property
    def tokens(self) -> list[Array]:
        return [column.values for column in self.columns if column.part in ("ids", "labels")]

    @property
    def size(self) -> int:
        return sum(map(len, self.tokens or self.strings))


@dataclass(frozen=True)
class Origin:
    """The rows of one field of a batch, and the samples that they were made from."""

    rows: Rows
    samples: Sequence[Any]
    contents: Sequence[Content] = ()
    ids: Sequence[Array] = ()  # each sample's own, if they have the same field
    texts: Sequence[Rows] = ()  # all of the batch
    tokenizer: Tokenizer | None = None
    # How many rows so far were found in their sample's place, and how many elsewhere.
    in_place: Counter[bool] = field(default_factory=Counter)

    def by_sample(self) -> Origin:
        """Split the single row of a padding-free batch into one for each sample."""
        rows = self.rows
        if len(rows.lengths) > 1 or len(self.samples) == 1 or rows.positions is None:
            return self
        # A sample may be packed itself, so its length says more than the position ids.
        sizes = [len(ids) for ids in self.ids]
        if sizes and sum(sizes) <= len(rows.ids):
            lengths = [*sizes[:-1], len(rows.ids) - sum(sizes[:-1])]
            return replace(self, rows=replace(rows, lengths=lengths), texts=())
        return replace(self, rows=rows.by_position())

    def samples_of(self, row: int) -> tuple[Any, ...]:
        if len(self.samples) == 1:
            return tuple(self.samples)
        is_in_place = len(self.rows.lengths) == len(self.samples) and not self._was_sorted
        if is_in_place and self.in_place[True] >= _ENOUGH_IN_PLACE and not self.in_place[False]:
            return (self.samples[row],)
        ids = self.rows.ids[self._bounds[row] : self._bounds[row + 1]]
        numbers, whole = self._most_alike(ids)
        if len(numbers) == 1:
            self.in_place[numbers == [row]] += 1
        if is_in_place and row in numbers:
            numbers = [row]
        elif len(whole) == 1:
            numbers = whole
        return tuple(self.samples[number] for number in numbers)

    def _most_alike(self, ids: Array) -> tuple[list[int], list[int]]:
        """Return the samples of which most is in the row, and those of them that are all in it."""
        if any(content.tokens for content in self.contents):
            found = _pairs([ids.tolist()])
        else:
            found = _pairs([_words(self.tokenizer.decode(ids.tolist()) if self.tokenizer else "")])
        shared = [sum(min(own[p], found[p]) for p in own.keys() & found) for own in self._pairs]
        most = max(shared, default=0)
        numbers = [number for number, count in enumerate(shared) if count == most]
        sizes = [self._pairs[number].total() for number in numbers]
        if not most or 2 * most < min(found.total(), *sizes):  # as much as a template may share
            return list(range(len(self.samples))), []
        return numbers, [n for n, size in zip(numbers, sizes, strict=True) if size == most]

    @cached_property
    def _bounds(self) -> list[int]:
        return [0, *accumulate(self.rows.lengths)]

    @cached_property
    def _pairs(self) -> list[_Pairs]:
        return [
            _pairs([ids.tolist() for ids in content.tokens] or list(map(_words, content.strings)))
            for content in self.contents
        ]

    @cached_property
    def _was_sorted(self) -> bool:
        """Whether the rows of a field are in order of length, and the samples were not."""
        before = _directions([content.size for content in self.contents])
        afters = (_directions(_unpadded_lengths(rows)) for rows in self.texts)
        return any(len(after) == 1 and after != before for after in afters)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _pairs(sequences: Sequence[Sequence[Any]]) -> _Pairs:
    return Counter(pair for sequence in sequences for pair in pairwise(sequence))


def _directions(sizes: Sequence[int]) -> set[bool]:
    return {first < second for first, second in pairwise(sizes) if first != second}


def _unpadded_lengths(rows: Rows) -> list[int]:
    import numpy as np

    if rows.mask is None:  # The commonest token is the padding, if there is much of it.
        ids, counts = np.unique(rows.ids, return_counts=True)
        is_text = rows.ids != ids[counts.argmax()]
    else:
        is_text = rows.mask != 0
    bounds = np.searchsorted(np.flatnonzero(is_text), [0, *accumulate(rows.lengths)])
    return list(np.diff(bounds).tolist())
