"""What a pass reads, and in which processes."""

from dataclasses import dataclass
from typing import Any

from trainvet.loaders.opening import DataSource
from trainvet.loaders.sample_pass.sample import SampleOptions
from trainvet.loaders.sample_pass.workers import context_for, holds_threads


@dataclass(frozen=True, slots=True)
class PassSettings:
    source: DataSource
    options: SampleOptions
    timeout: float  # for one sample; with 0, samples are read in this process
    may_add_workers: bool = False  # the user has not chosen their number

    @property
    def context(self) -> Any:
        """The multiprocessing context of the workers, or None to read in this process."""
        source = self.source
        data = source.batches if source.loader is None else source.dataset
        if not self.timeout or (not source.workers and holds_threads(data)):
            return None
        return context_for(source.loader)

    @property
    def processes(self) -> int:
        return max(self.source.workers, 1) if self.timeout else 1

    @property
    def tries_workers(self) -> bool:
        """A dataset without a loader is also tried with workers, which it will probably get."""
        return self.may_add_workers and self.source.is_wrapped and self.context is not None
