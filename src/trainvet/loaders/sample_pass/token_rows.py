"""Gathering the rows of tokens that a worker loads, to count many of them at once.

Where a collate function of the user's makes tokens, its output counts and the samples do not.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from trainvet.core.tree import Path
from trainvet.loaders.sample_pass.row_origins import Content, Origin
from trainvet.loaders.samples.kinds import numbers
from trainvet.loaders.samples.leaves import Leaf
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.rows import Column, Rows, column, joined, part_of, rows_in
from trainvet.tokens.totals import TokenField, TokenTotals

_MAX_PENDING_TOKENS = 1 << 16


class TokenRecorder:
    def __init__(self, options: TokenOptions) -> None:
        self._options, self._totals = options, TokenTotals()
        self._samples: dict[Any, Content] = {}  # of the batch that is being filled
        self._fillers: dict[Any, Content] = {}  # which are counted in another batch
        self._pending: dict[tuple[bool, Path, Path | None, Path | None], list[Origin]] = {}
        self._pending_tokens = 0
        self._in_place = Counter[bool]()
        self._time_first: set[Path] = set()

    def add_sample(self, index: Any, leaves: Sequence[Leaf], is_filler: bool = False) -> None:
        strings = [leaf.node for leaf in leaves if type(leaf.node) is str]
        contents = self._fillers if is_filler else self._samples
        contents[index] = Content(self._columns(leaves), strings)

    def add_batch(self, indices: Sequence[Any], leaves: Sequence[Leaf]) -> None:
        columns = self._columns(leaves, len(indices))
        tokenizer = self._options.tokenizer
        texts = list(rows_in(columns, has_tokenizer=tokenizer is not None))
        known = self._fillers | self._samples
        contents = [known.get(index, Content()) for index in indices] if texts else []
        for rows in texts:
            ids = _own_ids(contents, rows, may_be_renamed=rows is texts[0])
            origin = Origin(rows, indices, contents, ids, texts, tokenizer, self._in_place)
            if len(rows.lengths) == len(ids):
                own = [x for x, index in zip(ids, indices, strict=True) if index in self._samples]
                self._totals.add([self._before_collating(rows, own)], is_batch=True)
            self._add_without_fillers(origin.by_sample())
        if texts:
            self._samples.clear()

    def _add_without_fillers(self, origin: Origin) -> None:
        if not self._fillers:
            self._add(origin, is_batch=True)
            return
        rows, samples = origin.rows, origin.samples
        for row in range(len(rows.lengths)):
            owners = origin.samples_of(row)
            # For a row that is not traced, the sample in its place keeps the count right.
            counted_as = owners[0] if len(owners) == 1 else samples[row % len(samples)]
            if counted_as in self._samples:
                self._add(Origin(rows.row(row), owners), is_batch=True)

    def _before_collating(self, rows: Rows, samples: list[Any]) -> TokenField:
        """Count the tokens that collating cut off, and the samples that had a stop token."""
        totals, width = TokenField(rows.path), max(rows.lengths)
        cut = [len(ids) - width for ids in samples if len(ids) > width]
        if max(cut, default=0) > 1:  # and not only by a shift
            totals.counts.update({"cut rows": len(cut), "cut tokens": sum(cut)})
        if tokenizer := self._options.tokenizer:
            ends = [int(ids[-1]) for ids in samples if len(ids)]
            totals.counts["samples with an end"] = sum(map(ends.count, tokenizer.stops))
        return totals

    def end_batch(self) -> None:
        has_tokenizer = self._options.tokenizer is not None
        for index, (columns, _) in self._samples.items():
            for rows in rows_in(columns, has_tokenizer=has_tokenizer) if columns else ():
                self._add(Origin(rows, (index,)), is_batch=False)
        self._samples.clear()
        self._fillers.clear()

    def _columns(self, leaves: Sequence[Leaf], samples: int = 0) -> list[Column]:
        if not any(leaf.kind in ("token-ids", "token-labels") for leaf in leaves):
            return []
        fields: dict[Path, tuple[Leaf, list[Any]]] = {}
        for leaf in leaves:
            if part_of(leaf.field, leaf.reading) and (values := numbers(leaf)) is not None:
                if samples and values.shape[1:] == (samples,) and leaf.path == leaf.field:
                    if len(values) != samples:  # as `pad_sequence` makes them by default
                        self._time_first.add(leaf.path)
                    values = values.T if leaf.path in self._time_first else values
                fields.setdefault(leaf.field, (leaf, []))[1].append(values)
        return [column(path, first.reading, arrays) for path, (first, arrays) in fields.items()]

    def _add(self, origin: Origin, is_batch: bool) -> None:
        rows = origin.rows
        if len(rows.ids):
            key = is_batch, rows.path, rows.mask_path, rows.labels_path
            self._pending.setdefault(key, []).append(origin)
            self._pending_tokens += len(rows.ids)
        if self._pending_tokens > _MAX_PENDING_TOKENS:
            self._count()

    def _count(self) -> None:
        for (is_batch, *_), origins in self._pending.items():
            self._totals.add(self._totals_of(origins), is_batch=is_batch)
        self._pending, self._pending_tokens = {}, 0

    def _totals_of(self, origins: list[Origin]) -> list[TokenField]:
        from trainvet.tokens.counting import count_tokens

        starts = [0, *accumulate(len(origin.rows.lengths) for origin in origins)]

        def samples_of(row: int) -> tuple[Any, ...]:
            number = bisect_right(starts, row) - 1
            return origins[number].samples_of(row - starts[number])

        return count_tokens(joined([origin.rows for origin in origins]), self._options, samples_of)

    def finish(self) -> TokenTotals:
        self.end_batch()
        self._count()
        return self._totals


def _own_ids(contents: Sequence[Content], rows: Rows, *, may_be_renamed: bool) -> list[Any]:
    """Return each sample's tokens for this field, if they have any."""
    found = []
    for columns, _ in contents:
        ids = [column.values for column in columns if column.path == rows.path]
        if not ids and may_be_renamed:
            ids = [column.values for column in columns if column.part == "ids"]
        found.append(ids[0] if len(ids) == 1 else rows.ids[:0])
    return found if any(map(len, found)) else []
