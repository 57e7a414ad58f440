"""The lines with which every report on a loader begins."""

from __future__ import annotations

from collections.abc import Iterator

from trainvet.core.text import count, rounded
from trainvet.loaders.description import Description
from trainvet.report.terminal import Line, Terminal
from trainvet.report.values import value_text

_MOST_CONFIG_LINES = 3


def duration(seconds: float) -> str:
    return f"{rounded(seconds * 1000, 2)} ms" if seconds < 0.0995 else f"{rounded(seconds, 2)} s"


def facts(about: Description) -> list[tuple[str, str]]:
    rows = [("config", about.config_source or "given")] * (about.config is not None)
    rows += [("split", about.split)] if about.split else []
    if about.dataset:
        sizes = [] if about.dataset_len is None else [count(about.dataset_len, "sample")]
        if about.offered_count and about.offered_count[1] != about.dataset_len:
            sizes.append("{} {:,}".format(*about.offered_count))
        rows.append(("dataset", f"{about.dataset}, {', '.join(sizes) or 'length unknown'}"))
    return [*rows, ("loader", _loader(about)), *(("", remark) for remark in about.remarks)]


def _loader(about: Description) -> str:
    loader = about.loader
    batches = "" if loader["batches"] is None else count(loader["batches"], "batch")
    if size := loader.get("batch_size"):
        batches = f"{batches or 'batches'} of {size:,}"
    parts = ["made by trainvet" if loader.get("wrapped") else loader["type"], batches]
    if about.dataset:
        parts.append(count(loader["workers"], "worker") if loader["workers"] else "no workers")
        order = {"SequentialSampler": "in order", "RandomSampler": "shuffled"}
        parts.append(order.get(loader["sampler"], loader["sampler"]))
        parts.append("" if loader["collate"].startswith("default_") else loader["collate"])
        parts.append("drop_last" * loader["drop_last"])
    return ", ".join(filter(None, parts))


def draw_about(about: Description, terminal: Terminal) -> Iterator[Line]:
    yield from terminal.whole(about.target, "bold")
    for title, text in facts(about):
        yield from terminal.wrap(text, 11, lead=[(f"  {title:<9}", "dim")])
        if title == "config" and about.config:
            text = " ".join(f"{name}={value_text(value)}" for name, value in about.config.items())
            lines = list(terminal.wrap(text, 11, "dim"))
            if len(lines) > _MOST_CONFIG_LINES and not terminal.shows_all:
                rest = f"… {count(len(about.config), 'field')} in all (--all)"
                lines[_MOST_CONFIG_LINES - 1 :] = terminal.wrap(rest, 11, "dim")
            yield from lines
