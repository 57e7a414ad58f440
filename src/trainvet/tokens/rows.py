"""The token fields of a sample or a batch, as rows that lie end to end in flat arrays.

Padded batches, ragged lists and padding-free batches then look alike, and the rows of many
samples can be judged at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple

from trainvet.conventions.field_facts import IGNORE_INDEX, Reading
from trainvet.conventions.field_roles import name_of, words_of
from trainvet.conventions.kinds.partners import partner_of
from trainvet.conventions.name_words import vocabulary
from trainvet.core.dtypes import Array
from trainvet.core.tree import Path

_ARRAYS = ("ids", "mask", "labels", "positions", "decoder_ids")
_LOSS = vocabulary("loss label labels completion assistant response answer action target")
Part = Literal["ids", "mask", "labels", "loss mask", "positions", "lengths"]
_PARTS: dict[str | None, Part] = {
    "token-ids": "ids",
    "attention-mask": "mask",
    "token-labels": "labels",
    "lengths": "lengths",
}


class Column(NamedTuple):
    """The rows of one field."""

    path: Path
    part: Part
    values: Array
    lengths: tuple[int, ...]
    is_guess: bool  # nothing but its values says that it holds tokens


@dataclass(frozen=True, slots=True)
class Rows:
    """A field of tokens, with those that have a value for each of its tokens."""

    path: Path
    ids: Array
    lengths: Sequence[int]
    mask: Array | None = None
    labels: Array | None = None  # for a target, these are the ids
    positions: Array | None = None
    mask_path: Path | None = None
    labels_path: Path | None = None
    has_lengths: bool = False  # another field says where each row ends
    is_guess: bool = False  # that these are tokens, which no name and no tokenizer supports
    decoder_ids: Array | None = None  # `decoder_input_ids`, if they have the shape of the labels

    @property
    def is_target(self) -> bool:
        """Whether it is what a decoder is to write, such as a translation or a transcript."""
        return self.labels_path == self.path

    def apart(self) -> tuple[Rows, Rows]:
        """Return source and target, for labels that only happen to be as long as the ids."""
        assert self.labels is not None
        assert self.labels_path is not None
        target = replace(self, path=self.labels_path, ids=self.labels, mask=None, mask_path=None)
        return replace(self, labels=None, labels_path=None, decoder_ids=None), target

    @property
    def is_packed(self) -> bool:
        """Whether its position ids count up from 0 more often than it has rows."""
        if self.positions is None:
            return False
        is_start = (self.positions[:-1] == 0) & (self.positions[1:] == 1)
        return int((is_start & (self.ids[:-1] != self.ids[1:])).sum()) > len(self.lengths)

    def row(self, number: int) -> Rows:
        start, length = sum(self.lengths[:number]), self.lengths[number]
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        cut = {name: a[start : start + length] for name, a in arrays.items() if a is not None}
        return replace(self, lengths=[length], **cut)

    def by_position(self) -> Rows:
        """Cut the one row of a padding-free batch wherever its position ids start again."""
        import numpy as np

        if self.positions is None or len(self.lengths) != 1:
            return self
        starts = (np.flatnonzero(self.positions[1:] <= self.positions[:-1]) + 1).tolist()
        while starts and (self.ids[starts[-1] :] == self.ids[-1]).all():
            starts.pop()  # padding, which has positions of its own
        lengths = np.diff([0, *starts, len(self.ids)]).tolist()
        return replace(self, lengths=lengths)


@lru_cache(1024)
def part_of(path: Path, reading: Reading) -> Part | None:
    """Return what a field is to a text, if anything."""
    if reading.kind or reading.evidence:
        return _PARTS.get(reading.kind)
    words = words_of(path)
    if words & {"mask", "masks"} and words & _LOSS:
        return "loss mask"
    return "positions" if words & {"position", "positions", "pos"} else None


def column(path: Path, reading: Reading, arrays: Sequence[Array]) -> Column:
    """Flatten a field's values, or those of each item if it is a list, into rows."""
    import numpy as np

    part, lengths = part_of(path, reading), list[int]()
    assert part is not None
    for array in arrays:
        width = array.shape[-1] if array.ndim else 1
        lengths += [width] * (array.size // width) if width else [0]
    # A leaf's one row is a copy already. More axes may be the dataset's own memory.
    is_one_row = len(arrays) == 1 and arrays[0].ndim == 1
    values = arrays[0] if is_one_row else np.concatenate(arrays, axis=None)
    return Column(path, part, values, tuple(lengths), reading.evidence == "values")


def rows_in(columns: Sequence[Column], *, has_tokenizer: bool) -> Iterator[Rows]:
    """Yield each text. Labels of another length than their ids are a text of their own."""
    import numpy as np

    has_lengths = any(column.part == "lengths" for column in columns)
    fed = {
        c.lengths: c.values for c in columns if c.path and name_of(c.path) == "decoder_input_ids"
    }
    aligned = set()
    for own, others in _partners(tuple((column.path, column.part) for column in columns)):
        ids, partners = columns[own], [columns[n] for n in others]
        if ids.values.dtype.kind not in "iu":
            continue
        parts = {other.part: other for other in partners if other.lengths == ids.lengths}
        mask, labels, weights = parts.get("mask"), parts.get("labels"), parts.get("loss mask")
        if ids.is_guess and not (has_tokenizer or mask or labels):
            continue  # they may as well be categories
        values = ids.values.astype(np.int64, copy=False)
        targets = labels.values.astype(np.int64, copy=False) if labels else None
        if weights:
            targets = np.where(
                weights.values != 0, values if targets is None else targets, IGNORE_INDEX
            )
        source = labels or weights
        aligned.add(labels and labels.path)
        yield Rows(
            ids.path,
            values,
            ids.lengths,
            mask.values if mask else None,
            targets,
            parts["positions"].values if "positions" in parts else None,
            mask.path if mask else None,
            source.path if source else None,
            has_lengths,
            ids.is_guess and not has_tokenizer,
            fed.get(ids.lengths) if labels else None,
        )
    is_language = has_tokenizer or any(c.part == "ids" and not c.is_guess for c in columns)
    for path, part, values, lengths, is_guess in columns:
        is_text = part == "labels" and values.dtype.kind in "iu" and (is_language or not is_guess)
        if is_text and path not in aligned:
            values = values.astype(np.int64, copy=False)
            target = Rows(path, values, lengths, None, values, None, None, path, has_lengths)
            yield replace(target, decoder_ids=fed[lengths]) if lengths in fed else target


@lru_cache(256)
def _partners(fields: tuple[tuple[Path, Part], ...]) -> list[tuple[int, list[int]]]:
    """Return the place of each field of ids, with those of the fields that go with it."""
    texts = [number for number, (_, part) in enumerate(fields) if part == "ids"]
    found: dict[int, list[int]] = {number: [] for number in texts}
    for number, (path, part) in enumerate(fields):
        if part != "ids" and (own := partner_of(path, [fields[n][0] for n in texts])) is not None:
            found[texts[own]].insert(0, number)  # of two of a kind, the first counts
    return list(found.items())


def joined(parts: Sequence[Rows]) -> Rows:
    """Join the rows of one field from several samples or batches."""
    import numpy as np

    def join(name: str) -> Array | None:
        arrays = [getattr(part, name) for part in parts]
        return None if any(array is None for array in arrays) else np.concatenate(arrays)

    lengths = [length for part in parts for length in part.lengths]
    arrays = {name: join(name) for name in _ARRAYS}
    return replace(parts[0], lengths=lengths, **arrays)  # type: ignore[arg-type]
