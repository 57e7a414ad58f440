"""Choosing the splits to hold the audited one against, and reading them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from trainvet.core.errors import TrainvetError
from trainvet.core.findings import Finding, Skipped
from trainvet.loaders import splits
from trainvet.loaders.feed import Feed, feed_of_split, open_feed
from trainvet.loaders.survey import Survey, Surveyor
from trainvet.stats.executor import Progress
from trainvet.targets import Recipe
from trainvet.targets.recipe import assignments


def hidden(name: str) -> str:
    return f"{name} is random, which hides copies; turn augmentation off, as --debug may"


def named_rival(
    target: Any, feed: Feed, recipe: Recipe, against: Any, split: str | None
) -> Feed | None:
    """What the user asked for. It is opened before the pass, so that a typo fails at once."""
    if against is not None:
        other = replace(recipe, split=split)
        usual = "train" if feed.is_evaluation else "val"
        return open_feed(against, other, assignments(recipe.args, "--arg"), usual_split=usual)
    if split is None:
        return None
    if feed.others:
        return feed_of_split(feed.built, feed.others, replace(recipe, split=split))
    if "split" not in feed.built.given or split == feed.split:
        hint = "Name the other data with --against TARGET."
        raise TrainvetError("usage", f"{feed.built.name} gives no other split {split!r}", hint)
    return open_feed(target, replace(recipe, split=split))


def _rivals(feed: Feed, recipe: Recipe, named: Feed | None) -> dict[str, Callable[[], Feed]]:
    if named is not None:
        is_apart = named.split and named.split != (feed.split or "train")
        return {str(named.split) if is_apart else named.built.name: lambda: named}
    return {
        name: partial(feed_of_split, feed.built, feed.others, replace(recipe, split=name))
        for name in feed.others
        if splits.usual_name(name) != "predict"
    }


def leaks(
    surveyor: Surveyor,
    survey: Survey,
    recipe: Recipe,
    named: Feed | None,
    most: int | None,
    progress: Progress | None,
) -> Iterator[Finding | Skipped | tuple[str, int]]:
    """Also yields each split that was compared, with the number of its samples that were read."""
    from trainvet.loaders import overlap

    feed = surveyor.feed
    rivals = _rivals(feed, recipe, named)
    if not rivals:
        yield Skipped("leak", "there is no other split; name one with --against or --against-split")
    for name, open_rival in rivals.items():
        try:
            rival = open_rival()
            other = replace(surveyor, feed=rival).run(most, progress)
        except TrainvetError as error:
            if named is not None:
                raise
            yield Skipped("leak", f"{name} could not be read: {error.message}")
            continue
        yield name, other.checked
        files = None
        if survey.is_random or other.is_random:
            files = overlap.file_prints(survey), overlap.file_prints(other)
            if any(prints is None for prints in files):
                files = None
                yield Skipped("leak", hidden("the data" if survey.is_random else name))
        if finding := overlap.leak(survey, feed.split or "train", other, name, files):
            yield finding
        if rival.is_evaluation and rival.loader is not None:
            from trainvet.loaders.behaviour import dropped_samples

            yield from (replace(f, samples=None) for f in dropped_samples(rival, other))
        if not any(other.inputs):
            yield Skipped("leak", f"no input of {name} could be read")
        elif not (other.is_complete and survey.is_complete):
            reason = f"only the samples read were compared, {other.checked:,} of them from {name}"
            yield Skipped("leak", reason)
        elif failed := other.checked - len(other.inputs):
            yield Skipped("leak", f"{failed:,} of {name} failed to load; audit it with --split")
