"""Phrases that several checks share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainvet.core.text import listing

if TYPE_CHECKING:
    from trainvet.loop.frames import Site
    from trainvet.loop.recording.recorder import Recorder


CRASHED = "it crashed first"


def in_layer(recorder: Recorder, site: Site) -> str:
    """Return text such as " in `encoder.norm`", or none for the model itself."""
    name = recorder.origin(site, "forward").module
    if not name:
        return ""
    return f" in layer {name} of the Sequential" if name.isdigit() else f" in `{name}`"


def at_line(recorder: Recorder, site: Site, own: Site) -> str:
    """Return text such as " at model.py:24", or none for the finding's own line."""
    return f" at {recorder.place(site)}" if site.file and site[:2] != own[:2] else ""


def on_batch(samples: Sequence[object], max_items: int = 5) -> str:
    return f"on the batch of samples {listing(list(map(str, samples)), max_items)}"


def unless_crashed(recorder: Recorder, reason: str) -> str:
    """Return why the run was too short for a check. After a crash, all give the same reason."""
    return CRASHED if recorder.has_crashed else reason
