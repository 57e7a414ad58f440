"""The result of `dryload`, for one checkpoint and one set-up."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checks.files import damage, pickle_safety
from trainvet.checks.files.folding import one_per_code
from trainvet.checks.files.weights import conflicts_in_folder, no_weights
from trainvet.checks.setup import CHECKS
from trainvet.checks.setup.resume_limits import assumptions
from trainvet.commands.scripts.result import TargetResult
from trainvet.core.errors import errors_in
from trainvet.core.paths import path_json
from trainvet.findings import Ignore, common_fields

if TYPE_CHECKING:
    from trainvet.core.tree import Document
    from trainvet.setups.setup import Setup


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class DryloadResult(TargetResult):
    """What `dryload` returns. Its fields are those of the JSON document."""

    command = "dryload"
    file: str | None
    target: str
    loader: str  # what was taken to load the file
    assumptions: list[str]
    path: list[Any]  # of the weights in the file
    values: int  # in the model
    loaded_values: int
    loaded_fraction: float
    missing: list[str]
    unexpected: list[str]
    mismatched: list[dict[str, Any]]  # key, saved, live
    tied: list[str]  # absent, and loaded under another name
    rename: dict[str, Any] | None
    next_rates: list[list[float]]  # a list per group
    is_adapter: bool = field(repr=False)  # then `values` counts the adapter's
    accepts_tied: bool = field(repr=False)

    @property
    def loads_fully(self) -> bool:
        return self.loaded_fraction == 1


def result_of(document: Document, name: str, setup: Setup, rules: Ignore) -> DryloadResult:
    from trainvet.setups.checkpoint_match import CheckpointMatch

    with errors_in(document.file):
        saved = Checkpoint(document)
        lost = [*damage.file_damage(document), *no_weights(saved)]
        has_lost_weights = bool(lost) and not saved.structure.weights
        match = CheckpointMatch(saved, setup, has_lost_weights=has_lost_weights)
        is_whole = all(tensor.has_data for tensor in saved.bare_tensors)
        absent = [] if is_whole else [(path, tensor.data) for path, tensor in saved.tensors]
        checked = [
            *lost,
            *conflicts_in_folder(saved),
            *one_per_code(damage.unread_tensors(absent)),
            *pickle_safety.runs_code(saved),
            # A framework opens the files of its own folder, and allows what it saved in them.
            *(() if saved.is_folder else pickle_safety.refused_by_torch(saved)),
            *CHECKS.run(match),
            *saved.coverage.skipped,
        ]
        document.check_unchanged()
    weights, shapes = match.weights, match.weights.mismatched.items()
    return DryloadResult(
        **common_fields(checked, rules, *saved.coverage.counts),
        file=document.file,
        target=name,
        loader=match.loader.name,
        assumptions=list(assumptions(match)),
        is_adapter=match.loader.is_for_adapter,
        accepts_tied=match.loader.accepts_tied,
        path=path_json(weights.path),
        values=weights.values[1],
        loaded_values=weights.values[0],
        loaded_fraction=weights.fraction,
        missing=weights.missing,
        unexpected=weights.unexpected,
        mismatched=[{"key": key, "saved": [*a], "live": [*b]} for key, (a, b) in shapes],
        tied=weights.tied,
        rename=match.rename.to_dict() if match.rename else None,
        next_rates=match.optimizer.next_lrs if match.optimizer else [],
    )
