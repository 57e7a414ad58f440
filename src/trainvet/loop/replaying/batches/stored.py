"""The batches of one rank's incident, and all that can be made of them for a trial."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainvet.loop.frames import Site
from trainvet.loop.incidents.micro_step import KeptBatch, LoaderKey, MicroStep
from trainvet.loop.replaying.batches.data_rows import DataRows
from trainvet.loop.replaying.batches.fields import are_equal, bad_fields, fields_of
from trainvet.loop.replaying.batches.mixing import Mixer, Rows, mixers_for
from trainvet.loop.replaying.batches.reloading import Reloader
from trainvet.loop.replaying.outcome import Guilty, Outlier
from trainvet.loop.replaying.trials import Trial
from trainvet.loop.tracing.operation import largest

_MAX_DRAWN, _MAX_DRAWN_VALUES = 12, 1 << 22
_OUTLIER_RATIO, _MAX_COMPARED = 100, 16
_CALL = LoaderKey("", None, 0)  # in place of a loader's


class Part:
    """What one loader gave. Without a loader, it is the model's arguments and the variables."""

    def __init__(self, bad: KeptBatch, good: KeptBatch | None) -> None:
        # In full-batch training the last good batch is the bad one, and has no innocent rows.
        self.is_repeated = good is not None and are_equal(good.value, bad.value)
        self.bad, self._kept_good = bad, None if self.is_repeated else good
        self.loader: Any = None  # the script's, once it has given a batch
        self.has_same_indices = False  # as in the run

    @cached_property
    def reloader(self) -> Reloader | None:
        if not (self.has_same_indices and self.bad.samples):
            return None
        good = self._kept_good.full_indices if self._kept_good else {}
        reloader = Reloader(self.loader, good | self.bad.full_indices)
        return reloader if reloader.gives(self.bad) else None

    @cached_property
    def good(self) -> KeptBatch | None:
        """The last good batch. At the first step there is none, and other samples are loaded."""
        if self._kept_good or not self.reloader:
            return self._kept_good
        others = self.reloader.others(self.bad.samples or ())
        with suppress(Exception):  # The run has not loaded them, so they may be broken.
            if others:
                return KeptBatch(self.bad.loader, self.reloader.batch(others), others, 0)
        return None

    @cached_property
    def changed(self) -> Any:
        """The batch as the data set gives it now, if that differs and not by chance, or None."""
        samples = self.bad.samples
        if not (self.reloader and samples) or self.reloader.is_random(samples):
            return None
        now = self.reloader.batch(samples)
        return None if are_equal(now, self.bad.value) else now

    @cached_property
    def mixers(self) -> list[Mixer]:
        good, samples = self.good, self.bad.samples
        rows, good_samples = (self.rows(good), good.samples) if good else (None, None)
        bad = self.rows(self.bad)
        return list(mixers_for(bad, samples, rows, good_samples, self.loader, self.reloader))

    def rows(self, batch: KeptBatch) -> Rows:
        size = len(batch.samples) if batch.samples else getattr(self.loader, "batch_size", None)
        return Rows(batch.value, size)

    def guilty(self, mixer: Mixer, rows: list[int], data: DataRows) -> Iterator[Guilty]:
        innocent = [row for row in range(mixer.size) if row not in rows][:_MAX_COMPARED]
        others = [_own_fields(mixer.row(row)) for row in innocent]
        for number, row in enumerate(rows):
            sample = mixer.samples[row] if mixer.samples else None
            if self.bad.loader == _CALL:
                sample = data.index_of(self.rows(self.bad), row, self.bad.value["variables"])
            file = self.reloader.file_of(sample) if self.reloader and sample is not None else None
            fields = _own_fields(mixer.row(row)) if number < _MAX_DRAWN else {}
            full_index = self.bad.full_indices.get(sample) if isinstance(sample, int) else None
            full_index = None if full_index == sample else full_index
            yield Guilty(row, sample, file, _arrays(fields), _outlier(fields, others), full_index)

    def failing_call(self, sample: Any) -> tuple[str, Site] | None:
        if not self.reloader:
            return None
        innocent = (self.good and self.good.samples) or ()
        return self.reloader.failing_call(sample, innocent[:_MAX_COMPARED])

    @property
    def is_dropped_now(self) -> bool:
        """Whether it is a short last batch, and the script's loader leaves those out."""
        size = len(self.bad.samples or ())
        return getattr(self.loader, "drop_last", False) and 0 < size < self.loader.batch_size

    def is_clean_now(self, samples: tuple[Any, ...]) -> bool:
        return self.reloader is not None and not bad_fields(self.reloader.batch(samples))


class StoredBatches:
    def __init__(self, bad: MicroStep, good: MicroStep | None) -> None:
        self.bad, self.good = bad, good
        if bad.call:
            own = _inputs(bad, {})
            is_alike = good and good.call and good.call.module_class == bad.call.module_class
            self.parts = [Part(own, _inputs(good, own.value) if good and is_alike else None)]
        else:
            # An earlier pass on the same batch, as in a GAN, has not tried what the bad one does.
            is_other = good and not 0 < len(good.random_states) == len(bad.random_states) - 1
            batches = good.batches if good and is_other else ()
            kept = {batch.loader: batch for batch in batches if batch.value is not None}
            self.parts = [Part(batch, kept.get(batch.loader)) for batch in bad.batches]

    def value_for(self, trial: Trial, number: int) -> Any:
        """Return the stored form of what this part gives in a trial."""
        part = self.parts[number]
        if trial.batch == "mixed" and trial.part == number:
            return part.mixers[trial.mixer].batch(trial.rows, trial.shift)
        if trial.batch == "changed" and part.changed is not None:
            return part.changed
        return (part.good if trial.batch == "good" and part.good else part.bad).value


def _inputs(step: MicroStep, bad: dict[str, Any]) -> KeptBatch:
    """Return a call's inputs as a batch, with only the variables that the bad step has."""
    assert step.call
    variables = step.call.variables
    if bad:
        variables = {name: variables.get(name, value) for name, value in bad["variables"].items()}
    arguments = dict(enumerate(step.call.args)) | step.call.kwargs
    return KeptBatch(_CALL, {"arguments": arguments, "variables": variables}, None, 0)


def _own_fields(sample: Any) -> dict[str, Tensor]:
    """Return a row's fields: without a loader, the variables, which the arguments only repeat."""
    fields, prefix = fields_of(sample), "variables."
    return {n.removeprefix(prefix): t for n, t in fields.items() if n.startswith(prefix)} or fields


def _arrays(fields: dict[str, Tensor]) -> tuple[tuple[str, Any], ...]:
    return tuple(
        (name, (values.float() if values.dtype == torch.bfloat16 else values).clone().numpy())
        for name, values in fields.items()
        if values.numel() < _MAX_DRAWN_VALUES
    )


def _outlier(fields: dict[str, Tensor], others: list[dict[str, Tensor]]) -> Outlier | None:
    for name, values in fields.items():
        if values.is_floating_point():  # An integer may be an id.
            usual = max((abs(largest(other[name])) for other in others if name in other), default=0)
            if abs(value := largest(values)) > _OUTLIER_RATIO * usual > 0:
                return Outlier(name, value, usual)
    return None
