"""Finding out whether a failure is the loader's own, or only comes of being forked.

A loader without workers need not survive a fork: CUDA, fsspec and gRPC do not. No test tells that
beforehand, so what failed in a forked process is tried again in this one.
"""

import re
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainvet.loaders.sample_pass.collation import CollateFailure
from trainvet.loaders.sample_pass.index_reader import Batch, IndexReader, ReaderTask
from trainvet.loaders.sample_pass.observations import LoadFailure, NoneSample, ObservationGroup
from trainvet.loaders.sample_pass.readers import Reader, ask
from trainvet.loaders.sample_pass.totals import PassSettings, SamplePass

_MAX_TRIALS = 4
_ABOUT_A_FORK = re.compile("fork|CUDA")


def mentions_fork(group: ObservationGroup) -> bool:
    """Whether the error mentions a fork or CUDA."""
    fact = group.first.fact
    return isinstance(fact, LoadFailure) and bool(_ABOUT_A_FORK.search(fact.failure.text))


def harmless_failures(sample_pass: SamplePass) -> list[ObservationGroup]:
    """Return the failures that a fork may cause, and that are safe to try in this process."""
    groups = [g for g in sample_pass.groups(LoadFailure) if g.first.fact.cause == "exception"]
    if sample_pass.inputs:  # others loaded, so an error about one file is that file's
        groups = [group for group in groups if not group.first.file or mentions_fork(group)]
    if sample_pass.source.has_custom_collate:
        groups += sample_pass.groups(CollateFailure)
    return groups + sample_pass.groups(NoneSample)


def fails_only_in_fork(sample_pass: SamplePass) -> bool:
    """Whether a sample of a map-style dataset loads here, but fails in one more fork."""
    settings = sample_pass.settings
    for group in harmless_failures(sample_pass)[:_MAX_TRIALS]:
        indices, kind = list(group.first.samples), type(group.first.fact)
        task = ReaderTask([Batch(indices, len(indices))], number=1)
        here = replace(settings, fails_in_fork=True)
        # The second fork tells this from a failure that happens at random.
        if not _fails(here, task, kind) and _fails(settings, task, kind):
            return True
    return False


def _fails(settings: PassSettings, task: ReaderTask, kind: type) -> bool:
    answer = ask(settings, IndexReader, task)
    if answer is None:
        return True
    if kind is CollateFailure:
        return bool(answer.failed_batches)
    return any(type(observation.fact) is kind for observation in answer.observations)


def finishes_here(settings: PassSettings, reader: type[Reader], task: Any) -> bool:
    """Whether a task that hung in a fork finishes in this process within the timeout."""

    def read() -> None:
        with suppress(Exception):
            ask(replace(settings, fails_in_fork=True), reader, task)

    thread = threading.Thread(target=read, daemon=True)  # which cannot hang the audit
    thread.start()
    thread.join(settings.timeout)
    return not thread.is_alive()
