"""What a wrapper or a subclass does to the batches, which may add faults or remove them."""

from dataclasses import replace

from trainvet.checks.data.collation import COLLATE_ERROR
from trainvet.checks.data.dropped_samples import DROPPED_SAMPLES
from trainvet.checks.data.labels import LABEL_RANGE
from trainvet.checks.data.load_failures import SAMPLE_ERROR
from trainvet.checks.data.per_sample import check_pass, one_of_each_kind
from trainvet.checks.data.value_range import VALUE_RANGE
from trainvet.checks.files.non_finite import INF, NAN
from trainvet.core.text import count
from trainvet.findings import Finding, Outcomes, Skipped
from trainvet.loaders.probed_loader import ProbedLoader
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samplers import index_sampler, is_shuffled
from trainvet.loaders.wrappers import changer_of_batches, length

_REPAIRABLE = {entry.code for entry in (NAN, INF, LABEL_RANGE, VALUE_RANGE, COLLATE_ERROR)}
_MIN_EXPECTED = 8  # faulty samples among those yielded, or their absence could be chance


def check_samples_and_output(probed: ProbedLoader) -> Outcomes:
    """Run the checks of the pass, and correct them by what the loader really yields."""
    own, output = list(check_pass(probed.sample_pass)), probed.output
    if (name := changer_of_batches(probed.source.batches)) is None:
        return own
    if output is None:
        has_crashed = probed.sample_pass.has_crashed
        why = "a sample crashes or hangs" if has_crashed else "that would use up its batches"
        return [*own, Skipped("batches", f"{name} itself was not run, since {why}")]
    seen = list(check_pass(output))
    findings = [outcome for outcome in own if isinstance(outcome, Finding)]
    repaired = {
        code
        for code in _REPAIRABLE - {_code(o) for o in seen}
        if _would_show([f for f in findings if f.code == code], probed.sample_pass, output)
    }
    known = {(finding.code, finding.severity) for finding in findings}
    new = [o for o in seen if isinstance(o, Finding) and (o.code, o.severity) not in known]
    kept = [o for o in own if isinstance(o, Skipped) or o.code not in repaired]
    errors = [f for f in findings if f.code == SAMPLE_ERROR.code and f.path is None]
    lost = _count_faulty(errors, probed.sample_pass) * (probed.source.batch_size or 1)
    may_skip = errors and SAMPLE_ERROR.code not in map(_code, seen)
    if may_skip and _would_show(errors, probed.sample_pass, output, lost):
        kept = [_as_skipped(o, name) if isinstance(o, Finding) and o in errors else o for o in kept]
    unseen = Skipped("batches", f"of what {name} itself does to them, only values were checked")
    if output.stop_reason or not output.checked:
        unseen = Skipped("batches", f"{name} itself gave {count(len(output.inputs), 'sample')}")
    return [*kept, *one_of_each_kind(new, f"as {name} yields them"), unseen]


def _code(outcome: Finding | Skipped) -> str:
    return outcome.code if isinstance(outcome, Finding) else outcome.check


def _as_skipped(error: Finding, name: str) -> Finding:
    hint = "Training goes on, but without that sample, and perhaps without the rest of its batch."
    dropped = DROPPED_SAMPLES(f"{error.message}; {name} skips it", hint=hint)
    return replace(dropped, samples=error.samples, file=error.file)


def _count_faulty(findings: list[Finding], sample_pass: SamplePass) -> int:
    return sum(len(f.samples) if f.samples else sample_pass.checked for f in findings)


def _would_show(
    findings: list[Finding], sample_pass: SamplePass, output: SamplePass, lost: int = 0
) -> bool:
    """Whether enough was yielded for these findings to appear, had nothing removed their cause.

    `lost` is the number of samples that removing it may cost.
    """
    if output.stop_reason or not output.checked:
        return False
    if _draws_all_in_each_epoch(sample_pass) and output.checked + lost >= sample_pass.checked:
        return True
    faulty = _count_faulty(findings, sample_pass)
    return faulty * output.checked >= _MIN_EXPECTED * sample_pass.checked


def _draws_all_in_each_epoch(sample_pass: SamplePass) -> bool:
    """Whether any epoch has every sample that the pass has read."""
    source = sample_pass.source
    if not (source.is_indexed and sample_pass.is_complete):
        return False
    sampler = index_sampler(source.loader)
    may_miss = sample_pass.follows_sampler or getattr(sampler, "replacement", False)
    if is_shuffled(sampler) and may_miss:
        return False
    drawn = length(sampler) or sample_pass.checked
    dropped = drawn % source.batch_size if source.drops_last and source.batch_size else 0
    return drawn - dropped >= sample_pass.checked
