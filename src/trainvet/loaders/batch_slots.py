"""Naming the items of a tuple batch, and regrouping samples that failed to collate."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainvet.core.errors import UsageError
from trainvet.core.text import count


def slot_names(names: str | Sequence[str]) -> list[str]:
    listed = [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)
    if names and (not all(listed) or len(set(listed)) < len(listed)):
        raise UsageError("--names has an empty or a repeated name", "Name each once.")
    return listed if names else []


class Uncollated(list[Any]):
    """The samples of a batch that torch's default collate function could not join."""

    reason = ""


def lists_by_field(batch: Any) -> Any:
    """Rearrange uncollated samples like a batch, with a list for each field."""
    if not isinstance(batch, Uncollated):
        return batch
    if all(isinstance(sample, Mapping) and sample.keys() == batch[0].keys() for sample in batch):
        return {key: [sample[key] for sample in batch] for key in batch[0]}
    if all(isinstance(sample, tuple) and len(sample) == len(batch[0]) for sample in batch):
        return tuple(map(list, zip(*batch, strict=True)))
    return list(batch)


def name_slots(batch: Any, names: str | Sequence[str]) -> Any:
    """Turn a tuple into a dict with these keys. Without names, return the batch unchanged."""
    listed = slot_names(names)
    if not listed:
        return batch
    if not isinstance(batch, tuple | list):
        message = f"--names is for a tuple or a list, and the batch is a {type(batch).__name__}"
        raise UsageError(message, "Leave it out.")
    if len(batch) != len(listed):
        message = f"--names gives {count(len(listed), 'name')} for {count(len(batch), 'slot')}"
        slots = ", ".join(type(slot).__name__ for slot in batch[:20])
        raise UsageError(message, f"The slots hold: {slots}.")
    return dict(zip(listed, batch, strict=True))
