"""Marking each token as real or padding and as trained or not, and telling what the labels are."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from trainvet.conventions.field_facts import MAX_TAGS
from trainvet.conventions.field_roles import words_of
from trainvet.core.dtypes import Array
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.rows import Rows
from trainvet.tokens.totals import MIN_PADDED_SHARE, Task

MIN_RUN = 3  # of a token that has other uses than padding, or it may be part of the text
_OFFSETS = (1, -1, 2)
_MIN_SAME, _MIN_SHIFTED, _MIN_EVIDENCE = 0.95, 0.8, 3


def marked(rows: Rows, options: TokenOptions) -> Iterator["Marks"]:
    """Yield the marks of one text, or of two if the labels turn out to be another text."""
    marks = Marks(rows, options)
    if rows.is_guess and not marks.is_like_text:
        return
    if marks.task == "target" and not rows.is_target:
        yield from (Marks(part, options) for part in rows.apart())
    else:
        yield marks


class Marks:
    """Arrays have an entry for each token, unless they say otherwise. Empty rows are left out."""

    def __init__(self, rows: Rows, options: TokenOptions) -> None:
        self.rows, self.ids, self.tokenizer = rows, rows.ids, options.tokenizer
        lengths = np.asarray(rows.lengths, np.int64)
        self.numbers = np.flatnonzero(lengths)  # of each row, in `rows`
        self.widths = lengths[self.numbers]
        self.bounds = np.concatenate([[0], np.cumsum(self.widths)])
        self.starts, self.ends = self.bounds[:-1], self.bounds[1:]
        self.stops = self.tokenizer.stops if self.tokenizer else ()
        self.pad = self.tokenizer.own_pad if self.tokenizer else None
        # Whether the label at this position counts for the loss.
        self.is_scored = np.zeros(len(self.ids), bool)
        if rows.labels is not None:
            self.is_scored = (rows.labels >= 0) & ~among(rows.labels, options.ignored)

    def per_row(self, flags: Array) -> Array:
        """Count the flags that are set in each row."""
        return np.diff(np.searchsorted(np.flatnonzero(flags), self.bounds))

    def spread(self, starts: Array, ends: Array) -> Array:
        """Flag the tokens of one span in each row."""
        edges = np.stack([self.starts, starts, ends, self.ends], 1)
        return np.repeat(np.tile([False, True, False], len(starts)), np.diff(edges).ravel())

    def moved(self, flags: Array, offset: int) -> Array:
        """Move flags to later tokens, or to earlier ones, but not into another row."""
        flags = np.roll(flags, offset)
        for step in range(abs(offset)):
            edge = self.starts + step if offset > 0 else self.ends - 1 - step
            flags[edge.clip(self.starts, self.ends - 1)] = False
        return flags

    @cached_property
    def is_new(self) -> Array:
        """Whether it differs from the token before it."""
        flags = np.ones(len(self.ids), bool)
        flags[1:] = self.ids[1:] != self.ids[:-1]
        flags[self.starts] = True
        return flags

    @cached_property
    def is_filler(self) -> Array:
        """Whether it is padding by the ids alone: part of a run at either end of its row."""
        runs = np.append(np.flatnonzero(self.is_new), len(self.ids))
        lead = runs[np.searchsorted(runs, self.starts) + 1] - self.starts
        tail = self.ends - runs[np.searchsorted(runs, self.ends) - 1]
        first, last = self.ids[self.starts], self.ids[self.ends - 1]
        bos = self.tokenizer.bos if self.tokenizer else None
        # T5's decoder starts with its pad token.
        lead = self._padding_in(lead, first, first == bos) * (lead > 1) * (lead < self.widths)
        tail = self._padding_in(tail, last, among(last, self.stops))
        return ~self.spread(self.starts + lead, self.ends - tail)

    def _padding_in(self, runs: Array, tokens: Array, is_one_real: Array) -> Array:
        """Return how much of a run at the edge of each row is padding."""
        is_long = (runs >= MIN_RUN) & (runs < self.widths) & (tokens >= 0)
        if self.tokenizer:
            is_long &= among(tokens, (0, *self.stops, self.tokenizer.unk, self.tokenizer.bos))
        if is_long.any():
            is_filler = tokens == _commonest(tokens[is_long])
            is_common = (is_long & is_filler).mean() >= MIN_PADDED_SHARE
            # Without a tokenizer, its shorter runs are taken for padding too.
            is_long = is_filler & is_common & (is_long if self.tokenizer else runs < self.widths)
        return np.where(tokens == self.pad, runs, (runs - is_one_real) * is_long)

    @cached_property
    def _mask(self) -> tuple[Array | None, bool]:
        """Return the tokens that the mask shows, and whether it is wrongly 1 on padding alone."""
        if (mask := self.rows.mask) is None or (mask.dtype.kind == "f" and mask.min() < 0):
            return None, False
        words, shown = words_of(self.rows.mask_path or ()), mask != 0
        is_named = "attention" in words
        if shown.all() or self._is_one_token(~shown):
            return shown, False
        if not self._is_one_token(shown):  # Without the name, it may be a mask for the loss.
            is_mostly_sound = (self.per_row(~shown & self.is_new) <= 1).mean() > 0.5
            return (shown if is_named or "attn" in words or is_mostly_sound else None), False
        if words & {"pad", "padding"} or (mask.dtype == bool and not is_named):
            return ~shown, False  # as torch's own layers take it
        return shown, bool(shown.any())

    def _is_one_token(self, flags: Array) -> bool:
        ids = self.ids[flags]
        return not len(ids) or bool((ids == ids[0]).all())

    @property
    def is_shown(self) -> Array | None:
        """Whether the attention mask shows it. None without such a mask."""
        return self._mask[0]

    @property
    def is_inverted(self) -> bool:
        return self._mask[1]

    @cached_property
    def is_real(self) -> Array:
        if self.rows.is_target:
            return self.is_scored & ~self.is_filler
        return ~self.is_filler if self.is_shown is None else self.is_shown

    @cached_property
    def offset(self) -> int | None:
        """The k for which `labels[t]` is `ids[t + k]`, if there is one."""
        if (labels := self.rows.labels) is None or self.rows.is_target:
            return None
        is_text = ~self.is_filler
        if self.is_shown is not None and self.is_shown.any() and not self.is_inverted:
            is_text &= self.is_shown
        if _share(labels == self.ids, self.is_scored & is_text, 1) >= _MIN_SAME:
            return 0
        for offset in _OFFSETS:
            others = np.roll(self.ids, -offset)
            is_informative = self.is_scored & self.moved(is_text, -offset) & (others != self.ids)
            if _share(labels == others, is_informative, _MIN_EVIDENCE) >= _MIN_SHIFTED:
                return offset
        return None

    @cached_property
    def is_padded_apart(self) -> bool:
        """Whether the labels are the same tokens, but padded on the other side than the ids."""
        if (labels := self.rows.labels) is None or self.rows.is_target or self.offset is not None:
            return False
        padding = self.widths - self.per_row(self.is_real)
        moves = np.repeat(np.where(self.is_real[self.starts], -padding, padding), self.widths)
        others = self.ids.take(np.arange(len(moves)) + moves, mode="clip")
        is_informative = self.is_scored & (moves != 0)
        return _share(labels == others, is_informative, _MIN_EVIDENCE) >= _MIN_SAME

    @cached_property
    def task(self) -> Task | None:
        """What the labels are, or None if there are none or all are ignored."""
        if self.rows.is_target:
            return "target"
        if self.rows.labels is None or not self.is_scored.any():
            return None
        if self.offset is not None or self.is_padded_apart:
            return "causal"
        labels = self.rows.labels
        # Where the loss ignores the pad token, 0 stands for no label.
        is_asked = self.is_scored & (labels != 0)
        if not is_asked.any():
            return "tags"
        inputs = self.ids[is_asked]
        if self.tokenizer and self.tokenizer.mask is not None:
            is_masked = (inputs == self.tokenizer.mask).mean() > 0.1
        else:  # Where padding has labels, it is the commonest input too.
            is_masked = ((inputs == _commonest(inputs)) & self.is_real[is_asked]).mean() > 0.5
        if is_masked:
            return "masked"
        if not (self.is_scored[self.starts] | self.is_scored[self.ends - 1]).any():
            return "tags"  # since a text would start at one end
        has_ends = (self.per_row(self.is_scored & among(labels, self.stops)) == 1).mean() > 0.9
        # Tags end where their tokens do, and a translation may go on.
        beyond = labels[is_asked & self.is_filler] if self.is_shown is None else labels[:0]
        goes_on = len(np.unique(beyond)) > _MIN_EVIDENCE
        return "target" if labels.max() > MAX_TAGS or has_ends or goes_on else "tags"

    @property
    def is_like_text(self) -> bool:
        """Whether a mask or its labels show that it is text, and not rows of categories."""
        has_ignored = self.rows.labels is not None and not self.is_scored.all()
        return has_ignored or self.is_shown is not None or self.task in ("causal", "masked")

    @cached_property
    def is_trained(self) -> Array:
        """Whether the model is asked for this token, or for something in its place."""
        if self.rows.has_lengths:  # by which the loss leaves the padding out
            return self.moved(self.is_scored, self.offset or 0) & self.is_real
        return self.moved(self.is_scored, self.offset) if self.offset else self.is_scored


def among(values: Array, ids: tuple[int | None, ...]) -> Array:
    """`np.isin`, which is much slower for a few ids."""
    flags = np.zeros(len(values), bool)
    for id in set(ids) - {None}:
        flags |= values == id
    return flags


def _commonest(values: Array) -> int:
    found, counts = np.unique(values, return_counts=True)
    return int(found[counts.argmax()])


def _share(flags: Array, where: Array, min_count: int) -> float:
    total = np.count_nonzero(where)
    return np.count_nonzero(flags & where) / total if total >= min_count else 0.0
