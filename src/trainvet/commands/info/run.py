"""`info`: a checkpoint's epoch, metrics, optimizer and settings."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.ranking import selectable
from trainvet.checks.files import CHECKS
from trainvet.checks.files.folding import one_per_code
from trainvet.checks.files.secrets import saved_secrets
from trainvet.checks.files.weights import stale_average
from trainvet.commands.compare.for_info import run_of, story_of
from trainvet.commands.compare.inputs import Input, Inputs, logs_of
from trainvet.commands.compare.run import (
    CompareResult,
    Logs,
    compare_inputs,
    compare_logs,
    log_paths,
    refuse_for_logs,
)
from trainvet.commands.info.models import Models
from trainvet.commands.info.sections import sections_of
from trainvet.contents.index import FileIndex
from trainvet.conventions.metric_names import Mode
from trainvet.core import collector
from trainvet.core.errors import (
    DamagedFileError,
    NoCheckpointsError,
    TrainvetError,
    UsageError,
    error_for,
    errors_in,
)
from trainvet.core.tensor import Tensor
from trainvet.core.text import MAX_LISTED_FILES, count, listing, rounded
from trainvet.core.tree import Fields
from trainvet.findings import (
    Count,
    Finding,
    Ignore,
    Outcomes,
    Result,
    Skipped,
    common_fields,
    json_value,
)

if TYPE_CHECKING:
    from trainvet.checkpoints.logged_run import LoggedRun


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class InfoResult(Result):
    """The result of `info`. It prints as the command does.

    Attributes:
        file, format, size: As in the result of `show`.
        kind: What the file is, such as "state dict" or "training checkpoint".
        chosen: Why this file of a run was chosen, or None if a single file was given.
        epoch, step, metrics: As saved, or else as read from the file's name.
        from_name: Which of those came from the file's name.
        parameters: The model's number of parameters, or None if there is no model.
        weights, optimizers, schedulers: A dict that describes each, as in the JSON.
        optimizer, scheduler: The first of each, or None.
        architecture, quantization, adapter: Those of the first set of weights, or None.
        settings: The saved config, by dotted name.
        sections: Everything else in the file, by top-level key.
        metric_sources: For each metric that is from a log, which value of which log it is.
        logs: The logs of its run, or each run in the log that was given, as in the JSON.
    """

    command = "info"
    file: str | None
    format: str
    size: int | None
    kind: str
    chosen: str | None
    epoch: float | None
    step: float | None
    metrics: dict[str, float]
    from_name: tuple[str, ...]
    parameters: int | None
    weights: list[dict[str, Any]]
    optimizers: list[dict[str, Any]]
    schedulers: list[dict[str, Any]]
    settings: dict[str, Any]
    sections: dict[str, Any]
    metric_sources: dict[str, str] = field(default_factory=dict)
    logs: tuple["LoggedRun", ...] = ()
    _run: CompareResult = field(repr=False)

    @property
    def optimizer(self) -> dict[str, Any] | None:
        return self.optimizers[0] if self.optimizers else None

    @property
    def scheduler(self) -> dict[str, Any] | None:
        return self.schedulers[0] if self.schedulers else None

    @property
    def architecture(self) -> str | None:
        return self.weights[0]["architecture"] if self.weights else None

    @property
    def quantization(self) -> dict[str, Any] | None:
        return self.weights[0]["quantization"] if self.weights else None

    @property
    def adapter(self) -> dict[str, Any] | None:
        return self.weights[0]["adapter"] if self.weights else None

    def _own_fields(self) -> dict[str, Any]:
        firsts = ("optimizer", "scheduler", "architecture", "quantization", "adapter")
        return super()._own_fields() | {name: json_value(getattr(self, name)) for name in firsts}


def info(
    source: object,
    *,
    metric: str | None = None,
    mode: Mode | None = None,
    log: Logs = None,
    ignore: str | Iterable[str] = (),
) -> InfoResult:
    """Describe a checkpoint without reading its weights.

    >>> described = info("examples/checkpoint.pt")
    >>> described.epoch, described.parameters
    (12, 634)

    Args:
        source: A path, a URL or a live checkpoint. For a run's folder, the best checkpoint is
            described, as `compare` chooses it. It may also be a log, or its folder.
        metric: The metric that chooses among a run's checkpoints. By default, it is inferred.
        mode: "min" or "max", for whether a lower or a higher value of the metric is better.
        log: A log, its folder, or a list of these. By default, they are looked for near the run.
        ignore: Findings to leave out, as CODE or CODE:GLOB.

    Returns:
        The epoch, step, metrics, optimizers and settings, and the findings.
    """
    rules = Ignore(ignore)
    chosen: str | None = None
    of_others: list[Finding | Skipped] = []
    selected, run = Input("", source), None
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        try:
            inputs = Inputs([path])
        except NoCheckpointsError:
            if logs := logs_of(path):
                return _describe_log(logs, rules, metric=metric, mode=mode, log=log)
            raise
        if [entry.source for entry in inputs.by_name.values()] != [path]:
            run = compare_inputs(inputs, metric, mode, log=log_paths(log))
            selected, chosen, passed_over = _choose(inputs, run)
            of_others = [*passed_over, *_final_model(inputs, selected)]
        elif logs_of(path) == [path]:
            return _describe_log([path], rules, metric=metric, mode=mode, log=log)
    if chosen is None and (metric or mode):
        message = "--metric and --mode choose among a run's checkpoints, and this is only one"
        raise UsageError(message, "Name the run's folder, or leave them out.")
    with collector.paused():  # until the tree has been freed, so that no pass ever visits it
        return _describe(selected, run, chosen, of_others, log, rules)


def _describe(
    selected: Input,
    run: CompareResult | None,
    chosen: str | None,
    of_others: list[Finding | Skipped],
    log: Logs,
    rules: Ignore,
) -> InfoResult:
    document = selected.open()
    with errors_in(document.file):
        checkpoint = Checkpoint(document)
        run = run or run_of(checkpoint, log_paths(log))
        row = next((r for r in run.checkpoints if r.file == selected.name), run.checkpoints[0])
        models = Models(checkpoint)
        positions = {"epoch": checkpoint.epoch, "step": checkpoint.step}
        from_name = [name for name, p in positions.items() if p.value is not None and not p.path]
        outcomes = [*_outcomes(checkpoint, models), *story_of(run), *of_others]
        common = common_fields(outcomes, rules, *checkpoint.coverage.counts)
        common["findings"] = tuple(one_per_code(common["findings"]))
        result = InfoResult(
            **common,
            file=document.file,
            format=document.format,
            size=document.size,
            kind=_kind(checkpoint),
            chosen=chosen,
            epoch=checkpoint.epoch.value,
            step=checkpoint.step.value,
            metrics=row.metrics,
            metric_sources=row.metric_sources,
            from_name=(*from_name, *checkpoint.metrics_from_name),
            parameters=models.parameters,
            weights=models.descriptions,
            optimizers=checkpoint.optimizers,
            schedulers=checkpoint.scheduler_descriptions(),
            settings=checkpoint.settings,
            sections=sections_of(checkpoint),
            logs=tuple(log.run for log in run.logs),
            _run=run,
        )
        document.check_unchanged()
    return result


def _describe_log(paths: list[str], rules: Ignore, **options: object) -> InfoResult:
    """Describe the last of these logs."""
    refuse_for_logs(**options)
    run = compare_logs(paths[-1:], Ignore(()))
    last = run.logs[-1].run
    findings = [replace(finding, file=None) for finding in run.findings]
    read = Count("update" if last.watched else "step", sum(log.run.updates for log in run.logs))
    return InfoResult(
        **common_fields([*findings, *run.skipped], rules, read),
        file=last.file,
        format="CSV" if last.watched else last.log.format,
        size=None,
        kind="log of `watch`" if last.watched else "log",
        chosen=f"the latest of {len(paths)} logs" if paths[1:] else None,
        epoch=None,
        step=last.last_step,
        metrics=last.last_metrics,
        from_name=(),
        parameters=None,
        weights=[],
        optimizers=[],
        schedulers=[],
        settings={},
        sections={},
        logs=tuple(log.run for log in run.logs),
        _run=run,
    )


def _choose(inputs: Inputs, run: CompareResult) -> tuple[Input, str, list[Skipped]]:
    """Return the best file of a run, or else the latest, the reason, and what was passed over."""
    skipped: list[Skipped] = []
    if len(inputs.by_name) == 1:
        return next(iter(inputs.by_name.values())), "the only checkpoint found", skipped
    valid = selectable(run.checkpoints)
    if not valid:
        row = run.checkpoints[-1]
        total = len(run.checkpoints)
        message = f"none of the {total} checkpoints is readable; for this one: {row.error}"
        hint = "`trainvet compare` gives the reason for each."
        raise error_for(_error_code(inputs.by_name[row.file]), message, hint, row.file)
    among = f"of {count(len(valid), 'checkpoint')}"
    valid_files = {row.file for row in valid}
    if unread := [row.file for row in run.checkpoints if row.file not in valid_files]:
        among += f" ({len(unread)} more could not be read)"
        names = listing(unread, MAX_LISTED_FILES)
        skipped.append(Skipped("files", f"`trainvet compare` says what is wrong with {names}"))
    if best := run.best:
        score = f"{best.metric} {rounded(best.value, 6)}"
        return inputs.by_name[best.file], f"the best {among}: {score}; {best.reason}", skipped
    valid = [row for row in valid if row.has_weights] or valid
    if spoilt := [row.file for row in valid if row.is_spoilt]:
        among += f" ({len(spoilt)} saved after the run diverged)"
        valid = [row for row in valid if not row.is_spoilt] or valid
    numbered = [row for row in valid if row.epoch is not None or row.step is not None]
    how = "" if numbered else ", judging by their names"
    why = f"the latest {among}{how}, since none has a usable metric"
    return inputs.by_name[(numbered or valid)[-1].file], why, skipped


def _final_model(inputs: Inputs, selected: Input) -> Outcomes:
    """Check the model in a run's folder itself, which is what gets uploaded."""
    final = inputs.by_name.get(inputs.folder or "")
    if final is None or final is selected:
        return
    from trainvet.checks.folders.run import check_folder

    try:
        checkpoint = Checkpoint(final.open())
    except TrainvetError:  # it is listed among those that could not be read
        return
    for found in check_folder(checkpoint.document, Models(checkpoint).trained):
        yield replace(found, file=final.name) if isinstance(found, Finding) else found


def _error_code(source: Input) -> str:
    """Return "damaged", unless something else kept the file from being read."""
    try:
        index = FileIndex(source.open())
    except TrainvetError as error:
        return "damaged" if isinstance(error, DamagedFileError) else error.code
    parts = [*index.document.unreadable, *(why for _, why in index.absent)]
    return next((p.cause.code for p in parts if p.cause), "damaged")


def _outcomes(checkpoint: Checkpoint, models: Models) -> Outcomes:
    """Yield what `compare` also finds in each checkpoint, and what it would only repeat."""
    yield from CHECKS.run(checkpoint)
    yield from saved_secrets(checkpoint)
    yield from stale_average(checkpoint)
    if checkpoint.document.folder:
        from trainvet.checks.folders.run import check_folder

        yield from check_folder(checkpoint.document, models.trained)
    yield from (Skipped("parameters", doubt) for doubt in models.doubts)
    yield from checkpoint.coverage.skipped


def _kind(checkpoint: Checkpoint) -> str:
    root, structure = checkpoint.root, checkpoint.structure
    if checkpoint.document.is_exported_model:
        return "exported model"
    if checkpoint.is_weights_only and isinstance(root, Fields):
        return f"whole model ({root.type_name})" if root.kind == "object" else "state dict"
    if structure.optimizers and structure.optimizers[0].path == ():
        return "optimizer state"
    if checkpoint.is_scheduler:
        return "scheduler state"
    if structure.weights or structure.optimizers:
        return "training checkpoint"
    if isinstance(root, Tensor):
        return "single tensor"
    if tensors := checkpoint.bare_tensors:
        return f"batch or other data ({count(len(tensors), 'tensor')}, no model weights)"
    return "plain values, with no tensors"
