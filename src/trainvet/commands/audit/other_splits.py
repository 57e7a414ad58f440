"""Choosing the splits that the audited one is compared with."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainvet.checks.data.leaks import LEAK
from trainvet.core.errors import TrainvetError, UsageError
from trainvet.findings import Skipped
from trainvet.loaders.opening import DataSource, open_data_source, open_split
from trainvet.loaders.splits import standard_name
from trainvet.user_code.target_options import TargetOptions, assignments


def open_requested(
    target: Any, source: DataSource, options: TargetOptions, against: Any, split: str | None
) -> DataSource | None:
    """Open what --against and --against-split name, or return None if they name nothing."""
    options = replace(options, split=split)
    if against is not None:
        default = "train" if source.is_evaluation else "val"
        return open_data_source(against, options, assignments(options.args, "--arg"), default)
    if split is None:
        return None
    if source.others:
        return open_split(source.built, source.others, options)
    if "split" not in source.built.given or split == source.split:
        hint = "Name the other data with --against TARGET."
        raise UsageError(f"{source.built.name} gives no other split {split!r}", hint)
    return open_data_source(target, options)


def other_splits(
    source: DataSource, options: TargetOptions, requested: DataSource | None
) -> Iterator[tuple[str, DataSource] | Skipped]:
    """Yield each split after its name: the requested one, or else all others of the target."""
    if requested is not None:
        is_distinct = requested.split and requested.split != (source.split or "train")
        yield str(requested.split) if is_distinct else requested.built.name, requested
        return
    names = [name for name in source.others if standard_name(name) != "predict"]
    if not names:
        yield LEAK.skipped("there is no other split; name one with --against or --against-split")
    for name in names:
        try:
            yield name, open_split(source.built, source.others, replace(options, split=name))
        except TrainvetError as error:
            yield LEAK.skipped(f"{name} could not be read: {error.message}")
