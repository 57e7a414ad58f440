"""`audit`: a pass over a loader's samples, and experiments on the loader."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Unpack

from trainvet.checks.data import dataset_checks, leaks, values
from trainvet.checks.data.outcomes import Outcomes
from trainvet.conventions.frameworks.framework import Classes
from trainvet.core.errors import UsageError
from trainvet.core.paths import Globs, path_json
from trainvet.core.text import percent
from trainvet.core.tree import Path
from trainvet.core.validation import require_int
from trainvet.findings.coverage import Count, Coverage
from trainvet.findings.ignore import Ignore
from trainvet.findings.result import Result, json_value
from trainvet.loaders.batch_slots import slot_names
from trainvet.loaders.description import Description
from trainvet.loaders.fields import Field
from trainvet.loaders.opening import DataSource, import_torch, length, open_feed
from trainvet.loaders.sample_pass.driver import Surveyor
from trainvet.loaders.sample_pass.recorder import SampleOptions
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.parallel.executor import Progress
from trainvet.user_code import TargetKeywords, TargetOptions, user_errors
from trainvet.user_code.datasets import inner_dataset
from trainvet.user_code.random_state import own_randomness

DEFAULT_SAMPLES = 1000
DEFAULT_TIMEOUT = 60.0
_MOST_PORTRAITS = 12
_PICTURED = ("nan", "inf", "label-range", "collate-error", "leak")


class Slow(NamedTuple):
    sample: Any
    seconds: float
    file: str | None


@dataclass(frozen=True, slots=True)
class Timing:
    samples_per_second: float | None
    first_batch_seconds: float | None
    next_epoch_seconds: float | None  # to the first batch of the second epoch
    slowest: tuple[Slow, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "samples_per_second": self.samples_per_second,
            "first_batch_seconds": self.first_batch_seconds,
            "next_epoch_seconds": self.next_epoch_seconds,
            "slowest": [json_value(slow._asdict()) for slow in self.slowest],
        }


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AuditResult(Result):
    """Adds `checked`, `total`, `complete`, `fields`, `batch_fields`, `timing` and `against`."""

    command = "audit"
    about: Description
    checked: int
    total: int | None
    complete: bool
    fields: tuple[Field, ...]
    batch_fields: tuple[Field, ...]  # after a collate function of the user's own
    random_fields: tuple[Path, ...] | None
    against: dict[str, int]
    timing: Timing
    portraits: dict[Any, dict[Path, Any]]  # the arrays of some guilty samples, for pictures

    def _own_fields(self) -> dict[str, Any]:
        random = self.random_fields
        return {
            **self.about.to_dict(),
            "checked": self.checked,
            "total": self.total,
            "complete": self.complete,
            "fields": [field.to_dict() for field in self.fields],
            "batch_fields": [field.to_dict() for field in self.batch_fields],
            "random_fields": None if random is None else [path_json(path) for path in random],
            "against": dict(self.against),
            "timing": self.timing.to_dict(),
        }


def audit(
    target: Any,
    *,
    samples: int | Literal["all"] = DEFAULT_SAMPLES,
    classes: int | None = None,
    label: str | Iterable[str] = (),
    input: str | Iterable[str] = (),
    ignore_index: int | Iterable[int] = (),
    names: str | Sequence[str] = (),
    against: Any = None,
    against_split: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
    **target_options: Unpack[TargetKeywords],
) -> AuditResult:
    """Check the samples of a dataset, a loader, a factory of either, or "file.py:name".

    >>> import torch
    >>> data = torch.utils.data.TensorDataset(torch.eye(4), torch.tensor([0, 1, 7, 1]))
    >>> [(f.code, f.samples) for f in audit(data, classes=2).findings]
    [('label-range', (2,))]

    `options` are the command's, such as `split`. The global random state is left as it was.
    """
    options, ignoring = TargetOptions.of(target_options), Ignore(ignore)
    max_samples = None if samples == "all" else require_int("samples", samples, 1)
    if classes is not None:
        classes = require_int("classes", classes, 1)
    if not 0 <= timeout < math.inf:
        raise UsageError(f"timeout is {timeout!r}", "Give seconds, or 0 for none.")
    import_torch()
    with own_randomness(options.seed):
        source = open_feed(target, options)
        rival = leaks.named_rival(target, source, options, against, against_split)
        ignored = [ignore_index] if isinstance(ignore_index, int) else list(ignore_index)
        rules = SampleOptions(
            _classes(source, classes, ignored), slot_names(names), Globs.of(label), Globs.of(input)
        )
        surveyor = Surveyor(source, rules, timeout, options.workers is None and not options.debug)
        if source.loader is not None and length(source.loader) == 0:
            raise source.empty_error()
        sample_pass = surveyor.run(max_samples, progress)
        if not (sample_pass.checked or sample_pass.cut_short):
            raise source.empty_error()
        dataset_checks.require_matches(rules, sample_pass)
        found = Outcomes()
        dataset_checks.judge(surveyor, sample_pass, found)
        _observe(surveyor, sample_pass, found)
        leaks.within(surveyor, sample_pass, found)
        for name, other in leaks.rivals(source, options, rival, found):
            read = replace(surveyor, source=other).run(max_samples, progress)
            leaks.across(surveyor, sample_pass, name, other, read, found)
        return _result(surveyor, sample_pass, found, Description.of(source, options), ignoring)


def _observe(surveyor: Surveyor, sample_pass: SamplePass, found: Outcomes) -> None:
    if surveyor.source.loader is None:
        checks = "collate-error worker-rng epoch-repeats worker-duplicates dropped-samples"
        found.skip("it yields batches, but is no DataLoader", *checks.split())
    else:
        from trainvet.checks.data.loader_checks import observe

        observe(surveyor, sample_pass, found)


def _classes(source: DataSource, given: int | None, ignored: list[int]) -> Classes:
    with user_errors("asking the dataset for its classes"):
        return values.classes_of(inner_dataset(source.dataset), given, ignored)


def _samples_read(sample_pass: SamplePass, against: dict[str, int]) -> Count:
    read, total = sample_pass.checked, sample_pass.total
    if sample_pass.is_complete:
        phrase = "all {}"
    elif total:
        phrase = f"{{}} ({percent(min(read, total), total)}), {sample_pass.how}"
    else:
        phrase = f"{{}}, {sample_pass.how}"
    if against:
        phrase += ", against " + " and ".join(f"{n:,} of {name}" for name, n in against.items())
    return Count("sample", read, total, phrase)


def _result(
    surveyor: Surveyor,
    sample_pass: SamplePass,
    found: Outcomes,
    about: Description,
    ignoring: Ignore,
) -> AuditResult:
    findings, ignored = ignoring.apply(found.findings)
    starts, random_fields = found.first_batch_seconds, found.random_fields
    faulty = [s for f in findings if f.code in _PICTURED for s in (f.samples or ())[:4]]
    if any(finding.code == "duplicates" for finding in findings):
        faulty += found.twins
    pictured = list(dict.fromkeys(faulty))[:_MOST_PORTRAITS]
    has_arrays = any(axes > 1 for field in sample_pass.fields.values() for axes in field.extents)
    portraits = (
        surveyor.portraits(pictured) if pictured and has_arrays and surveyor.is_indexed else []
    )
    rate = (
        len(sample_pass.inputs) * max(surveyor.workers, 1) / sample_pass.seconds
        if sample_pass.seconds
        else None
    )
    return AuditResult(
        findings=findings,
        ignored=ignored,
        coverage=Coverage(
            (_samples_read(sample_pass, found.against),), tuple(dict.fromkeys(found.skipped))
        ),
        about=about,
        checked=sample_pass.checked,
        total=sample_pass.total,
        complete=sample_pass.is_complete,
        fields=tuple(sample_pass.fields.values()),
        batch_fields=tuple(field for field in sample_pass.batch_fields.values() if field.summary),
        random_fields=None if random_fields is None else tuple(random_fields),
        against=found.against,
        timing=Timing(
            rate,
            starts[0] if starts else None,
            starts[1] if starts[1:] else None,
            tuple(Slow(sample, seconds, file) for seconds, sample, file in sample_pass.slowest),
        ),
        portraits=dict(zip(pictured, portraits, strict=False)),
    )
