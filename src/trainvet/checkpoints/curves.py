"""A run's curves by their roles, whether they are from a log or from its checkpoints."""

from bisect import bisect_right
from collections.abc import Mapping

from trainvet.conventions.curve_roles import may_be_a_sum, roles_of
from trainvet.core.curves import COLUMN_TITLES, LogFormat, Series
from trainvet.stats.curves.curve_shapes import is_running_sum


class Curves:
    """In each list, the main series comes first."""

    def __init__(self, series: Mapping[str, Series], format: LogFormat | None = None) -> None:
        def named(names: list[str]) -> list[Series]:
            return [series[name] for name in names]

        roles = roles_of(series)
        self.series = series
        self.format = format  # None for the metrics of checkpoints
        losses = sorted(named(roles.losses), key=len, reverse=True)
        self.sums = [s for s in losses if may_be_a_sum(s.name) and is_running_sum(s.values)]
        self.losses = [loss for loss in losses if loss not in self.sums] or losses
        self.validation_losses = named(roles.validation_losses)
        self.scores = named(roles.scores)
        self.gradient_norm = next(iter(named(roles.gradient_norms)), None)
        self.weight_norm = series.get("weight_norm")
        self.rates = named(roles.rates)
        self.is_gan_or_rl = roles.is_gan_or_rl

    @property
    def should_fall(self) -> bool:
        """Whether the shape of its loss tells anything. If not, only NaN and Inf do."""
        return not (self.is_gan_or_rl or any(loss in self.sums for loss in self.losses))


def index_at(series: Series, other: Series, index: int) -> int:
    """Return the index of the last value that was logged by the time of another's, or -1."""
    if series.times and other.times and series.steps[-1] * 2 < other.steps[-1]:
        # In TensorBoard, one series may count epochs and the other steps.
        return bisect_right(series.times, other.times[index]) - 1
    return bisect_right(series.steps, other.steps[index]) - 1


def title_of(series: Series) -> str:
    """Return the log's own name for it, or a phrase where that is a plain word."""
    title = COLUMN_TITLES.get(series.name.replace("grad_norm", "gradient_norm"))
    return f"the {title}" if title else series.name


def _number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) else f"{value:,.2f}".rstrip("0").rstrip(".")


def place_text(series: Series, index: int, *, with_epoch: bool = False) -> str:
    """Such as "step 1,200" or "epoch 12"."""
    text = f"{series.axis} {_number(series.steps[index])}"
    if series.epochs and (series.axis == "row" or (with_epoch and series.axis == "step")):
        epoch = series.epochs[index]
        return f"epoch {_number(epoch)} ({text})" if abs(epoch) < 1e15 else text
    return text


def step_at(series: Series, index: int) -> int | None:
    return int(series.steps[index]) if series.axis == "step" else None
