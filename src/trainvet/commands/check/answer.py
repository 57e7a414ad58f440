"""What a process of the script sends back. It is unpickled without torch."""

from dataclasses import dataclass, field
from typing import Any

from trainvet.findings import Finding, Skipped
from trainvet.loaders.probes.batch_counts import RankCounts
from trainvet.loop.crashes.crash import Stage
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.ranks.traces import Trace


@dataclass(frozen=True, kw_only=True)
class Answer:
    outcomes: list[Finding | Skipped] = field(default_factory=list)  # of this rank's loop
    shared_outcomes: list[Finding | Skipped] = field(default_factory=list)  # only rank 0 has them
    steps: list[dict[str, Any]] = field(default_factory=list)
    models: list[dict[str, Any]] = field(default_factory=list)
    optimizers: list[dict[str, Any]] = field(default_factory=list)
    loaders: list[dict[str, Any]] = field(default_factory=list)
    checkpoints: list[dict[str, Any]] = field(default_factory=list)
    reached: list[str] = field(default_factory=list)
    has_ended: bool = False  # by itself, without an error
    crash_stage: Stage | None = None
    epochs: int = 0  # that it has begun
    was_cut: bool = False
    data_wait: float | None = None
    samples_read: int = 0  # by the audit of the loaders
    world_size: int = 1
    incident: Incident | None = None  # the first step that is not finite
    batch_counts: RankCounts | None = None  # of the ranks that this one has heard from
    trace: Trace | None = None  # for the comparison of the ranks
