"""Transcripts that need more frames than their input has, so that a CTC loss is infinite.

The data does not say by how much the model downsamples, or even that the loss is CTC. So a
transcript is blamed only if it is too long without any downsampling, while most others fit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainvet.checks.data.per_sample import findings_of
from trainvet.conventions import field_roles
from trainvet.conventions.field_roles import words_of
from trainvet.core.dtypes import Array
from trainvet.core.text import count
from trainvet.findings import FindingType, Outcomes, check
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.fields import Field
from trainvet.loaders.samples.kinds import numbers
from trainvet.loaders.samples.leaves import Leaf
from trainvet.loaders.samples.sample import Sample

LENGTH_MISMATCH = FindingType(
    "length-mismatch",
    "warning",
    cause="A transcript needs more frames than its input has, one for each token and one between "
    "repeats, so its CTC loss is infinite.",
    cure="Drop such samples, fix their transcripts, or downsample less. zero_infinity=True only "
    "hides them.",
    error="ctc_loss was seen to get it, without zero_infinity",
)
# Samples of a waveform for each frame: wav2vec 2.0's, and the 10 ms that few models go below.
_WAV2VEC_HOP, _LEAST_HOP = 320, 160
_MAX_RATIO = 16
_DOWNSAMPLED, _EXCESS_REPEATS = "downsampled", "excess repeats"


class _Frames(NamedTuple):
    """The key of a deferred finding: where it was seen, and which axis was taken for time."""

    is_batch: bool
    axis: int | None = None


class _Ratio(NamedTuple):
    frames: _Frames
    frames_per_token: int


def too_long(tokens: int, repeats: int, frames: int, of_frames: str = "") -> str:
    """Return the message, which completes "sample 3 ..."."""
    extra = f" and {count(repeats, 'repeat')}" if repeats else ""
    has = f"has {count(tokens, 'token')}{extra} for {count(frames, 'frame')}{of_frames}"
    return f"{has}, so its CTC loss is infinite"


@check
def transcripts_of_sample(sample: Sample) -> Outcomes:
    leaves = sample.leaves
    text = next((x for x in leaves if x.reading.kind == "token-labels"), None)
    source = text and next(filter(_holds_frames, leaves), None)
    if not (text and source and text.notes) or (tokens := numbers(text)) is None:
        return ()
    if text.path != text.field or any(x.kind == "token-ids" for x in leaves):  # a decoder's input
        return ()
    given = [x for x in leaves if x.kind == "lengths" and x.is_integer]
    of_source, of_text = _lengths(given)
    transcripts = list(_transcripts(tokens, of_text, sample.is_batch))
    # Only a CTC loss has a use for the lengths of the model's output.
    text.notes.counts[_DOWNSAMPLED] += bool(of_source and _is_divided(max(of_source), source))
    for axis, (frames, note) in _frames(source, of_source, sample.is_batch).items():
        kind = _Frames(sample.is_batch, axis)
        frames = frames * len(transcripts) if len(frames) == 1 else frames
        for transcript, available in zip(transcripts, frames, strict=False):
            repeats = int((transcript[1:] == transcript[:-1]).sum())
            text.notes.counts[_EXCESS_REPEATS] += 5 * repeats > 2 * len(transcript)  # over 40%
            ratio = min(available // max(len(transcript) + repeats, 1), _MAX_RATIO)
            text.notes.counts[_Ratio(kind, ratio)] += 1
            if not ratio and len(transcript):
                message = too_long(len(transcript), repeats, available, note)
                sample.defer(kind, LENGTH_MISMATCH(message, text.path))
        text.notes.rows = [source.field]
    return ()


def _is_divided(length: int, source: Leaf) -> bool:
    strides = (2, 3, 4, 6, 8)
    is_part = any(abs(n / stride - length) <= 1 for n in source.shape[-2:] for stride in strides)
    return is_part and length not in source.shape


def _holds_frames(leaf: Leaf) -> bool:
    is_matrix = leaf.element.kind == "float" and len(leaf.shape) > 1 and leaf.role == "input"
    is_line = leaf.kind == "image" and is_matrix and leaf.shape[-1] >= 2 * leaf.shape[-2]  # of text
    return leaf.kind == "audio" or is_line or (is_matrix and leaf.kind is None)


def _lengths(given: Sequence[Leaf]) -> tuple[list[int] | None, list[int] | None]:
    """Return the stated lengths of the inputs and of the transcripts. Unnamed, they are in turn."""
    of_text = [x for x in given if words_of(x.field) & field_roles.TRANSCRIPT]
    of_source = [x for x in given if words_of(x.field) & field_roles.FRAMES and x not in of_text]
    if len(given) == 2 and not any(words_of(x.field) for x in given):
        of_source, of_text = given[:1], given[1:]  # type: ignore[assignment]
    first, second = (numbers(x[0]) if x else None for x in (of_source, of_text))
    return (
        None if first is None else first.ravel().tolist(),
        None if second is None else second.ravel().tolist(),
    )


def _transcripts(tokens: Array, lengths: list[int] | None, is_batch: bool) -> Iterator[Array]:
    if lengths and tokens.ndim == 1 and is_batch:  # joined end to end, as ctc_loss allows
        start = 0
        for length in lengths:
            yield tokens[start : start + length]
            start += length
    elif tokens.ndim == 1 + is_batch:
        for number, row in enumerate(tokens if is_batch else [tokens]):
            yield row[: lengths[number]] if lengths and number < len(lengths) else _unpadded(row)


def _unpadded(row: Array) -> Array:
    """Return the row without negative ids, and without a run of one id at its end."""
    row = row[row >= 0]
    if len(row) < 2 or row[-1] != row[-2]:
        return row
    others = (row != row[-1]).nonzero()[0]
    is_padded = row[-1] == 0 or len(row) - 1 - others.max(initial=-1) > 3
    return row[: others.max(initial=-1) + 1] if is_padded else row


def _frames(
    source: Leaf, lengths: list[int] | None, is_batch: bool
) -> dict[int | None, tuple[list[int], str]]:
    """Return the most frames that each sample can have, by the axis that is taken for time."""
    shape = source.shape[is_batch:]
    if source.kind == "audio":
        hop = _WAV2VEC_HOP if words_of(source.field) == {"input", "values"} else _LEAST_HOP
        if lengths and max(lengths) * _MAX_RATIO < max(shape):  # they count frames already
            return {None: (lengths, "")}
        return {None: ([n // hop for n in lengths or [max(shape)]], f" of {hop} samples")}
    if lengths:
        return {None: (lengths, "")}
    if is_batch and source.kind != "image":  # padded, and perhaps with time before the samples
        return {None: ([max(source.shape)], "")}
    return {axis: ([shape[axis]], "") for axis in (-2, -1)}


@check
def transcripts_of_pass(sample_pass: SamplePass) -> Outcomes:
    """Report the samples whose transcript is too long, or else such batches."""
    skipped = []
    for is_batch, fields in enumerate((sample_pass.fields, sample_pass.batch_fields)):
        for field in fields.values():
            ratios = {k: n for k, n in field.notes.counts.items() if isinstance(k, _Ratio)}
            if 2 * field.notes.counts[_EXCESS_REPEATS] > sum(ratios.values()):
                continue  # a label for each frame
            if not ratios or (source := fields.get(field.notes.rows[0])) is None:
                continue
            has_axes = any(ratio.frames.axis for ratio in ratios)
            kind = _Frames(bool(is_batch), _time_axis(source) if has_axes else None)
            own = {k.frames_per_token: n for k, n in ratios.items() if k.frames == kind}
            is_ctc = field.notes.counts[_DOWNSAMPLED] == field.count
            if not own or (2 * own.get(0, 0) > sum(own.values()) and not is_ctc):
                reason = "most transcripts are longer than their input, so the loss seems not CTC"
            elif groups := sample_pass.groups(kind, field):
                return list(findings_of(groups, sample_pass))
            elif min(own) < _MAX_RATIO:
                reason = "the model's downsampling is not known; for CTC, "
                reason += f"each sample allows {min(own)}×, and one not {min(own) + 1}×"
            else:
                continue
            skipped = [LENGTH_MISMATCH.skipped(reason)]
    return skipped


def _time_axis(source: Field) -> int:
    """Return the axis whose length varies, or else the longer one."""
    smallest, largest = next(ends for axes, ends in source.shape_ranges.items() if axes > 1)
    return max((-1, -2), key=lambda axis: (smallest[axis] != largest[axis], largest[axis]))
