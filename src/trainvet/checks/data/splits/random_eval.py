"""Evaluation data that is different each time it is read."""

import math

from trainvet.core.paths import path_text
from trainvet.core.text import listing
from trainvet.core.tree import Path
from trainvet.findings import FindingType, Outcomes, check
from trainvet.loaders.probed_loader import ProbedLoader, SplitPair
from trainvet.loaders.wrappers import seeds_samples
from trainvet.user_code.dataset_wrappers import inner_datasets

RANDOM_EVAL = FindingType(
    "random-eval",
    "warning",
    cause="A sample for validation or testing is augmented at random.",
    cure="The score is then noisy, and lower than it should be. Give the split a transform "
    "without random steps.",
    note="only tokens, targets or noise are random, as for a masked language model; the input is "
    "one of several views or of a pair; the dataset makes up each sample or draws its files; or "
    "`training.make_loaders` seeds the draws",
)
_ONE_DATASET = (
    "Both splits are parts of one dataset, as after random_split, so they share its transform. "
    "Build the dataset twice, once without augmentation, and take a Subset of each."
)
_MAY_BE_MEANT = "The score varies from run to run. To compare runs, seed the draws by the index."
_SEEDED = "The score does not vary. If this is augmentation, give the split a transform without it."


@check
def random_eval(probed: ProbedLoader) -> Outcomes:
    return _random_fields(probed, probed.source.split or "", None)


@check
def random_eval_in_other_split(pair: SplitPair) -> Outcomes:
    return _random_fields(pair.probed_other, pair.other_name, pair.audited)


def _random_fields(probed: ProbedLoader, name: str, other: ProbedLoader | None) -> Outcomes:
    if not probed.source.is_evaluation:
        return
    if not (probed.source.is_indexed and (rereads := probed.rereads)):
        if probed.stream_varies:
            yield RANDOM_EVAL.skipped(f"{name} is a stream that varies, perhaps only in its order")
        elif not (probed.probe and not probed.probe.error):
            yield RANDOM_EVAL.skipped(f"a sample of {name} could not be read twice")
        return
    if not (fields := rereads.random or rereads.random_in_batch):
        return
    first, *others = sorted(fields, key=lambda path: not fields[path])
    when = "a sample is read" if rereads.random else "the collate function makes the same batch"
    also = f" (so does {listing(list(map(path_text, others)))})" if others else ""
    message = f"in {name}, it changes each time {when}{also}"
    # Drawing a clip's frames, or the partner in a pair, is a usual way to evaluate.
    is_drawn = rereads.ignores_index or probed.sample_pass.has_random_files
    if seeds_samples(probed.source.loader):
        message = f"in {name}, it is random, with the same draws in each pass{also}"
        yield RANDOM_EVAL(message, first, severity="note", hint=_SEEDED)
    elif not fields[first] or is_drawn or (other and _axes(probed, first) > _axes(other, first)):
        yield RANDOM_EVAL(message, first, severity="note", hint=_MAY_BE_MEANT)
    elif other and rereads.random and _share_dataset(probed, other):
        yield RANDOM_EVAL(message, first, hint=_ONE_DATASET)
    else:
        yield RANDOM_EVAL(message, first)


def _axes(probed: ProbedLoader, path: Path) -> float:
    """Return the field's number of axes, to which test-time augmentation adds one."""
    field = probed.sample_pass.fields.get(path)
    return max(field.shape_ranges) if field and field.shape_ranges else math.nan


def _share_dataset(*splits: ProbedLoader) -> bool:
    first, second = (set(map(id, inner_datasets(each.source.dataset))) for each in splits)
    return bool(first & second)
