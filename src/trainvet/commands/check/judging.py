"""From a finished rehearsal to its answer. It runs inside the script's process."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from trainvet.checks.loop import CHECKS
from trainvet.commands.check.answer import Answer
from trainvet.commands.check.live_objects import Examined, examine
from trainvet.loop.crashes.describing import crash_of
from trainvet.loop.observers.batch_counts import BatchCounts
from trainvet.loop.observers.ranks import RankTrace
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.rehearsal import Rehearsal
from trainvet.setups.groups import count_values, parameters_of
from trainvet.setups.setup import scheduler_name


def answer_of(rehearsal: Rehearsal, error: BaseException | None) -> Answer:
    recorder = rehearsal.recorder
    recorder.finish(error)
    crash = [] if error is None else [crash_of(error, recorder)]
    outcomes = [outcome for subject in (*crash, rehearsal) for outcome in CHECKS.run(subject)]
    for observer in recorder.observers:
        try:
            outcomes += list(CHECKS.run(observer))
        except Exception as failure:
            recorder.drop(observer, failure)
    outcomes += recorder.skipped
    parts, examined = recorder.parts, Examined() if recorder.rank else examine(rehearsal)
    return Answer(
        outcomes=outcomes,
        shared_outcomes=examined.outcomes,
        checkpoints=examined.checkpoints,
        samples_read=examined.samples_read,
        steps=list(_steps(recorder)),
        models=_distinct(_model(recorder, model) for model in parts.models),
        optimizers=_distinct(_optimizer(recorder, optimizer) for optimizer in parts.optimizers),
        loaders=[
            {
                "name": loader.name,
                "split": loader.split,
                "dataset_len": loader.dataset_len,
                "batch_size": loader.batch_size,
            }
            for loader in recorder.loaders
        ],
        reached=rehearsal.reached,
        crash_stage=crash[0].stage if crash else None,
        has_ended=recorder.has_ended,
        world_size=recorder.world_size,
        batch_counts=counted.counts if (counted := recorder.observer(BatchCounts)) else None,
        trace=ranks.trace() if (ranks := recorder.observer(RankTrace)) else None,
        epochs=len(recorder.epochs),
        was_cut=any(pass_.was_cut for pass_ in recorder.passes),
        data_wait=_data_wait(recorder),
    )


def _distinct(parts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drop repeats, since cross-validation builds the same parts for each fold."""
    return list({repr(part): part for part in parts}.values())


def _steps(recorder: Recorder) -> Iterator[dict[str, Any]]:
    for update in recorder.updates:
        yield {
            "step": update.step,
            "optimizer": update.optimizer and recorder.parts.name_of(update.optimizer),
            "loss": update.loss,
            "gradient_norm": update.gradient_norm,
            "lr": update.lr,
            "skipped": update.is_skipped,
        }


def _model(recorder: Recorder, model: Any) -> dict[str, Any]:
    parameters = list(model.parameters())
    return {
        "name": recorder.parts.name_of(model),
        "class": type(model).__name__,
        "parameters": count_values(parameters),
        "trained": count_values(p for p in parameters if id(p) in recorder.gradients.ever),
    }


def _optimizer(recorder: Recorder, optimizer: Any) -> dict[str, Any]:
    return {
        "name": recorder.parts.name_of(optimizer),
        "class": type(optimizer).__name__,
        "groups": len(optimizer.param_groups),
        "parameters": count_values(parameters_of(optimizer)),
        "schedulers": list(map(scheduler_name, recorder.parts.schedulers_of(optimizer))),
    }


def _data_wait(recorder: Recorder) -> float | None:
    """Return the share of the time in training passes that `next` took.

    The first batch of each is left out: it waits for the workers to start, once in a real epoch.
    """
    training = (pass_.timings for pass_ in recorder.passes if pass_.is_training)
    pairs = [pair for timings in training for pair in pairwise(timings)]
    total = sum(later.at - earlier.at for earlier, later in pairs)
    return min(sum(later.waited for _, later in pairs) / total, 1.0) if total > 0 else None
