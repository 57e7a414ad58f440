"""One list of findings from those of all ranks, in which each cause is told once."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from trainvet.checks.data.epochs.uneven_ranks import uneven_ranks
from trainvet.checks.loop import CHECKS
from trainvet.checks.loop.losses.ctc_lengths import under_long_transcript
from trainvet.commands.check.answer import Answer
from trainvet.core.text import listing
from trainvet.findings import Finding, Skipped
from trainvet.loop.ranks.traces import Ranks

_CAUSES_OF_A_CRASH = ("label-range", "token-range", "sample-error", "collate-error")
_ABOUT_A_RANGE = re.compile(
    r"IndexError|out of (bounds|range)|assert|[Cc]lass values|between 0 and 1"
)
_SEEN_ROUNDING = ("no-update", "non-finite-step")  # what `low-precision` only foresees
_UNHEARD = "it was still waiting when another rank stopped"
_HALF_WRITTEN = ("truncated", "unreadable", "incomplete", "no-weights", "cannot-resume")


def merged_outcomes(answers: Mapping[int, Answer]) -> list[Finding | Skipped]:
    by_rank = {rank: answer.outcomes for rank, answer in answers.items()}
    world_size = max(answer.world_size for answer in answers.values())
    outcomes = list(of_all_ranks(by_rank, world_size, _UNHEARD))
    outcomes += [outcome for answer in answers.values() for outcome in answer.shared_outcomes]
    outcomes += CHECKS.run(Ranks({rank: a.trace for rank, a in answers.items() if a.trace}))
    if counted := [answer.batch_counts for answer in answers.values() if answer.batch_counts]:
        counts = {rank: count for each in counted for rank, count in each.counts.items()}
        outcomes += uneven_ranks(replace(counted[0], counts=counts))
    errors = [o for o in outcomes if isinstance(o, Finding) and o.severity == "error"]
    kept = [o for o in outcomes if not (isinstance(o, Finding) and _only_repeats(o, errors))]
    if any(isinstance(o, Finding) and o.code in _SEEN_ROUNDING for o in kept):
        kept = [o for o in kept if not (isinstance(o, Finding) and o.code == "low-precision")]
    if any(answer.crash_stage == "saving" for answer in answers.values()):
        kept = [o for o in kept if not (isinstance(o, Finding) and o.code in _HALF_WRITTEN)]
    # A crash is told after its cause.
    for crash in (error for error in errors if error.code == "script-error"):
        if cause := next((error for error in errors if _explains(error, crash)), None):
            kept.remove(crash)
            frames = crash.hint.split("\n")[1:]
            told = replace(crash, hint="\n".join([f"It follows from {cause.code}.", *frames]))
            # Of a frozen model, torch's message adds nothing but a riddle.
            kept.append(told.under(cause) if cause.code == "untrained" else told)
    return list(under_long_transcript(kept))


def is_about_a_bad_step(outcome: Finding | Skipped) -> bool:
    codes = ("non-finite-step", "nan", "inf")
    return isinstance(outcome, Finding) and outcome.code in codes and outcome.step is not None


def _only_repeats(finding: Finding, errors: list[Finding]) -> bool:
    codes = {error.code for error in errors}
    if finding.code in ("nan", "inf") and finding.file:  # in a checkpoint
        return any(is_about_a_bad_step(error) for error in errors)
    return finding.code in ("no-gradient", "no-update") and "stale-parameter" in codes


def _explains(error: Finding, crash: Finding) -> bool:
    if error.code == "schedule-length":  # a scheduler that raises beyond its last step
        return bool(error.origin and crash.origin and error.origin.place == crash.origin.place)
    if error.code == "untrained":
        return "does not require grad" in crash.message
    if error.code.endswith("-range") and not _ABOUT_A_RANGE.search(crash.message):
        return False  # such as a wrong shape, which is noticed before the values
    is_same_batch = set(error.samples or ()) & set(crash.samples or ()) or error.step == crash.step
    return error.code in _CAUSES_OF_A_CRASH and bool(is_same_batch)


def of_all_ranks(
    outcomes: Mapping[int, list[Finding | Skipped]], world_size: int, why_unheard: str
) -> Iterator[Finding | Skipped]:
    """Merge the ranks' outcomes. A finding names its rank unless every rank has it."""
    by_place: dict[object, dict[int, list[Finding]]] = {}
    for rank in sorted(outcomes):
        for outcome in outcomes[rank]:
            if isinstance(outcome, Skipped):
                yield outcome
            else:
                place = outcome.code, outcome.origin and outcome.origin.place
                by_place.setdefault(place, {}).setdefault(rank, []).append(outcome)
    for by_rank in by_place.values():
        rank, findings = next(iter(by_rank.items()))
        is_everywhere = len(by_rank) >= world_size
        yield from (found if is_everywhere else replace(found, rank=rank) for found in findings)
    if silent := [str(rank) for rank in range(world_size) if rank not in outcomes]:
        yield Skipped(f"rank {listing(silent)}", why_unheard)
