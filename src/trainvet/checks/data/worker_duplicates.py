"""Iterable datasets that are not sharded between the workers."""

from trainvet.findings import FindingType, Outcomes, check
from trainvet.loaders import overlap
from trainvet.loaders.probed_loader import TRIAL_WORKERS, ProbedLoader

WORKER_DUPLICATES = FindingType(
    "worker-duplicates",
    "error",
    cause="Each worker of an iterable dataset yields all of it.",
    cure="In __iter__, shard the data by torch.utils.data.get_worker_info().",
    note="a dataset without a loader was tried with workers",
)


@check
def worker_duplicates(probed: ProbedLoader) -> Outcomes:
    if not probed.source.is_stream:
        return
    if evidence := evidence_of_no_sharding(probed):
        message = f"{evidence}: each worker reads everything"
        if probed.pass_with_workers:
            yield WORKER_DUPLICATES(f"with {TRIAL_WORKERS} workers, {message}", severity="note")
        else:
            yield WORKER_DUPLICATES(message)
    elif probed.stream_varies and len((probed.pass_with_workers or probed.sample_pass).tags) > 1:
        reason = "none were seen, but the stream is random, which can hide them"
        yield WORKER_DUPLICATES.skipped(reason)
    elif probed.source.workers > probed.sample_pass.settings.processes:
        yield WORKER_DUPLICATES.skipped("--timeout 0 reads without workers")


def evidence_of_no_sharding(probed: ProbedLoader) -> str | None:
    sample_pass = probed.pass_with_workers or probed.sample_pass
    workers = sorted(set(sample_pass.worker_ids))
    if len(workers) < 2:
        return None
    yielded, declared = f"{sample_pass.checked:,} yielded", probed.source.dataset_len
    if overlap.workers_share_inputs(sample_pass, *workers[:2]):
        return f"{yielded}, {overlap.count_distinct(sample_pass.inputs):,} distinct"
    if probed.stream_varies and overlap.workers_share_ids(sample_pass, *workers[:2]):
        return f"{yielded}, and each worker gives the same ids"
    if sample_pass.is_complete and declared and sample_pass.checked == declared * len(workers):
        return f"{yielded} by a dataset of length {declared:,}"
    return None
