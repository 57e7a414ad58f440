"""Recognising metrics by their names, and whether lower or higher is better."""

from typing import Literal

from trainvet.conventions import name_words
from trainvet.conventions.name_words import ordered_words, vocabulary, word_set

Mode = Literal["min", "max"]

VALIDATION_WORDS = vocabulary("val valid validation eval dev")
HELD_OUT_WORDS = VALIDATION_WORDS | vocabulary("test testing evaluation")
TRAINING_WORDS = vocabulary("train training tr")
_EXTREME_WORDS = vocabulary("best min max lowest highest kth worse")
# A name that ends in one of these is a setting or a timing: loss_scale, eval_runtime.
_NOT_METRIC_ENDINGS = vocabulary(
    "scale scaler weight weights coef lambda runtime second seconds time lr count counter",
    "patience interval freq idx size epochs steps iters split ratio fraction frac pct",
)
_NOT_METRIC_BEGINNINGS = vocabulary("lambda weight w coef num n")


def metric_words(name: str) -> frozenset[str]:
    """Return its words with only the last split, as in `Training vs. Validation Loss/Training`."""
    words, splits = word_set(name), (TRAINING_WORDS, HELD_OUT_WORDS)
    if not all(words & split for split in splits):
        return words
    last = [word for word in ordered_words(name) if word in TRAINING_WORDS | HELD_OUT_WORDS][-1:]
    return words - {"vs"} - (HELD_OUT_WORDS if TRAINING_WORDS & set(last) else TRAINING_WORDS)


def is_best_so_far(name: str) -> bool:
    """Whether a metric is the record of the run, and not this checkpoint's own score."""
    return "best" in word_set(name)


def is_running_extreme(name: str) -> bool:
    """Whether a number may start at infinity. `min_ade` counts here, but is no best so far."""
    return bool(word_set(name) & _EXTREME_WORDS)


def is_metric_name(name: str) -> bool:
    words = word_set(name)
    return (bool(words & name_words.METRIC_WORDS) or words == {"best"}) and not is_bookkeeping(name)


def direction(name: str) -> Mode | None:
    """Return "min" or "max" if the name shows which is better, or else None."""
    words = word_set(name)
    if words & name_words.LOWER_IS_BETTER:
        # scikit-learn negates its losses; a negative log-likelihood is a loss already.
        return "max" if "neg" in words else "min"
    return "max" if words & name_words.HIGHER_IS_BETTER else None


def is_bookkeeping(name: str) -> bool:
    """Whether it names a setting, timing or epoch: `best_acc_epoch`, but not `loss_epoch`."""
    ordered, words = ordered_words(name) or [""], word_set(name)
    if ordered[-1] in ("epoch", "step", "iter"):
        return direction(name) is None or bool(words & _EXTREME_WORDS)
    return ordered[-1] in _NOT_METRIC_ENDINGS or ordered[0] in _NOT_METRIC_BEGINNINGS
