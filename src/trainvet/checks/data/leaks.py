"""Looking for copies, within the audited split and in the others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainvet.checks.data import dataset_checks, overlap
from trainvet.checks.data.outcomes import Outcomes
from trainvet.core.errors import TrainvetError, UsageError
from trainvet.findings.finding import Finding
from trainvet.loaders import splits
from trainvet.loaders.opening import DataSource, open_feed, open_split
from trainvet.loaders.sample_pass.driver import Surveyor
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.user_code import TargetOptions
from trainvet.user_code.target_options import assignments


def named_rival(
    target: Any, source: DataSource, options: TargetOptions, against: Any, split: str | None
) -> DataSource | None:
    """What the user asked for. It is opened before the pass, so that a typo fails at once."""
    if against is not None:
        other = replace(options, split=split)
        usual = "train" if source.is_evaluation else "val"
        return open_feed(against, other, assignments(options.args, "--arg"), default_split=usual)
    if split is None:
        return None
    if source.others:
        return open_split(source.built, source.others, replace(options, split=split))
    if "split" not in source.built.given or split == source.split:
        hint = "Name the other data with --against TARGET."
        raise UsageError(f"{source.built.name} gives no other split {split!r}", hint)
    return open_feed(target, replace(options, split=split))


def rivals(
    source: DataSource, options: TargetOptions, named: DataSource | None, found: Outcomes
) -> Iterator[tuple[str, DataSource]]:
    if named is not None:
        is_apart = named.split and named.split != (source.split or "train")
        yield str(named.split) if is_apart else named.built.name, named
        return
    names = [name for name in source.others if splits.standard_name(name) != "predict"]
    if not names:
        found.skip("there is no other split; name one with --against or --against-split", "leak")
    for name in names:
        try:
            yield name, open_split(source.built, source.others, replace(options, split=name))
        except TrainvetError as error:
            found.skip(f"{name} could not be read: {error.message}", "leak")


def _why_blind(sample_pass: SamplePass) -> str | None:
    if not any(sample_pass.inputs):
        return "no input could be read; --input names the fields"
    return (
        "the inputs take too few values to tell copies"
        if overlap.has_few_values(sample_pass)
        else None
    )


def _hidden(name: str) -> str:
    return f"{name} is random, which hides copies; turn augmentation off, as --debug may"


def within(surveyor: Surveyor, sample_pass: SamplePass, found: Outcomes) -> None:
    if any(f.code == "worker-duplicates" and f.severity == "error" for f in found.findings):
        return
    if reason := _why_blind(sample_pass):
        found.skip(reason, "duplicates")
        return
    is_random = sample_pass.is_random or found.stream_varies
    files = overlap.file_fingerprints(sample_pass) if is_random else None
    if is_random and files is None:
        found.skip(_hidden("the data"), "duplicates")
    copies, found.twins = overlap.duplicates(sample_pass, files)
    if (
        copies
        and not (surveyor.is_indexed or sample_pass.is_complete)
        and len(copies.samples or ()) > sample_pass.checked / 2
    ):
        copies = replace(copies, severity="note", hint="It may be a stream that starts over.")
    found.findings += filter(None, [copies])


def across(
    surveyor: Surveyor,
    sample_pass: SamplePass,
    name: str,
    rival: DataSource,
    other: SamplePass,
    found: Outcomes,
) -> None:
    found.against[name] = other.checked
    own = surveyor.source.split or "train"
    files = overlap.file_fingerprints(sample_pass), overlap.file_fingerprints(other)
    has_files = all(prints is not None for prints in files)
    blind = _why_blind(sample_pass) or (
        None if any(other.inputs) else f"no input of {name} could be read"
    )
    by_input = None if blind else overlap.leak(sample_pass, own, other, name)
    # The splits may prepare one file in different ways, with or without randomness.
    by_file = overlap.leak(sample_pass, own, other, name, files) if has_files else None
    leaks = [finding for finding in (by_input, by_file) if finding]
    found.findings += sorted(leaks, key=lambda finding: -len(finding.samples or ()))[:1]
    is_random = sample_pass.is_random or found.stream_varies
    if not has_files and (blind or is_random or other.is_random):
        found.skip(blind or _hidden("the data" if is_random else name), "leak")
    if not (other.is_complete and sample_pass.is_complete):
        found.skip(
            f"only the samples read were compared, {other.checked:,} of them from {name}", "leak"
        )
    for remark in rival.remarks:
        if remark not in surveyor.source.remarks:
            found.skip(remark, "leak")
    found.findings += _faults_of(name, replace(surveyor, source=rival), other)


def _faults_of(name: str, surveyor: Surveyor, other: SamplePass) -> Iterator[Finding]:
    """Its samples have been read, so what is wrong with them is known. `samples` are not its."""
    own = Outcomes()
    dataset_checks.judge(surveyor, other, own)
    if surveyor.source.is_evaluation and surveyor.source.loader is not None:
        from trainvet.checks.data.loader_checks import dropped_samples

        yield from (replace(f, samples=None) for f in dropped_samples(surveyor.source, other))
    kinds: dict[tuple[str, str], list[Finding]] = {}
    for finding in own.findings:
        kinds.setdefault((finding.code, finding.severity), []).append(finding)
    for first, *rest in kinds.values():
        message = f"in {name}, {first.message}" + f"; and {len(rest):,} more like it" * bool(rest)
        yield replace(
            first, message=message, samples=None, hint=f"Audit {name} itself for each of them."
        )
