"""Which trials to make, and what follows from them.

The search starts from the top after each trial, and raises UntriedError for the first one that it
has no result of. So it goes on where it was, also in another start of the script.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from trainvet.core.text import listing
from trainvet.findings import Origin
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.replaying.batches.data_rows import DataRows
from trainvet.loop.replaying.batches.fields import bad_fields, fields_of
from trainvet.loop.replaying.batches.mixing import Mixer
from trainvet.loop.replaying.batches.stored import Part, StoredBatches
from trainvet.loop.replaying.bisection import guilty_groups
from trainvet.loop.replaying.outcome import Blame, Replayed
from trainvet.loop.replaying.trials import Trial, Tried, UntriedError
from trainvet.loop.tracing.cause import Cause
from trainvet.loop.tracing.operation import bad_input_value

_MAX_TRIALS = 80
_MAX_STEPS_TO_RUN = 2000
_UNTOLD = "the rows of this batch could not be tried apart"
_UNSTEADY = "the batch does not fail each time, or only with many of its rows"
_ONLY_THEN = "it fails only at that step of the loop, so other samples cannot be tried"
_UNFINISHED = "the search was cut short"


class _InconclusiveError(Exception):
    """The script did not get through a trial, or no more can be made."""


class Search:
    def __init__(
        self,
        incident: Incident,
        ranks: Mapping[int, StoredBatches],
        shown_path: Callable[[str], str],
    ) -> None:
        self._shown_path = shown_path
        self._incident, self.ranks, self.data = incident, ranks, DataRows()
        self.any_rank = next(iter(ranks.values()))
        self.tried: dict[Trial, Tried] = {}
        self.is_over = False  # so that it makes do with the trials so far
        self.failure: Tried | None = None  # that of the bad batch

    def result(self) -> Replayed:
        if reason := self._why_untried():
            return self._without_trials(reason)
        trial = self._reproduce()
        if (tried := self.tried.get(trial)) is None or tried.fails is None:
            return self._without_trials("the script makes no backward pass on this batch")
        result = self._outcome_of(trial)
        if not tried.fails:
            # The ranks may have had no disk in common, or not all have come to the step.
            if self._incident.rank is None and len(self.ranks) < self._incident.world_size:
                held = listing([str(rank) for rank in self.ranks])
                reason = f"the incident has only the batch of rank {held}, which does not fail"
                return replace(result, reproduced=None, untried=reason)
            return result
        self.failure = tried
        if self._has_edited_data(trial.rank):
            with suppress(_InconclusiveError):
                if not self._fails(changed := trial._replace(batch="changed")):
                    return self._outcome_of(changed)
        parts = self.ranks[trial.rank].parts
        result = replace(
            result,
            has_other_data=any(p.loader is not None and not p.has_same_indices for p in parts),
            cause=tried.cause,
            rank=self._shown_rank(trial.rank),
            needs_its_step=trial.first_step > 0,
        )
        is_input = tried.cause and tried.cause.kind == "input"
        found = self._bad_rows(result, self.ranks[trial.rank]) if is_input else None
        result = found or self._blame(result, trial)
        if result.blame == "size" and any(part.is_dropped_now for part in parts):
            return Replayed(reproduced=False, trials=len(self.tried))
        may_be_from_loop = is_input and self.any_rank.bad.call
        return self._before_the_call(result, trial) if may_be_from_loop else result

    def _outcome_of(self, trial: Trial) -> Replayed:
        tried = self.tried[trial]
        return Replayed(
            reproduced=tried.fails,
            loss=tried.loss,
            gradient_norm=tried.gradient_norm,
            loss_in_run=self.ranks[trial.rank].bad.loss,
            trials=len(self.tried),
        )

    def _fails(self, trial: Trial) -> bool:
        if trial not in self.tried and not self.is_over and len(self.tried) < _MAX_TRIALS:
            raise UntriedError(trial)
        if (fails := self.tried.get(trial, Tried(None)).fails) is None:
            raise _InconclusiveError
        return fails

    def _reproduce(self) -> Trial:
        """Return the first trial of a bad batch that fails, or else the first of all."""
        plain = [Trial("bad", rank) for rank in self.ranks]
        # The fault may hang on the loop's own counter, as with a temperature that is annealed.
        late = self._at_its_step(plain)
        with suppress(_InconclusiveError):
            if failing := next(filter(self._fails, plain + late), None):
                return failing
        last = self.tried.get(late[0] if late else plain[0], Tried(None))
        # The run may have been in eval mode by then. A loop that came to the step has shown that.
        if self.tried.get(plain[0], last).had_other_modes and (not late or last.fails is None):
            with suppress(_InconclusiveError):
                stored = (trial._replace(has_stored_modes=True) for trial in plain)
                return next(filter(self._fails, stored), plain[0])
        return plain[0]

    def _at_its_step(self, trials: list[Trial]) -> list[Trial]:
        step = self._incident.step - len(self.any_rank.bad.random_states) + 1
        return [each._replace(first_step=step) for each in trials if 0 < step <= _MAX_STEPS_TO_RUN]

    def _before_the_call(self, result: Replayed, bad: Trial) -> Replayed:
        """Look for the cause of a bad input in the loop itself, if the script has no loader.

        It makes the same batch again if it draws that at random, or once it has come to the step.
        """
        changed = [bad._replace(batch="changed")]
        is_huge = result.cause and math.isfinite(result.cause.value)  # and overflows only later
        with suppress(_InconclusiveError):
            for trial in changed + self._at_its_step(changed):
                if not self._fails(trial):
                    return self._outcome_of(trial)
                cause = self.tried[trial].cause
                if cause and cause.kind in ("undefined", "overflow", "empty") and not is_huge:
                    return replace(result, cause=cause)
        return result

    def _has_edited_data(self, rank: int) -> bool:
        """Whether the samples differ now because of an edit, and not of a change in place."""
        assert self._incident.folder
        since = os.path.getmtime(self._incident.folder)
        return any(
            part.reloader.has_edits_since(since, part.bad.samples or ())
            for part in self.ranks[rank].parts
            if part.reloader and part.changed is not None
        )

    def _blame(self, result: Replayed, bad: Trial) -> Replayed:
        parts = self.ranks[bad.rank].parts
        result = replace(result, batch_size=parts[0].mixers[0].size)
        is_innocent = False  # the good batch
        # Each zipped loader has its best mixer tried, before any has its second.
        ways = sorted((m, p) for p, part in enumerate(parts) for m in range(len(part.mixers)))
        for way, number in ways:
            part, mixer = parts[number], parts[number].mixers[way]
            mixed = bad._replace(batch="mixed", part=number, mixer=way)
            fails = partial(self._fails_with, mixed)
            with suppress(_InconclusiveError):
                if not fails([]):
                    if not mixer.is_reloaded or fails(range(mixer.size)):
                        return self._bisect(result, part, mixer, mixed)
                    continue
            with suppress(_InconclusiveError):
                if not is_innocent and all(each.good for each in parts):
                    if blame := self._control(bad):
                        return replace(result, blame=blame)
                    is_innocent = True
                is_short = part.good and mixer.size < part.rows(part.good).size
                if is_short and mixer.is_exact and fails([]):
                    return replace(result, blame="size")
        if all(part.is_repeated for part in parts) and not self.is_over:
            return replace(result, blame="weights")
        return replace(result, untold=_UNFINISHED if self.is_over else _UNTOLD)

    def _fails_with(self, trial: Trial, rows: Sequence[int]) -> bool:
        return self._fails(trial._replace(rows=frozenset(rows)))

    def _fails_alike(self, trial: Trial, rows: Sequence[int]) -> bool:
        """Whether the batch with these rows fails, and in the same operation as the bad batch."""
        trial = trial._replace(rows=frozenset(rows))
        if not self._fails(trial):
            return False
        first, now = self.failure and self.failure.cause, self.tried[trial].cause
        # A large value may overflow at one operation or the next, so those are not told apart.
        if not (first and now and first.kind == now.kind == "undefined"):
            return True
        return first.origin == now.origin

    def _control(self, bad: Trial) -> Blame | None:
        """Return what is to blame if the last good batch fails too."""
        trial, batches = bad._replace(batch="good"), self.ranks[bad.rank]
        if not self._fails(trial):
            return None
        turns = batches.good and len(batches.good.random_states)
        if turns != len(batches.bad.random_states):
            return "weights"
        return "weights" if self._fails(trial._replace(has_own_random_state=True)) else "chance"

    def _bisect(self, result: Replayed, part: Part, mixer: Mixer, mixed: Trial) -> Replayed:
        groups: list[list[int]] = []
        try:
            groups.extend(guilty_groups(mixer.size, partial(self._fails_alike, mixed)))
            unsteady = _ONLY_THEN if result.needs_its_step else _UNSTEADY
            untold = None if groups[-1] else unsteady
        except _InconclusiveError:
            if not groups:
                raise
            untold = _UNFINISHED
        if len(groups) == 1 and 0 < len(groups[0]) < mixer.size and self._is_lack(mixed, groups[0]):
            groups = [list(range(mixer.size))]
        blame: Blame = "samples" if any(groups) else "unknown"
        if (most := max(map(len, groups))) > 1:
            blame = "all" if most == mixer.size else "together"
        rows = sorted(row for group in groups for row in group)
        return self._naming(replace(result, blame=blame, untold=untold), part, mixer, rows)

    def _is_lack(self, mixed: Trial, rows: list[int]) -> bool:
        """Whether these rows fail only by displacing the good rows that have what a batch needs.

        That may be the only positive label, or the only one that is not ignored.
        """
        cause = self.failure and self.failure.cause
        with suppress(_InconclusiveError):
            if cause and cause.kind in ("empty", "undefined"):
                return not self._fails_with(mixed._replace(shift=1), rows)
        return False

    def _naming(self, result: Replayed, part: Part, mixer: Mixer, rows: list[int]) -> Replayed:
        guilty = tuple(part.guilty(mixer, rows, self.data))
        return replace(result, guilty=guilty, batch_size=mixer.size)

    def _bad_rows(self, result: Replayed, batches: StoredBatches) -> Replayed | None:
        """Blame the rows with bad values, without trials. None if good batches have some too."""
        spoilt = [part for part in batches.parts if bad_fields(part.bad.value)]
        if len(spoilt) != 1 or ((part := spoilt[0]).good and bad_fields(part.good.value)):
            return None
        # Those that know the samples come first.
        for mixer in sorted(part.mixers, key=lambda mixer: mixer.samples is None):
            rows = [row for row in range(mixer.size) if bad_fields(mixer.row(row))]
            # Of several fields, some may be harmless.
            if len(rows) == 1 or (rows and len(bad_fields(part.bad.value)) == 1):
                named = self._naming(replace(result, blame="samples"), part, mixer, rows)
                return self._loaded_again(named, part)
        return None

    def _loaded_again(self, result: Replayed, part: Part) -> Replayed:
        """Add the line of the dataset that computes the bad value, or that it is gone now."""
        if not (samples := result.samples):
            return result
        if result.cause and (call := part.failing_call(samples[0])):
            op, site = call
            origin = Origin("input", op, None, self._shown_path(site.file), site.line)
            return replace(result, cause=replace(result.cause, origin=origin, is_from_loading=True))
        return replace(result, is_data_clean_now=part.is_clean_now(samples))

    def _why_untried(self) -> str | None:
        if self._incident.lacks_weights:
            return f"the incident has no weights: {self._incident.lacks_weights}"
        parts = [batches.parts for batches in self.ranks.values()]
        if not all(own and all(part.bad.value is not None for part in own) for own in parts):
            return "the incident has no batch"
        return None

    def _without_trials(self, reason: str) -> Replayed:
        result = Replayed(reproduced=None, untried=reason)
        for rank, batches in self.ranks.items():
            if found := self._bad_rows(result, batches):
                value = next(p.bad.value for p in batches.parts if bad_fields(p.bad.value))
                name = bad_fields(value)[0]
                cause = Cause(
                    origin=self._incident.origin._replace(phase="input", op=None, module=None),
                    kind="input",
                    value=bad_input_value(fields_of(value)[name]) or 0,
                    name=name,
                )
                return replace(found, cause=cause, rank=self._shown_rank(rank))
        return result

    def _shown_rank(self, rank: int) -> int | None:
        return rank if self._incident.world_size > 1 else None
