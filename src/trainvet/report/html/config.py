"""A target's config as a section of a page."""

from __future__ import annotations

from trainvet.loaders.description import Description
from trainvet.report.html.blocks import Column, Section, Table
from trainvet.report.values import value_text


def config_section(about: Description | None) -> Section:
    table = Table([Column("field"), Column("value")])
    for name, value in ((about and about.config) or {}).items():
        table.add(name, note=value_text(value))
    return Section("Config", [table] if table.rows else [])
