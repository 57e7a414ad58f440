"""Finding equal samples by their fingerprints: in a split, between splits and between workers."""

import math
from typing import Any, Literal, NamedTuple

from trainvet.loaders.sample_pass.observations import sorted_unique
from trainvet.loaders.sample_pass.totals import SamplePass

_MIN_SHARE = 0.9  # that counts as all of them
_MIN_SHARED_IDS = 8  # a few distinct labels could agree by chance
_MAX_ANSWERS_PER_PROMPT = 4


class Duplicates(NamedTuple):
    by_file: bool  # whether file contents were compared, and not inputs
    groups: tuple[tuple[Any, ...], ...]  # of equal samples


# What two samples have in common: their inputs, a file's content, the frames that they are drawn
# from, a prompt, a row of one dataset, or steps of one series.
Way = Literal["input", "file", "frames", "prompt", "row", "window"]


class Overlap(NamedTuple):
    way: Way
    pairs: tuple[tuple[Any, Any], ...]  # a sample of the other split, and an equal one of this
    samples: tuple[Any, ...]  # of this split
    shared: int  # the number of the other split's samples that are in this one
    compared: int  # the number of the other split's samples that were looked for


NO_OVERLAP = Overlap("input", (), (), 0, 0)


def _fingerprints(sample_pass: SamplePass, way: Way) -> Any:
    import numpy as np

    if way == "file":
        return np.asarray(sample_pass.files)[::2]
    return np.asarray(sample_pass.inputs if way == "input" else sample_pass.group_keys.origins)


def count_distinct(fingerprints: Any) -> int:
    import numpy as np

    return int(np.count_nonzero(np.unique(fingerprints)))  # 0 is no fingerprint


def has_file_per_sample(sample_pass: SamplePass) -> bool:
    """Whether files identify the samples. They do so under augmentation too, unlike inputs."""
    return count_distinct(sample_pass.files[1::2]) >= _MIN_SHARE * sample_pass.distinct > 0


def why_incomparable(sample_pass: SamplePass) -> str | None:
    if sample_pass.has_indices_as_samples:
        return "the samples are only indices, which the collate function looks up"
    if not any(sample_pass.inputs):
        if sample_pass.has_unsplit_batches:
            return "the batches cannot be taken apart into samples"
        return "no input could be read" + sample_pass.settings.advice("; --input names the fields")
    # Rows of a few categorical values are often equal without being copies.
    are_scalars = all(set(field.shape_ranges) <= {0} for field in sample_pass.input_fields)
    if are_scalars and count_distinct(sample_pass.inputs) < sample_pass.distinct / 4:
        return "the inputs have too few distinct values to identify copies"
    return None


def ways_to_compare(own: SamplePass, other: SamplePass) -> list[Way]:
    """Return the fingerprints that identify a sample in both splits."""
    ways: list[Way] = [] if why_incomparable(own) or other.has_indices_as_samples else ["input"]
    if has_file_per_sample(own) and has_file_per_sample(other):
        ways.append("file")
    if own.group_keys.origin == other.group_keys.origin == "prompt":
        # A system prompt, or an instruction for the whole task, is meant to be shared.
        if all(_samples_per_origin(each) <= _MAX_ANSWERS_PER_PROMPT for each in (own, other)):
            ways.append("prompt")
    elif own.group_keys.origin == other.group_keys.origin == "frames":
        # Clips that each have their own frames may be cut from one video in order of time.
        is_video_per_sample = _MIN_SHARE * max(map(_samples_per_origin, (own, other))) <= 1
        if is_video_per_sample and (own.has_random_files or other.has_random_files):
            ways.insert(0, "frames")  # It says more than one frame that happens to be equal.
    return ways


def _samples_per_origin(sample_pass: SamplePass) -> float:
    origins = count_distinct(sample_pass.group_keys.origins)
    return sample_pass.distinct / origins if origins > 1 else math.inf


def count_uncompared(sample_pass: SamplePass, by_file: bool) -> int:
    """Return how many of the samples read have no fingerprint, as those that failed do."""
    import numpy as np

    fingerprints = _fingerprints(sample_pass, "file" if by_file else "input")
    return sample_pass.checked - int(np.count_nonzero(fingerprints))


def have_unlike_inputs(own: SamplePass, other: SamplePass) -> bool:
    """Whether no two samples could be equal, as if the splits are resized differently."""

    def forms(sample_pass: SamplePass) -> list[set[Any]]:
        inputs = sorted(sample_pass.input_fields, key=lambda field: repr(field.path))
        # Shapes that vary, as the lengths of texts do, may differ by chance.
        return [{*f.forms} if len(f.forms) == 1 else {*f.dtypes, *f.forms} for f in inputs]

    mine, theirs = forms(own), forms(other)
    return len(mine) != len(theirs) or not all(map(set.intersection, mine, theirs))


def find_duplicates(sample_pass: SamplePass, by_file: bool) -> Duplicates:
    import numpy as np

    fingerprints = _fingerprints(sample_pass, "file" if by_file else "input")
    ordered = np.sort(fingerprints)
    repeated = np.unique(ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)])
    del ordered
    groups: dict[int, dict[Any, None]] = {}
    for position in np.flatnonzero(np.isin(fingerprints, repeated)).tolist():
        groups.setdefault(int(fingerprints[position]), {})[sample_pass.samples[position]] = None
    # A sampler may draw one index twice, which is not a copy in the data.
    copies = [sorted_unique(group) for group in groups.values() if len(group) > 1]
    return Duplicates(by_file, sorted_unique(copies))


def find_overlap(own: SamplePass, other: SamplePass, way: Way) -> Overlap:
    import numpy as np

    mine, theirs = _fingerprints(own, way), _fingerprints(other, way)
    distinct, first_positions = np.unique(theirs, return_index=True)
    if way == "prompt":
        prompts, answers = np.unique(mine[np.isin(mine, distinct)], return_counts=True)
        mine = np.where(np.isin(mine, prompts[answers > _MAX_ANSWERS_PER_PROMPT]), 0, mine)
    positions = np.flatnonzero(np.isin(mine, distinct) & (mine != 0)).tolist()
    matches = first_positions[np.searchsorted(distinct, mine[positions])].tolist()
    pairs = [(other.samples[b], own.samples[a]) for a, b in zip(positions, matches, strict=True)]
    shared = {other.samples[b] for b in np.flatnonzero(np.isin(theirs, mine[positions])).tolist()}
    samples = sorted_unique([a for _, a in pairs])
    return Overlap(way, sorted_unique(pairs), samples, len(shared), other.checked)


def workers_share_inputs(stream: SamplePass, *workers: int) -> bool:
    """Whether two workers of a stream yielded the same inputs."""
    import numpy as np

    first, second = (np.asarray(stream.inputs)[np.asarray(stream.worker_ids) == w] for w in workers)
    # A stream of few distinct values also overlaps with itself.
    is_varied = count_distinct(first) >= max(2, len(first) / 2)
    shared = int(np.isin(second, first).sum())
    return is_varied and shared >= _MIN_SHARE * min(len(first), len(second))


def workers_share_ids(stream: SamplePass, *workers: int) -> bool:
    """Whether they yielded the same unique ids or paths, which augmentation does not change."""
    first, second = (set(stream.tags[worker]) for worker in workers)
    are_unique = len(first) + len(second) == sum(len(stream.tags[worker]) for worker in workers)
    needed = max(_MIN_SHARED_IDS, _MIN_SHARE * min(len(first), len(second)))
    return are_unique and len(first & second) >= needed
