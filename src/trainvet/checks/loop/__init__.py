"""Checks of a training loop, which `check` runs. A check's argument says what it rests on.

- `Rehearsal` (loop/rehearsal.py): its `recorder` has every pass, backward pass and update.
- An observer in loop/observers: the facts that it has gathered, and the `recorder`.
- `Crash` (loop/crashes/crash.py): the exception that ended the script.
- `CurveEvents` (stats/curve_events.py): the spikes of a curve. A `LoggedRun` is one.
- `Rate` (stats/dead_rates.py): one optimizer's learning rate.
- `Diagnosis` (loop/replaying/outcome.py): an incident, and what its replay has found.
- A `Fact` (loop/watching/late/facts.py): what `watch` has seen of a fault that `check` knows.
- `Ranks`: what each rank of a distributed run has sent.
- `FileReport` (launch/files/outside.py): what became of the files.

The last six are judged in trainvet's own process, and the others inside the script's. Most need
torch, so import them under `TYPE_CHECKING`.
"""

from trainvet.findings import CheckGroup

_SUBJECTS = (
    "Rehearsal", "Crash", "FileReport", "Ranks", "Validation", "NonFinite", "GradientUse",
    "Movement", "LossInputs", "LossBroadcasts", "GraphCuts", "MissingGradients", "KeptGraphs",
    "IndexRanges", "Schedules", "ProbedModels", "Diagnosis", "CurveEvents", "LoggedRun",
    "TrainedInEvalMode", "ValidatedInTrainMode", "PiledGraphs", "GrownMemory", "SkippedRun",
    "StaleStep", "NeverStepped", "Rate", "CtcLosses", "TokenLosses",
)  # fmt: skip
CHECKS = CheckGroup(__name__, "Training loop", subjects=_SUBJECTS, order=("script_error",))
