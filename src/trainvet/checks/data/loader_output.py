"""What a wrapper or a subclass does to the batches, which may add faults or remove them."""

from trainvet.checks.data.collation import COLLATE_ERROR
from trainvet.checks.data.labels import LABEL_RANGE
from trainvet.checks.data.per_sample import check_pass, one_of_each_kind
from trainvet.checks.data.value_range import VALUE_RANGE
from trainvet.checks.files.non_finite import INF, NAN
from trainvet.core.text import count
from trainvet.findings import Finding, Outcomes, Skipped
from trainvet.loaders.probed_loader import ProbedLoader
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samplers import index_sampler, is_shuffled
from trainvet.loaders.wrappers import changer_of_batches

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
    unseen = Skipped("batches", f"of what {name} itself does to them, only values were checked")
    if output.stop_reason or not output.checked:
        unseen = Skipped("batches", f"{name} itself gave {count(len(output.inputs), 'sample')}")
    return [*kept, *one_of_each_kind(new, f"as {name} yields them"), unseen]


def _code(outcome: Finding | Skipped) -> str:
    return outcome.code if isinstance(outcome, Finding) else outcome.check


def _would_show(findings: list[Finding], sample_pass: SamplePass, output: SamplePass) -> bool:
    """Whether enough was yielded for these findings to appear, had nothing removed their cause."""
    if output.stop_reason or not output.checked:
        return False
    source = sample_pass.source
    is_in_order = source.is_indexed and not is_shuffled(index_sampler(source.loader))
    if is_in_order and sample_pass.is_complete and output.checked >= sample_pass.checked:
        return True
    faulty = sum(len(f.samples) if f.samples else sample_pass.checked for f in findings)
    return faulty * output.checked >= _MIN_EXPECTED * sample_pass.checked
