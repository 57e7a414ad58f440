"""The signs of a fault that a row may show. Whether it is one is judged from the totals."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from trainvet.conventions.field_facts import IGNORE_INDEX
from trainvet.core.dtypes import Array
from trainvet.tokens.marking import MIN_RUN, Marks, among
from trainvet.tokens.totals import Count, Sign

EXAMPLE_TOKENS = 6
_MAX_SCORE = 10  # a row of labels with none higher holds scores or classes, and 0 is one of them
Signs = Iterator[tuple[Sign, Array, Array]]  # the rows that show it, and the tokens concerned


def signs_in_ids(marks: Marks) -> Signs:
    ids, tokenizer = marks.ids, marks.tokenizer
    if not marks.rows.is_target and ids.min() < 0:  # other negative ids stand for images
        yield "ignored in ids", marks.per_row(ids == IGNORE_INDEX) > 0, ids == IGNORE_INDEX
    if tokenizer is None:
        return
    if ids.max() >= tokenizer.size:
        yield "beyond vocabulary", marks.per_row(ids >= tokenizer.size) > 0, ids >= tokenizer.size
    if tokenizer.bos is not None:
        yield from _signs_in_starts(marks, marks.is_real & (ids == tokenizer.bos))


def _signs_in_starts(marks: Marks, is_bos: Array) -> Signs:
    assert marks.tokenizer is not None
    # Where no text follows, they are padding.
    is_double = is_bos & marks.moved(is_bos, -1) & marks.moved(marks.is_real & ~is_bos, -2)
    if marks.tokenizer.bos in (*marks.stops, marks.tokenizer.pad):  # as between packed texts
        is_double &= ~marks.moved(marks.is_real, 1)
    elif marks.tokenizer.prepends_bos and marks.offset is not None:
        is_prompt = marks.is_real & ~(marks.is_trained | is_bos | among(marks.ids, marks.stops))
        # A shift leaves the first tokens without a label, which makes no prompt of them.
        is_prompt &= marks.moved(marks.is_real, max(marks.offset, 1))
        is_late = is_bos & marks.is_trained & marks.moved(is_prompt, 1)
        yield "bos in answer", (marks.per_row(is_late) > 0) & (marks.per_row(is_bos) > 1), is_late
    if is_double.any():
        for _ in range(EXAMPLE_TOKENS - 1):
            is_double |= marks.moved(is_double, 1)
        yield "double bos", marks.per_row(is_double) > 0, is_double


def signs_in_mask(marks: Marks, lengths: Array) -> Signs:
    """Yield the signs of the mask. A row gets only its first, since the others follow from it."""
    is_open = np.ones(len(lengths), bool)
    for sign, is_flagged, is_concerned in _disagreements(marks, lengths):
        yield sign, is_flagged & is_open, is_concerned
        is_open = is_open & ~is_flagged


def _disagreements(marks: Marks, lengths: Array) -> Signs:
    is_padding, is_shown = ~marks.is_real, marks.is_shown
    if marks.is_inverted:
        yield "mask inverted", np.ones(len(lengths), bool), marks.is_real
    if not (lengths.all() or marks.rows.is_target):
        yield "no text", (lengths == 0) & (marks.per_row(marks.is_new) == 1), is_padding
    if is_shown is not None:
        yield "mask all 0", lengths == 0, is_padding
        is_varied = marks.per_row(is_padding & marks.is_new) > MIN_RUN
        # Where no row is padded with one token, as in made-up data, any ids may be padding.
        if is_varied.any() and marks.is_filler.any():
            yield "text hidden", is_varied, is_padding
        is_attended = marks.is_filler & is_shown
        least = np.where(marks.ids[marks.ends - 1] == marks.pad, 1, MIN_RUN - bool(marks.stops))
        yield "padding shown", marks.per_row(is_attended) >= least, is_attended
    if marks.is_padded_apart:
        yield "padded apart", lengths < marks.widths, is_padding
    # A toy task may end its rows with runs of one token.
    is_padding_known = is_shown is not None or marks.tokenizer is not None
    is_target = marks.task == "target" and marks.ids.max() > _MAX_SCORE
    if is_target or (marks.task == "causal" and is_padding_known):
        is_trained = marks.is_trained & is_padding
        # One token may be an end that the mask takes for padding, or follow from a shift.
        has_spare = marks.offset or marks.pad is None
        yield "padding trained", marks.per_row(is_trained) > bool(has_spare), is_trained


def signs_in_decoder(marks: Marks) -> Signs:
    if (fed := marks.rows.decoder_ids) is not None:
        is_same = marks.is_scored & (fed == marks.rows.labels)
        same = marks.per_row(is_same)
        yield "labels fed", (same > 1) & (same == marks.per_row(marks.is_scored)), is_same


def signs_in_endings(marks: Marks, counts: Counter[Count]) -> Signs:
    assert marks.rows.labels is not None
    if not marks.stops:
        return
    has_end = marks.per_row(marks.is_scored & among(marks.rows.labels, marks.stops)) > 0
    counts["rows with a trained end"] = int(has_end.sum())
    untrained = marks.per_row(marks.is_real & ~marks.is_trained & ~among(marks.ids, marks.stops))
    counts["rows with a masked start"] = int(np.count_nonzero(untrained > 1))
    is_end = among(marks.ids, marks.stops) & marks.moved(marks.is_trained, 1)
    # Without a mask, a stop token that also pads cannot be told from padding.
    is_text = marks.is_real if marks.is_shown is not None or marks.pad is not None else False
    if marks.is_shown is None and among(marks.ids[marks.ends - 1], marks.stops).all():
        is_text = True
    is_masked = marks.per_row(is_end & is_text) > 0
    yield "end masked", is_masked & ~has_end, is_end
    yield "end padded", (marks.per_row(is_end) > 0) & ~is_masked & ~has_end, is_end
