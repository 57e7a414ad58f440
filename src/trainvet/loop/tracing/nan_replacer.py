"""Keeps a script alive that would die on seeing a NaN, so that other batches can be tried."""

import math
from typing import Any

from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tracing.calls import CallSite
from trainvet.loop.tracing.cause import Cause
from trainvet.loop.tracing.mode import OperatorMode
from trainvet.loop.tracing.operation import STAND_IN, Operation, floats_of


class NanReplacer(OperatorMode):  # type: ignore[no-untyped-call]
    """Watches one cause. If it recurs, `went_wrong` is set and its bad values are replaced."""

    def __init__(self, recorder: Recorder, cause: Cause) -> None:
        super().__init__(recorder)
        self._cause = cause
        self.went_wrong = False

    def reset(self) -> None:
        self.went_wrong = False

    def run(self, operation: Operation, call: CallSite) -> Any:
        result, cause = operation.run(), self._cause
        if operation.kernel != cause.kernel or self.locator.origin(call) != cause.origin:
            return result
        # Later outputs are for backward, and may hold -Inf in a healthy step, as CTC's do.
        if operation.outputs and (values := floats_of(operation.outputs[0])) is not None:
            spares_masks = cause.kind == "masked" and math.isnan(cause.value)
            bad = values.isnan() if spares_masks else ~values.isfinite()
            self.went_wrong |= bool(bad.any())
            values.masked_fill_(bad, STAND_IN)
        return result
