"""A run that never learns."""

import math
from collections.abc import Iterator

from trainvet.checkpoints.course import Course
from trainvet.checkpoints.curves import Curves, place_text, title_of
from trainvet.conventions.metric_names import direction
from trainvet.core.curves import Series
from trainvet.core.text import count, rounded
from trainvet.findings import Finding, FindingType, check
from trainvet.stats.curves.curve_shapes import classes_guessed, is_flat, typical

STALLED = FindingType(
    "stalled",
    "warning",
    cause="The loss never falls, or the gradient norm or the learning rate is 0 throughout.",
    cure="`trainvet check` on the script finds a step that is never taken, a cut graph and "
    "labels that do not match.",
    note="the run may have begun from a trained model, or the loss falls all the same",
)
_MIN_EPOCHS = 5
_MIN_STEPS = 20  # logged values, where they are not those of whole epochs
_LEAST_UNTRAINED = 0.6  # A guess between two classes costs ln 2, and one at a standard score 1.


@check
def stalled(course: Course) -> Iterator[Finding]:
    curves = course.curves
    if course.divergence or course.doubt:
        return
    losses = curves.losses or curves.validation_losses
    is_level = all(is_flat(loss.values) or not any(loss.values) for loss in losses)
    if found := _zero_throughout(curves):
        # A logger may round a small value to 0, or fail to measure it.
        what, hint = found
        what += "" if is_level else ", although the loss moves"
        yield STALLED(what, severity="warning" if is_level else "note", hint=hint)
    elif losses and is_level and curves.should_fall and _is_long_enough(losses[0], curves):
        yield from _level_loss(losses[0], curves)
    elif curves.losses and curves.should_fall:
        yield from _constant_validation(curves)


def _constant_validation(curves: Curves) -> Iterator[Finding]:
    """The noise of batches may hide that the training loss is level, and validation has none."""
    loss = curves.losses[0]
    third = max(len(loss) // 3, 1)
    first, last = (typical(loss.values, n, n + third) for n in (0, len(loss) - third))
    for series in curves.validation_losses[:1]:
        low, high = min(series.values), max(series.values)
        # Few digits are from rounding, or from a placeholder.
        is_exact = low == high and math.isfinite(low) and float(f"{low:.3g}") != low
        if is_exact and len(series) >= _MIN_EPOCHS and last > 0.8 * first:
            yield STALLED(f"{series.name} is exactly {rounded(low)} {_throughout(series)}")


def _is_warming_up(rate: Series) -> bool:
    return rate.values[-1] > 1.5 * rate.values[len(rate) // 2]


def _zero_throughout(curves: Curves) -> tuple[str, str | None] | None:
    def is_zero(series: Series) -> bool:
        enough = _MIN_STEPS if curves.format == "watch" else _MIN_EPOCHS
        return len(series) >= enough and not any(series.values)

    if curves.rates and all(map(is_zero, curves.rates)):
        message = f"the learning rate is 0 {_throughout(curves.rates[0])}"
        return message, "Check what the scheduler gives, and that it is stepped."
    if (norm := curves.gradient_norm) and is_zero(norm):
        return f"the gradient norm is 0 {_throughout(norm)}", None
    return None


def _throughout(series: Series) -> str:
    return f"from {place_text(series, 0)} to {place_text(series, len(series) - 1)}"


def _is_long_enough(loss: Series, curves: Curves) -> bool:
    epochs = loss.epochs[-1] - loss.epochs[0] + 1 if loss.epochs else 0
    is_by_epoch = loss.axis == "epoch" or epochs >= _MIN_EPOCHS
    span = loss.steps[-1] - loss.steps[0] + 1
    return len(loss) >= _MIN_STEPS or (len(loss) >= _MIN_EPOCHS and (is_by_epoch or span >= 100))


def _level_loss(loss: Series, curves: Curves) -> Iterator[Finding]:
    """A model that starts converged has a level loss too, so each case needs more evidence."""
    if any(map(_improves, (*curves.validation_losses, *curves.scores))):
        return
    level = typical(loss.values, 0, len(loss))
    if not math.isfinite(level):
        return
    message = f"{title_of(loss)} never falls: it stays near {rounded(level)} {_throughout(loss)}"
    is_resumed = loss.steps[0] > 2 * (loss.steps[1] - loss.steps[0]) + 1
    if min(loss.values) == max(loss.values) and curves.format:
        yield STALLED(f"{title_of(loss)} is exactly {rounded(level)} {_throughout(loss)}")
    elif is_resumed or any(map(_is_warming_up, curves.rates)):
        return
    elif classes := classes_guessed(level):
        yield STALLED(f"{message}, which is what guessing among {count(classes, 'class')} gives")
    elif level > _LEAST_UNTRAINED:
        hint = f"That is sound if it began from a trained model. If not: {STALLED.cure}"
        yield STALLED(message, severity="note", hint=hint)


def _improves(series: Series) -> bool:
    first, last = series.values[0], typical(series.values, len(series) * 2 // 3, len(series))
    sign = -1 if direction(series.name) == "max" else 1
    gain = sign * (first - last)
    return gain > 0.02 * abs(first) and not is_flat([sign * value for value in series.values])
