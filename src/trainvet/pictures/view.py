"""`view`: the images, videos, masks and maps of a batch, drawn as they were meant."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, Unpack

from trainvet.contents import soundness
from trainvet.core.errors import TrainvetError, about
from trainvet.core.findings import Finding, Ignore, Skipped
from trainvet.core.paths import Globs, glob_for, path_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Document, Items
from trainvet.core.words import count, listing, shell_word
from trainvet.pictures import outputs
from trainvet.pictures.batches import Batches, open_batches
from trainvet.pictures.colouring import numbers_in
from trainvet.pictures.columns import columns_of
from trainvet.pictures.drawing import sheet_of
from trainvet.pictures.layouts import parse_layout
from trainvet.pictures.sheets import Panel, Sheet, Wishes
from trainvet.result import Result
from trainvet.stats.executor import Progress
from trainvet.targets import Options
from trainvet.targets.recipe import whole_number

if TYPE_CHECKING:
    from trainvet.loaders.description import Description

_MOST_PIXELS_KEPT = 30_000_000
_Numbers = str | float | Sequence[float] | None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ViewResult(Result):
    """Adds `images`, `batches` (how many were drawn) and `written`."""

    command = "view"
    source: str
    about: Description | None
    images: tuple[Panel, ...]
    batches: int
    written: tuple[str, ...]
    sheets: tuple[Sheet, ...]  # the first ones, with their pixels
    is_shown: bool  # whether the sheets went to a file or a screen as they were made

    def _own_fields(self) -> dict[str, Any]:
        return {
            **(self.about.to_dict() if self.about else {}),
            "source": self.source or None,
            "batches": self.batches,
            "images": [panel.to_dict() for panel in self.images],
            "written": list(self.written),
        }


def view(
    source: Any,
    *,
    output: str | os.PathLike[str] | None = None,
    only: str | Iterable[str] = (),
    layout: str | None = None,
    range: _Numbers = None,
    mean: _Numbers = None,
    std: _Numbers = None,
    raw: bool = False,
    context: int = 1,
    columns: int | None = None,
    items: int | None = None,
    batches: int | Literal["all"] | None = None,
    names: str | Sequence[str] = (),
    window: bool = False,
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
    _show: Callable[[Sheet], bool] | None = None,
    **options: Unpack[Options],
) -> ViewResult:
    """Draw a saved file, a live batch, or the batches of a dataset, a loader or "file.py:name".

    >>> import numpy as np
    >>> video = np.random.default_rng(0).random((2, 10, 3, 16, 16))
    >>> [(image.layout, image.range, image.tiles) for image in view({"frames": video}).images]
    [('BTCHW', '0..1', 20)]

    The result shows the pictures in a notebook. `output` is a .png, .gif or .html file.
    """
    rules, path = Ignore(ignore), None if output is None else os.fspath(output)
    wishes = _checked(
        Wishes(
            only=Globs.of(only),
            layout=layout and parse_layout(layout),
            range=numbers_in(range, "range"),
            mean=numbers_in(mean, "mean"),
            std=numbers_in(std, "std"),
            raw=raw,
            context=whole_number("context", context, 1),
            columns=None if columns is None else whole_number("columns", columns, 1),
            items=None if items is None else whole_number("items", items, 1),
        )
    )
    wanted = batches if batches is not None else "all" if window else 1
    most = None if wanted == "all" else whole_number("batches", wanted, 1)
    is_page = bool(path and path.lower().endswith((".html", ".htm")))
    with ExitStack() as stack:
        sinks = [_file_output(path, most != 1)] if path and not is_page else []
        if window:
            sinks.append(outputs.Window())
        for sink in sinks:
            stack.callback(sink.close)
        found = open_batches(source, options, names, stack)
        takers = [sink.add for sink in sinks] + ([_show] if _show else [])
        run = _Run(found, replace(wishes, class_names=found.class_names), takers)
        try:
            run.draw(most, progress)
        except KeyboardInterrupt:
            if most == 1 or not run.count:
                raise
    findings, ignored = rules.apply(run.findings)
    result = ViewResult(
        findings=findings,
        ignored=ignored,
        skipped=tuple(dict.fromkeys(run.skipped)),
        source=found.name,
        about=found.about,
        images=tuple(run.panels),
        batches=run.count,
        written=tuple(name for sink in sinks for name in sink.written),
        sheets=tuple(run.sheets),
        is_shown=bool(takers or is_page),
    )
    if path and is_page:
        result.save_html(path)
        return replace(result, written=(path,))
    return result


def _checked(wishes: Wishes) -> Wishes:
    if (wishes.mean is None) != (wishes.std is None) or 0 in (wishes.std or ()):
        raise TrainvetError("usage", "--mean and --std go together", "Give both, and no std of 0.")
    if wishes.range and (len(wishes.range) != 2 or wishes.range[0] >= wishes.range[1]):
        raise TrainvetError("usage", "--range is not a low and a high end", "Write it as 0,4095.")
    if sum(map(bool, (wishes.raw, wishes.range, wishes.mean))) > 1:
        raise TrainvetError("usage", "--raw, --range and --mean exclude each other", "Give one.")
    return wishes


def _file_output(path: str, is_several: bool) -> outputs.Output:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in (".png", ".gif"):
        raise TrainvetError(
            "usage",
            "it is no kind of file that view writes",
            "Name a .png, .gif or .html file.",
            path,
        )
    return outputs.Gif(path) if suffix == ".gif" else outputs.Pngs(path, is_several)


class _Run:
    def __init__(
        self, batches: Batches, wishes: Wishes, takers: list[Callable[[Sheet], bool]]
    ) -> None:
        self._batches, self._wishes, self._takers = batches, wishes, takers
        self._items = self._pixels = self.count = 0
        self.sheets: list[Sheet] = []
        self.panels: list[Panel] = []
        self.findings: list[Finding] = []
        self.skipped = [Skipped("values", "only what is drawn was read")]

    def draw(self, most: int | None, progress: Progress | None) -> None:
        loader = self._batches.about
        total = min(filter(None, (most, loader.loader["batches"])), default=0) if loader else 0
        for document in islice(self._batches.documents, most):
            with about(document.file):
                sheet = self._sheet(document)
                document.check_unchanged()
            goes_on = all([take(sheet) for take in self._takers])  # noqa: C419
            self._keep(sheet, document)
            if not goes_on:
                return
            if self._pixels > _MOST_PIXELS_KEPT and not self._takers:
                self.skipped.append(
                    Skipped("batches", "no more fit a page; write PNG files instead")
                )
                return
            if progress and loader:
                progress(self.count, total)

    def _sheet(self, document: Document) -> Sheet:
        loader = self._batches.about
        sheet = sheet_of(
            document.root,
            self._batches.name,
            self._wishes,
            is_batch=bool(loader),
            number=self.count,
            first_item=self._items,
        )
        if not sheet.panels:
            raise _nothing(document, sheet, self._wishes)
        if not self.count:
            _require_use(sheet, self._wishes)
        if loader:
            size = max(panel.items for panel in sheet.panels)
            batches = loader.loader["batches"]
            total = loader.offered_count[1] if loader.offered_count else loader.dataset_len
            sheet.title = " · ".join(
                filter(
                    None,
                    [
                        sheet.title,
                        loader.split,
                        f"batch {self.count:,}" + (f" of {batches:,}" if batches else ""),
                        f"items {self._items:,} to {self._items + size - 1:,}"
                        + (f" of {total:,}" if total else ""),
                    ],
                )
            )
            self._items += size
        return sheet

    def _keep(self, sheet: Sheet, document: Document) -> None:
        if self._pixels <= _MOST_PIXELS_KEPT:
            self.sheets.append(sheet)
            tiles = (tile for panel in sheet.panels for grid in panel.grids for tile in grid.tiles)
            self._pixels += sum(tile.pixels.size // 3 for tile in tiles)
        self.panels += [replace(panel, grids=[]) for panel in sheet.panels]
        self.findings += [*soundness.file_damage(document), *self._marked(sheet)]
        if sheet.left_out:
            self.skipped.append(
                Skipped("pictures", f"{listing(sheet.left_out)}; choose with --only")
            )
        self.count += 1

    def _marked(self, sheet: Sheet) -> Iterator[Finding]:
        for panel in sheet.panels:
            for code, name, colour in (("nan", "NaN", "magenta"), ("inf", "Inf", "cyan")):
                if number := getattr(panel, code):
                    rule = shell_word(f"{code}:{glob_for(panel.path)}".rstrip(":"))
                    message = f"{number:,} {name} in the tiles drawn, marked in {colour}"
                    hint = f"If it is meant, pass --ignore {rule}."
                    batch = self.count if self._batches.about else None
                    yield Finding(code, "warning", message, hint, panel.path, batch=batch)


def _require_use(sheet: Sheet, wishes: Wishes) -> None:
    """An option must not be passed over in silence."""
    forms = listing([f"{panel.name} is {panel.form}" for panel in sheet.panels])
    if wishes.layout and not any(p.layout.endswith(wishes.layout) for p in sheet.panels):
        raise TrainvetError("usage", f"--layout {wishes.layout} fits no field", f"{forms}.")
    if wishes.context > 1 and not any("T" in panel.layout for panel in sheet.panels):
        raise TrainvetError(
            "usage", "--context is for videos, and none was found", f"{forms}. Try --layout."
        )
    if wishes.mean and not any(panel.range.endswith("as given") for panel in sheet.panels):
        raise TrainvetError(
            "usage",
            "--mean and --std fit no image",
            f"Give one number, or one for each channel: {forms}.",
        )


def _nothing(document: Document, sheet: Sheet, wishes: Wishes) -> TrainvetError:
    found = []
    for column in columns_of(document.root, None, False):
        node = column.first
        if isinstance(node, Tensor):
            form = (
                f"{node.dtype} {'×'.join(map(str, node.shape)) or 'scalar'}"
                + " without data" * (not node.has_data)
            )
        else:
            form = (
                f"list of {count(len(node), 'value')}"
                if isinstance(node, Items)
                else type(node).__name__
            )
        found.append(f"{path_text(column.path) or 'one value'} ({form})")
    held = f"It holds {listing(found, 12)}." if found else "It is empty."
    failed = f" These could not be read: {listing(sheet.left_out)}." * bool(sheet.left_out)
    where = f" under {listing(wishes.only.patterns)}" if wishes.only else ""
    hint = f"{held}{failed} To draw one anyway, name its axes, as in --layout HW."
    return TrainvetError("nothing-to-draw", f"there is no image, video, mask or map{where}", hint)
