"""The readers of an iterable dataset and of an iterable of batches, which run in a worker."""

import time
from collections.abc import Iterator
from typing import Any

from trainvet.loaders.sample_pass.readers import END, Reader, samples_in
from trainvet.loaders.sample_pass.recorder import Recorder
from trainvet.loaders.sample_pass.totals import Report
from trainvet.loaders.sample_pass.workers import COLLATING

_MAX_ERRORS_IN_A_ROW = 100


class StreamReader(Reader):
    """Reads one batch for each task. Samples are numbered within the batch."""

    _stream: Iterator[Any] | None = None

    def _next(self) -> Any:
        if self._stream is None:
            self._stream = iter(())  # so that it has ended if __iter__ raises
            self._stream = iter(self._parts.data)
        return next(self._stream, END)

    def __call__(self, task: object) -> Report:
        parts = self._parts
        recorder = Recorder(parts.options)
        report, size = recorder.report, parts.batch_size or 1
        while len(report.samples) < size and not report.has_ended:
            self._status.begin(1, report.checked)
            is_over = self._load(recorder, report.checked, self._next) is END
            errors = report.checked - len(report.samples)
            report.has_ended = is_over or errors >= _MAX_ERRORS_IN_A_ROW
        self._status.begin(1, COLLATING)
        is_dropped = parts.drop_last and len(report.samples) < size
        collate = None if is_dropped else parts.collate_list
        recorder.end_batch(collate, is_custom=parts.has_custom_collate)
        return recorder.finish()


class BatchReader(StreamReader):
    """Reads an iterable of batches, and splits each into samples."""

    def __call__(self, task: object) -> Report:
        recorder = Recorder(self._parts.options)
        self._status.begin(1, 0)
        start = time.perf_counter()
        try:
            batch = self._next()
        except (Exception, SystemExit) as error:
            recorder.add_error(0, error, self._opened.files, is_batch=True)
            batch = END
        recorder.report.has_ended = batch is END
        if batch is not END:
            seconds, items = time.perf_counter() - start, samples_in(batch)
            for position, item in enumerate(items):
                recorder.add(position, item, seconds / len(items), ())
            recorder.report.slowest.clear()
        return recorder.finish()
