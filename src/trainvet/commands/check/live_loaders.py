"""The checks of `audit` on a script's loaders, for a few seconds, with what the run has shown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from trainvet.checks.data import CHECKS, sample_checks
from trainvet.checks.data.dropped_samples import drop_last
from trainvet.checks.data.duplicates import DUPLICATES
from trainvet.checks.data.epochs.last_batch import last_batch
from trainvet.checks.data.epochs.memory_growth import copied_into_workers
from trainvet.checks.data.epochs.mutated_sample import MUTATED_SAMPLE, mutated_sample_in_other_split
from trainvet.checks.data.epochs.sampler_coverage import (
    SAMPLER_COVERAGE,
    sampler_coverage,
    sampler_coverage_in_other_split,
)
from trainvet.checks.data.epochs.sorted_batches import sorted_batches
from trainvet.checks.data.index_limits import TOKEN_RANGE
from trainvet.checks.data.labels import LABEL_RANGE
from trainvet.checks.data.leaks import LEAK, leak
from trainvet.checks.data.load_failures import TIMEOUT
from trainvet.checks.data.loader_output import check_samples_and_output
from trainvet.checks.data.per_sample import check_pass
from trainvet.checks.data.splits.class_map import CLASS_MAP, class_map
from trainvet.checks.data.splits.random_eval import RANDOM_EVAL, random_eval_in_other_split
from trainvet.checks.data.splits.split_mismatch import SPLIT_MISMATCH, split_mismatch
from trainvet.checks.data.tokens.labels import LABELS_SHIFTED
from trainvet.checks.data.workers import SLOW_START
from trainvet.checks.files.non_finite import INF, NAN
from trainvet.commands.check.loader_findings import (
    as_chance,
    by_head_of_training,
    chance_of_equal_input,
    is_all_of_a_fault,
    one_per_field,
    overlaps_by_chance,
    skipped_once,
)
from trainvet.findings import Finding, Outcomes, Skipped
from trainvet.loaders.index_limits import IndexLimit
from trainvet.loaders.probed_loader import ProbedLoader, SplitPair
from trainvet.loaders.running_script import probe_briefly, read_briefly
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loop.objects.loader_pairs import (
    has_repeated_order,
    may_be_of_other_fold,
    meets_batch_norm,
    rereads_training_set,
    samples_trained_on,
)
from trainvet.loop.observers.index_ranges import BadIndices, IndexRanges
from trainvet.loop.observers.losses.ctc import CtcLosses
from trainvet.loop.observers.losses.tokens import TokenLosses
from trainvet.loop.recording.loaders import ScriptLoader
from trainvet.loop.recording.recorder import Recorder

# Of CPU time in each worker, for reading samples. The loaders of one kind share them.
TRAINING_SECONDS, EVALUATION_SECONDS = 1.5, 0.6
_MAX_LOADERS = 3  # of each kind
# In a loader that is compared with training's, their messages name the loader already.
_PAIR_CODES = {
    kind.code
    for kind in (LEAK, CLASS_MAP, SPLIT_MISMATCH, RANDOM_EVAL, MUTATED_SAMPLE, SAMPLER_COVERAGE)
}
_CHECKS_WITHOUT_READS = (sorted_batches, sampler_coverage, last_batch, copied_into_workers)
_PAIR_CHECKS = (
    class_map,
    split_mismatch,
    random_eval_in_other_split,
    mutated_sample_in_other_split,
    sampler_coverage_in_other_split,
)


@dataclass
class LoaderAudit:
    recorder: Recorder
    _passes: list[tuple[str, SamplePass]] = field(default_factory=list)  # by the loader's name
    _skips: list[tuple[str, Skipped]] = field(default_factory=list)  # likewise
    _training: list[tuple[ScriptLoader, ProbedLoader]] = field(default_factory=list)

    def loaders(self) -> Iterator[tuple[ScriptLoader, float]]:
        """Yield each that has a split, with its seconds, the training loaders first."""
        loaders = self.recorder.loaders
        training = [loader for loader in loaders if self._is_for_training(loader)]
        others = [loader for loader in loaders if loader.split in ("val", "test")]
        for group, seconds in ((training, TRAINING_SECONDS), (others, EVALUATION_SECONDS)):
            read = group[:_MAX_LOADERS]
            yield from ((loader, seconds / len(read) if loader in read else 0) for loader in group)

    def _is_for_training(self, loader: ScriptLoader) -> bool:
        if loader.split or self.recorder.backwards:
            return loader.split == "train"
        # The script has crashed in its first step.
        return any(p.forwards_in_training for p in loader.passes) or "train" in (loader.name or "")

    def check(self, loader: ScriptLoader, seconds: float) -> Iterator[Finding]:
        """Yield one loader's findings. What could not be checked comes later, from `skipped`."""
        name = name_of(loader)
        for outcome in self._outcomes(loader, seconds):
            if isinstance(outcome, Skipped):
                self._skips.append((name, outcome))
            elif outcome.code in _PAIR_CODES and loader.split in ("val", "test"):
                yield outcome
            else:
                yield replace(outcome, message=f"in {name}, {outcome.message}")

    def _outcomes(self, loader: ScriptLoader, seconds: float) -> Outcomes:
        if not seconds:
            yield Skipped("samples", f"only {_MAX_LOADERS} loaders of a kind are read")
            return
        ranges = self.recorder.observer(IndexRanges)
        own, faults = (ranges.limits_of(loader.loader), ranges.faults) if ranges else ((), [])
        # A head that training has shown to be too small is told of once.
        borrowed = [] if faults else self._borrowed_limits(loader, own)
        name, split, limits = name_of(loader), loader.split or "train", (*own, *borrowed)
        losses = self.recorder.observer(TokenLosses)
        tokens = losses.options(loader.loader) if losses else None
        read = read_briefly(loader.loader, name, split, sample_checks(), limits, seconds, tokens)
        # The script may have closed its files, or used up its stream.
        if read is None or not (read.inputs or (read.checked and not _has_given(loader))):
            yield Skipped("samples", "they could not be read again after the script had used them")
            return
        self._passes.append((name, read))
        outcomes = (self._of_training if split == "train" else self._of_other)(loader, read)
        merged = one_per_field(o for o in outcomes if not _was_seen_in_a_step(o, loader, faults))
        judged = filter(None, (self._in_view_of_run(outcome, loader, read) for outcome in merged))
        found = [o for o in judged if not is_all_of_a_fault(o, faults, read.checked)]
        yield from by_head_of_training(found, read.checked) if borrowed else found
        yield from _unjudged_fields(read, bool(ranges and ranges.feeds_embedding(loader.loader)))

    @property
    def samples_read(self) -> int:
        return sum(read.checked for _, read in self._passes)

    def skipped(self) -> Iterator[Skipped]:
        yield from skipped_once(self._skips)
        parts = [
            f"{read.checked:,}{f' of {read.total:,}' if read.total else ''} in {name}"
            for name, read in self._passes
            if not (read.is_complete or read.stop_reason)
        ]
        if parts:
            advice = "`trainvet audit --samples all -- COMMAND` reads all"
            yield Skipped("the other samples", f"only {' and '.join(parts)} were read; {advice}")

    def _borrowed_limits(self, loader: ScriptLoader, own: Sequence[IndexLimit]) -> list[IndexLimit]:
        """Return training's label limits for a validation loader whose labels reach no loss."""
        if loader.split != "val" or any(limit.kind == "label" for limit in own):
            return []
        passes = (probed.sample_pass for _, probed in self._training[:1])
        return [x for read in passes for x in read.settings.options.limits if x.kind == "label"]

    def _of_training(self, loader: ScriptLoader, read: SamplePass) -> Outcomes:
        probed = (briefly := probe_briefly(read)) or ProbedLoader(read.source, read)
        probed.meets_batch_norm = meets_batch_norm(loader, self.recorder)
        if briefly is None:
            reason = "its samples are slow; `trainvet audit` takes the time"
            outcomes = [*check_pass(read), Skipped("workers, epochs and duplicates", reason)]
            outcomes += [outcome for check in _CHECKS_WITHOUT_READS for outcome in check(probed)]
        else:
            probed.was_order_repeated = has_repeated_order(loader, self.recorder)
            outcomes = [*check_samples_and_output(probed), *CHECKS.run(probed)]
        self._training.append((loader, probed))
        return as_chance(outcomes, DUPLICATES.code) if chance_of_equal_input(probed) else outcomes

    def _of_other(self, loader: ScriptLoader, read: SamplePass) -> Outcomes:
        yield from check_pass(read)
        is_score = True
        for train, probed in self._training:
            if rereads_training_set(train, loader, self.recorder.names):
                is_score = False
            elif may_be_of_other_fold(train, loader, self.recorder.loaders):
                yield LEAK.skipped("only the first fold's loaders were compared")
            else:
                pair = SplitPair(probed, read, name_of(loader), name_of(train))
                found = leak(pair)
                yield from as_chance(found, LEAK.code) if overlaps_by_chance(pair) else found
                # A second training loader, such as one without labels, may be meant to differ.
                if train is self._training[0][0]:
                    yield from (outcome for check in _PAIR_CHECKS for outcome in check(pair))
        if is_score:
            yield from drop_last(ProbedLoader(read.source, read))

    def _in_view_of_run(
        self, outcome: Finding | Skipped, loader: ScriptLoader, read: SamplePass
    ) -> Finding | Skipped | None:
        code = outcome.check if isinstance(outcome, Skipped) else outcome.code
        ctc = self.recorder.observer(CtcLosses)
        if code in CtcLosses.codes and self.recorder.backwards and not (ctc and ctc.seen):
            return None  # its loss is another
        if isinstance(outcome, Skipped):  # labels are judged by the loss here, not by `--classes`
            return None if outcome.check in (LABEL_RANGE.code, SLOW_START.code) else outcome
        if outcome.code == SLOW_START.code:  # the report has the script's own wait for data
            return None
        loss = read.settings.options.tokens.loss
        if outcome.code == LABELS_SHIFTED.code and loss and loss.offset in (0, 2):
            return None  # the loop's own checks tell it, 0 as a future-leak
        if read.source.is_stream and not read.is_complete:
            # It may wait for a producer that has stopped, or draw at random for ever.
            if outcome.code == TIMEOUT.code:
                return Skipped("samples", "the stream gave no more after the script had stopped")
            if outcome.code == DUPLICATES.code:
                return replace(outcome, severity="note")
        non_finite = outcome.samples if outcome.code in (NAN.code, INF.code) else None
        if non_finite and samples_trained_on(loader, self.recorder).intersection(non_finite):
            return replace(outcome, severity="note", hint="The loss was finite all the same.")
        return outcome


def _was_seen_in_a_step(
    outcome: Finding | Skipped, loader: ScriptLoader, faults: list[BadIndices]
) -> bool:
    if not (isinstance(outcome, Finding) and outcome.code in IndexRanges.codes):
        return False
    return any(
        not fault.samples or set(fault.samples).intersection(outcome.samples or ())
        for fault in faults
        if fault.batch and fault.batch.of in loader.passes and fault.limit.path == outcome.path
    )


def _unjudged_fields(read: SamplePass, feeds_embedding: bool) -> Iterator[Skipped]:
    kinds = {limit.kind for limit in read.settings.options.limits}
    labels = {entry.path for entry in read.all_fields if entry.role == "label"}
    if "label" not in kinds and labels - read.tokens.own_labels:
        yield LABEL_RANGE.skipped("no field was seen to reach a classification loss unchanged")
    has_ids = any(entry.role == "input" and "int64" in entry.dtypes for entry in read.all_fields)
    if "token" not in kinds and has_ids and feeds_embedding:
        yield TOKEN_RANGE.skipped("no whole field was seen to reach the embedding unchanged")


def name_of(loader: ScriptLoader) -> str:
    return loader.name or f"the {loader.split or 'train'} loader"


def _has_given(loader: ScriptLoader) -> bool:
    return any(pass_.batches for pass_ in loader.passes)
