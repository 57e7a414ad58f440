"""A target that is also a column of the features, as it is or rescaled."""

from collections.abc import Iterator
from typing import NamedTuple

from trainvet.core.dtypes import Array
from trainvet.core.paths import path_text
from trainvet.core.tree import Path
from trainvet.findings import Finding, FindingType, Outcomes, Severity, check
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.fields import Field
from trainvet.loaders.samples.kinds import numbers
from trainvet.loaders.samples.leaves import Leaf
from trainvet.loaders.samples.sample import Sample

TARGET_IN_INPUT = FindingType(
    "target-in-input",
    "warning",
    cause="A column of the features equals the target, or is the target rescaled, so the model "
    "only has to copy it.",
    cure="Drop the target from the features. In a series, end the window before the target's step.",
    note="it is rescaled and there are few columns, as in a toy problem, or it is one of several "
    "targets",
)
_MAX_COLUMNS, _MIN_COLUMNS_UNLESS_TOY = 2048, 4
# Of each task. Rows are kept for each value of the target, so that a rare class is among them.
_MAX_ROWS, _MAX_ROWS_PER_VALUE, _MAX_VALUES = 64, 16, 1 << 15
_MIN_ROWS, _MIN_UNUSUAL_ROWS = 12, 4
_MAX_TARGETS = 32  # numbers in a target, or classes that are looked for one-hot


class _Row(NamedTuple):
    target_path: Path
    target: tuple[float, ...]
    features: Array


class _Copy(NamedTuple):
    column: int
    text: str
    is_sure: bool


@check
def rows_of_sample(sample: Sample) -> Outcomes:
    for leaf in sample.leaves:
        is_open = leaf.role == "input" and leaf.notes and len(leaf.notes.rows) < _MAX_ROWS
        if is_open and _holds_features(leaf, sample.is_batch):
            _note_rows(leaf, sample)
    return ()


def _holds_features(leaf: Leaf, is_batch: bool) -> bool:
    is_guess = leaf.kind == "token-ids" and leaf.reading.evidence == "values"  # or categories
    if leaf.values is None or leaf.path != leaf.field or not 1 <= len(leaf.shape) - is_batch <= 2:
        return False
    columns = leaf.values.size // (max(leaf.shape[0], 1) if is_batch else 1)
    return (leaf.kind in (None, "table") or is_guess) and 1 < columns <= _MAX_COLUMNS


def _note_rows(leaf: Leaf, sample: Sample) -> None:
    assert leaf.notes
    rows, counts, size = leaf.notes.rows, leaf.notes.counts, leaf.shape[0] if sample.is_batch else 1
    for other in sample.leaves:
        is_target = other.role in ("label", "target") and other.kind is None
        if not is_target or other.values is None or not size or other.values.size % size:
            continue
        if not 0 < other.values.size <= size * _MAX_TARGETS or other.path != other.field:
            continue
        features, targets = numbers(leaf), numbers(other)
        if features is None or targets is None:
            continue
        features = features if sample.is_batch else features[None]
        for row, target in zip(features, targets.reshape(size, -1).tolist(), strict=True):
            is_full = len(rows) >= min(_MAX_ROWS, max(_MAX_VALUES // row.size, _MIN_ROWS * 2))
            if not is_full and counts[other.field, *target] < _MAX_ROWS_PER_VALUE:
                counts[other.field, *target] += 1
                rows.append(_Row(other.field, tuple(target), row.copy()))


@check
def target_in_input(sample_pass: SamplePass) -> Outcomes:
    """Check the collated fields if they have rows, since collating may drop or add a column."""
    for fields in (sample_pass.batch_fields, sample_pass.fields):
        if noted := [field for field in fields.values() if _rows_of(field)]:
            return [finding for field in noted for finding in _of_field(field)]
    return ()


def _rows_of(field: Field) -> list[_Row]:
    return [row for row in field.notes.rows if isinstance(row, _Row)]


def _of_field(field: Field) -> Iterator[Finding]:
    import numpy as np

    noted = _rows_of(field)
    shape = noted[0].features.shape
    for path, width in {row.target_path: len(row.target) for row in noted[::-1]}.items():
        form = path, width, shape
        rows = [r for r in noted if (r.target_path, len(r.target), r.features.shape) == form]
        if len(rows) < _MIN_ROWS:
            continue
        table = np.array([row.features.ravel() for row in rows], np.float64)
        targets = np.array([row.target for row in rows], np.float64)
        for what, columns in _forms_of(targets):
            if copy := _copy_of(table, columns, what):
                step, column = divmod(copy.column, shape[-1])
                where = f"column {column}" + (f" of row {step}" if len(shape) > 1 else "")
                message = f"{where} {copy.text}, {path_text(path)}, in all {len(rows):,} compared"
                severity: Severity = "warning" if copy.is_sure else "note"
                yield TARGET_IN_INPUT(message, field.path, severity=severity)
                break


def _forms_of(targets: Array) -> Iterator[tuple[str, Array]]:
    """Yield the target's columns, and then the other way in which classes are written."""
    import numpy as np

    yield "the target", targets
    values = np.unique(targets)
    if targets.shape[1] == 1 and 2 < len(values) <= min(_MAX_TARGETS, len(targets) // 4):
        yield "the one-hot target", (targets == values[1:]).astype(float)  # without the first class
    elif values.tolist() == [0, 1] and (targets.sum(axis=1) == 1).all():
        yield "the class of the target", targets.argmax(axis=1)[:, None].astype(float)


def _copy_of(table: Array, targets: Array, what: str) -> _Copy | None:
    """Return a copy of one target column or of all. Forecasting windows overlap in several."""
    width = targets.shape[1]
    if width > 1 and 2 * width > table.shape[1]:
        return None
    found = {n: copy for n in range(width) if (copy := _copied_column(table, targets[:, n]))}
    if len(found) not in (1, width):
        return None
    column, is_equal = next(iter(found.values()))
    text = "equals" if is_equal else "is a rescaled copy of"
    if len(found) > 1:
        text = f"and {len(found) - 1} more hold"
    elif width > 1:
        text += " one column of"
    is_toy = not is_equal and table.shape[1] < _MIN_COLUMNS_UNLESS_TOY
    return _Copy(column, f"{text} {what}", len(found) == width and not is_toy)


def _copied_column(table: Array, target: Array) -> tuple[int, bool] | None:
    """Return the one column that gives the target away, and whether it is equal to it."""
    import numpy as np

    table, target = table[np.isfinite(target)], target[np.isfinite(target)]
    usual = np.unique(target, return_counts=True)[1].max(initial=0)
    if len(target) - usual < _MIN_UNUSUAL_ROWS:
        return None
    with np.errstate(all="ignore"):
        centred, wanted = table - table.mean(axis=0), target - target.mean()
        fit = (wanted @ centred) ** 2 / ((centred**2).sum(axis=0) * (wanted @ wanted))
    (copies,) = np.nonzero(fit > 1 - 1e-9)
    # If most columns follow it, the data is made up: a ramp, or a constant for each class.
    if not len(copies) or 2 * len(copies) > table.shape[1]:
        return None
    equal = [n for n in copies.tolist() if np.allclose(table[:, n], target, rtol=1e-5, atol=1e-7)]
    if equal:
        return equal[0], True
    return (int(copies[0]), False) if len(copies) == 1 else None
