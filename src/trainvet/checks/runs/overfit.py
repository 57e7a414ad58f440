"""Validation that gets worse while training goes on improving."""

from collections.abc import Iterator

from trainvet.checkpoints.course import Course
from trainvet.checkpoints.curves import place_text, step_at
from trainvet.conventions.metric_names import direction
from trainvet.conventions.name_words import word_set
from trainvet.core.curves import Series
from trainvet.core.text import rounded
from trainvet.findings import Finding, FindingType, check
from trainvet.stats.curves.curve_shapes import Turn, falls_from, turn_upward, typical

_TO_GO_ON = "To gain from training longer, add data, augmentation or weight decay."
OVERFIT = FindingType(
    "overfit",
    "note",
    cause="The validation loss ends clearly above its lowest value, while the training loss falls.",
    cure=f"Use a checkpoint from around the lowest value. {_TO_GO_ON}",
)


@check
def overfit(course: Course) -> Iterator[Finding]:
    curves = course.curves
    if course.divergence or course.doubt or curves.is_gan_or_rl:
        return
    for series in curves.validation_losses:
        if not (turn := turn_upward(series.values)):
            continue
        training = _counterpart(series, curves.losses) if curves.should_fall else None
        if training and not falls_from(training.values, (turn.at + 1) / len(series)):
            continue
        message = _rise_text(series, turn) + (f", while {training.name} falls" if training else "")
        better = [score.name for score in curves.scores if _still_improves(score, series, turn)]
        if 2 * len(better) > len(curves.scores):
            message += f". But {min(better, key=len)} still improves"
        hint = None
        if row := course.nearest(series, turn.at):
            hint = f"The nearest checkpoint is {course.label(row)}. {_TO_GO_ON}"
        yield OVERFIT(message, hint=hint, step=step_at(series, turn.at))
        return


def _counterpart(validation: Series, losses: list[Series]) -> Series | None:
    """Return train/box_loss for val/box_loss, or else the main loss."""
    words = word_set(validation.name)
    return max(losses, key=lambda loss: len(word_set(loss.name) & words), default=None)


def _rise_text(series: Series, turn: Turn) -> str:
    low, last = series.values[turn.at], typical(series.values, len(series) - 1, len(series))
    last = last if last > low else turn.end
    where = place_text(series, turn.at, with_epoch=True)
    text = f"{series.name} is lowest at {where}, with {rounded(low)}, and ends "
    return text + (f"{rounded(last / low, 2)} times as high" if low > 0 else f"at {rounded(last)}")


def _still_improves(score: Series, validation: Series, turn: Turn) -> bool:
    """A classifier may grow too sure of itself, and still get more samples right."""
    if len(score) != len(validation):
        return False
    gain = typical(score.values, len(score) - 3, len(score)) - score.values[turn.at]
    gain = gain if direction(score.name) == "max" else -gain
    return gain > 0.01 * abs(score.values[turn.at])
