"""Two short epochs with a loader's real workers, which show its randomness and start-up time."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from trainvet.core.tree import Path
from trainvet.loaders.sample_pass.collation import CollateFailure
from trainvet.loaders.sample_pass.forking import context_for, fork_context
from trainvet.loaders.sample_pass.observations import LoadFailure
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.sample_pass.workers import WorkerFailure, WorkerStatus, run_once
from trainvet.loaders.samplers import indexes_by_batch
from trainvet.loaders.samples.leaves import fingerprint
from trainvet.loaders.samples.sample import SampleOptions
from trainvet.user_code.tracebacks import Failure

Draw = dict[Path, int]  # the fingerprint of each field of a batch
_MIN_DRAWS, _MAX_DRAWS = 8, 24
_SECONDS_PER_EPOCH = 1.0
_PROBE_SAMPLES = 2
_STREAM_BATCHES = 4
# With fewer unusual draws, as of a rare augmentation, two workers could agree by chance.
_MIN_UNUSUAL_DRAWS = 3


@dataclass(slots=True)
class Probe:
    workers: int
    first_batch_seconds: list[float] = field(default_factory=list)  # of each epoch
    epochs: list[list[Draw]] = field(default_factory=list)
    error: LoadFailure | None = None

    def _draws(self, path: Path, epoch: int = 0, worker: int = 0) -> list[int | None]:
        """Return a field's fingerprints from one worker's repeated loads of the same samples."""
        return [draw.get(path) for draw in self.epochs[epoch][worker :: max(self.workers, 1)]]

    @property
    def random_fields(self) -> tuple[Path, ...]:
        return tuple(path for path in self.epochs[0][0] if _is_random(self._draws(path)))

    @property
    def same_in_workers(self) -> list[Path]:
        return [
            path
            for path in self.random_fields
            if any(self._draws(path) == self._draws(path, worker=w) for w in range(1, self.workers))
        ]

    @property
    def same_in_epochs(self) -> list[Path]:
        return [p for p in self.random_fields if self._draws(p) == self._draws(p, epoch=1)]


def _is_random(draws: list[int | None]) -> bool:
    return len(draws) - max(Counter(draws).values()) >= _MIN_UNUSUAL_DRAWS


def probe_stream(stream: SamplePass) -> Probe | None:
    has_failed = stream.stop_reason or stream.groups(LoadFailure) or stream.groups(CollateFailure)
    return None if has_failed else probe_copy(stream, stream.source.loader)


def probe_copy(sample_pass: SamplePass, loader: Any) -> Probe:
    """Probe a copy of the loader that loads the same samples again and again, where it can."""
    from trainvet.loaders.loader_copies import plain_loader

    batch, workers = sample_pass.valid_batch, max(loader.num_workers, 1)
    if batch is None:  # a stream
        copy = plain_loader(loader, batch_size=getattr(loader.batch_sampler, "batch_size", None))
        return _probe(sample_pass, copy, 0, _STREAM_BATCHES * workers, copy.batch_size or 1)
    # A few samples are quicker, but a collate function may need the whole batch.
    for size in sorted({min(_PROBE_SAMPLES, len(batch)), len(batch)}):
        draws = workers * sample_pass.samples_within(
            _SECONDS_PER_EPOCH / size, _MIN_DRAWS, _MAX_DRAWS
        )
        # Batches go to the workers in turn. Each first gets a full one, which is timed.
        plan = [batch] * workers + [batch[:size]] * draws
        if indexes_by_batch(loader):
            copy = plain_loader(loader, batch_size=loader.batch_size, sampler=plan)
        elif loader.batch_sampler is None:
            copy = plain_loader(loader, batch_size=None, sampler=[indices[0] for indices in plan])
        else:
            copy = plain_loader(loader, batch_sampler=plan)
        probe = _probe(sample_pass, copy, workers, draws, len(batch))
        if not (probe.error and probe.first_batch_seconds):
            break
    return probe


def _probe(sample_pass: SamplePass, loader: Any, timed: int, draws: int, batch_size: int) -> Probe:
    settings = sample_pass.settings
    job = partial(_two_epochs, loader, settings.options, timed, draws, batch_size)

    def run(context: Any) -> Probe:
        answer: Probe | WorkerFailure = run_once(context, job, settings.timeout)
        if isinstance(answer, WorkerFailure):
            return Probe(loader.num_workers, error=LoadFailure(answer.cause, answer.failure))
        return answer

    own = settings.context and context_for(loader)
    if not own or own.get_start_method() != "spawn" or not fork_context():
        return run(own)
    # This process only starts workers, and a fork saves importing torch once more. But the loader
    # is never blamed for what that fork breaks.
    probe = run(fork_context())
    return run(own) if probe.error else probe


def _two_epochs(
    loader: Any, options: SampleOptions, timed: int, draws: int, size: int, status: WorkerStatus
) -> Probe:
    """Fingerprint `draws` batches of each epoch, after `timed` full ones of `size` samples."""
    probe = Probe(loader.num_workers)

    def epoch() -> Iterator[Draw]:
        status.begin(1, 0, timeouts=size, is_start=True)
        start = time.perf_counter()
        for number, batch in enumerate(islice(loader, timed + draws)):
            if not number:
                probe.first_batch_seconds.append(time.perf_counter() - start)
            status.begin(1, 0, timeouts=size)
            if number >= timed:
                yield {leaf.path: fingerprint([leaf]) for leaf in options.leaves(batch)[0]}

    try:
        for _ in range(2):
            probe.epochs.append(list(epoch()))
    except Exception as error:
        probe.error = LoadFailure("exception", Failure.of(error))
    return probe
