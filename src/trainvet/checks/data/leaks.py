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
from trainvet.loaders.opening import Feed, feed_of_split, open_feed
from trainvet.loaders.sample_pass.driver import Surveyor
from trainvet.loaders.sample_pass.totals import Survey
from trainvet.user_code import TargetOptions
from trainvet.user_code.target_options import assignments


def named_rival(
    target: Any, feed: Feed, options: TargetOptions, against: Any, split: str | None
) -> Feed | None:
    """What the user asked for. It is opened before the pass, so that a typo fails at once."""
    if against is not None:
        other = replace(options, split=split)
        usual = "train" if feed.is_evaluation else "val"
        return open_feed(against, other, assignments(options.args, "--arg"), usual_split=usual)
    if split is None:
        return None
    if feed.others:
        return feed_of_split(feed.built, feed.others, replace(options, split=split))
    if "split" not in feed.built.given or split == feed.split:
        hint = "Name the other data with --against TARGET."
        raise UsageError(f"{feed.built.name} gives no other split {split!r}", hint)
    return open_feed(target, replace(options, split=split))


def rivals(
    feed: Feed, options: TargetOptions, named: Feed | None, found: Outcomes
) -> Iterator[tuple[str, Feed]]:
    if named is not None:
        is_apart = named.split and named.split != (feed.split or "train")
        yield str(named.split) if is_apart else named.built.name, named
        return
    names = [name for name in feed.others if splits.usual_name(name) != "predict"]
    if not names:
        found.skip("there is no other split; name one with --against or --against-split", "leak")
    for name in names:
        try:
            yield name, feed_of_split(feed.built, feed.others, replace(options, split=name))
        except TrainvetError as error:
            found.skip(f"{name} could not be read: {error.message}", "leak")


def _why_blind(survey: Survey) -> str | None:
    if not any(survey.inputs):
        return "no input could be read; --input names the fields"
    return (
        "the inputs take too few values to tell copies" if overlap.has_few_values(survey) else None
    )


def _hidden(name: str) -> str:
    return f"{name} is random, which hides copies; turn augmentation off, as --debug may"


def within(surveyor: Surveyor, survey: Survey, found: Outcomes) -> None:
    if any(f.code == "worker-duplicates" and f.severity == "error" for f in found.findings):
        return
    if reason := _why_blind(survey):
        found.skip(reason, "duplicates")
        return
    is_random = survey.is_random or found.stream_varies
    files = overlap.file_prints(survey) if is_random else None
    if is_random and files is None:
        found.skip(_hidden("the data"), "duplicates")
    copies, found.twins = overlap.duplicates(survey, files)
    if (
        copies
        and not (surveyor.is_indexed or survey.is_complete)
        and len(copies.samples or ()) > survey.checked / 2
    ):
        copies = replace(copies, severity="note", hint="It may be a stream that starts over.")
    found.findings += filter(None, [copies])


def across(
    surveyor: Surveyor, survey: Survey, name: str, rival: Feed, other: Survey, found: Outcomes
) -> None:
    found.against[name] = other.checked
    own = surveyor.feed.split or "train"
    files = overlap.file_prints(survey), overlap.file_prints(other)
    has_files = all(prints is not None for prints in files)
    blind = _why_blind(survey) or (
        None if any(other.inputs) else f"no input of {name} could be read"
    )
    by_input = None if blind else overlap.leak(survey, own, other, name)
    # The splits may prepare one file in different ways, with or without randomness.
    by_file = overlap.leak(survey, own, other, name, files) if has_files else None
    leaks = [finding for finding in (by_input, by_file) if finding]
    found.findings += sorted(leaks, key=lambda finding: -len(finding.samples or ()))[:1]
    is_random = survey.is_random or found.stream_varies
    if not has_files and (blind or is_random or other.is_random):
        found.skip(blind or _hidden("the data" if is_random else name), "leak")
    if not (other.is_complete and survey.is_complete):
        found.skip(
            f"only the samples read were compared, {other.checked:,} of them from {name}", "leak"
        )
    for remark in rival.remarks:
        if remark not in surveyor.feed.remarks:
            found.skip(remark, "leak")
    found.findings += _faults_of(name, replace(surveyor, feed=rival), other)


def _faults_of(name: str, surveyor: Surveyor, other: Survey) -> Iterator[Finding]:
    """Its samples have been read, so what is wrong with them is known. `samples` are not its."""
    own = Outcomes()
    dataset_checks.judge(surveyor, other, own)
    if surveyor.feed.is_evaluation and surveyor.feed.loader is not None:
        from trainvet.checks.data.loader_checks import dropped_samples

        yield from (replace(f, samples=None) for f in dropped_samples(surveyor.feed, other))
    kinds: dict[tuple[str, str], list[Finding]] = {}
    for finding in own.findings:
        kinds.setdefault((finding.code, finding.severity), []).append(finding)
    for first, *rest in kinds.values():
        message = f"in {name}, {first.message}" + f"; and {len(rest):,} more like it" * bool(rest)
        yield replace(
            first, message=message, samples=None, hint=f"Audit {name} itself for each of them."
        )
