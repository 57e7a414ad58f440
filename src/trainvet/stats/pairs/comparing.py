"""Comparing pairs of tensors element by element, without loading them fully.

Small pairs are read and compared in batches. Any other pair is cut into tiles.
"""

from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence

from trainvet.core import limits
from trainvet.core.errors import TrainvetError
from trainvet.core.storage import allowed_work
from trainvet.core.tensor import Absent, Tensor
from trainvet.parallel.tasks import Progress, run_tasks
from trainvet.stats.pairs.batches import Batch, SmallPairs
from trainvet.stats.pairs.difference import DifferenceTable, Tolerance
from trainvet.stats.pairs.tiles import Tile, TiledPair
from trainvet.stats.reading.small_views import small_layout


def compare_tensors(
    pairs: Sequence[tuple[Tensor, Tensor]], tolerance: Tolerance, progress: Progress | None = None
) -> DifferenceTable:
    """Return the difference of each pair of equal shape."""
    a, b = [a for a, _ in pairs], [b for _, b in pairs]
    return compare_sides(a, b, range(len(pairs)), tolerance, progress)


def compare_sides(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    numbers: Iterable[int],
    tolerance: Tolerance,
    progress: Progress | None,
) -> DifferenceTable:
    """Compare `a[n]` with `b[n]` for each of the numbers. The other rows are left empty."""
    plan = _Plan(a, b, numbers, tolerance)
    table = plan.table
    for task, part in run_tasks(_run, plan.tasks(), plan.cost, progress):
        if isinstance(task, Batch):
            table.put_rows(task.pairs.numbers, part.rows)
            table.failures |= {task.pairs.numbers[n]: why for n, why in part.failures.items()}
        else:
            total = table[task.number]
            total.add(part[0], task.repeats)
            table[task.number] = total
    for number, first in plan.repeats.items():
        table.put(number, table.row(first), table.failures.get(first))
    return table


def _run(task: Batch | Tile) -> DifferenceTable:
    return task.compare()


class _Plan:
    """Sorts the pairs by how they are read, and holds them to the limit on work."""

    def __init__(
        self, a: Sequence[Tensor], b: Sequence[Tensor], numbers: Iterable[int], tolerance: Tolerance
    ) -> None:
        self._a, self._b, self._tolerance = a, b, tolerance
        self.table = DifferenceTable(len(a))
        self.repeats: dict[int, int] = {}  # from a pair to the first with the same values
        self._firsts: dict[Hashable, int] = {}
        self._tiled: list[TiledPair] = []
        small = SmallPairs(array("q"), [], [], [], [])
        for number in numbers:
            x, y = a[number], b[number]
            if (one := small_layout(x)) and (other := small_layout(y)):
                small.numbers.append(number)
                small.a.append(x)
                small.b.append(y)
                small.layouts_a.append(one)
                small.layouts_b.append(other)
            elif isinstance(x.data, Absent):
                self.table.failures[number] = x.data
            elif isinstance(y.data, Absent):
                self.table.failures[number] = y.data
            elif x.size and self._is_new(number):
                self._tiled.append(TiledPair.of(number, x, x.data, y, y.data, tolerance))
        # Up to here, comparing a small pair again is quicker than finding that it is a repeat.
        if small.cost > (always_allowed := allowed_work(())):
            small = small.take([k for k, n in enumerate(small.numbers) if self._is_new(n)])
        self._firsts.clear()
        self._small, self.cost = small, small.cost + sum(pair.cost for pair in self._tiled)
        if self.cost > always_allowed:
            self._check_work()

    def _is_new(self, number: int) -> bool:
        identity = self._a[number].identity, self._b[number].identity
        if (first := self._firsts.setdefault(identity, number)) != number:
            self.repeats[number] = first
        return first == number

    def _check_work(self) -> None:
        stored = [pair for pair in self._tiled if pair.a.storages and pair.b.storages]
        numbers = [*self._small.numbers, *(pair.number for pair in stored)]
        storages = {s for side in (self._a, self._b) for n in numbers for s in side[n].storages}
        if self._small.cost + sum(pair.cost for pair in stored) > allowed_work(storages):
            raise limits.WORK.exceeded()

    def tasks(self) -> Iterator[Batch | Tile]:
        yield from self._small.batches(self._tolerance)
        for pair in self._tiled:
            try:
                yield from pair.tiles()
            except TrainvetError as error:  # in making a local copy
                self.table.failures[pair.number] = Absent.of(error)
