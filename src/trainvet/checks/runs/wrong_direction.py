"""A trainer that keeps the worst checkpoint, since it ranks a metric the wrong way round."""

from collections.abc import Iterator

from trainvet.checkpoints.curves import place_text
from trainvet.checkpoints.ranking import backward_monitors, choose_best
from trainvet.checkpoints.run import Run
from trainvet.conventions.frameworks.lightning import EARLY_STOPPING
from trainvet.conventions.metric_names import Mode
from trainvet.core.file_names import common_folder
from trainvet.core.text import rounded
from trainvet.findings import Finding, FindingType, check
from trainvet.stats.curves.curve_shapes import index_of_lowest

WRONG_DIRECTION = FindingType(
    "wrong-direction",
    "warning",
    cause="The trainer takes the highest loss, or the lowest accuracy, for the best.",
    cure="Set `mode` in Lightning's callbacks, or `greater_is_better` for the Trainer. Early "
    "stopping may have the same mistake.",
)


@check
def wrong_direction(run: Run) -> Iterator[Finding]:
    for name, (mode, source) in backward_monitors(run.rows).items():
        kept, better = ("highest", "lower") if mode == "max" else ("lowest", "higher")
        message = f"the {kept} {name} counts as best, according to {source}, but {better} is "
        if source == EARLY_STOPPING:
            message += "better. So it stops a run that still improves"
            yield WRONG_DIRECTION(message, hint="Set its `mode`, and resume the run.")
        else:
            yield WRONG_DIRECTION(
                f"{message}better. So it keeps the worst{_files(run, name, mode)}"
            )


def _files(run: Run, name: str, mode: Mode) -> str:
    """Name the worst file and the best one, or else the time at which the run was best."""
    folder = common_folder([row.file for row in run.rows])
    text = ""
    if any(name in row.metrics for row in run.rows) and (
        worst := choose_best(run.rows, name, mode)
    ):
        text = f": {worst.file.removeprefix(folder)}, with {rounded(worst.value, 4)}"
        right = choose_best(run.rows, name, "min" if mode == "max" else "max")
        if right and right.value != worst.value:
            best = right.file.removeprefix(folder)
            return f"{text}. The best that is left is {best}, with {rounded(right.value, 4)}"
    if series := run.logged.get(name):
        index = index_of_lowest([value if mode == "max" else -value for value in series.values])
        if index is not None:
            where = place_text(series, index, with_epoch=True)
            text += f". The run was best at {where}, with {rounded(series.values[index], 4)}"
    return text
