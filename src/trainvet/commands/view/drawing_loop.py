"""The loop that draws each batch, and keeps what the result reports."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from trainvet.checks.files import damage
from trainvet.commands.view.batches import Batches
from trainvet.commands.view.drawn_findings import drawn_findings
from trainvet.commands.view.texts import MAX_ROWS, TextReader
from trainvet.core.errors import NothingToDrawError, UsageError, errors_in
from trainvet.core.paths import path_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import listing
from trainvet.core.tree import Document, Node, Path
from trainvet.findings import Finding, Skipped
from trainvet.parallel.tasks import Progress
from trainvet.pictures.drawing import make_sheet
from trainvet.pictures.fields.batch_fields import batch_fields
from trainvet.pictures.outputs import Output
from trainvet.pictures.sheets import DrawOptions, LeftOut, Panel, Sheet, left_out_text

_MAX_PIXELS_KEPT = 30_000_000
_LAYOUTS = {2: "HW", 3: "BHW", 4: "BCHW", 5: "BTCHW"}


class DrawingLoop:
    def __init__(
        self, batches: Batches, options: DrawOptions, outputs: Sequence[Output], texts: TextReader
    ) -> None:
        self._texts = texts
        self._batches, self._options, self._outputs = batches, options, outputs
        self._items = self._pixels = self.count = 0
        self.sheets: list[Sheet] = []
        self.panels: list[Panel] = []
        self.left_out: dict[Path, LeftOut] = {}
        self.findings: list[Finding] = []
        self.skipped = [Skipped("values", "only what is drawn was read")]

    def draw(self, max_batches: int | None, progress: Progress | None) -> None:
        description = self._batches.description
        total = 0
        if description:
            total = min(filter(None, (max_batches, description.loader["batches"])), default=0)
        elif max_batches != 1:
            self.skipped.append(Skipped("batches", "this is one batch; --items draws more of it"))
        for document in islice(self._batches.documents, max_batches):
            with errors_in(document.file):
                sheet = self._sheet(document)
                document.check_unchanged()
            want_more = [output.add(sheet) for output in self._outputs if sheet.panels]
            self._keep(sheet, document)
            if not all(want_more):
                return
            is_full = any(output.is_full for output in self._outputs)
            is_full |= self._pixels > _MAX_PIXELS_KEPT and not self._outputs
            if is_full and description and self.count != total:
                reason = f"only {self.count:,} fit a page or a GIF; write PNG files instead"
                self.skipped.append(Skipped("batches", reason))
                return
            if self._texts.rows >= MAX_ROWS and not sheet.panels and self.count != total:
                self.skipped.append(Skipped("batches", f"only {MAX_ROWS:,} rows are decoded"))
                return
            if progress and description:
                progress(self.count, total)

    def _sheet(self, document: Document) -> Sheet:
        description = self._batches.description
        options = replace(
            self._options, batch=self.count, first_item=self._items, samples=document.samples
        )
        is_batch = bool(description) or document.batch is not None
        sheet = make_sheet(document.root, self._batches.name, options, is_batch=is_batch)
        if not self.count:
            _reject_unused_kinds(document.root, options, is_batch)
        has_text = self._texts.read(document.root, sheet, options, is_batch)
        if not (sheet.panels or has_text):
            document.require_readable()  # the pictures may be in a part that is lost
            raise _nothing_to_draw(document.root, sheet, options, is_batch)
        if not self.count:
            _reject_unused_options(sheet, options)
        if description and sheet.panels:
            first, size = self._items, max(panel.items for panel in sheet.panels)
            self._items += size
            items = f"items {first:,} to {self._items - 1:,}" if size > 1 else f"item {first:,}"
            counted = description.count_attribute
            sheet.item_range = _out_of(items, counted[1] if counted else description.dataset_len)
            batch = _out_of(f"batch {self.count:,}", description.loader["batches"])
            parts = sheet.title, description.split, batch, sheet.item_range
            sheet.title = " · ".join(filter(None, parts))
        return sheet

    def _keep(self, sheet: Sheet, document: Document) -> None:
        if self._pixels <= _MAX_PIXELS_KEPT:
            self.sheets.append(sheet)
            self._pixels += sum(tile.size // 3 for panel in sheet.panels for tile in panel.arrays)
        self.panels += [replace(panel, grids=[]) for panel in sheet.panels]
        self.findings += damage.file_damage(document)
        batch = self.count if self._batches.description else None
        self.findings += drawn_findings(sheet, document, batch)
        for field in sheet.left_out:
            self.left_out.setdefault(field.path, field)
        self.count += 1


def _out_of(text: str, total: int | None) -> str:
    return f"{text} of {total:,}" if total else text


def _reject_unused_kinds(root: Node, options: DrawOptions, is_batch: bool) -> None:
    given = [globs for globs, reading in options.kinds if reading.evidence == "option"]
    fields = batch_fields(root, None, is_batch) if given else []
    for globs in given:
        if not any(globs.covers(field.path) for field in fields):
            hint = f"The fields are {listing([field.name for field in fields], 12)}."
            raise UsageError(f"--kind {globs.patterns[0]} matches no field", hint)


def _reject_unused_options(sheet: Sheet, options: DrawOptions) -> None:
    forms = listing([f"{panel.name} is {panel.form}" for panel in sheet.panels]) or "It is text"
    if options.layout and not any(p.layout.endswith(options.layout) for p in sheet.panels):
        raise UsageError(f"--layout {options.layout} fits no field", f"{forms}.")
    if options.context > 1 and not any("T" in panel.layout for panel in sheet.panels):
        raise UsageError("--context is for videos, and none was found", f"{forms}. Try --layout.")
    if options.sample_rate and not any(panel.kind == "audio" for panel in sheet.panels):
        raise UsageError("--sample-rate is for sound, and none was found", f"{forms}. Try --kind.")
    if any(panel.is_scale_given for panel in sheet.panels):
        return
    if options.mean:
        hint = f"Give one number, or one for each channel: {forms}."
        raise UsageError("--mean and --std fit no image", hint)
    if options.range:
        raise UsageError("--range fits no image or map", f"These are masks: {forms}.")
    if options.raw:
        raise UsageError("--raw is for images of 1, 3 or 4 channels", f"{forms}.")


def _nothing_to_draw(root: Node, sheet: Sheet, options: DrawOptions, is_batch: bool) -> Exception:
    forms, ranks, integers = [], [], []
    for field in batch_fields(root, options.only, is_batch):
        node = field.first
        if isinstance(node, Tensor) and node.has_data and node.size and field.is_selected:
            ranks.append(len(node.shape))
            if len(node.shape) == 2 and node.dtype in ("int32", "int64"):
                integers.append(path_text(field.path) or "*")
        forms.append(f"{path_text(field.path) or 'one value'} ({field.form})")
    hint = f"It holds {listing(forms, 12)}." if forms else "It is empty."
    if unread := [field for field in sheet.left_out if field.is_drawable]:
        hint += f" These could not be read: {left_out_text(unread)}."
    where = f" under {listing(options.only.patterns)}" if options.only else ""
    if integers:
        hint += f" If it is text, pass --kind '{integers[0]}=token-ids'."
    if layouts := [_LAYOUTS[rank] for rank in sorted(ranks) if rank in _LAYOUTS]:
        hint += f" To draw one anyway, name its axes, as in --layout {layouts[-1]}."
    return NothingToDrawError(f"there is no image, video, sound, text, mask or map{where}", hint)
