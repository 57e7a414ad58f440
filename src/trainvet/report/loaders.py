"""The blocks that describe a loader, for every command that reads one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainvet.core.text import count, rounded
from trainvet.report.blocks import Column, Facts, Medium, Only, Paragraph, Row, Section, Table
from trainvet.report.values import value_text

if TYPE_CHECKING:
    from trainvet.loaders.description import LoaderDescription

_MAX_CONFIG_LINES = 3
_ORDERS = {"SequentialSampler": "in order", "RandomSampler": "shuffled"}


def duration(seconds: float) -> str:
    return f"{rounded(seconds * 1000, 2)} ms" if seconds < 0.0995 else f"{rounded(seconds, 2)} s"


def loader_facts(description: LoaderDescription, *more: Row) -> Facts:
    return Facts([*_rows(description), *more], label_style="dim", wraps=True)


def config_section(description: LoaderDescription) -> Section:
    """Return the config as a table for the page. The terminal shows it among the facts."""
    rows = [Row(name, text=value_text(value)) for name, value in (description.config or {}).items()]
    return Section("config", [Table([Column("field"), Column("value")], rows)], media=Medium.PAGE)


def _rows(description: LoaderDescription) -> Iterator[Row]:
    if description.config is not None:
        text = " ".join(f"{name}={value_text(value)}" for name, value in description.config.items())
        limit = _MAX_CONFIG_LINES, count(len(description.config), "field")
        indent = len("  dataset  " if description.dataset else "  loader  ")  # the longest label
        fields = [Paragraph(text, "dim", indent, limit=limit)] if text else []
        source = description.config_source or "given"
        yield Row("config", text=source, details=[Only(Medium.TEXT, fields)])
    if description.split:
        yield Row("split", text=description.split)
    if description.dataset:
        length, attribute = description.dataset_len, description.count_attribute
        sizes = [] if length is None else [count(length, "sample")]
        if attribute and attribute[1] != length:
            sizes.append("{} {:,}".format(*attribute))
        yield Row("dataset", text=f"{description.dataset}, {', '.join(sizes) or 'length unknown'}")
    yield Row("loader", text=_loader_text(description))
    for remark in description.remarks:
        yield Row("", text=remark)


def _loader_text(description: LoaderDescription) -> str:
    loader = description.loader
    batches = "" if loader["batches"] is None else count(loader["batches"], "batch")
    if size := loader.get("batch_size"):
        batches = f"{batches or 'batches'} of {size:,}"
    parts = ["made by trainvet" if loader.get("wrapped") else loader["type"], batches]
    if description.dataset:
        parts.append(count(loader["workers"], "worker") if loader["workers"] else "no workers")
        parts.append(_ORDERS.get(loader["sampler"], loader["sampler"]))
        if not loader["collate"].startswith("default_"):
            parts.append(loader["collate"])
        if loader["drop_last"]:
            parts.append("drop_last")
    return ", ".join(filter(None, parts))
