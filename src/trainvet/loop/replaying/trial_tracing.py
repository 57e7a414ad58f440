"""What looks at a trial's operations: the tracer or, if a NaN would end the script, a stopgap."""

from torch import Tensor

from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.replaying.trials import Trial
from trainvet.loop.tracing.cause import Cause
from trainvet.loop.tracing.nan_replacer import Stopgap
from trainvet.loop.tracing.tracer import Tracer


class Instruments:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.tracer = Tracer(recorder)
        self.unmarked: list[dict[str, Tensor]] = []  # the fields of batches; any thread may add one
        self._stopgap: Stopgap | None = None
        self._has_stopgap = False

    def start(self, trial: Trial, fatal: Cause | None) -> None:
        """`fatal` is the incident's cause, if the script does not survive it."""
        self._has_stopgap = self.tracer.is_idle = False
        if fatal and fatal.origin.phase == "forward" and trial.batch == "mixed":
            self._stopgap = self._stopgap or Stopgap(self._recorder, fatal)
            self._stopgap.start()
            self._has_stopgap, self.unmarked = True, []
            return
        self.tracer.start()
        while self.unmarked:
            self.tracer.mark_inputs(self.unmarked.pop())

    def stop(self) -> None:
        self.unmarked = []
        self.tracer.stop()
        self.tracer.reset()
        if self._stopgap:
            self._stopgap.stop()

    @property
    def has_intervened(self) -> bool:
        return bool(self._has_stopgap and self._stopgap and self._stopgap.went_wrong)

    def forget_intervention(self) -> None:
        if self._stopgap:
            self._stopgap.reset()
