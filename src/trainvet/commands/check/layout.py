"""The report of `check`."""

import math
from collections.abc import Iterator
from typing import Any

from trainvet.commands.check.run import CheckResult
from trainvet.core.curves import COLUMN_TITLES
from trainvet.core.text import count, size_text
from trainvet.report import blocks
from trainvet.report.blocks import Column, Medium, Paragraph, Report, Row, Section, Table, number
from trainvet.report.guarded_files import files_section

_MAX_PARTS = 16
_MAX_STEPS = 4
_SERIES = {name: COLUMN_TITLES[name] for name in ("loss", "gradient_norm", "lr")}
_LOADS = {True: "; it loads back", False: "; it does not load back", None: ""}
_STAGES = {"validation": "validation", "save": "a save"}


def layout(result: CheckResult) -> Report:
    parts = blocks.Facts(list(_parts(result)), _MAX_PARTS, "part", label_style="dim", wraps=True)
    summary: list[blocks.Block] = (
        [Paragraph(_how_far(result)), parts] if parts.rows or result.updates else []
    )
    sections = [Section("steps", _steps(result.steps)), files_section(result.files)]
    return Report(result.target, summary, sections)


def _how_far(result: CheckResult) -> str:
    answer, text = result.answer, f"Ran {count(result.updates, 'update')}"
    if answer.epochs:
        text += f" in {count(answer.epochs, 'short epoch' if answer.was_cut else 'epoch')}"
    if answer.world_size > 1:
        text += f" on {answer.world_size} ranks"
    if stages := [name for stage, name in _STAGES.items() if stage in result.reached]:
        text += f", with {' and '.join(stages)}"
    return f"{text}, to the end of the script." if answer.has_ended else f"{text}."


def _parts(result: CheckResult) -> Iterator[Row]:
    for model in result.models:
        size = count(model["parameters"], "parameter")
        if model["trained"] != model["parameters"] and result.updates:
            size += f", {model['trained']:,} trained"
        yield Row("model", text=f"{_named(model)}, {size}")
    for optimizer in result.optimizers:
        groups = [count(optimizer["groups"], "group")] if optimizer["groups"] > 1 else []
        yield Row(
            "optimizer", text=", ".join([_named(optimizer), *groups, *optimizer["schedulers"]])
        )
    for loader in result.loaders:
        size = "a stream" if (n := loader["dataset_len"]) is None else count(n, "sample")
        if loader["batch_size"]:
            size += f" in batches of {loader['batch_size']:,}"
        label = f"{loader['split']} loader" if loader["split"] else "loader"
        yield Row(label, text=f"{loader['name']}: {size}" if loader["name"] else size)
    if result.data_wait is not None:
        yield Row("data wait", text=f"{result.data_wait:.0%} of the time of these steps")
    for checkpoint in result.checkpoints:
        size = f", {size_text(checkpoint['size'])}" if checkpoint["size"] else ""
        holds = f": {', '.join(dict.fromkeys(checkpoint['holds']))}" if checkpoint["holds"] else ""
        yield Row(
            "checkpoint", text=f"{checkpoint['file']}{size}{holds}{_LOADS[checkpoint['loads']]}"
        )


def _named(part: dict[str, Any]) -> str:
    """Leave out a name that says nothing new."""
    is_plain = part["name"] in (part["class"], "model", "optimizer")
    return str(part["class"]) if is_plain else f"{part['name']}: {part['class']}"


def _steps(steps: list[dict[str, Any]]) -> Iterator[blocks.Block]:
    by_optimizer: dict[str | None, list[dict[str, Any]]] = {}
    for step in steps:
        by_optimizer.setdefault(step["optimizer"], []).append(step)
    has_several = len(by_optimizer) > 1
    curves = [
        blocks.Curve(
            f"{title} of {name}" if has_several else title,
            "step",
            [math.nan if step[key] is None else step[key] for step in own],
            [step["step"] for step in own],
        )
        for name, own in by_optimizer.items()
        for key, title in _SERIES.items()
        if len(own) > 1 and len({step[key] for step in own}) > 1
    ]
    columns = [Column("step"), Column("optimizer"), *(Column(t, True) for t in _SERIES.values())]
    rows = [
        Row(
            f"{step['step']}{' (skipped)' if step['skipped'] else ''}",
            [step["optimizer"] or "" if has_several else "", *(number(step[k]) for k in _SERIES)],
        )
        for step in steps
    ]
    yield blocks.Only(Medium.PAGE, [blocks.Charts(curves)])
    yield Table(columns, rows, _MAX_STEPS)
    yield blocks.Only(Medium.TEXT, [blocks.Charts(curves)])
