"""A source with the statistics of its tensors."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from trainvet.contents.index import FileIndex, skipped_by_reader
from trainvet.contents.outline import Outline
from trainvet.contents.tensor_table import TensorTable
from trainvet.core import collector
from trainvet.core.paths import Globs, no_match
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, listing
from trainvet.core.tree import Document, Path
from trainvet.core.walk import Visit, walk
from trainvet.findings import CheckGroup, Count, Finding, Skipped
from trainvet.parallel.tasks import Progress
from trainvet.stats.measure import measure, unmeasured
from trainvet.stats.summary import Summary

_DAMAGED = "their data is damaged or missing"
_NO_STATS = "no tensor data was read (--no-stats)"


class Contents(FileIndex):
    """Reads the tensors that `only` selects. With `stats` false it reads none.

    With `sketches` they are also sketched, unless the source is a checkpoint.
    """

    def __init__(
        self,
        document: Document,
        only: Globs | None = None,
        stats: bool = True,
        progress: Progress | None = None,
        sketches: bool = False,
    ) -> None:
        super().__init__(document)
        self._only, self._stats = only, stats
        self.selected = self._select(only) if only else self.visits
        self._tensors = tensors = [node for _, node, _ in self.selected if type(node) is Tensor]
        self.is_sketched = sketches and not (self.structure.weights or self.structure.optimizers)
        if stats:
            records = [storage for _, storage in document.records]
            self.measured = measure(tensors, records, progress, sketches=self.is_sketched)
        else:
            self.measured = unmeasured(tensors)
        with collector.paused():
            paths = [path for path, node, _ in self.selected if type(node) is Tensor]
            has_state = bool(self.structure.optimizers)
            parameters = list(map(self.structure.parameter_at, paths)) if has_state else ()
            self.entries = TensorTable(paths, tensors, self.measured, parameters)
            self.outline = Outline(self.selected, self.entries)

    @property
    def selected_tensors(self) -> Iterator[tuple[Path, Tensor]]:
        return zip(self.entries.paths, self._tensors, strict=True)

    def summary_of(self, tensor: Tensor) -> Summary | None:
        """Return a tensor's statistics, or None if it was not read."""
        position = self.positions.get(id(tensor))
        return None if position is None else self.measured.summary(position)

    @cached_property
    def positions(self) -> dict[int, int]:
        """The position of each selected tensor, by its id."""
        return {id(tensor): position for position, tensor in enumerate(self._tensors)}

    def _select(self, only: Globs) -> list[Visit]:
        if visits := list(walk(self.root, only)):
            return visits
        paths = [path for path, _ in self.tensors] or [visit.path for visit in self.visits[1:]]
        raise no_match(only.patterns, paths)

    def run_checks(self, checks: CheckGroup) -> list[Finding | Skipped]:
        """Return the findings in the selected paths, and then everything that was not checked."""
        outcomes = [outcome for outcome in checks.run(self) if self._is_selected(outcome)]
        self.document.check_unchanged()
        return [*outcomes, *self.skipped()]

    def _is_selected(self, outcome: Finding | Skipped) -> bool:
        if not self._only or isinstance(outcome, Skipped) or outcome.path is None:
            return True
        return self._only.covers(outcome.path)

    def counts(self) -> Iterator[Count]:
        read = self.measured.read_count
        has_unlisted = bool(self.document.unreadable)
        yield Count("tensor", read, len(self.entries), "every value of {}", has_unlisted)
        yield Count("checksum", [*self.measured.checksum_problems.values()].count(None))

    def skipped(self) -> Iterator[Skipped]:
        document, patterns = self.document, self._only.patterns if self._only else ()
        if patterns:
            yield Skipped("values", f"nothing outside {listing(patterns)} was read")
        for pattern in patterns:
            if len(patterns) > 1 and next(walk(self.root, Globs([pattern])), None) is None:
                yield Skipped("values", f"no path matches {pattern}")
        if not self._stats:
            yield Skipped("values", _NO_STATS)
        unread = self.measured.absent.values()
        reasons = Counter(_DAMAGED if why.code and not why.cause else why.reason for why in unread)
        for reason, number in reasons.items():
            yield Skipped("values", f"{count(number, 'tensor')}: {reason}")
        yield from skipped_by_reader(document)
        if document.file and not (self._stats or document.no_checksums):
            yield Skipped("checksum", _NO_STATS)
