"""The checkpoints of one training run, taken together."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from trainvet.checkpoints.plain_values import values_equal
from trainvet.checkpoints.ranking import Row, in_training_order


class SettingChange(NamedTuple):
    name: str
    file: str  # the first file with the new value
    before: Any
    after: Any


class Run:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = in_training_order(rows)

    @cached_property
    def setting_changes(self) -> tuple[SettingChange, ...]:
        return tuple(
            SettingChange(name, after.file, old, new)
            for before, after in pairwise(row for row in self.rows if row.settings)
            for name in before.settings | after.settings
            if not values_equal(old := before.settings.get(name), new := after.settings.get(name))
        )
