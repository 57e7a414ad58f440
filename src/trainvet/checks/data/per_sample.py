"""Turning what was observed in single samples into findings that name those samples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainvet.checks.data import CHECKS
from trainvet.core.text import count, listing
from trainvet.findings import Finding, Outcomes, Skipped, check, findings_by_kind
from trainvet.loaders.probed_loader import SplitPair
from trainvet.loaders.sample_pass.observations import Observation, ObservationGroup, sorted_unique
from trainvet.loaders.sample_pass.totals import SamplePass


@check
def findings_from_workers(sample_pass: SamplePass) -> Outcomes:
    return findings_of(sample_pass.groups(Finding), sample_pass)


def findings_of(
    groups: Iterable[ObservationGroup],
    sample_pass: SamplePass,
    describe: Callable[[Any], Finding] = lambda finding: finding,
) -> Iterator[Finding]:
    """Yield a finding for each observation, or one for a whole group if it has many.

    `describe` turns a fact into a finding whose message completes "sample 3 ...".
    """
    for group in groups:
        if group.is_truncated:
            yield one_for_all([group], sample_pass, describe)
        else:
            yield from (_finding_of(seen, describe) for seen in group.sorted_observations())


def one_for_all(
    groups: Sequence[ObservationGroup],
    sample_pass: SamplePass,
    describe: Callable[[Any], Finding] = lambda finding: finding,
) -> Finding:
    """Return one finding for the samples of these groups, with the first as an example."""
    first = groups[0].sorted_observations()[0]
    example = _finding_of(first, describe, f" ({first.file})" if first.file else "")
    samples = sorted_unique([sample for group in groups for sample in group.samples])
    total = len(samples) + sum(group.total - len(group.samples) for group in groups)
    message = f"in {total:,} of {count(sample_pass.checked, 'sample')}. For example, "
    summary = replace(example, path=first.field, file=None, index=None, samples=samples)
    return replace(summary, message=message + example.message)


def _finding_of(
    seen: Observation, describe: Callable[[Any], Finding], file_note: str = ""
) -> Finding:
    finding = describe(seen.fact)
    text = f"make a batch that {finding.message}" if seen.is_batch else finding.message
    if seen.samples:
        noun = "sample" if len(seen.samples) == 1 else "samples"
        text = f"{noun} {listing(list(map(str, seen.samples)), 8)}{file_note} {text}"
    return replace(finding, message=text, samples=seen.samples, file=seen.file)


def check_pass(sample_pass: SamplePass) -> Outcomes:
    """Run the checks of a pass. Findings about samples come first, field by field."""

    def order(outcome: object) -> tuple[bool, str]:
        if isinstance(outcome, Finding) and outcome.samples is not None:
            return False, repr(outcome.path and outcome.path[:1])
        return True, ""

    return _fold_blended_labels(sorted(CHECKS.run(sample_pass), key=order))


def _fold_blended_labels(outcomes: list[Finding | Skipped]) -> list[Finding | Skipped]:
    """Fold `label-range` under `mask-blended` of the same field, which gets its severity."""
    found = [(n, each) for n, each in enumerate(outcomes) if isinstance(each, Finding)]
    causes = {f.path: (n, f) for n, f in found if f.code == "mask-blended" and f.severity != "note"}
    for number, finding in found:
        if finding.code == "label-range" and finding.path in causes:
            place, cause = causes[finding.path]
            outcomes[number] = finding.under(cause)
            if finding.severity == "error":
                outcomes[place] = replace(cause, severity="error")
    return outcomes


@check
def findings_in_other_split(pair: SplitPair) -> Outcomes:
    name = pair.other_name
    for finding in one_of_each_kind(check_pass(pair.other), f"in {name}"):
        yield replace(finding, hint=f"Audit {name} itself to see each of them.")


def one_of_each_kind(outcomes: Outcomes, where: str) -> Iterator[Finding]:
    """Sum up another pass, without `samples`, which would be read as those of the audited one."""
    findings = (outcome for outcome in outcomes if isinstance(outcome, Finding))
    for first, *rest in findings_by_kind(findings).values():
        more = f"; and {len(rest):,} more like it" if rest else ""
        yield replace(first, message=f"{where}, {first.message}{more}", samples=None)
