"""What `plan`, `audit`, `show` and `dryload` say of a script's own objects, once it has stopped.

Only one rank does this, so nothing here may start a collective.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from trainvet.commands.check.live_checkpoints import check_saves
from trainvet.commands.check.live_loaders import LoaderAudit, name_of
from trainvet.commands.check.live_setups import check_setups
from trainvet.findings import Finding, Skipped
from trainvet.loop.rehearsal import Rehearsal
from trainvet.setups.side_effects import without_side_effects
from trainvet.user_code.tracebacks import Failure


@dataclass
class Examined:
    outcomes: list[Finding | Skipped] = field(default_factory=list)
    checkpoints: list[dict[str, Any]] = field(default_factory=list)  # file, size, holds, loads
    samples_read: int = 0

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """A part that fails counts as not checked, and the others still run."""
        try:
            yield
        except Exception as error:
            self.outcomes.append(Skipped(name, f"examining it raised {Failure.of(error).text}"))


@without_side_effects()  # once for all, or the workers of each loader would get the same seed
def examine(rehearsal: Rehearsal) -> Examined:
    """Check set-up, loaders and checkpoints. Call it after `recorder.finish`, with hooks paused."""
    examined, recorder = Examined(), rehearsal.recorder
    with examined.part("the set-up"):
        examined.outcomes += check_setups(recorder)
    audit = LoaderAudit(recorder)
    for loader, seconds in audit.loaders():
        with examined.part(name_of(loader)):
            examined.outcomes += audit.check(loader, seconds)
    examined.outcomes += audit.skipped()
    examined.samples_read = audit.samples_read
    with examined.part("the checkpoints"):
        files, outcomes = check_saves(rehearsal.saves)
        examined.checkpoints = [asdict(file) for file in files]
        examined.outcomes += outcomes
    return examined
