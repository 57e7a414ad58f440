"""Words for a place other than a finding's own line."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainvet.loop.frames import Site
    from trainvet.loop.recording.recorder import Recorder


def in_layer(recorder: Recorder, site: Site) -> str:
    """Return text such as " in `encoder.norm`", or none for the model itself."""
    name = recorder.origin(site, "forward").module
    if not name:
        return ""
    return f" in layer {name} of the Sequential" if name.isdigit() else f" in `{name}`"


def at_line(recorder: Recorder, site: Site, own: Site) -> str:
    """Return text such as " at model.py:24", or none for the finding's own line."""
    return f" at {recorder.place(site)}" if site.file and site[:2] != own[:2] else ""
