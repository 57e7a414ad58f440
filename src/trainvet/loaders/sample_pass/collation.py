"""Finding the samples that make a batch fail to collate.

They are found by trying, and not by their shapes, since a collate function may pad some fields.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from trainvet.conventions.field_roles import ANY_ITEM
from trainvet.core.tree import Path
from trainvet.loaders.sample_pass.observations import Observation
from trainvet.loaders.samples.fields import Field, Form
from trainvet.loaders.samples.leaves import Leaf
from trainvet.user_code.tracebacks import Failure

_MAX_GROUPS_TRIED = 8
_MAX_DEPTH = 8
_Collate = Callable[[list[Any]], Any]


class CollateFailure(NamedTuple):
    """A sample fails even with itself, differs in one field, or is only in a batch that fails.

    "first" is one that fails with itself, but has passed behind another sample.
    """

    how: Literal["alone", "first", "differs", "together"]
    failure: Failure
    # Where it differs: its own form, and that of most others. None is a missing field.
    form: Form | None = None
    usual: Form | None = None
    # Where it fails with itself: the field that does, and whether that is None.
    path: Path = ()
    is_none: bool = False

    def observed(self, sample: Any, file: str | None) -> Observation:
        return Observation(self, (sample,), file, self.path or None, variant=self.how)


class FailedBatch(NamedTuple):
    failure: Failure
    # These have an entry for each position in the batch.
    samples: list[Any]
    files: list[str | None]
    forms: list[dict[Path, Form]]
    # These hold positions.
    groups: list[list[int]]  # each of which collates
    fail_alone: dict[int, CollateFailure]


def _failure_of(collate: _Collate, *items: Any) -> Failure | None:
    try:
        collate(list(items))
    except Exception as error:
        return Failure.of(error)
    return None


def _failure_alone(collate: _Collate, item: Any, is_custom: bool) -> CollateFailure | None:
    """Return the failure of collating a sample with itself, and its field if it can be found."""
    if not (failure := _failure_of(collate, item, item)):
        return None
    path: Path = ()
    while not is_custom and isinstance(item, Mapping | tuple | list) and len(path) < _MAX_DEPTH:
        parts = item.items() if isinstance(item, Mapping) else enumerate(item)
        if not (found := next((p for p in parts if _failure_of(collate, p[1], p[1])), None)):
            break
        path, item = (*path, found[0]), found[1]
    return CollateFailure("alone", failure, path=path, is_none=bool(path) and item is None)


def fails_as_first(collate: _Collate, item: Any, leaves: list[Leaf]) -> CollateFailure | None:
    """Return the failure of a None that torch accepts only behind another sample, or None."""
    for leaf in leaves:
        if leaf.node is None:
            fact = _failure_alone(collate, item, is_custom=False)
            return fact and fact._replace(how="first")
    return None


def group_by_collating(
    collate: _Collate, items: list[Any], is_custom: bool
) -> tuple[list[list[int]], dict[int, CollateFailure]]:
    """Return the groups of positions that collate together, and the positions that fail alone."""

    def failure_of(*positions: int) -> Failure | None:
        return _failure_of(collate, *(items[position] for position in positions))

    groups: list[list[int]] = []
    fail_alone = {}
    for position in range(len(items)):
        if fact := _failure_alone(collate, items[position], is_custom):
            fail_alone[position] = fact
            continue
        for group in groups[:_MAX_GROUPS_TRIED]:
            # Both ways round: the default collate function takes its keys from the first sample.
            if not (failure_of(group[0], position) or failure_of(position, group[0])):
                group.append(position)
                break
        else:
            groups.append([position])
    return groups, fail_alone


def explain(batch: FailedBatch, fields: Mapping[Path, Field]) -> Iterator[Observation]:
    """Yield the samples to blame. `fields`, of the whole pass, show which form is the usual one."""
    for position, fact in batch.fail_alone.items():
        yield fact.observed(batch.samples[position], batch.files[position])
    path = _dividing_field(batch)
    if path is None:
        if len(batch.groups) > 1 or not batch.fail_alone:
            samples = tuple(batch.samples[position] for group in batch.groups for position in group)
            yield Observation(CollateFailure("together", batch.failure), samples)
        return
    counts: Counter[Form | None] = Counter()
    if path in fields:
        counts.update(fields[path].forms)
        total = max(field.count for field in fields.values() if ANY_ITEM not in field.path)
        counts[None] = total - fields[path].count
    forms = [sample_forms.get(path) for sample_forms in batch.forms]
    usual = forms[max(batch.groups, key=lambda group: (counts[forms[group[0]]], len(group)))[0]]
    for position in (p for group in batch.groups for p in group if forms[p] != usual):
        fact = CollateFailure("differs", batch.failure, forms[position], usual)
        yield Observation(fact, (batch.samples[position],), batch.files[position], path)


def _dividing_field(batch: FailedBatch) -> Path | None:
    """Return the least varied field that differs between the groups and never within one."""
    variety = {}
    for path in dict.fromkeys(path for group in batch.groups for path in batch.forms[group[0]]):
        forms = [{batch.forms[position].get(path) for position in group} for group in batch.groups]
        if all(len(found) == 1 for found in forms) and len(set().union(*forms)) > 1:
            variety[path] = len(set().union(*forms))
    return min(variety, key=variety.__getitem__, default=None)
