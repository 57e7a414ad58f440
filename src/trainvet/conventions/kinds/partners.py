"""Which image or text a field of labels goes with."""

from collections.abc import Sequence
from functools import lru_cache

from trainvet.conventions.name_words import path_words, vocabulary
from trainvet.core.tree import Path

# The other words of a name, such as `chosen` or `decoder`, say which fields go together.
_KIND_WORDS = vocabulary(
    "input inputs id ids token tokens attention attn mask masks label labels",
    "image images img imgs pixel values box boxes bbox bboxes len lens length lengths",
)


def partner_of(path: Path, candidates: Sequence[Path]) -> int | None:
    """Return the index of the candidate that goes with a field, or None if that is not clear.

    `chosen_labels` goes with `chosen_input_ids`, and `1/3/boxes` with the image `0/3`.
    """
    if len(candidates) < 2:
        return 0 if candidates else None
    return _closest(path, tuple(candidates))


@lru_cache(1024)
def _closest(path: Path, candidates: tuple[Path, ...]) -> int | None:
    scores = [_closeness(path, candidate) for candidate in candidates]
    return scores.index(max(scores)) if scores.count(max(scores)) == 1 else None


def _closeness(path: Path, other: Path) -> tuple[bool, bool, int]:
    words, other_words = path_words(path) - _KIND_WORDS, path_words(other) - _KIND_WORDS
    items, other_items = ([k for k in p[1:] if type(k) is int] for p in (path, other))
    is_same_item = items[: len(other_items)] == other_items
    score = len(words & other_words) - len(other_words - words)
    return path[: len(other) - 1] == other[:-1], is_same_item, score
