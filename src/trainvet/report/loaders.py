"""The blocks that describe a loader, for every command that reads one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainvet.core.text import count, rounded
from trainvet.report.blocks import Column, Facts, Medium, Only, Paragraph, Row, Section, Table
from trainvet.report.values import value_text

if TYPE_CHECKING:
    from trainvet.loaders.description import Description

LABEL_WIDTH = 7
_MAX_CONFIG_LINES = 3
_ORDERS = {"SequentialSampler": "in order", "RandomSampler": "shuffled"}


def duration(seconds: float) -> str:
    return f"{rounded(seconds * 1000, 2)} ms" if seconds < 0.0995 else f"{rounded(seconds, 2)} s"


def loader_facts(about: Description, *more: Row) -> Facts:
    return Facts([*_rows(about), *more], label_style="dim", wrap_after=LABEL_WIDTH)


def config_section(about: Description) -> Section:
    """Return the config as a table for the page. The terminal shows it among the facts."""
    rows = [Row(name, text=value_text(value)) for name, value in (about.config or {}).items()]
    return Section("config", [Table([Column("field"), Column("value")], rows)], media=Medium.PAGE)


def _rows(about: Description) -> Iterator[Row]:
    if about.config is not None:
        text = " ".join(f"{name}={value_text(value)}" for name, value in about.config.items())
        limit = _MAX_CONFIG_LINES, count(len(about.config), "field")
        fields = [Paragraph(text, "dim", LABEL_WIDTH + 4, limit=limit)] if text else []
        yield Row(
            "config", text=about.config_source or "given", details=[Only(Medium.TEXT, fields)]
        )
    if about.split:
        yield Row("split", text=about.split)
    if about.dataset:
        sizes = [] if about.dataset_len is None else [count(about.dataset_len, "sample")]
        if about.offered_count and about.offered_count[1] != about.dataset_len:
            sizes.append("{} {:,}".format(*about.offered_count))
        yield Row("dataset", text=f"{about.dataset}, {', '.join(sizes) or 'length unknown'}")
    yield Row("loader", text=_loader_text(about))
    for remark in about.remarks:
        yield Row("", text=remark)


def _loader_text(about: Description) -> str:
    loader = about.loader
    batches = "" if loader["batches"] is None else count(loader["batches"], "batch")
    if size := loader.get("batch_size"):
        batches = f"{batches or 'batches'} of {size:,}"
    parts = ["made by trainvet" if loader.get("wrapped") else loader["type"], batches]
    if about.dataset:
        parts.append(count(loader["workers"], "worker") if loader["workers"] else "no workers")
        parts.append(_ORDERS.get(loader["sampler"], loader["sampler"]))
        if not loader["collate"].startswith("default_"):
            parts.append(loader["collate"])
        if loader["drop_last"]:
            parts.append("drop_last")
    return ", ".join(filter(None, parts))
