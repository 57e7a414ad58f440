"""Names for the slots of a tuple."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainvet.core.errors import TrainvetError
from trainvet.core.words import count


def slot_names(names: str | Sequence[str]) -> list[str]:
    listed = [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)
    if names and (not all(listed) or len(set(listed)) < len(listed)):
        raise TrainvetError("usage", "--names has an empty or a repeated name", "Name each once.")
    return listed if names else []


def named(batch: Any, names: str | Sequence[str]) -> Any:
    listed = slot_names(names)
    if not listed:
        return batch
    if not isinstance(batch, tuple | list):
        message = f"--names is for a tuple or a list, and the batch is a {type(batch).__name__}"
        raise TrainvetError("usage", message, "Leave it out.")
    if len(batch) != len(listed):
        message = f"--names gives {count(len(listed), 'name')} for {count(len(batch), 'slot')}"
        slots = ", ".join(type(slot).__name__ for slot in batch[:20])
        raise TrainvetError("usage", message, f"The slots hold: {slots}.")
    return dict(zip(listed, batch, strict=True))
