"""`audit` on a script's own loaders."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainvet.checks.data.duplicates import DUPLICATES
from trainvet.checks.data.epochs.uneven_ranks import uneven_ranks
from trainvet.commands.audit.used_loaders import UsedLoaders
from trainvet.commands.scripts.data_job import DataJob
from trainvet.commands.scripts.result import AnyResult, with_outcomes
from trainvet.commands.scripts.running import run_in_script
from trainvet.core.errors import EmptyLoaderError, TargetError
from trainvet.core.notices import notify
from trainvet.findings import Count, Coverage, Ignore
from trainvet.launch.command_line import CommandLine
from trainvet.loaders.samplers import index_sampler
from trainvet.parallel.tasks import Progress
from trainvet.user_code.calling import BuiltTarget

if TYPE_CHECKING:
    from trainvet.loop.recording.loaders import ScriptLoader
    from trainvet.loop.targets.script_data import Split

_INPUTS = 20  # steps, of a script without a DataLoader


def audit_script(
    command: CommandLine,
    audit: Callable[..., AnyResult],
    against: Any,
    against_split: str | None,
    rules: Ignore,
    progress: Progress | None,
    options: Mapping[str, Any],
) -> AnyResult:
    job = _AuditJob(command, options, audit, against, against_split)
    try:
        return run_in_script(job, rules, progress)
    except _UsedUpError as error:
        notify(f"{error.message}, so it is run again and stopped sooner")
        job.skips_other_splits = True
        return run_in_script(job, rules, progress)


class _UsedUpError(TargetError):
    """The script has ended while the job waited for another split, and left nothing to read."""


class _AuditJob(DataJob[AnyResult]):
    """Runs the script until its loss has taken the labels, and it has a split to compare with."""

    skips_other_splits = False

    def __init__(
        self,
        command: CommandLine,
        options: Mapping[str, Any],
        audit: Callable[..., AnyResult],
        against: Any,
        against_split: str | None,
    ) -> None:
        others = [] if against is None else [against]
        super().__init__(command, options, _AuditJob._audit_splits, _INPUTS, others)
        self._audit, self._against, self._against_split = audit, against, against_split
        self.is_patient |= against is None and against_split is not None

    def watch(self) -> None:
        from trainvet.loop.observers.batch_counts import BatchCounts
        from trainvet.loop.observers.index_ranges import IndexRanges

        super().watch()
        self._ranges = self.recorder.add(IndexRanges(self.recorder))
        counts = BatchCounts(self.recorder, self.link.scratch_folder(), self._stop)
        self._batch_counts = self.recorder.add(counts)

    def is_ready(self) -> bool:
        if not super().is_ready():
            return False
        if self.skips_other_splits:
            return True
        if self._awaits_second_epoch():
            return False
        if self._against is not None:
            return True
        if self._against_split:
            return self.data.has(self._against_split)
        return self.data.has("train") and (self.data.has("val") or self.data.has("test"))

    def _awaits_second_epoch(self) -> bool:
        """Whether a second epoch is still needed to see if the script calls `set_epoch`."""
        from trainvet.loop.objects.loader_pairs import has_repeated_order

        return any(
            hasattr(index_sampler(entry.loader), "set_epoch")
            and has_repeated_order(entry, self.recorder) is None
            for entry in self.recorder.loaders
            if entry.split == "train"
        )

    def examine(self, error: BaseException | None) -> AnyResult | None:
        result, counts = super().examine(error), self._batch_counts.counts
        return with_outcomes(result, list(uneven_ranks(counts))) if result and counts else result

    def offered(self, splits: dict[str, Split], key: str) -> dict[str, Split]:
        """Leave out loaders that read the training set again, as to compute its mean or a score."""
        from trainvet.loop.objects.loader_pairs import rereads_training_set

        if self._against is None and self._against_split:
            self._against_split = self.key_of(self._against_split, splits)
        train = splits["train"].loader if "train" in splits else None

        def is_split(name: str, other: ScriptLoader | None) -> bool:
            if other is None or other.split not in ("val", "test"):
                return name == "train" and not splits[key].is_trained_on
            return not (train and rereads_training_set(train, other, self.recorder.names))

        asked = key, self._against_split
        return {n: s for n, s in splits.items() if n in asked or is_split(n, s.loader)}

    def _audit_splits(self, target: BuiltTarget, options: dict[str, Any]) -> AnyResult:
        from trainvet.loop.objects.loader_pairs import has_repeated_order, meets_batch_norm

        if entry := self.data.splits()[options["split"]].loader:
            limits = self._ranges.limits_of(entry.loader)
            is_repeated = has_repeated_order(entry, self.recorder)
            target = UsedLoaders(
                target.value, None, target.name, limits=limits, was_order_repeated=is_repeated
            )
            target = replace(target, meets_batch_norm=meets_batch_norm(entry, self.recorder))
        others = {"against": self.located(self._against), "against_split": self._against_split}
        may_be_used_up = (
            self.recorder.has_ended and self.recorder.backwards and not self.skips_other_splits
        )
        try:
            result: Any = self._audit(target, progress=self.report_progress, **others, **options)
        except EmptyLoaderError:
            if not may_be_used_up:
                raise
            result = None
        if may_be_used_up and (result is None or not result.fields):
            raise _UsedUpError("the script has closed or used up its data")
        return result if entry else _of_inputs(result)  # type: ignore[no-any-return]


def _of_inputs(result: Any) -> Any:
    """Reword the result for the inputs of a few steps, which may hold a sample twice."""
    read = Count("sample", result.checked, phrase="{} that the model was fed")
    result = replace(
        result,
        findings=tuple(finding for finding in result.findings if finding.code != DUPLICATES.code),
        skipped=tuple(entry for entry in result.skipped if entry.check != DUPLICATES.code),
        coverage=Coverage((read,)),
        total=None,
        complete=False,
    )
    return with_outcomes(result, [DUPLICATES.skipped("the loop may draw a sample again")])
