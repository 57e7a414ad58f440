"""The checks of `show` and `dryload` on the checkpoints that a script has saved."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checks import files, setup
from trainvet.checks.files.damage import TRUNCATED, UNREADABLE
from trainvet.checks.files.folding import one_per_code
from trainvet.checks.files.non_finite import INF
from trainvet.checks.files.pickle_safety import NEEDS_UNSAFE_LOAD
from trainvet.checks.files.weights import STALE_EMA, UNTRAINED
from trainvet.checks.loop.checkpoints import (
    cannot_resume,
    left_out_layers,
    not_state_dicts,
    wrapped_keys,
)
from trainvet.checks.setup.learning_rates import LR_MISMATCH
from trainvet.checks.setup.weight_keys import MISSING_KEYS, UNEXPECTED_KEYS
from trainvet.contents.measured import Contents
from trainvet.core.errors import TrainvetError, TruncatedFileError
from trainvet.core.text import listing, size_text
from trainvet.findings import Finding, Outcomes, Skipped
from trainvet.loop.objects.saved_parts import counters_in_json, parts_in
from trainvet.loop.objects.saved_weights import (
    SavedModel,
    has_sharded_model,
    saved_models,
    start_of_last_training,
)
from trainvet.loop.objects.saves import Saves

_MAX_BYTES = 1 << 30  # of all checkpoints whose values are read
_SAVE_ALL = "Save all of model.state_dict(), which has buffers such as BatchNorm's statistics too."


@dataclass
class CheckedFile:
    file: str
    size: int | None = None
    holds: list[str] = field(default_factory=list)  # models by their names, and other parts
    loads: bool | None = False  # None if that was not tried


def check_saves(saves: Saves) -> tuple[list[CheckedFile], list[Finding | Skipped]]:
    recorder, bytes_left = saves.recorder, _MAX_BYTES
    checked, outcomes = list[CheckedFile](), list[Finding | Skipped]()
    for path, checkpoint in saves.newest():
        checked.append(entry := CheckedFile(recorder.shown_path(path)))
        if isinstance(checkpoint, TrainvetError):
            damage = TRUNCATED if isinstance(checkpoint, TruncatedFileError) else UNREADABLE
            outcomes.append(damage(checkpoint.message, file=entry.file))
            continue
        entry.size = size = checkpoint.document.size or 0
        if reads_values := size <= bytes_left:
            bytes_left -= size
        found = [*_shown(checkpoint, reads_values), *_loaded(checkpoint, saves, entry)]
        outcomes += (_about(entry.file, outcome) for outcome in dict.fromkeys(found))
    # A file that holds nothing is damaged, and may be what held the rest.
    if checked and recorder.updates and all(entry.holds for entry in checked):
        held = [part for entry in checked for part in entry.holds]
        held += (part for file in saves.files for part in counters_in_json(file))
        names = [entry.file for entry in checked]
        outcomes += cannot_resume(held, names, recorder, start_of_last_training(recorder))
    return checked, list(_told_once(outcomes))


def _told_once(outcomes: Outcomes) -> Outcomes:
    """Merge the findings that several files share, as the last and the best checkpoint do."""
    alike: dict[Finding, list[str]] = {}
    for outcome in outcomes:
        if isinstance(outcome, Finding) and outcome.file:
            alike.setdefault(replace(outcome, file=None), []).append(outcome.file)
        else:
            yield outcome
    for finding, (file, *others) in alike.items():
        also = f"; also in {listing(others, 3)}" if others else ""
        yield replace(finding, file=file, message=finding.message + also)


def _shown(checkpoint: Checkpoint, reads_values: bool) -> Outcomes:
    outcomes = Contents(checkpoint.document, stats=reads_values).run_checks(files.CHECKS)
    irrelevant = {INF.code}  # a best score that is not set yet
    # A framework allows what it has saved in its own folder.
    if checkpoint.is_folder or any(not_state_dicts(checkpoint)):
        irrelevant.add(NEEDS_UNSAFE_LOAD.code)
    findings = one_per_code(outcome for outcome in outcomes if isinstance(outcome, Finding))
    early = (UNTRAINED.code, STALE_EMA.code)  # as any checkpoint may be after a few steps
    findings = (finding for finding in findings if finding.code not in early)
    yield from (f for f in findings if f.severity != "note" or f.code not in irrelevant)
    if reads_values:
        yield from (o for o in outcomes if isinstance(o, Skipped) and o.check != "checksum")
    else:
        size = size_text(checkpoint.document.size or 0)
        yield Skipped("values", f"it has {size}; `trainvet show` reads them")


def _loaded(checkpoint: Checkpoint, saves: Saves, entry: CheckedFile) -> Outcomes:
    """Return the findings of loading it back, and fill in the entry's `holds` and `loads`."""
    is_sharded, parts = has_sharded_model(saves.recorder), parts_in(checkpoint)
    models = [] if is_sharded else saved_models(checkpoint, saves.recorder)
    problems = [finding for model in models for finding in _load_back(model)]
    entry.holds, why_not_tried = [*(model.name for model in models), *parts], None
    if not models and (checkpoint.structure.weights or (checkpoint.tensors and not parts)):
        entry.holds.insert(0, "weights")
        why_not_tried = "the model is sharded" if is_sharded else "it fits no model that ran"
    elif not _are_notes(problems) and saves.were_parts_rebuilt:
        problems, why_not_tried = [], "the model or the optimizer was changed during the run"
    problems += not_state_dicts(checkpoint)
    if _are_notes(problems) and not (checkpoint.document.missing or checkpoint.document.unreadable):
        keys_differ = any(p.code in (MISSING_KEYS.code, UNEXPECTED_KEYS.code) for p in problems)
        entry.loads = True if models and not (keys_differ or why_not_tried) else None
    return [*problems, Skipped("loading back", why_not_tried)] if why_not_tried else problems


def _are_notes(findings: list[Finding]) -> bool:
    return all(finding.severity == "note" for finding in findings)


def _load_back(model: SavedModel) -> Iterator[Finding]:
    irrelevant = {LR_MISMATCH.code}  # the same objects saved the rates, and have moved on since
    if model.are_keys_explained:
        irrelevant |= {MISSING_KEYS.code, UNEXPECTED_KEYS.code}
        yield from wrapped_keys(model.wrapper_prefix)
        if not model.match.checkpoint.is_folder:  # a framework loads its adapter's folder itself
            yield from left_out_layers(model.name, model.left_out)
    # The script has put such values among the weights itself, and may well take them out again.
    weights = model.match.weights
    has_only_extras = all(key in weights.plain_values for key in weights.unexpected)
    for outcome in setup.CHECKS.run(model.match):
        if isinstance(outcome, Finding) and outcome.code not in irrelevant:
            # The model is the one that saved it, so its version is not to blame.
            is_filtered = outcome.hint == MISSING_KEYS.cure
            if outcome.code == UNEXPECTED_KEYS.code and has_only_extras:
                outcome = replace(outcome, severity="note")
            yield replace(outcome, hint=_SAVE_ALL) if is_filtered else outcome


def _about(file: str, outcome: Finding | Skipped) -> Finding | Skipped:
    if isinstance(outcome, Skipped):
        return replace(outcome, check=f"{outcome.check} of {file}")
    return replace(outcome, file=file)
