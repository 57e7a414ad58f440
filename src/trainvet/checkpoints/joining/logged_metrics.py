"""Giving checkpoints the metrics that a log has for them."""

import math
from collections.abc import Iterator, Sequence

from trainvet.checkpoints.curves import Curves
from trainvet.checkpoints.joining.places import Fit, Place
from trainvet.checkpoints.joining.scores import are_equal, own_scores, quantity
from trainvet.checkpoints.run import CheckpointRow
from trainvet.conventions.metric_names import (
    TRAINING_WORDS,
    direction,
    is_best_so_far,
    is_metric_name,
    metric_words,
)
from trainvet.conventions.name_words import word_set
from trainvet.core.curves import Log, Series
from trainvet.core.text import count
from trainvet.core.urls import file_name
from trainvet.findings import Skipped

LOGGED_LOSS = "logged_train_loss"
SMOOTHING = 50  # values


def add_metrics(
    rows: Sequence[CheckpointRow], fits: Sequence[Fit], *, wants_all: bool
) -> Iterator[Skipped]:
    """Every checkpoint gets them or none does, since only the same measure can rank them."""
    valid = [row for row in rows if row.is_valid]
    placed = {row for fit in fits for row in fit.places}
    if not wants_all and any(r.is_named_best and r.metrics and r not in placed for r in valid):
        return  # The others would be ranked without the one that the script has found best.
    curves = {fit: Curves(fit.log.series) for fit in fits}
    if wants_all or not all(any(map(_is_evaluation, row.metrics)) for row in valid):
        for fit in fits:
            _add_own_values(fit, curves[fit], with_terms=wants_all)
    is_evaluated = any(_is_evaluation(name) for row in rows for name in row.metric_sources)
    if is_evaluated or all(row.metrics for row in valid):
        return
    for log in (fit.log for fit in fits if curves[fit].validation_losses):
        yield Skipped("best", f"no evaluation in {log.file} is known to be of a checkpoint")
    if any(curves[fit].is_gan_or_rl or not fit.log.has_one_loss() for fit in fits):
        yield Skipped("best", "the log's losses are a GAN's or an agent's, and rank nothing")
        return
    for fit in fits:
        if loss := _sole_loss(curves[fit]):
            _add_means(fit, loss)


def _is_evaluation(name: str) -> bool:
    """A plain `loss` is nearly always the training loss, and a plain `acc` is not."""
    is_plain_loss = "loss" in quantity(name) and not quantity(name) & {"val", "test"}
    return not (is_plain_loss or metric_words(name) & TRAINING_WORDS or is_best_so_far(name))


def _can_rank(series: Series, curves: Curves, with_terms: bool) -> bool:
    """One term of a loss may be lowest where the whole is not."""
    is_main = series in curves.losses + curves.validation_losses
    if "loss" not in word_set(series.name):
        return is_main or is_metric_name(series.name)
    is_wanted = is_main or (with_terms and is_metric_name(series.name))
    return is_wanted and not (curves.is_gan_or_rl or series in curves.sums)


def _add_own_values(fit: Fit, curves: Curves, *, with_terms: bool) -> None:
    for name, series in fit.log.series.items():
        if not _can_rank(series, curves, with_terms):
            continue
        placed = {row: places[name] for row, places in fit.places.items() if name in places}
        own = {row: place for row, place in placed.items() if place.is_own}
        if not own or any(_is_of_one_batch(series, place) for place in own.values()):
            continue
        if len(own) < len(placed) and not _is_evaluation(name):
            continue
        values = {row: series.values[place.before - 1] for row, place in own.items()}
        shown = _name_in_checkpoints(name, values)
        for row, value in values.items():
            if shown not in row.metrics:
                row.metrics[shown] = value
                row.metric_sources[shown] = _source(fit.log, series, own[row])


def _is_of_one_batch(series: Series, place: Place) -> bool:
    """Whether the value is one of many, and too noisy to stand for a checkpoint."""
    index = place.before - 1
    if series.axis == "row" or word_set(series.name) & {"step", "batch"}:
        return True
    if index == 0 or "val" in quantity(series.name):
        return False
    if place.by == "epoch":
        epochs = series.epochs or series.steps
        return epochs[index - 1] == epochs[index]
    is_by_step = place.by in ("step", "order") and series.axis == "step"
    return is_by_step and series.steps[index] - series.steps[index - 1] <= 1


def _name_in_checkpoints(name: str, values: dict[CheckpointRow, float]) -> str:
    """If some of them hold this quantity under another name, the others get it under that."""
    for row, value in values.items():
        for own, score in own_scores(row).items():
            is_vague = direction(own) is None and are_equal(score, value)  # as timm's `metric`
            if own not in row.metric_sources and (quantity(own) == quantity(name) or is_vague):
                return own
    return name


def _sole_loss(curves: Curves) -> Series | None:
    """Return the whole training loss where it is logged most often, and not one of its terms."""
    losses = curves.losses if curves.should_fall else []
    is_sole = len({quantity(series.name) - {"step", "epoch", "batch"} for series in losses}) == 1
    return max(losses, key=len) if is_sole else None


def _add_means(fit: Fit, loss: Series) -> None:
    placed = {row: places[loss.name] for row, places in fit.places.items() if loss.name in places}
    # The values of a sparse log would reach back over several saves.
    ends = sorted({0, *(place.before for place in placed.values())})
    previous = dict(zip(ends[1:], ends, strict=False)) if fit.log.format != "watch" else {}
    for row, place in placed.items():
        start = max(place.before - SMOOTHING, previous.get(place.before, 0))
        if values := loss.values[start : place.before]:
            # A GradScaler skips such steps. Whether the run has diverged is judged elsewhere.
            finite = list(filter(math.isfinite, values))
            row.metrics[LOGGED_LOSS] = sum(finite) / len(finite) if finite else math.nan
            source = _source(fit.log, loss, place, "up to")
            row.metric_sources[LOGGED_LOSS] = (
                f"the mean of {count(len(values), 'value')} of {source}"
            )


def _source(log: Log, series: Series, place: Place, word: str = "at") -> str:
    index = place.before - 1
    if series.axis == "row" and series.epochs:
        where = f"epoch {series.epochs[index]:,g}"
    else:
        is_epoch = series.axis == "step" and place.by == "epoch" and not series.epochs
        where = f"{'epoch' if is_epoch else series.axis} {series.steps[index]:,.12g}"
    how = ", if both count epochs from the same number" if place.is_assumed else ""
    how = f", going by {place.by}" if place.by in ("time", "order") else how
    file = file_name(log.file)
    file = (
        f"the events in {file}" if log.format == "TensorBoard" and "tfevents" not in file else file
    )
    return f"{series.name} in {file}, {word} its {where}{how}"
