"""The rows of a batch as text: runs of tokens that are trained on, masked or padding."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from trainvet.core.paths import path_json
from trainvet.core.tree import Path
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.rows import Rows
from trainvet.tokens.tokenizer import Tokenizer
from trainvet.tokens.totals import Task

if TYPE_CHECKING:
    from trainvet.tokens.marking import Marks

Status = Literal["text", "trained", "masked", "padding", "trained padding"]
MAX_ROWS = 16
_CONTEXT = 4  # tokens, for the spaces between words and the bytes of one character
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Piece(NamedTuple):
    text: str
    is_special: bool = False
    repeats: int = 1
    label: str | None = None  # what the model is to predict in its place


class Run(NamedTuple):
    status: Status
    tokens: int
    pieces: tuple[Piece, ...]

    @property
    def has_specials(self) -> bool:
        return any(piece.is_special for piece in self.pieces)

    @property
    def has_labels(self) -> bool:
        return any(piece.label is not None for piece in self.pieces)

    @property
    def text(self) -> str:
        return "".join(piece.text * piece.repeats for piece in self.pieces)


class Passage(NamedTuple):
    """One row of one field."""

    path: Path
    row: int
    rows: int  # of the field
    task: Task | None
    offset: int | None
    tokens: int  # without padding
    trained: int | None
    padding: int
    runs: tuple[Run, ...]

    def to_dict(self) -> dict[str, Any]:
        runs = [{"status": r.status, "tokens": r.tokens, "text": r.text} for r in self.runs]
        counts = {"tokens": self.tokens, "trained": self.trained, "padding": self.padding}
        return {"path": path_json(self.path), "row": self.row, **counts, "runs": runs}


def passages(texts: Iterable[Rows], options: TokenOptions, limit: int = MAX_ROWS) -> list[Passage]:
    """Decode the first rows of each text. Those of one sample come together."""
    from trainvet.tokens.marking import marked

    found = [
        _passage(marks, row)
        for rows in texts
        if len(rows.ids)
        for marks in marked(rows.by_position(), options)
        for row in range(min(limit, len(marks.widths)))
    ]
    return sorted(found, key=lambda passage: passage.row)


def _passage(marks: Marks, row: int) -> Passage:
    span, rows = slice(marks.starts[row], marks.ends[row]), marks.rows
    is_real, is_trained = marks.is_real[span].tolist(), marks.is_trained[span].tolist()
    ids, labels = marks.ids[span].tolist(), [None] * len(is_real)
    statuses: list[Status]
    if rows.labels is None or marks.task in ("masked", "tags"):
        statuses = ["text" if real else "padding" for real in is_real]
        if rows.labels is not None:
            pairs = zip(rows.labels[span].tolist(), is_trained, is_real, strict=True)
            labels = [label if trained and real else None for label, trained, real in pairs]
    else:
        names: tuple[Status, ...] = ("padding", "trained padding", "masked", "trained")
        statuses = [names[2 * r + t] for r, t in zip(is_real, is_trained, strict=True)]
    decoder, runs, start = _Decoder(ids, marks.tokenizer, marks.task == "masked"), [], 0
    for status, same in groupby(statuses):
        end = start + len(list(same))
        runs.append(Run(status, end - start, tuple(decoder.pieces(start, end, labels))))
        start = end
    trained = sum(map(min, is_real, is_trained)) if rows.labels is not None else None
    place = rows.path, int(marks.numbers[row]), len(rows.lengths)
    counts = sum(is_real), trained, len(ids) - sum(is_real)
    return Passage(*place, marks.task, marks.offset, *counts, tuple(runs))


class _Decoder:
    def __init__(self, ids: list[int], tokenizer: Tokenizer | None, has_token_labels: bool) -> None:
        self._ids, self._tokenizer, self._has_token_labels = ids, tokenizer, has_token_labels

    def pieces(self, start: int, end: int, labels: list[Any]) -> Iterator[Piece]:
        ids = self._ids

        def key(place: int) -> object:
            """Neighbours with equal keys are one piece."""
            if labels[place] is not None:
                return place, place
            return ids[place] if self._is_special(ids[place]) or not self._tokenizer else None

        edges = [start, *(n for n in range(start + 1, end) if key(n) != key(n - 1)), end]
        for first, last in pairwise(edges):
            label = None if labels[first] is None else self._label(labels[first])
            if not self._tokenizer:
                yield Piece(f"{' ' if first else ''}{ids[first]}", False, last - first, label)
            elif self._is_special(ids[first]):
                yield Piece(self._tokenizer.token(ids[first]), True, last - first, label)
            else:
                yield Piece(self._text(first, last), label=label)

    def _is_special(self, id: int) -> bool:
        """Whether it is a special token, or an id that the tokenizer does not have."""
        tokenizer = self._tokenizer
        return bool(tokenizer and (id in tokenizer.specials or not tokenizer.has(id)))

    def _label(self, label: int) -> str:
        if not (self._tokenizer and self._has_token_labels and self._tokenizer.has(label)):
            return str(label)
        text = self._tokenizer.decode([label]).strip()
        return text if text and _INCOMPLETE not in text else self._tokenizer.token(label)

    def _text(self, start: int, end: int) -> str:
        """Return what these tokens add to those before. A character goes with its last byte."""
        assert self._tokenizer is not None
        ids, decode = self._ids, self._tokenizer.decode
        context = ids[max(start - _CONTEXT, 0) : start]
        before, text = decode(context).rstrip(_INCOMPLETE), decode(context + ids[start:end])
        if end < len(ids) and not self._is_special(ids[end]):
            text = text.rstrip(_INCOMPLETE)
        return text[len(os.path.commonprefix([before, text])) :]  # noqa: RUF071 (they are not paths)
