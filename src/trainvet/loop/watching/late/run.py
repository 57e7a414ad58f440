"""What the checks that stay on know of the run, and where they leave their facts."""

from collections.abc import Callable
from dataclasses import dataclass

from trainvet.findings import Origin, Phase
from trainvet.loop.frames import Site
from trainvet.loop.watching.late.facts import Fact
from trainvet.loop.watching.models import Models
from trainvet.loop.watching.summary import WatchSummary
from trainvet.stats.curves.dead_rates import Rate


@dataclass
class Run:
    folder: str
    summary: WatchSummary
    models: Models
    on_change: Callable[[], None]

    @property
    def step(self) -> int:
        return self.summary.updates

    def origin(self, site: Site, phase: Phase = "forward", op: str | None = None) -> Origin:
        return site.origin(self.folder, phase, op)

    def has(self, kind: type[Fact]) -> bool:
        return any(isinstance(fact, kind) for fact in self.summary.facts)

    def tell(self, fact: Fact | Rate) -> None:
        self.summary.facts.append(fact)
        self.on_change()
