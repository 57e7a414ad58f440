"""Ranks whose weights drift apart, or that read the same samples."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainvet.core.text import count, listing, rounded
from trainvet.findings import Finding, FindingType, Outcomes, Severity, check
from trainvet.loop.ranks.traces import Moment, Ranks, Read, Trace, Use, Weight

RANKS_DIFFER = FindingType(
    "ranks-differ",
    "error",
    cause="The ranks of a distributed run learn different weights, or read the same samples.",
    cure="Call the model through its DDP wrapper, and give each rank its own share of the data.",
    warning="no misuse of DDP is seen, so the script may mean it or make up for it later",
    note="each rank has started some layers of its own, beside those that they share",
)
_CAUSES: dict[Use, tuple[str, str]] = {
    "bypassed": (
        "the forward pass goes around the DDP wrapper",
        "Gradients are averaged only after a call of the wrapper. Call it, and not its .module, "
        "a method of that, or the model from before wrapping.",
    ),
    "no_sync": (
        "the last forward pass before the step runs under no_sync",
        "Run the last forward and backward pass before each step outside no_sync. If you average "
        "the weights yourself, less often than these steps show, ignore this.",
    ),
    "unwrapped": (
        "no DDP wrapper holds them",
        "Wrap each trained module in DistributedDataParallel, which also gives all ranks the same "
        "start. If each rank is meant to train its own, ignore this.",
    ),
    "synced": (
        "their gradients are averaged all the same",
        "Look for what only some ranks do to the weights, the gradients or the optimizer.",
    ),
}
_SAME_RATES = (
    "Step the scheduler on every rank, and give ReduceLROnPlateau a metric that is reduced over "
    "the ranks."
)
_SHARDING = {
    "dataset": "Give the loader a DistributedSampler, with this process's rank, and call its "
    "set_epoch before each epoch.",
    "stream": "An IterableDataset must take its own share: in __iter__, split the data by "
    "torch.distributed.get_rank() as well as by worker.",
    "no loader": "Each rank draws with the same seed. Add the rank to the seed of the data.",
}
_MIN_READS = 2


class _Drift(NamedTuple):
    weight: Weight
    since: Moment
    rank: int  # that differs from the first


@check
def ranks_differ(ranks: Ranks) -> Outcomes:
    if any(trace.peers is None for trace in ranks.traces.values()):
        yield RANKS_DIFFER.skipped("the ranks may split the model, and not only the data")
    for group in ranks.groups:
        traces = list(group.values())
        drifts = list(_drifts(group))
        if _splits_the_model(traces, drifts):
            yield RANKS_DIFFER.skipped("the ranks split the model, and not only the data")
            continue
        if not any(trace.is_averaged for trace in traces):
            yield from _differing_weights(group, drifts)
        yield from _same_samples(group)


def _drifts(group: dict[int, Trace]) -> Iterator[_Drift]:
    """Yield the weights that came to differ, and were never made equal again."""
    first, *others = group
    for key, weight in group[first].weights.items():
        for rank in (rank for rank in others if key in group[rank].weights):
            theirs = group[rank].weights[key].digests
            moments = [moment for moment in weight.digests if moment in theirs]
            apart = [moment for moment in moments if weight.digests[moment] != theirs[moment]]
            # Under ZeRO, the ranks exchange their parts only after the optimizer's step.
            if len(apart) > 1 and apart == moments[-len(apart) :]:
                yield _Drift(weight, apart[0], rank)
                break


def _splits_the_model(traces: list[Trace], drifts: list[_Drift]) -> bool:
    """Whether the ranks have other layers, as in a pipeline, or other weights and one loss."""
    first = traces[0]
    if any(weight.use != "unwrapped" for weight in first.weights.values()):
        return False
    losses = [[read.loss for read in trace.reads] for trace in traces]
    has_one_loss = all(len(set(step)) == 1 for step in zip(*losses, strict=False))
    has_other_layers = any(trace.weights.keys() != first.weights.keys() for trace in traces)
    return has_other_layers or any(None in own for own in losses) or (has_one_loss and bool(drifts))


def _differing_weights(group: dict[int, Trace], drifts: list[_Drift]) -> Iterator[Finding]:
    first = min(group)
    for use in _CAUSES:
        if not (found := [drift for drift in drifts if drift.weight.use == use]):
            continue
        weight, since, rank = min(found, key=lambda drift: drift.since)
        is_from_start = since == Moment(0, False)
        cause, hint = _CAUSES[use]
        severity: Severity = "error" if use == "bypassed" else "warning"
        if use == "unwrapped" and is_from_start and _shares_layers(group[first], drifts):
            severity = "note"  # such as experts, or a slice of a classifier
        origin = None if use == "synced" else weight.origin
        ours, theirs = (group[r].lrs[since.step] if since.is_after else [] for r in (first, rank))
        rates = [(a or 0.0, b or 0.0) for a, b in zip(ours, theirs, strict=False) if a != b]
        if use == "synced" and rates:
            cause = "their learning rates are {} and {}".format(*map(rounded, rates[0]))
            severity, hint = "error", _SAME_RATES
        names = [drift.weight.name for drift in found]
        when = "from the start" if is_from_start else f"from step {since.step} on"
        yield RANKS_DIFFER(
            f"ranks {first} and {rank} have different values for {count(len(names), 'parameter')} "
            f"{when} ({listing(names, 3)}): {cause}",
            severity=severity,
            hint=hint,
            step=since.step,
            origin=origin,
        )


def _shares_layers(trace: Trace, drifts: list[_Drift]) -> bool:
    apart = {drift.weight.name for drift in drifts}
    equal = (weight for weight in trace.weights.values() if weight.name not in apart)
    return any(len(set(weight.digests.values())) > 1 for weight in equal)


def _same_samples(group: dict[int, Trace]) -> Outcomes:
    if min(len(trace.reads) for trace in group.values()) < _MIN_READS:
        yield RANKS_DIFFER.skipped("one batch does not show whether the ranks read the same data")
        return
    for rank, trace in group.items():
        same = [other for other in group if other > rank and _reads_alike(trace, group[other])]
        if not same:
            continue
        ranks = f"{listing([str(r) for r in (rank, *same[:-1])], 8)} and {same[-1]}"
        first = trace.reads[0]
        what = "the same inputs" if trace.source == "no loader" else "the same samples"
        start = f", starting with {listing(list(map(str, first.samples)))}" if first.samples else ""
        steps = count(len({read.step for read in trace.reads}), "step")
        yield RANKS_DIFFER(
            f"ranks {ranks} train on {what} in each of {steps}{start}, so they repeat one "
            "another's work",
            severity="warning",
            hint=_SHARDING[trace.source],
            step=first.step,
            origin=trace.origin,
            samples=first.samples,
        )
        return


def _reads_alike(ours: Trace, theirs: Trace) -> bool:
    pairs = zip(ours.reads, theirs.reads, strict=False)
    return _varies(ours.reads) and all(_is_same_read(*pair) for pair in pairs)


def _varies(reads: Sequence[Read]) -> bool:
    """Whether the data changes between steps. A fixed grid or image cannot be shared out."""
    return len({read.samples or (read.inputs, read.batches) for read in reads}) > 1


def _is_same_read(ours: Read, theirs: Read) -> bool:
    has_same_inputs = ours.inputs is not None and ours.inputs == theirs.inputs
    if ours.batches is None or theirs.batches is None:
        return has_same_inputs
    if ours.is_sliced and not has_same_inputs:
        return False
    is_stored_alike = ours.datasets is not None and ours.datasets == theirs.datasets
    is_drawn_alike = ours.samples is not None and ours.samples == theirs.samples
    return ours.batches == theirs.batches or (is_stored_alike and is_drawn_alike)
