"""Finding the recordings in a field, with their lengths and their sample rates."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainvet.conventions import field_roles
from trainvet.conventions.name_words import vocabulary
from trainvet.core.dtypes import Array, decode
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Items, Node, Path
from trainvet.pictures.fields.batch_fields import BatchField, shape_of
from trainvet.pictures.fields.kinds import numbers

_RATE = vocabulary("sr fs rate rates samplerate")
_USUAL_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000)
_USUAL_BINS = (13, 20, 23, 40, 64, 80, 128, 160, 257, 513, 1025)
_MIN_BINS, _MAX_BINS = 8, 4097


class Recording(NamedTuple):
    """One item of a field: channels × samples, or bins × frames, in either order."""

    node: Node
    row: int | None  # in a tensor that holds the whole batch

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.node)[self.row is not None :]

    def read(self, time_axis: int, max_length: int) -> Array:
        """Return the first values as a matrix, with time along its rows."""
        if isinstance(self.node, Tensor):
            box = [range(length) for length in self.shape]
            box[time_axis] = box[time_axis][:max_length]
            lead = () if self.row is None else (range(self.row, self.row + 1),)
            values = decode(self.node.element, self.node.read((*lead, *box)))
            values = values.reshape([*map(len, box)])
        else:
            values = np.asarray(numbers(self.node), float)[:max_length]
        values = np.moveaxis(values, time_axis, -1)
        return values.reshape(-1, values.shape[-1])


def is_waveform(field: BatchField) -> bool:
    is_thin = sorted((1, *shape_of(field.first)[field.is_batched :]))[-2:][0] < _MIN_BINS
    return field.reading.kind == "audio" and is_thin


def is_spectrogram(field: BatchField) -> bool:
    first = field.first
    if not isinstance(first, Tensor) or first.element.kind != "float" or not first.has_data:
        return False
    sides = [length for length in first.shape[field.is_batched :] if length != 1]
    if len(sides) != 2 or not _MIN_BINS <= min(sides) <= _MAX_BINS:
        return False
    if field.reading.evidence == "option":
        return field.reading.kind == "audio"
    return field_roles.names_spectrogram(field.words)


def recordings(field: BatchField) -> dict[int, Recording]:
    """Return them by item."""
    if field.depth:
        members = enumerate(field.members.items())
        found = {i[0] if field.depth == 1 else n: Recording(node, None) for n, (i, node) in members}
    elif field.is_batched and len(shape_of(field.first)) > 1:
        rows = getattr(getattr(field.first, "data", None), "length", field.length)
        found = {row: Recording(field.first, row) for row in range(rows or 0)}
    else:
        found = {0: Recording(field.first, None)}
    return {item: one for item, one in found.items() if _has_values(one)}


def _has_values(recording: Recording) -> bool:
    is_sequence = isinstance(recording.node, Tensor | Items)
    return is_sequence and bool(recording.shape) and 0 not in recording.shape


def time_axis_of(shapes: Sequence[tuple[int, ...]], has_bins: bool) -> int:
    """Return the negative index of the axis of time: the one that varies, or else the longest."""
    shape = shapes[0]
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1] or [-1]
    if has_bins:
        varying = [axis for axis in axes if len({other[axis:][0] for other in shapes}) > 1]
        axes = varying or [axis for axis in axes if shape[axis] not in _USUAL_BINS] or axes
    return max(axes[::-1], key=lambda axis: shape[axis])


class PerItem(NamedTuple):
    path: Path
    values: Array  # one for each item


def _candidates(
    field: BatchField, fields: Sequence[BatchField], items: int
) -> Iterator[tuple[BatchField, Array]]:
    """Yield the fields with a number for each item or one for all, the most alike in name first."""
    for other in sorted(fields, key=lambda other: -len(other.words & field.words)):
        parts = [numbers(node, items) for node in other.members.values()]
        if other is not field and all(part is not None for part in parts):
            values = np.concatenate([np.ravel(part) for part in parts])  # type: ignore[arg-type]
            if len(values) in (1, items) and np.isfinite(values).all():
                yield other, np.broadcast_to(values, items)


def rates_of(field: BatchField, fields: Sequence[BatchField], items: int) -> PerItem | None:
    for other, values in _candidates(field, fields, items):
        is_named = other.words & _RATE and 1000 <= values.min() <= values.max() <= 1e7
        # torchaudio's datasets give the rate straight after the waveform.
        if is_named or (not other.words and np.isin(values, _USUAL_RATES).all()):
            return PerItem(other.path, values)
    return None


def lengths_of(
    field: BatchField, fields: Sequence[BatchField], items: int, padded: int, rates: PerItem | None
) -> PerItem | None:
    """Return the lengths before padding, from a field of lengths or from an attention mask."""
    for other, values in _candidates(field, fields, items):
        is_length = other.words & field_roles.LENGTHS or not other.words
        is_about_text = other.words & (field_roles.LABEL | {"text", "token", "tokens"})
        if not is_length or is_about_text or (rates and other.path == rates.path):
            continue
        if other.words and values.min() > 0 and values.max() <= 1:  # SpeechBrain's are relative
            return PerItem(other.path, np.rint(values * padded))
        # An unnamed integer is a length only if the batch was padded to the greatest.
        fits = values.max() == padded or (other.words and padded / 20 < values.max() < padded)
        if fits and values.min() >= 0:
            return PerItem(other.path, values)
    for other in fields:
        is_mask = other.words & field_roles.PADDING_MASK and "mask" in other.words
        if is_mask and not other.depth and shape_of(other.first) == (items, padded):
            mask = numbers(other.first, items * padded)
            if mask is not None:
                return PerItem(other.path, (mask == mask[:, :1]).sum(axis=1))
    return None
