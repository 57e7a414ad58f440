"""`audit`: a pass over a loader's samples, and experiments on the loader."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal, Self, Unpack

from trainvet.checks.data import CHECKS, sample_checks
from trainvet.checks.data.labels import LABEL_RANGE, false_labels
from trainvet.checks.data.leaks import LEAK
from trainvet.checks.data.loader_output import check_samples_and_output
from trainvet.commands.audit.pictured import Group, count_flagged, leaked_pairs, pictured_groups
from trainvet.commands.audit.ranks import as_first_rank, compare_ranks
from trainvet.commands.audit.used_loaders import UsedLoaders
from trainvet.commands.scripts.result import TargetResult
from trainvet.conventions.dataset_attributes import classes_of, declared_kinds
from trainvet.conventions.frameworks.framework import Classes
from trainvet.conventions.kinds.stated import parse_kinds
from trainvet.core.errors import NoMatchError, TrainvetError, UsageError
from trainvet.core.paths import Globs, path_json, path_text
from trainvet.core.text import count, listing, percent
from trainvet.core.tree import Path
from trainvet.core.validation import require_int
from trainvet.findings import Count, Ignore, Skipped, common_fields, json_value
from trainvet.launch.command_line import is_command_line
from trainvet.loaders.batch_slots import slot_names
from trainvet.loaders.data_source import DataSource, import_torch, open_data_source, open_split
from trainvet.loaders.description import LoaderDescription
from trainvet.loaders.probed_loader import ProbedLoader, SplitPair, probe_loader
from trainvet.loaders.sample_pass.driver import run_pass
from trainvet.loaders.sample_pass.totals import PassSettings, SamplePass, SlowSample
from trainvet.loaders.samples.fields import Field
from trainvet.loaders.samples.kinds import KindReader
from trainvet.loaders.samples.sample import SampleOptions
from trainvet.loaders.splits import standard_name
from trainvet.loaders.wrappers import length
from trainvet.parallel.tasks import Progress
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.tokenizer import Tokenizer
from trainvet.tokens.totals import TokenField
from trainvet.user_code.dataset_wrappers import inner_dataset
from trainvet.user_code.random_state import fork_random_state
from trainvet.user_code.target_options import TargetKeywords, TargetOptions, assignments

DEFAULT_SAMPLES = 1000
DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True, slots=True)
class Timing:
    samples_per_second: float | None
    first_batch_seconds: float | None
    next_epoch_seconds: float | None  # to the first batch of the second epoch
    slowest: tuple[SlowSample, ...]

    @classmethod
    def of(cls, probed: ProbedLoader) -> Self:
        sample_pass, workers = probed.sample_pass, max(probed.source.workers, 1)
        loaded, seconds = len(sample_pass.inputs), sample_pass.seconds
        speed = loaded * workers / seconds if seconds else None
        starts = dict(enumerate(probed.probe.first_batch_seconds)) if probed.probe else {}
        return cls(speed, starts.get(0), starts.get(1), tuple(sample_pass.slowest))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"slowest": [json_value(slow._asdict()) for slow in self.slowest]}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AuditResult(TargetResult):
    """Adds `checked`, `total`, `complete`, `fields`, `batch_fields`, `timing` and `against`."""

    command = "audit"
    description: LoaderDescription
    checked: int
    total: int | None
    complete: bool
    fields: tuple[Field, ...]
    batch_fields: tuple[Field, ...]  # after a custom collate function
    tokens: tuple[TokenField, ...]
    tokenizer: Tokenizer | None
    random_fields: tuple[Path, ...] | None
    against: dict[str, int]
    timing: Timing
    pictured: tuple[Group, ...]  # some of the samples with findings
    flagged_samples: int  # how many have a finding that a picture could show

    def _own_fields(self) -> dict[str, Any]:
        random = self.random_fields
        return {
            **self.description.to_dict(),
            "checked": self.checked,
            "total": self.total,
            "complete": self.complete,
            "fields": [field.to_dict() for field in self.fields],
            "batch_fields": [field.to_dict() for field in self.batch_fields],
            "tokens": [field.to_dict() for field in self.tokens],
            "tokenizer": self.tokenizer and self.tokenizer.to_dict(),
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
    kinds: Mapping[str, str] | Iterable[str] = (),
    tokenizer: Any = None,
    against: Any = None,
    against_split: str | None = None,
    ranks: int | None = None,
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

    Args:
        target: The data, or a command line such as `["python", "train.py"]`.
            The global random state is left as it was.
        samples: How many to read from each split, or "all".
        classes: Labels must be below this number. By default the dataset is asked.
        label: Globs for the fields that hold labels.
        input: Globs for the fields that are compared to find copies.
        ignore_index: Labels that the loss ignores, besides -100.
        names: Names for the slots of a sample that is a tuple.
        kinds: What fields are, by glob, where the guess is wrong: `{"1/bbox": "boxes:xywh"}`.
        tokenizer: A folder or a live tokenizer. By default, that of the collator or the dataset.
        against: Another target in which to look for leaks.
        against_split: The split in which to look for leaks. The default is all others.
        ranks: Build the target as each of this many ranks, and compare their numbers of batches.
            It gets `rank` and `world_size` if it declares them. The samples are rank 0's.
        timeout: The seconds that one sample may take. With 0, no worker process is used.
        ignore: Findings to leave out, as CODE or CODE:GLOB.
        progress: Called with the number of samples read and the number to read.
        **target_options: `config`, `config_base`, `set`, `args`, `split`, `batch_size`, `workers`,
            `seed`, `debug` and `python_path`, as on the command line.

    Returns:
        The findings, the statistics of each field, and the loader's speed.
    """
    options, rules = TargetOptions.of(target_options), Ignore(ignore)
    max_samples = None if samples == "all" else require_int("samples", samples, 1)
    if classes is not None:
        classes = require_int("classes", classes, 1)
    if not 0 <= timeout < math.inf:
        raise UsageError(f"timeout is {timeout!r}", "Give seconds, or 0 for none.")
    ignored = _ignored_labels(ignore_index)
    stated = parse_kinds(kinds)
    if ranks is not None:
        if is_command_line(target):
            hint = "Start the script with its launcher: trainvet audit -- torchrun ... train.py"
            raise UsageError("--ranks is for a file.py:name, and this is a command line", hint)
        options = replace(options, rank=(0, require_int("ranks", ranks, 1)))
    if is_command_line(target):
        from trainvet.commands.audit.script import audit_script

        run = partial(audit, samples=samples, label=label, input=input, names=names, kinds=kinds)
        run = partial(run, classes=classes, ignore_index=ignored, timeout=timeout, ignore=ignore)
        given = {**target_options, "tokenizer": tokenizer}
        return audit_script(target, run, against, against_split, rules, progress, given)
    tokens = TokenOptions.of(tokenizer)
    import_torch()
    of_ranks = compare_ranks(target, options, timeout, reads_all=max_samples is None)
    with fork_random_state(options.seed), as_first_rank(options):
        source = open_data_source(target, options)
        # Before the pass, so that a typo fails at once.
        requested = _open_requested(target, source, options, against, against_split)
        valid_labels = classes_of(source.dataset, classes, ignored)
        fields = slot_names(names), Globs.of(label), Globs.of(input)
        used = target if isinstance(target, UsedLoaders) else UsedLoaders(None, None, "")
        limits = used.limits_for(slot_names(names), has_classes=classes is not None)
        if has_head := any(limit.kind == "label" for limit in limits):  # It outranks the dataset.
            valid_labels = Classes(None)
        per_sample = SampleOptions(sample_checks(), valid_labels, *fields, limits=limits)
        tokens = tokens.for_loader(source.loader, target, source.built.kept, ignored)
        stated = (*declared_kinds(inner_dataset(source.dataset)), *stated)
        per_sample = replace(per_sample, kinds=KindReader(stated), tokens=tokens)
        may_add_workers = options.workers is None and not options.debug
        settings = PassSettings(source, per_sample, timeout, may_add_workers)
        sample_pass = _run_valid_pass(settings, max_samples, progress)
        probed = probe_loader(sample_pass)
        if probed.bypasses_dataset:
            settings = replace(settings, source=replace(source, loader=None))
            probed = probe_loader(sample_pass := _run_valid_pass(settings, max_samples, progress))
        probed.was_order_repeated = used.was_order_repeated
        probed.meets_batch_norm = used.meets_batch_norm
        outcomes = [*check_samples_and_output(probed), *CHECKS.run(probed), *of_ranks]
        if has_head:
            outcomes = [o for o in outcomes if getattr(o, "check", None) != LABEL_RANGE.code]
        compared, leaks = {}, []
        for entry in _other_splits(source, options, requested):
            if isinstance(entry, Skipped):
                outcomes.append(entry)
                continue
            name, other_source = entry
            other = run_pass(replace(settings, source=other_source), max_samples, progress)
            outcomes += CHECKS.run(pair := SplitPair(probed, other, name))
            leaks += leaked_pairs(pair)
            compared[name] = other.checked
        common = common_fields(outcomes, rules, _samples_read(sample_pass, compared))
        not_labels = false_labels(sample_pass)
        collated = [field for field in sample_pass.batch_fields.values() if field.summary]
        return AuditResult(
            **common,
            description=LoaderDescription.of(source, options),
            checked=sample_pass.checked,
            total=sample_pass.total,
            complete=sample_pass.is_complete,
            fields=_as_reported(sample_pass.fields.values(), not_labels),
            batch_fields=_as_reported(collated, not_labels),
            tokens=tuple(sample_pass.tokens.fields),
            tokenizer=tokens.tokenizer,
            random_fields=probed.random_fields,
            against=compared,
            timing=Timing.of(probed),
            pictured=tuple(pictured_groups(probed, common["findings"], leaks)),
            flagged_samples=count_flagged(common["findings"]),
        )


def _ignored_labels(ignore_index: Any) -> list[int]:
    given = ignore_index.tolist() if hasattr(ignore_index, "tolist") else ignore_index
    labels = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    try:
        return list(map(operator.index, labels))
    except TypeError:
        message = f"ignore_index must be a whole number or several, and is {ignore_index!r}"
        raise UsageError(message) from None


def _run_valid_pass(
    settings: PassSettings, limit: int | None, progress: Progress | None
) -> SamplePass:
    """Run the pass. Raise if it has no samples, or if an option that names a field matches none."""
    source, options = settings.source, settings.options
    if source.loader is not None and length(source.loader) == 0:
        raise source.empty_error()
    sample_pass = run_pass(settings, limit, progress)
    if not (sample_pass.checked or sample_pass.stop_reason):
        raise source.empty_error()
    fields = sample_pass.all_fields
    hint = f"The fields are: {listing(list(dict.fromkeys(path_text(f.path) for f in fields)), 20)}."
    for globs, role in ((options.labels, "label"), (options.inputs, "input")):
        if fields and globs and not any(field.role == role for field in fields):
            raise NoMatchError(f"--{role} {listing(globs.patterns)} matches no field", hint)
    for globs in (g for g, reading in options.kinds.stated if reading.evidence == "option"):
        if fields and not any(globs.covers(field.path) for field in fields):
            raise NoMatchError(f"--kind {listing(globs.patterns)} matches no field", hint)
    if fields and options.names and not any(f.path[:1] == (options.names[0],) for f in fields):
        raise UsageError(f"--names needs a tuple of {count(len(options.names), 'slot')}", hint)
    return sample_pass


def _open_requested(
    target: Any, source: DataSource, options: TargetOptions, against: Any, split: str | None
) -> DataSource | None:
    """Open what --against and --against-split name, or return None if they name nothing."""
    options = replace(options, split=split)
    if against is not None:
        default = "train" if source.is_evaluation else "val"
        return open_data_source(against, options, assignments(options.args, "--arg"), default)
    if split is None:
        return None
    if source.others:
        return open_split(source.built, source.others, options)
    if "split" not in source.built.given or split == source.split:
        hint = "Name the other data with --against TARGET."
        raise UsageError(f"{source.built.name} gives no other split {split!r}", hint)
    return open_data_source(target, options)


def _other_splits(
    source: DataSource, options: TargetOptions, requested: DataSource | None
) -> Iterator[tuple[str, DataSource] | Skipped]:
    """Yield each split after its name: the requested one, or else all others of the target."""
    if requested is not None:
        is_distinct = requested.split and requested.split != (source.split or "train")
        yield str(requested.split) if is_distinct else requested.built.name, requested
        return
    names = [name for name in source.others if standard_name(name) != "predict"]
    if not names:
        yield LEAK.skipped("there is no other split; name one with --against or --against-split")
    for name in names:
        try:
            yield name, open_split(source.built, source.others, replace(options, split=name))
        except TrainvetError as error:
            yield LEAK.skipped(f"{name} could not be read: {error.message}")


def _as_reported(fields: Iterable[Field], not_labels: set[Path]) -> tuple[Field, ...]:
    return tuple(
        replace(f, role="target", classes=None) if f.path in not_labels else f for f in fields
    )


def _samples_read(sample_pass: SamplePass, compared: dict[str, int]) -> Count:
    read, total = sample_pass.checked, sample_pass.total
    if sample_pass.is_complete:
        phrase = "all {}"
    else:
        phrase = f"{{}} ({percent(min(read, total), total)}), " if total else "{}, "
        if sample_pass.follows_sampler:
            phrase += "the first that the sampler draws"
        elif sample_pass.source.is_indexed:
            phrase += "spread over the dataset"
        else:
            phrase += "the first of the stream"
    if compared:
        phrase += ", against " + " and ".join(f"{n:,} of {name}" for name, n in compared.items())
    return Count("sample", read, total, phrase)
