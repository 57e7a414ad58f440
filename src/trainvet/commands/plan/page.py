"""`plan` as a page."""

from __future__ import annotations

from trainvet.commands.plan.run import PlanResult
from trainvet.core.text import count, listing, rounded
from trainvet.report.html.blocks import Column, Page, Section, Table, number
from trainvet.report.html.charts import Charts, Point, curve

_MOST_CHARTS = 12


def page(result: PlanResult) -> Page:
    sizes = ", ".join(f"{size:,} {kind}" for kind, size in result.parameters.items())
    facts = [("model", result.model), ("parameters", sizes), ("optimizer", result.optimizer or "")]
    facts.append(
        ("scheduler", result.scheduler or "none: the rates are constant" * bool(result.optimizer))
    )
    table = Table(
        [Column("group"), *(Column(t, True) for t in ("lr", "weight decay", "tensors", "values"))]
    )
    alike: dict[tuple[float, ...], list[int]] = {}
    for place, group in enumerate(result.groups):
        names = group["params"]
        figures = (group["lr"], group["weight_decay"], len(names), group["size"])
        table.add(f"group {place}", [number(value, digits=6) for value in figures])
        for name in names:
            table.add(name, depth=1)
        if names and result.scheduler and result.rates[place]:
            alike.setdefault(tuple(result.rates[place]), []).append(place)
    if result.frozen:
        table.add("frozen", note=count(len(result.frozen), "tensor"))
        for name in result.frozen:
            table.add(name, depth=1)
    drawn = [
        curve(
            f"rate of group{'s' * (len(groups) > 1)} {listing([str(group) for group in groups])}",
            result.unit,
            [
                Point(at, rate, f"{result.unit} {at}: {rounded(rate)}" * (len(rates) < 100))
                for at, rate in enumerate(rates)
            ],
            from_zero=True,
        )
        for rates, groups in list(alike.items())[:_MOST_CHARTS]
    ]
    more = f"the first {_MOST_CHARTS} of {len(alike):,} curves" * (len(alike) > _MOST_CHARTS)
    sections = [
        Section("Rates", [Charts(drawn)] if drawn else [], more, ("code", "schedule-length")),
        Section("Parameter groups", [table] if table.rows else [], key="any"),
    ]
    return Page(result.target, facts, sections)
