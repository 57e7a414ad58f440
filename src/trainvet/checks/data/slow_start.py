"""Workers that take long to start in each epoch."""

from trainvet.core.text import rounded
from trainvet.findings import FindingType, Outcomes, check
from trainvet.loaders.probed_loader import ProbedLoader

SLOW_START = FindingType(
    "slow-start",
    "note",
    cause="Each epoch waits over half a second for its workers to start.",
    cure="Workers are restarted for each epoch. Pass persistent_workers=True to keep them.",
)
_MAX_WAIT = 0.5  # seconds, beyond the time for loading batches


@check
def slow_start(probed: ProbedLoader) -> Outcomes:
    source, probe, sample_pass = probed.source, probed.probe, probed.sample_pass
    if source.loader is not None and not probe:
        reason = "the stream fails" if source.is_stream else "no batch loaded without errors"
        yield SLOW_START.skipped(reason)
    if not probe or probe.error or len(probe.first_batch_seconds) < 2:
        return
    size = len(sample_pass.valid_batch or ()) or source.loader.batch_size or 1
    usual, waited = size * sample_pass.seconds_per_sample, min(probe.first_batch_seconds)
    if source.workers and not source.loader.persistent_workers and waited - 2 * usual > _MAX_WAIT:
        message = f"each epoch waits {rounded(waited, 2)} s for its first batch"
        yield SLOW_START(f"{message}, which takes {rounded(usual, 2)} s to load")
