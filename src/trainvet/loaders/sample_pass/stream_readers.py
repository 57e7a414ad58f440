"""A worker's part in reading an iterable dataset, or an iterable of batches."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from trainvet.loaders.sample_pass.readers import END, Reader, samples_in
from trainvet.loaders.sample_pass.recorder import Examiner, Report
from trainvet.loaders.sample_pass.workers import COLLATING

_MOST_ERRORS_IN_A_ROW = 100


class StreamReader(Reader):
    """Gives a batch for each task. Samples are numbered within the batch."""

    _stream: Iterator[Any] | None = None

    def _next(self) -> Any:
        if self._stream is None:
            self._stream = iter(())
            self._stream = iter(self._source.data)
        return next(self._stream, END)

    def __call__(self, task: object) -> Report:
        source = self._source
        examiner = Examiner(source.rules, None)
        report, size = examiner.report, source.batch_size or 1
        while len(report.samples) < size and not report.has_ended:
            self._pulse.begin(1, report.tried)
            is_over = self._load(examiner, report.tried, self._next) is END
            report.has_ended = (
                is_over or report.tried - len(report.samples) >= _MOST_ERRORS_IN_A_ROW
            )
        self._pulse.begin(1, COLLATING)
        is_dropped = source.drop_last and len(report.samples) < size
        examiner.end_batch(
            None if is_dropped else source.collate_list, is_custom=source.has_own_collate
        )
        return examiner.finish()


class BatchReader(StreamReader):
    """For what yields whole batches. They are taken apart where their fields agree on a length."""

    def __call__(self, task: object) -> Report:
        examiner = Examiner(self._source.rules, None)
        self._pulse.begin(1, 0)
        start = time.perf_counter()
        try:
            batch = self._next()
        except (Exception, SystemExit) as error:
            examiner.failed(0, error, self._opened.files)
            (fault,) = examiner.report.faults
            examiner.report.faults = [fault._replace(text=f"begins a batch that {fault.text}")]
            batch = END
        examiner.report.has_ended = batch is END
        if batch is not END:
            seconds, items = time.perf_counter() - start, samples_in(batch)
            for place, item in enumerate(items):
                examiner.add(place, item, seconds / len(items), ())
            examiner.report.slowest.clear()
        return examiner.finish()
