"""`trace`: a loader's first batches, and the output of each further stage."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Unpack

from trainvet.checks.data.collation import shown_uncollated
from trainvet.checks.data.tokens.language import check_batch
from trainvet.commands.scripts.result import TargetResult
from trainvet.commands.show.run import ShowResult, show_live
from trainvet.contents.tensor_table import TensorEntry
from trainvet.conventions.kinds.stated import StatedKind, parse_kinds
from trainvet.core.errors import TargetError
from trainvet.core.text import count
from trainvet.core.validation import require_int
from trainvet.findings import Count, Finding, Ignore, Skipped, common_fields
from trainvet.launch.command_line import is_command_line
from trainvet.loaders.batch_slots import Uncollated, lists_by_field, name_slots
from trainvet.loaders.data_source import import_torch, open_data_source
from trainvet.loaders.description import LoaderDescription
from trainvet.parallel.tasks import Progress
from trainvet.sources import live_document
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.passages import Passage, passages
from trainvet.tokens.tokenizer import Tokenizer
from trainvet.user_code.calling import Stage
from trainvet.user_code.random_state import fork_random_state
from trainvet.user_code.target_options import TargetKeywords, TargetOptions

_MAX_SHOWN = 4  # of the first batches, and of those with errors or warnings


@dataclass(frozen=True, slots=True)
class Step:
    """A batch from the loader or from a stage. Its API: `name`, `seconds` and `tensors`."""

    name: str | None  # the stage's
    seconds: float
    shown: ShowResult
    stages: tuple[Step, ...] = ()
    passages: tuple[Passage, ...] = ()
    token_outcomes: tuple[Finding | Skipped, ...] = ()
    is_omitted: bool = False  # from the report, unless it is text with --all

    @property
    def tensors(self) -> tuple[TensorEntry, ...]:
        return self.shown.tensors

    @property
    def outcomes(self) -> list[Finding | Skipped]:
        return [*self.shown.findings, *self.shown.skipped, *self.token_outcomes]

    def omitted(self) -> Step:
        """Return a copy that is marked as omitted, without the pictures and the text."""
        stages = tuple(stage.omitted() for stage in self.stages)
        shown = replace(self.shown, preview=None)
        return replace(self, shown=shown, stages=stages, passages=(), is_omitted=True)

    def to_dict(self) -> dict[str, Any]:
        fields = {
            "seconds": self.seconds,
            "tensors": [tensor.to_dict() for tensor in self.tensors],
            "tree": self.shown.outline.to_dict(),
            "texts": [passage.to_dict() for passage in self.passages],
        }
        if self.name is not None:
            return {"name": self.name, **fields}
        return {**fields, "stages": [stage.to_dict() for stage in self.stages]}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TraceResult(TargetResult):
    """Adds `config`, `split`, `dataset_len`, `batches`, and batch 0's `tensors` and `stages`."""

    command = "trace"
    description: LoaderDescription
    setup_seconds: float
    batches: tuple[Step, ...]
    saved: str | None
    tokenizer: Tokenizer | None

    @property
    def config(self) -> dict[str, Any] | None:
        return self.description.config

    @property
    def split(self) -> str:
        return self.description.split or "train"

    @property
    def dataset_len(self) -> int | None:
        return self.description.dataset_len

    @property
    def tensors(self) -> tuple[TensorEntry, ...]:
        return self.batches[0].tensors

    @property
    def stages(self) -> tuple[Step, ...]:
        return self.batches[0].stages

    def _own_fields(self) -> dict[str, Any]:
        batches = [batch.to_dict() for batch in self.batches]
        return {
            **self.description.to_dict(),
            "setup_seconds": self.setup_seconds,
            **batches[0],
            "batches": batches,
            "saved": self.saved,
            "tokenizer": self.tokenizer and self.tokenizer.to_dict(),
        }


def trace(
    target: Any,
    *,
    batches: int = 1,
    names: str | Sequence[str] = (),
    kinds: Mapping[str, str] | Iterable[str] = (),
    tokenizer: Any = None,
    then: Any = (),
    save: str | os.PathLike[str] | None = None,
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
    **target_options: Unpack[TargetKeywords],
) -> TraceResult:
    """Pull batches from a dataset, a loader, a factory of either, or "file.py:name".

    >>> import torch
    >>> data = torch.utils.data.TensorDataset(torch.zeros(10, 3), torch.arange(10))
    >>> [(t.path, t.shape) for t in trace(data, batch_size=2, names="x,y").tensors]
    [(('x',), (2, 3)), (('y',), (2,))]

    Args:
        target: The data, or a command line such as `["python", "train.py"]`.
            The global random state is left as it was.
        batches: How many batches to pull.
        names: Names for the slots of a batch that is a tuple.
        kinds, tokenizer: As for `audit`. They say which fields hold text, and how to decode it.
        then: A stage or a list of stages: callables or targets that each batch is passed through.
        save: A file to which the first batch is written.
        ignore: Findings to leave out, as CODE or CODE:GLOB.
        progress: Called with the number of batches pulled and the number to pull.
        **target_options: As for `audit`.

    Returns:
        The findings, and the tensors of each batch before and after each stage.
    """
    options, rules = TargetOptions.of(target_options), Ignore(ignore)
    batches = require_int("batches", batches, 1)
    stated = parse_kinds(kinds)
    targets = then if isinstance(then, list | tuple) else [then]
    if is_command_line(target):
        from trainvet.commands.trace.script import trace_script

        run = partial(trace, batches=batches, names=names, kinds=kinds, ignore=ignore)
        given = {**target_options, "tokenizer": tokenizer}
        return trace_script(target, run, batches, targets, save, rules, progress, given)
    tokens = TokenOptions.of(tokenizer)
    import_torch()
    with fork_random_state(options.seed):
        start = time.perf_counter()
        stages = [Stage.of(stage, options) for stage in targets]
        declared = {name for stage in stages for name in stage.declared}
        source = open_data_source(target, options, declared)
        calls = [(stage.name, stage.prepared(options, source.built.config)) for stage in stages]
        setup_seconds = time.perf_counter() - start
        tokens = tokens.for_loader(source.loader, target, source.built.kept)
        read = partial(_step, tokens=tokens, stated=stated, size=source.batch_size)
        steps: list[Step] = []
        notes: list[Finding] = []
        flagged = 0  # batches with errors or warnings
        with closing(iter(source.with_fallback_collate())) as iterator:
            for batch, seconds in _timed(islice(iterator, batches)):
                if isinstance(batch, Uncollated):
                    notes.append(shown_uncollated(batch.reason, len(steps)))
                    batch = lists_by_field(batch)
                labelled = name_slots(batch, names)
                step = read(None, seconds, labelled)
                if save is not None and not steps:  # before a stage can change it, or fail
                    from trainvet.loaders.batch_file import save_batch

                    save_batch(labelled, os.fspath(save))
                step = replace(step, stages=tuple(read(*ran) for ran in _run_stages(calls, batch)))
                is_flagged = _has_warnings(step, rules)
                flagged += is_flagged
                is_shown = len(steps) < _MAX_SHOWN or (is_flagged and flagged <= _MAX_SHOWN)
                steps.append(step if is_shown else step.omitted())
                if progress:
                    progress(len(steps), batches)
    counts = (
        Count("batch", len(steps), phrase="every value of {}"),
        Count("stage", len(stages), phrase="of {}"),
    )
    return TraceResult(
        **common_fields([*_outcomes(steps, batches), *notes[:1]], rules, *counts),
        description=LoaderDescription.of(source, options),
        setup_seconds=setup_seconds,
        batches=tuple(steps),
        saved=None if save is None else os.fspath(save),
        tokenizer=tokens.tokenizer,
    )


def _step(
    name: str | None,
    seconds: float,
    batch: Any,
    *,
    tokens: TokenOptions,
    stated: Sequence[StatedKind],
    size: int | None,
) -> Step:
    from trainvet.pictures.fields.texts import texts_in

    shown = show_live(batch)
    texts = texts_in(live_document(batch).root, tokens, stated, is_batch=True, size=size)
    outcomes = tuple(check_batch(texts, tokens))
    return Step(name, seconds, shown, (), tuple(passages(texts, tokens)), outcomes)


def _run_stages(
    stages: Iterable[tuple[str, Callable[[Any], Any]]], batch: Any
) -> Iterator[tuple[str, float, Any]]:
    for name, call in stages:
        start = time.perf_counter()
        batch = call(batch)
        if batch is None:
            raise TargetError(f"{name} returned None", "A stage must return its output.")
        yield name, time.perf_counter() - start, batch


def _timed(batches: Iterable[Any]) -> Iterator[tuple[Any, float]]:
    start = time.perf_counter()
    for batch in batches:
        yield batch, time.perf_counter() - start
        start = time.perf_counter()


def _has_warnings(batch: Step, rules: Ignore) -> bool:
    outcomes = (outcome for step in (batch, *batch.stages) for outcome in step.outcomes)
    kept, _ = rules.apply(outcome for outcome in outcomes if isinstance(outcome, Finding))
    return any(finding.severity != "note" for finding in kept)


def _outcomes(steps: list[Step], wanted: int) -> Iterator[Finding | Skipped]:
    for number, batch in enumerate(steps):
        for step in (batch, *batch.stages):
            for outcome in step.outcomes:
                if isinstance(outcome, Finding):
                    outcome = replace(outcome, batch=number, stage=step.name)
                yield outcome
    if len(steps) < wanted:
        ended = f"the loader ended after {count(len(steps), 'batch')}"
        yield Skipped("batches", f"{wanted:,} were asked for, but {ended}")
