"""Finding the samples that make a batch fail to collate.

They are found by trying, and not by their shapes, since a collate function may pad some fields.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainvet.conventions.field_roles import ANY_ITEM
from trainvet.core.text import shape_text
from trainvet.core.tree import Path
from trainvet.loaders.fields import Field, Form
from trainvet.loaders.sample_pass.observations import Fault
from trainvet.user_code.tracebacks import Failure

_MOST_CAMPS = 8
_ADVICE = "Make the samples alike (resize, or convert to RGB), or pad them in a collate_fn."


class Member(NamedTuple):
    sample: Any
    file: str | None
    forms: dict[Path, Form]


class Clash(NamedTuple):
    """A batch that failed, split into camps that each collate."""

    failure: Failure
    camps: list[list[Member]]
    loners: list[tuple[Member, Failure]]  # which fail even by themselves


def diagnose(
    collate: Callable[[list[Any]], Any],
    items: Sequence[Any],
    members: Sequence[Member],
    failure: Failure,
) -> Clash:
    def attempt(*positions: int) -> Failure | None:
        try:
            collate([items[position] for position in positions])
        except Exception as error:
            return Failure.of(error)
        return None

    camps: list[list[int]] = []
    loners = []
    for position, member in enumerate(members):
        if alone := attempt(position, position):
            loners.append((member, alone))
            continue
        # Both ways round: the default collate takes its keys from the first sample.
        fitting = (
            c
            for c in camps[:_MOST_CAMPS]
            if not (attempt(c[0], position) or attempt(position, c[0]))
        )
        if camp := next(fitting, None):
            camp.append(position)
        else:
            camps.append([position])
    return Clash(failure, [[members[position] for position in camp] for camp in camps], loners)


def faults_of(clash: Clash, fields: Mapping[Path, Field]) -> Iterator[Fault]:
    """`fields` tell which camp is the usual one, where the batch alone cannot."""
    for member, failure in clash.loners:
        text = f"cannot be collated even with itself: {failure.text}"
        hint = failure.hint("Give tensors, numbers or strings, or a collate_fn that takes this.")
        yield Fault(
            "collate-error", "error", (member.sample,), text, hint, file=member.file, kind="alone"
        )
    if len(clash.camps) < 2:
        if not clash.loners:
            yield _of_whole_batch(clash)
        return
    path = _dividing_field(clash.camps)
    if path is None:
        yield _of_whole_batch(clash)
        return
    forms: Counter[Form | None] = Counter()
    if path in fields:
        forms.update(fields[path].forms)
        samples = max(field.count for field in fields.values() if ANY_ITEM not in field.path)
        forms[None] = samples - fields[path].count
    usual = max(clash.camps, key=lambda camp: (forms[camp[0].forms.get(path)], len(camp)))
    theirs = usual[0].forms.get(path)
    for member in (member for camp in clash.camps if camp is not usual for member in camp):
        mine = member.forms.get(path)
        if mine == theirs:
            continue
        text = f"is {_form_text(mine, theirs)}, the others {_form_text(theirs, mine)}"
        hint = clash.failure.hint(
            f"{_ADVICE} Collating raised {clash.failure.text.split(', but got')[0]}."
        )
        yield Fault(
            "collate-error", "error", (member.sample,), text, hint, path, member.file, field=path
        )


def _of_whole_batch(clash: Clash) -> Fault:
    samples = tuple(member.sample for camp in clash.camps for member in camp)
    text = f"cannot be collated together: {clash.failure.text}"
    return Fault("collate-error", "error", samples, text, clash.failure.hint(_ADVICE), kind="batch")


def _dividing_field(camps: list[list[Member]]) -> Path | None:
    """One that differs between camps and never within one; of those, the one that varies least."""
    paths = dict.fromkeys(path for camp in camps for path in camp[0].forms)
    variety = {}
    for path in paths:
        forms = [{member.forms.get(path) for member in camp} for camp in camps]
        if all(len(found) == 1 for found in forms) and len(set().union(*forms)) > 1:
            variety[path] = len(set().union(*forms))
    return min(variety, key=variety.__getitem__, default=None)


def _form_text(form: Form | None, other: Form | None) -> str:
    if form is None:
        return "without it"
    dtype, shape = form
    if not shape:
        return dtype
    is_same_dtype = other is not None and other[0] == dtype
    return shape_text(shape) if is_same_dtype else f"{dtype} {shape_text(shape)}"
