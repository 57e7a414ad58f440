"""The checks of `plan` on a script's models and optimizers, with what the run has shown."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainvet.checks.loop.stray_layers import stray_layer
from trainvet.checks.loop.wording import unless_crashed
from trainvet.checks.setup import CHECKS
from trainvet.checks.setup.precision import LOW_PRECISION
from trainvet.findings import Finding, Outcomes, Skipped
from trainvet.loop.objects.optimized import excused_parameters, joint_model, untrained_strays
from trainvet.loop.recording.recorder import Recorder
from trainvet.setups.setup import Setup


def check_setups(recorder: Recorder) -> Outcomes:
    if not recorder.parts.models:
        return [Skipped("the set-up", "no module was called")]
    found: dict[str, Finding] = {}
    for setup in _setups(recorder):
        # What plan skips is either known here, or is about its own options.
        for finding in (outcome for outcome in CHECKS.run(setup) if isinstance(outcome, Finding)):
            is_about_rate = finding.code == LOW_PRECISION.code and finding.severity != "error"
            if is_about_rate and setup.scheduler is None:  # the script may yet raise the rate
                continue
            if finding.message not in found or finding.severity == "error":
                found[finding.message] = finding
    if not recorder.gradients.ever:
        return [
            *found.values(),
            Skipped("not-optimized", unless_crashed(recorder, "no parameter has had a gradient")),
        ]
    strays = (f for calls in untrained_strays(recorder) for f in stray_layer(calls, recorder))
    return [*found.values(), *strays]


def _setups(recorder: Recorder) -> Iterator[Setup]:
    model: Any = joint_model(recorder)
    excused = excused_parameters(recorder, model)
    for setup in recorder.parts.setups() or [Setup(model)]:
        yield replace(setup, model=model, others=setup.other_optimizers, excused=excused)
