"""Samples with equal inputs: within a split, across splits, and across workers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainvet.core.paths import path_text
from trainvet.core.text import count, listing, percent
from trainvet.findings.finding import Finding
from trainvet.loaders.sample_pass.observations import MOST_SAMPLES_LISTED, in_order
from trainvet.loaders.sample_pass.totals import SamplePass

_EXAMPLES = 3
_LEAST_SHARED = 0.9


def _prints(sample_pass: SamplePass) -> Any:
    return np.frombuffer(sample_pass.inputs, np.uint64)


def file_fingerprints(sample_pass: SamplePass) -> Any:
    """Augmentation hides copies, but not in the files behind them. None unless each has its own."""
    contents, paths = np.frombuffer(sample_pass.files, np.uint64).reshape(-1, 2).T
    is_one_each = len(_distinct(paths)[0]) >= _LEAST_SHARED * sample_pass.distinct > 0
    return contents if is_one_each else None


def _distinct(prints: Any) -> tuple[Any, Any, Any]:
    """Each fingerprint with its first place and its count. 0 stands for none, and is left out."""
    found, first, counts = np.unique(prints, return_index=True, return_counts=True)
    start = int(len(found) > 0 and found[0] == 0)
    return found[start:], first[start:], counts[start:]


def _compared(sample_pass: SamplePass, files: Any) -> str:
    names = [path_text(f.path) for f in sample_pass.fields.values() if f.role == "input" and f.path]
    return f" Compared: {listing(names)}; --input names others." if names and files is None else ""


def has_few_values(sample_pass: SamplePass) -> bool:
    """A row of a few categories equals others by nature."""
    inputs = [field for field in sample_pass.fields.values() if field.role == "input"]
    are_plain = all(set(field.extents) <= {0} for field in inputs)
    return are_plain and len(_distinct(_prints(sample_pass))[0]) < sample_pass.distinct / 4


def duplicates(sample_pass: SamplePass, files: Any = None) -> tuple[Finding | None, list[Any]]:
    """The finding, and some of the samples in it, each beside its twin."""
    prints = _prints(sample_pass) if files is None else files
    ordered = np.sort(prints)
    repeated = np.unique(ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)])
    del ordered
    groups: dict[int, dict[Any, None]] = {}
    for position in np.flatnonzero(np.isin(prints, repeated)).tolist() if len(repeated) else ():
        groups.setdefault(int(prints[position]), {})[sample_pass.samples[position]] = None
    # A sampler may draw one index twice, which is no copy in the data.
    twins = in_order(in_order(group) for group in groups.values() if len(group) > 1)
    if not twins:
        return None, []
    copies = sum(len(group) - 1 for group in twins)
    examples = [" = ".join(map(str, g[:4])) + " = …" * (len(g) > 4) for g in twins[: _EXAMPLES + 1]]
    examples[_EXAMPLES:] = ["…"] * (len(twins) > _EXAMPLES)
    what = "input" if files is None else "file content"
    message = (
        f"{copies:,} of {count(sample_pass.checked, 'sample')} ({percent(copies, sample_pass.checked)}) "
        f"{'has' if copies == 1 else 'have'} the same {what} as another: {'; '.join(examples)}"
    )
    hint = f"Copies count twice, and may have other labels.{_compared(sample_pass, files)}"
    samples = in_order(sample for group in twins for sample in group)[:MOST_SAMPLES_LISTED]
    shown = [sample for group in twins[:_EXAMPLES] for sample in group[:2]]
    return Finding("duplicates", "warning", message, hint, samples=samples), shown


def leak(
    sample_pass: SamplePass, name: str, other: SamplePass, other_name: str, files: Any = None
) -> Finding | None:
    """`files` has the file prints of both, where those are to be compared."""
    mine, others = files or (_prints(sample_pass), _prints(other))
    theirs, first, _ = _distinct(others)
    positions = np.flatnonzero(np.isin(mine, theirs)).tolist()
    if not positions:
        return None
    matches = first[np.searchsorted(theirs, mine[positions])].tolist()
    pairs = in_order(
        (other.samples[b], sample_pass.samples[a]) for a, b in zip(positions, matches, strict=True)
    )
    leaked = len(
        {other.samples[p] for p in np.flatnonzero(np.isin(others, mine[positions])).tolist()}
    )
    examples = [f"{other_name}[{b}] equals {name}[{a}]" for b, a in pairs[:_EXAMPLES]]
    more = f", and {len(pairs) - _EXAMPLES:,} more" if len(pairs) > _EXAMPLES else ""
    share = f"{leaked:,} of the {other.checked:,} read from {other_name}"
    share += f" ({percent(leaked, other.checked)})" + ", by their files" * bool(files)
    hint = (
        f"The score is then too good. Split by source or by group.{_compared(sample_pass, files)}"
    )
    samples = in_order(a for _, a in pairs)[:MOST_SAMPLES_LISTED]
    return Finding("leak", "warning", f"{listing(examples)}{more}: {share}", hint, samples=samples)


def worker_duplicates(
    sample_pass: SamplePass, declared: int | None, is_random: bool
) -> Iterator[str]:
    """Evidence that a stream's workers read the same data. `declared` is its length."""
    prints, readers = _prints(sample_pass), np.frombuffer(sample_pass.readers, np.uint16)
    workers = np.unique(readers)
    if len(workers) < 2:
        return
    first, second = (prints[readers == worker] for worker in workers[:2])
    shortest = min(len(first), len(second))
    # A stream of few distinct values overlaps with itself too.
    is_varied = len(_distinct(first)[0]) >= max(2, len(first) / 2)
    if is_varied and np.isin(second, first).sum() >= _LEAST_SHARED * shortest:
        yield f"{sample_pass.checked:,} yielded, {len(_distinct(prints)[0]):,} distinct"
    tags = [set(sample_pass.tags[int(worker)]) for worker in workers[:2]]
    are_names = all(
        len(t) == len(sample_pass.tags[int(w)]) > 2 for t, w in zip(tags, workers, strict=False)
    )
    # Under augmentation only ids and paths tell; a few distinct labels could agree by chance.
    if (
        is_random
        and are_names
        and len(tags[0] & tags[1]) >= max(8, _LEAST_SHARED * min(map(len, tags)))
    ):
        yield f"{sample_pass.checked:,} yielded, and each worker gives the same ids"
    if sample_pass.is_complete and declared and sample_pass.checked == declared * len(workers):
        yield f"{sample_pass.checked:,} yielded by a dataset of length {declared:,}"
