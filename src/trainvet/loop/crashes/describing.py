"""From an exception to a `Crash`: what the script was doing, on which batch, and the cause."""

import dis
import math
import re
from types import FrameType

from trainvet.findings import Phase
from trainvet.loop.crashes.context import CrashContext, CrashFacts
from trainvet.loop.crashes.crash import Crash, Stage
from trainvet.loop.crashes.graphs import carried_graph
from trainvet.loop.crashes.layers import layer_input
from trainvet.loop.crashes.losses import binary_target, class_target
from trainvet.loop.crashes.texts import text_as_tensor
from trainvet.loop.events import Pass
from trainvet.loop.frames import Site, is_users_file, sites_of
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.source.stages import stage_named
from trainvet.loop.source.syntax import loops_around
from trainvet.user_code.tracebacks import Failure
from trainvet.user_code.usual_causes import first_cause, frames_of

_RULES = (text_as_tensor, layer_input, class_target, binary_target, carried_graph)
# No shorter pass makes a name misspelt, a package absent or an object unpicklable.
_NEVER_FROM_A_CUT = (AttributeError, ImportError, NameError, NotImplementedError, TypeError)
_PHASES: dict[str, Phase] = {"backward": "backward", "step": "update"}  # by torch's functions


def crash_of(error: BaseException, recorder: Recorder) -> Crash:
    frames = frames_of(error)
    sites, module = sites_of(error), recorder.raised_in.get(id(error))
    site = (sites[0] if sites else Site())._replace(module=module)
    failure, step = Failure.of(error), recorder.step
    if recorder.loading_error and recorder.loading_error[0] is error:
        _, of, samples = recorder.loading_error
        stage: Stage = "loading for validation" if _is_for_validation(of, recorder) else "loading"
        return Crash(failure, stage, step, recorder.origin(_last_site(failure), "input"), samples)
    batch = next(reversed(recorder.batches), recorder.current_batch.last_fed)
    is_being_fed = module is not None and bool(recorder.batches)
    if batch and not (is_being_fed or _is_inside(batch.of, sites)):
        batch = None
    functions = [frame.f_code.co_name for frame in frames]
    called = [*functions, *re.findall(r"(\w+)\(", site.source)]
    # Not autograd's `save_for_backward`, or a layer's `save_activations`.
    if module is None and "backward" not in functions and "save" in map(stage_named, called):
        stage, batch = "saving", None
    elif "test" in functions:
        stage = "testing"
    else:
        validates = "validation" in map(stage_named, functions)
        validates |= module is not None and recorder.is_evaluating and bool(recorder.updates)
        stage = _stage(batch.of if batch else None, recorder, validates)
    phase: Phase = next((_PHASES[name] for name in functions if name in _PHASES), "forward")
    is_in_step = batch is not None or module is not None or phase == "backward"
    is_in_a_writer = stage == "saving" and not is_users_file(frames[0].f_code.co_filename)
    may_be_from_cut = (
        any(pass_.was_cut for pass_ in recorder.passes)
        and not (is_in_step or is_in_a_writer)
        and (_is_unset(error, frames) or not isinstance(error, _NEVER_FROM_A_CUT))
    )
    origin = recorder.origin(site, "forward" if module is not None else phase)
    samples, is_short = (batch.samples, batch.is_shortened) if batch else (None, False)
    if is_short or may_be_from_cut:  # what the rehearsal has changed is the likelier cause
        failure = failure._replace(cause=None)
    elif not failure.cause and (facts := recorder.observer(CrashFacts)):
        failure = failure._replace(cause=first_cause(_RULES, CrashContext(error, frames, facts)))
    is_from_cut = may_be_from_cut and _counts_a_cut_pass(failure.text, recorder)
    return Crash(failure, stage, step, origin, samples, may_be_from_cut, is_short, is_from_cut)


def _counts_a_cut_pass(message: str, recorder: Recorder) -> bool:
    """Whether the message has a cut pass's size and the full one, as in "Got 24, expected 900"."""
    numbers = set(map(int, re.findall(r"\b\d{1,12}\b", message)))
    return any(
        pass_.was_cut and pass_.batches == math.ceil(number / size)  # its last may be short
        for entry in recorder.loaders
        if (size := entry.batch_size) and entry.dataset_len in numbers
        for number in numbers - {entry.dataset_len}
        for pass_ in entry.passes
    )


def _last_site(failure: Failure) -> Site:
    """Return the user's innermost line. A worker's frames come only as text."""
    return next((Site(file, line) for file, line in failure.places if is_users_file(file)), Site())


def _stage(pass_: Pass | None, recorder: Recorder, validates: bool) -> Stage:
    """Return the stage of the crash. `pass_` is the one whose batch the script was working on."""
    if validates or (pass_ and _is_for_validation(pass_, recorder)):
        return "validation"
    is_without_loader = bool(recorder.parts.called) and not recorder.epochs
    if pass_ or (is_without_loader and (recorder.backwards or not recorder.passes)):
        return "validation" if recorder.is_evaluating else "training"
    if not recorder.updates:
        return "start"
    was_validating = recorder.passes and recorder.passes[-1].is_evaluation
    return "after validation" if was_validating else "after an epoch"


def _is_for_validation(pass_: Pass, recorder: Recorder) -> bool:
    entry = next((entry for entry in recorder.loaders if pass_ in entry.passes), None)
    if entry and entry.split:
        return entry.split != "train"
    return any(other.is_training for other in recorder.passes) and not pass_.forwards_in_training


def _is_inside(pass_: Pass, sites: list[Site]) -> bool:
    """Whether the exception came from the loop over this pass, and not after a `break`."""
    if pass_.is_exhausted or pass_.was_cut:
        return False
    loops = loops_around(pass_.site)
    if not loops or loops[-1].lineno != pass_.site.line:  # it is read by `next`, or by a framework
        return True
    lines = range(loops[-1].lineno, (loops[-1].end_lineno or 0) + 1)
    return any(site.file == pass_.site.file and site.line in lines for site in sites)


def _is_unset(error: BaseException, frames: list[FrameType]) -> bool:
    """Whether a variable lacks a value that later batches might have given it."""
    if isinstance(error, UnboundLocalError) or "NoneType" in str(error.args[:1]):
        return True
    if not (isinstance(error, NameError) and frames):
        return False
    # At the top level of a script, it is a plain NameError.
    instructions = dis.get_instructions(frames[0].f_code)
    return any(i.argval == error.name and "STORE" in i.opname for i in instructions)
