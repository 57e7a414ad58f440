"""Samples with equal inputs: within a split, across splits, and across workers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainvet.core.paths import path_text
from trainvet.core.text import count, listing, percent
from trainvet.findings.finding import Finding
from trainvet.loaders.sample_pass.observations import MOST_SAMPLES_LISTED, in_order
from trainvet.loaders.sample_pass.totals import Survey

_EXAMPLES = 3
_LEAST_SHARED = 0.9


def _prints(survey: Survey) -> Any:
    return np.frombuffer(survey.inputs, np.uint64)


def file_prints(survey: Survey) -> Any:
    """Augmentation hides copies, but not in the files behind them. None unless each has its own."""
    contents, paths = np.frombuffer(survey.files, np.uint64).reshape(-1, 2).T
    is_one_each = len(_distinct(paths)[0]) >= _LEAST_SHARED * survey.distinct > 0
    return contents if is_one_each else None


def _distinct(prints: Any) -> tuple[Any, Any, Any]:
    """Each fingerprint with its first place and its count. 0 stands for none, and is left out."""
    found, first, counts = np.unique(prints, return_index=True, return_counts=True)
    start = int(len(found) > 0 and found[0] == 0)
    return found[start:], first[start:], counts[start:]


def _compared(survey: Survey, files: Any) -> str:
    names = [path_text(f.path) for f in survey.fields.values() if f.role == "input" and f.path]
    return f" Compared: {listing(names)}; --input names others." if names and files is None else ""


def has_few_values(survey: Survey) -> bool:
    """A row of a few categories equals others by nature."""
    inputs = [field for field in survey.fields.values() if field.role == "input"]
    are_plain = all(set(field.extents) <= {0} for field in inputs)
    return are_plain and len(_distinct(_prints(survey))[0]) < survey.distinct / 4


def duplicates(survey: Survey, files: Any = None) -> tuple[Finding | None, list[Any]]:
    """The finding, and some of the samples in it, each beside its twin."""
    prints = _prints(survey) if files is None else files
    ordered = np.sort(prints)
    repeated = np.unique(ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)])
    del ordered
    groups: dict[int, dict[Any, None]] = {}
    for place in np.flatnonzero(np.isin(prints, repeated)).tolist() if len(repeated) else ():
        groups.setdefault(int(prints[place]), {})[survey.samples[place]] = None
    # A sampler may draw one index twice, which is no copy in the data.
    twins = in_order(in_order(group) for group in groups.values() if len(group) > 1)
    if not twins:
        return None, []
    copies = sum(len(group) - 1 for group in twins)
    examples = [" = ".join(map(str, g[:4])) + " = …" * (len(g) > 4) for g in twins[: _EXAMPLES + 1]]
    examples[_EXAMPLES:] = ["…"] * (len(twins) > _EXAMPLES)
    what = "input" if files is None else "file content"
    message = (
        f"{copies:,} of {count(survey.checked, 'sample')} ({percent(copies, survey.checked)}) "
        f"{'has' if copies == 1 else 'have'} the same {what} as another: {'; '.join(examples)}"
    )
    hint = f"Copies count twice, and may have other labels.{_compared(survey, files)}"
    samples = in_order(sample for group in twins for sample in group)[:MOST_SAMPLES_LISTED]
    shown = [sample for group in twins[:_EXAMPLES] for sample in group[:2]]
    return Finding("duplicates", "warning", message, hint, samples=samples), shown


def leak(
    survey: Survey, name: str, other: Survey, other_name: str, files: Any = None
) -> Finding | None:
    """`files` has the file prints of both, where those are to be compared."""
    mine, others = files or (_prints(survey), _prints(other))
    theirs, first, _ = _distinct(others)
    places = np.flatnonzero(np.isin(mine, theirs)).tolist()
    if not places:
        return None
    matches = first[np.searchsorted(theirs, mine[places])].tolist()
    pairs = in_order(
        (other.samples[b], survey.samples[a]) for a, b in zip(places, matches, strict=True)
    )
    leaked = len({other.samples[p] for p in np.flatnonzero(np.isin(others, mine[places])).tolist()})
    examples = [f"{other_name}[{b}] equals {name}[{a}]" for b, a in pairs[:_EXAMPLES]]
    more = f", and {len(pairs) - _EXAMPLES:,} more" if len(pairs) > _EXAMPLES else ""
    share = f"{leaked:,} of the {other.checked:,} read from {other_name}"
    share += f" ({percent(leaked, other.checked)})" + ", by their files" * bool(files)
    hint = f"The score is then too good. Split by source or by group.{_compared(survey, files)}"
    samples = in_order(a for _, a in pairs)[:MOST_SAMPLES_LISTED]
    return Finding("leak", "warning", f"{listing(examples)}{more}: {share}", hint, samples=samples)


def worker_duplicates(survey: Survey, declared: int | None, is_random: bool) -> Iterator[str]:
    """Evidence that a stream's workers read the same data. `declared` is its length."""
    prints, readers = _prints(survey), np.frombuffer(survey.readers, np.uint16)
    workers = np.unique(readers)
    if len(workers) < 2:
        return
    first, second = (prints[readers == worker] for worker in workers[:2])
    shortest = min(len(first), len(second))
    # A stream of few distinct values overlaps with itself too.
    is_varied = len(_distinct(first)[0]) >= max(2, len(first) / 2)
    if is_varied and np.isin(second, first).sum() >= _LEAST_SHARED * shortest:
        yield f"{survey.checked:,} yielded, {len(_distinct(prints)[0]):,} distinct"
    tags = [set(survey.tags[int(worker)]) for worker in workers[:2]]
    are_names = all(
        len(t) == len(survey.tags[int(w)]) > 2 for t, w in zip(tags, workers, strict=False)
    )
    # Under augmentation only ids and paths tell; a few distinct labels could agree by chance.
    if (
        is_random
        and are_names
        and len(tags[0] & tags[1]) >= max(8, _LEAST_SHARED * min(map(len, tags)))
    ):
        yield f"{survey.checked:,} yielded, and each worker gives the same ids"
    if survey.is_complete and declared and survey.checked == declared * len(workers):
        yield f"{survey.checked:,} yielded by a dataset of length {declared:,}"
