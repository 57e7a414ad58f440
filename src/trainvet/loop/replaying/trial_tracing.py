"""What looks at a trial's operations: the tracer or, if a NaN would end the script, a replacer."""

from torch import Tensor

from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.replaying.trials import Trial
from trainvet.loop.tracing.cause import Cause
from trainvet.loop.tracing.nan_replacer import NanReplacer
from trainvet.loop.tracing.tracer import Tracer


class TrialTracing:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.tracer = Tracer(recorder)
        self.unmarked: list[dict[str, Tensor]] = []  # the fields of batches; any thread may add one
        self._replacer: NanReplacer | None = None
        self._is_replacing = False

    def start(self, trial: Trial, fatal: Cause | None) -> None:
        """Start to trace. `fatal` is the incident's cause, if the script does not survive it."""
        self._is_replacing = self.tracer.is_idle = False
        if fatal and fatal.origin.phase == "forward" and trial.batch == "mixed":
            self._replacer = self._replacer or NanReplacer(self._recorder, fatal)
            self._replacer.start()
            self._is_replacing, self.unmarked = True, []
            return
        self.tracer.start()
        while self.unmarked:
            self.tracer.mark_inputs(self.unmarked.pop())

    def stop(self) -> None:
        self.unmarked = []
        self.tracer.stop()
        self.tracer.reset()
        if self._replacer:
            self._replacer.stop()

    @property
    def has_intervened(self) -> bool:
        return bool(self._is_replacing and self._replacer and self._replacer.went_wrong)

    def forget_intervention(self) -> None:
        if self._replacer:
            self._replacer.reset()
