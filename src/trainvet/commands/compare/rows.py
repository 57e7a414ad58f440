"""Reading each checkpoint's index into a row."""

import os

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.run import CheckpointRow
from trainvet.checks import files
from trainvet.checks.files.damage import open_failure
from trainvet.checks.files.weights import NO_WEIGHTS
from trainvet.commands.compare.inputs import Input, Inputs
from trainvet.contents.index import unopened_files
from trainvet.conventions.file_names import read_name
from trainvet.core import errors
from trainvet.core.errors import TrainvetError, UsageError
from trainvet.core.tensor import Tensor
from trainvet.core.urls import is_url
from trainvet.findings import Finding, Skipped
from trainvet.parallel.files import map_files

_MIN_FILES_PER_PROCESS = 6  # fewer indexes are parsed sooner than a process starts
RowOutcomes = list[Finding | Skipped]


def read_indexes(inputs: Inputs, processes: int) -> dict[CheckpointRow, RowOutcomes]:
    """Return each checkpoint's row, with the outcomes of the checks that read no tensors."""
    every = list(inputs.by_name.values())
    processes = min(processes, len(every) // _MIN_FILES_PER_PROCESS)
    results = dict(map_files(_read_index, every, processes, any(is_url(i.name) for i in every)))
    return dict(
        _unreadable_row(every[index].name, result) if isinstance(result, TrainvetError) else result
        for index, result in sorted(results.items())
    )


def _read_index(source: Input) -> tuple[CheckpointRow, RowOutcomes]:
    try:
        checkpoint = Checkpoint(source.open())
        outcomes = [*files.CHECKS.run(checkpoint), *unopened_files(checkpoint.document)]
        findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
        row = row_of(source.name, checkpoint, findings)
        row.checksum = _checksum(_weights(checkpoint))  # which only a comparison needs
    except TrainvetError as error:
        return _unreadable_row(source.name, error)
    return row, outcomes


def row_of(name: str, checkpoint: Checkpoint, findings: list[Finding]) -> CheckpointRow:
    return CheckpointRow(
        name,
        checkpoint.epoch.value,
        checkpoint.step.value,
        checkpoint.all_metrics,
        checkpoint.lr,
        checkpoint.document.size,
        error=next((f.text for f in findings if f.severity == "error"), None),
        has_weights=bool(checkpoint.structure.weights),
        parts=checkpoint.parts,
        lacks_weights=any(finding.code == NO_WEIGHTS.code for finding in findings),
        is_folder=checkpoint.is_folder,
        has_optimizer=bool(checkpoint.structure.optimizers),
        has_tensors=bool(checkpoint.bare_tensors),
        layers=hash(tuple([tensor.shape for tensor in _weights(checkpoint)])),
        settings=checkpoint.settings,
        monitors=checkpoint.metrics.monitors,
    )


def _weights(checkpoint: Checkpoint) -> list[Tensor]:
    return [t for model in checkpoint.structure.models for t in model.tensors.values()]


def _checksum(weights: list[Tensor]) -> int | None:
    checksums = []
    for tensor in weights:
        for storage in tensor.storages:
            if storage.crc is None:
                return None
            checksums.append(storage.crc)
    return hash(tuple(checksums)) if checksums else None


def _unreadable_row(name: str, error: TrainvetError) -> tuple[CheckpointRow, RowOutcomes]:
    from_name, size = read_name(name), os.path.getsize(name) if os.path.isfile(name) else None
    row = CheckpointRow(name, from_name.epoch, from_name.step, size=size)
    return row, [record_error(row, error)]


def record_error(row: CheckpointRow, error: TrainvetError) -> Finding:
    if isinstance(error, UsageError | errors.MissingPackageError | errors.NetworkError):
        raise error  # every other file would fail in the same way
    row.error = error.message
    return open_failure(error)
