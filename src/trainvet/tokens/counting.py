"""Counting the tokens of many rows at once, and the rows that show a sign of a fault."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from trainvet.core.dtypes import Array
from trainvet.tokens.chat_turns import ChatTurns
from trainvet.tokens.marking import Marks, among, marked
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.rows import Rows
from trainvet.tokens.signs import (
    EXAMPLE_TOKENS,
    signs_in_decoder,
    signs_in_endings,
    signs_in_ids,
    signs_in_mask,
)
from trainvet.tokens.totals import MAX_SAMPLES, Example, Flagged, TokenField

_SamplesOf = Callable[[int], tuple[Any, ...]]  # given the number of a row


def count_tokens(rows: Rows, options: TokenOptions, samples_of: _SamplesOf) -> list[TokenField]:
    return [_count(marks, samples_of) for marks in marked(rows, options)]


def _count(marks: Marks, samples_of: _SamplesOf) -> TokenField:
    rows, lengths = marks.rows, marks.per_row(marks.is_real)
    totals = TokenField(rows.path, rows.mask_path, rows.labels_path, Counter(lengths.tolist()))
    totals.is_guess = rows.is_guess
    totals.unfinished.update(lengths[~_ends_by_itself(marks)].tolist())
    counts = totals.counts
    counts["positions"], counts["padding"] = len(marks.ids), len(marks.ids) - int(lengths.sum())
    counts["packed rows"] = len(lengths) if rows.is_packed else 0
    signs = [*signs_in_ids(marks), *signs_in_mask(marks, lengths), *signs_in_decoder(marks)]
    if rows.labels is not None:
        counts["rows with labels"] = len(lengths)
        counts["trained"] = int(np.count_nonzero(marks.is_trained & marks.is_real))
        counts["ignored"] = int(np.count_nonzero(rows.labels < 0))
        signs.append(("no labels", marks.per_row(marks.is_scored) == 0, marks.is_real))
    if marks.task:
        totals.tasks[marks.task, marks.offset] = len(lengths)
    if marks.task in ("causal", "target") and not marks.is_padded_apart:
        signs += signs_in_endings(marks, counts)
    if marks.offset is not None and marks.tokenizer and marks.tokenizer.turns:
        is_trained = marks.is_trained & _is_in_prompt(marks, marks.tokenizer.turns)
        counts["trained in prompts"] = int(np.count_nonzero(is_trained))
        counts["rows with a trained prompt"] = int(np.count_nonzero(marks.per_row(is_trained)))
    for sign, is_flagged, is_concerned in signs:
        if found := np.flatnonzero(is_flagged).tolist():
            owners = [samples_of(int(marks.numbers[row])) for row in found[:MAX_SAMPLES]]
            row, owner = min(zip(found, owners, strict=False), key=lambda pair: len(pair[1]))
            span = slice(marks.starts[row], marks.ends[row])
            tokens = marks.ids[span][is_concerned[span]].tolist()
            example = Example(owner, len(tokens), tuple(tokens[:EXAMPLE_TOKENS]))
            samples = list(dict.fromkeys(owner[0] for owner in owners if len(owner) == 1))
            totals.flagged[sign] = Flagged(example, len(found), samples)
    return totals


def _ends_by_itself(marks: Marks) -> Array:
    """Flag the rows that end in a stop token; none if the tokenizer appends that after cutting."""
    if marks.tokenizer is None or marks.tokenizer.appends_eos:
        return np.zeros(len(marks.widths), bool)
    places = np.append(np.flatnonzero(marks.is_real), 0)  # any place will do for a row without text
    last = places[np.searchsorted(places[:-1], marks.ends) - 1]
    # A template may put a newline after it.
    return among(marks.ids[last], marks.stops) | among(marks.ids[last - 1], marks.stops)


def _is_in_prompt(marks: Marks, turns: ChatTurns) -> Array:
    """Flag the text between the header of a user's turn and that of the next answer."""
    opens = _places_of(turns.user, marks.ids) + len(turns.user)
    closers = np.sort(np.concatenate([_places_of(turns.assistant, marks.ids), marks.ends]))
    closes = closers[np.searchsorted(closers, opens).clip(max=len(closers) - 1)]
    changes = np.zeros(len(marks.ids) + 1, np.int32)
    np.add.at(changes, opens, 1)
    np.add.at(changes, closes, -1)
    is_inside: Array = changes[:-1].cumsum(dtype=np.int32) > 0
    return is_inside & marks.is_real & ~among(marks.ids, marks.stops)


def _places_of(tokens: tuple[int, ...], ids: Array) -> Array:
    places = np.flatnonzero(ids[: max(len(ids) - len(tokens) + 1, 0)] == tokens[0])
    for step, token in enumerate(tokens[1:], 1):
        places = places[ids[places + step] == token]
    return places
