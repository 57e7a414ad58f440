"""Layers that get gradients inside a model, and that nothing trains."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainvet.checks.setup.unregistered import UNREGISTERED_MODULE
from trainvet.findings import Finding

if TYPE_CHECKING:
    from trainvet.loop.observers.stray_layers import StrayCall
    from trainvet.loop.recording.recorder import Recorder


def stray_layer(calls: list[StrayCall], recorder: Recorder) -> Iterator[Finding]:
    """Tell of an unregistered layer, given all its calls from one line."""
    first, last = calls[0], calls[-1]
    kind = type(first.layer).__name__
    if first.forward == last.forward:
        return
    if any(call.layer is first.layer for call in calls if call.forward == last.forward):
        message = f"the model calls a {kind} that is none of its modules, so that is not trained, "
        message += "saved or moved with it"
        hint = "Make it an attribute of the model. A class that holds layers must be an nn.Module."
    else:
        message = f"a new {kind} is built in each forward pass, so it never learns"
        hint = "Build it once in `__init__`, as an attribute of the model."
    yield UNREGISTERED_MODULE(message, hint=hint, origin=recorder.origin(first.site, "forward"))
