"""The report of `info`."""

import re
from collections.abc import Iterator
from typing import Any

from trainvet.commands.compare.log_layout import log_sections, log_summary
from trainvet.commands.info.run import InfoResult
from trainvet.conventions.checkpoint_keys import KEY_SETTINGS
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing, rounded, size_text
from trainvet.report.blocks import Column, Facts, Medium, Omitted, Paragraph, Report, Row, Section
from trainvet.report.links import path_key
from trainvet.report.values import value_text

_MAX_ROWS = 14
_MAX_KEY_SETTINGS = 24
_MAX_SECTIONS = 12  # under the file's own names
_MAX_GROUPS = 6
_MAX_TARGETS = 10
_SIZES = {"layers": "depth {:,}", "width": "width {:,}", "vocabulary": "vocabulary {:,}"}
_METHODS = {"LORA": "LoRA", "ADALORA": "AdaLoRA", "LOHA": "LoHa", "LOKR": "LoKr", "VERA": "VeRA"}


def layout(result: InfoResult) -> Report:
    size = [] if result.size is None else [size_text(result.size)]
    summary = [Paragraph(" · ".join([result.kind, result.format, *size]))]
    if result.chosen:
        summary.append(Paragraph(f"This is {result.chosen}."))
    title = result.file or "a live checkpoint"
    run = result._run
    sections = _sections(result) if run.checkpoints else log_summary(run)
    return Report(title, summary, sections, bool(result.file), has_findings_first=bool(run.courses))


def _sections(result: InfoResult) -> Iterator[Section]:
    yield Section("", [Facts(list(_overview(result)), indent=0, label_style="bold")])
    metrics = [
        Row(name, text=rounded(value, 6), note=_origin(name, result))
        for name, value in result.metrics.items()
    ]
    yield _section("metrics", metrics, 2 * _MAX_ROWS)
    yield from log_sections(result._run)

    ranks = {name: _rank(name) for name in result.settings}
    names = sorted(ranks, key=ranks.__getitem__)
    settings = [Row(name, text=value_text(result.settings[name])) for name in names]
    key_settings = sum(rank[0] < len(KEY_SETTINGS) for rank in ranks.values())
    yield _section("settings", settings, max(min(key_settings, _MAX_KEY_SETTINGS), _MAX_ROWS))

    named, others = [], []
    for name, section in result.sections.items():
        if isinstance(section, dict) and section:
            title = f"{name}, the rest" if name in ("metrics", "settings") else name
            rows = [Row(key, text=_text(value)) for key, value in section.items()]
            named.append(_section(title or "''", rows, _MAX_ROWS))
        else:
            others.append(Row(name, text=_text(section)))
    yield from _shortened(named)
    yield _section("other entries" if result.weights else "contents", others, 3 * _MAX_ROWS)


def _shortened(sections: list[Section]) -> Iterator[Section]:
    """A saved dataset has a section for each sample. Its first few show what they are like."""
    shown = len(sections) if len(sections) <= 2 * _MAX_SECTIONS else _MAX_SECTIONS
    yield from sections[:shown]
    if rest := sections[shown:]:
        yield Section("", [Omitted(shown, len(sections), "section")], media=Medium.SHORT_TEXT)
        yield from (section._replace(media=Medium.FULL_TEXT | Medium.PAGE) for section in rest)


def _section(title: str, rows: list[Row], limit: int) -> Section:
    rows = [row._replace(key=path_key((row.label,))) for row in rows]
    facts = Facts(rows, limit, columns=[Column("name"), Column("value")])
    return Section(title, [facts], title_is_name=True)


def _text(value: Any) -> str:
    """Sections mix the file's own strings with our summaries, so neither is quoted."""
    return value if isinstance(value, str) and value else value_text(value)


def _rank(name: str) -> tuple[int, int]:
    """Return a sort key that puts the key settings first."""
    last = name.rpartition(".")[2].lower()
    matches = (n for n, pattern in enumerate(KEY_SETTINGS) if re.fullmatch(pattern, last[:100]))
    rank = next(matches, len(KEY_SETTINGS))
    return rank, name.count(".") if rank < len(KEY_SETTINGS) else 0


def _overview(result: InfoResult) -> Iterator[Row]:
    for name, value in (("epoch", result.epoch), ("step", result.step)):
        if value is not None:
            text = f"{value:,}" if isinstance(value, int) else rounded(value, 6)
            yield Row(name, text=text, note=_origin(name, result))
    for weights in result.weights:
        yield Row("weights", text=weights["summary"], note=_location(weights))
        yield from _model_rows(weights)
    for optimizer in result.optimizers:
        rows = [_group(index, group) for index, group in enumerate(optimizer["groups"])]
        text = optimizer["kind"] or "of unknown kind"
        text += f", {count(len(rows), 'group')}" if rows else ""
        groups = Facts(rows, _MAX_GROUPS, "group", label_style="bold")
        yield Row("optimizer", text=text, note=_location(optimizer), details=[groups])
    for scheduler in result.schedulers:
        text = scheduler["kind"] or "of unknown kind"
        if scheduler["position"] is not None:
            text += f", at step {scheduler['position']:,}"
            text += f" of {scheduler['length']:,}" if scheduler["length"] else ""
        lrs = [rounded(lr, 6) for lr in scheduler["rates"] if lr is not None]
        if lrs and not result.optimizers:
            text += f", lr {', '.join(dict.fromkeys(lrs))}"
        yield Row("scheduler", text=text, note=_location(scheduler))


def _model_rows(weights: dict[str, Any]) -> Iterator[Row]:
    if weights["architecture"]:
        sizes = [_SIZES[name].format(size) for name, size in weights["sizes"].items()]
        yield Row("architecture", text=", ".join([weights["architecture"], *sizes]))
    if quantized := weights["quantization"]:
        parts = [quantized["method"], quantized["variant"]]
        parts += [f"{_span(quantized['bits'])} bits"] if quantized["bits"] else []
        parts += [f"in {count(quantized['tensors'], 'tensor')}"] if quantized["tensors"] else []
        yield Row("quantization", text=", ".join(filter(None, parts)))
    if adapter := weights["adapter"]:
        parts = [_METHODS.get(adapter["method"], adapter["method"])]
        parts += [f"rank {_span(adapter['ranks'])}"] if adapter["ranks"] else []
        parts += [f"alpha {_span(adapter['alphas'])}"] if adapter["alphas"] else []
        parts += [label for key, label in (("rslora", "rsLoRA"), ("dora", "DoRA")) if adapter[key]]
        yield Row("adapter", text=", ".join(parts))
        layers = f"  in {count(adapter['layers'], 'layer')}" if adapter["layers"] else ""
        rows = [
            Row("targets", text=listing(adapter["targets"], _MAX_TARGETS), note=layers),
            Row("saved whole", text=listing(adapter["modules_to_save"], _MAX_TARGETS)),
            Row("base model", text=adapter["base_model"] or ""),
        ]
        yield from (row for row in rows if row.text)


def _span(ascending: list[float]) -> str:
    return " to ".join(dict.fromkeys(rounded(ascending[end], 6) for end in (0, -1)))


def _group(index: int, group: dict[str, Any]) -> Row:
    keys = [key for key in ("lr", "weight_decay") if group[key] is not None]
    parts = [*(f"{key} {rounded(group[key], 6)}" for key in keys), count(group["params"], "tensor")]
    return Row(f"group {index}", text=", ".join(parts))


def _origin(name: str, result: InfoResult) -> str:
    if source := result.metric_sources.get(name):
        return f" ({source})"
    return " (from the file's name)" if name in result.from_name else ""


def _location(part: dict[str, Any]) -> str:
    return f"  in {path_text(tuple(part['path']))}" if part["path"] else ""
