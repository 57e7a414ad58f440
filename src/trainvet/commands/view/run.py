"""`view`: the images, videos, sound and labels of a batch, drawn as they are."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from trainvet.checks.data.tokens.language import NO_TOKENS
from trainvet.commands.scripts.result import TargetResult
from trainvet.commands.view.batches import is_target, open_batches
from trainvet.commands.view.drawing_loop import DrawingLoop
from trainvet.commands.view.texts import TextReader
from trainvet.conventions.dataset_attributes import names_by_number
from trainvet.conventions.kinds.stated import parse_kinds
from trainvet.core.atomic import check_folder_exists
from trainvet.core.errors import UsageError
from trainvet.core.paths import Globs
from trainvet.core.text import listing
from trainvet.core.validation import require_int
from trainvet.findings import Count, Ignore, Skipped, Verdict, common_fields
from trainvet.launch.command_line import is_command_line
from trainvet.parallel.tasks import Progress
from trainvet.pictures.outputs import GifOutput, Output, PngOutput, WindowOutput
from trainvet.pictures.sheets import DrawOptions, LeftOut, Panel, Sheet, left_out_text
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.passages import Passage
from trainvet.tokens.tokenizer import Tokenizer
from trainvet.user_code.target_options import TargetKeywords

if TYPE_CHECKING:
    from trainvet.loaders.description import LoaderDescription

_HTML_SUFFIXES = (".html", ".htm")
_LIMITS = ("max_fields", "max_items", "max_frames", "max_values_read", "max_channels")
_Numbers = str | float | Sequence[float] | None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ViewResult(TargetResult):
    """A Result with `images` (a Panel per field and batch), `batches` drawn and files `written`."""

    command = "view"
    source: str
    description: LoaderDescription | None
    images: tuple[Panel, ...]
    texts: tuple[tuple[Passage, ...], ...]  # the decoded rows of each batch
    tokenizer: Tokenizer | None
    left_out: tuple[LeftOut, ...]
    batches: int
    written: tuple[str, ...]
    sheets: tuple[Sheet, ...]  # the first ones, with their pixels
    is_shown: bool  # whether the sheets went to a file or a screen as they were made

    def _verdict(self) -> Verdict:
        batches = f" of {self.coverage['batch'].amount}" if self.description else ""
        files = f" to {listing(self.written, 2)}" if self.written else ""
        tiles, rows = self.coverage["tile"], self.coverage["row"]
        done = [f"Drew {tiles.amount}"] if tiles.read or not rows.read else []
        if rows.read:
            done.append(f"{'read' if done else 'Read'} {rows.amount} of tokens")
        return super()._verdict()._replace(detail=f"{' and '.join(done)}{batches}{files}.")

    def _own_fields(self) -> dict[str, Any]:
        return {
            **(self.description.to_dict() if self.description else {}),
            "source": self.source or None,
            "batches": self.batches,
            "images": [panel.to_dict() for panel in self.images],
            "texts": [
                {"batch": n, **p.to_dict()} for n, rows in enumerate(self.texts) for p in rows
            ],
            "tokenizer": self.tokenizer and self.tokenizer.to_dict(),
            "left_out": [field.to_dict() for field in self.left_out],
            "written": list(self.written),
        }


def view(
    source: Any,
    *,
    output: str | os.PathLike[str] | Output | None = None,
    only: str | Iterable[str] = (),
    layout: str | None = None,
    range: _Numbers = None,
    mean: _Numbers = None,
    std: _Numbers = None,
    raw: bool = False,
    context: int = 1,
    columns: int | None = None,
    items: int | None = None,
    all: bool = False,
    batches: int | Literal["all"] | None = None,
    names: str | Sequence[str] = (),
    kinds: Mapping[str, str] | Iterable[str] = (),
    class_names: str | Sequence[str] | Mapping[int, str] = (),
    sample_rate: int | None = None,
    tokenizer: Any = None,
    window: bool = False,
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
    **target_options: Unpack[TargetKeywords],
) -> ViewResult:
    """Draw a saved file, a live batch, or the batches of a dataset, a loader or "file.py:name".

    >>> import numpy as np
    >>> video = np.random.default_rng(0).random((2, 10, 3, 16, 16))
    >>> [(image.layout, image.range, image.tiles) for image in view({"frames": video}).images]
    [('BTCHW', '0..1', 20)]

    Args:
        source: What to draw. It may be a command line, such as `["python", "train.py"]`.
        output: A .png, .gif or .html file to write.
        only: Globs that select the fields to draw.
        layout: A letter for each axis: B item, T frame, C channel, H row, W column.
        range: The values that become black and white.
        mean, std: The normalisation to undo: one number each, or one for each channel.
        raw: Guess no range: draw floats as 0..1 and integers as 0..255.
        context: Keep only the last of every this many frames.
        columns: Tiles in a row. The default is 5 frames or 8 images.
        items: How many items of a batch to draw.
        all: Lift the limits on fields, items, frames and channels.
        batches: How many batches to draw, or "all". The default is 1, or all in a window.
        names: Names for the entries of a batch that is a tuple or a list.
        kinds: What fields are, by glob, where the guess is wrong: `{"bbox": "boxes:xywh"}`.
        class_names: The names of the classes, by number. The default is the dataset's.
        sample_rate: That of the sound, in Hz, where neither the batch nor the dataset gives it.
        tokenizer: A folder or a live tokenizer. By default, that of the collator or the dataset.
        window: Step through the batches in a matplotlib window.
        ignore: Findings to leave out, each as "code" or "code:glob".
        progress: Called with the number of batches drawn and their total, or 0 if unknown.
        **target_options: config, set, config_base, args, split, batch_size, workers, seed, debug
            and python_path, which say how to build a loader.

    Returns:
        A ViewResult, which shows the pictures in a notebook.
    """
    rules = Ignore(ignore)
    options = DrawOptions(
        only=Globs.of(only),
        layout=layout and _parse_layout(layout),
        range=_parse_numbers(range, "range"),
        mean=_parse_numbers(mean, "mean"),
        std=_parse_numbers(std, "std"),
        raw=raw,
        context=require_int("context", context, 1),
        columns=None if columns is None else require_int("columns", columns, 1),
        items=None if items is None else require_int("items", items, 1),
        kinds=parse_kinds(kinds),
        class_names=names_by_number(class_names),
        sample_rate=None if sample_rate is None else require_int("sample_rate", sample_rate, 1),
    )
    _check_colour_options(options)
    if all:
        options = replace(options, **dict.fromkeys(_LIMITS, sys.maxsize))  # type: ignore[arg-type]
    max_batches = None if batches in (None, "all") else require_int("batches", batches, 1)
    outputs = [output] if isinstance(output, Output) else []
    path = None if output is None or isinstance(output, Output) else _check_path(output)
    is_page = bool(path and path.lower().endswith(_HTML_SUFFIXES))
    with ExitStack() as stack:
        if window:
            outputs.append(WindowOutput())
            stack.callback(outputs[-1].close)
        is_loader = is_command_line(source) or is_target(source)
        if batches is None and not (window and is_loader):
            max_batches = 1
        if path and not is_page:
            is_gif, is_numbered = path.lower().endswith(".gif"), is_loader and max_batches != 1
            outputs.insert(0, GifOutput(path) if is_gif else PngOutput(path, is_numbered))
            stack.callback(outputs[0].close)
        draw = partial(_draw, names=names, options=options, max_batches=max_batches, rules=rules)
        draw = partial(draw, needs_pictures=window or bool(path and not is_page))
        given = {**target_options, "tokenizer": tokenizer}
        if is_command_line(source):
            from trainvet.commands.view.script import view_script

            result = view_script(source, draw, max_batches, outputs, rules, progress, given)
        else:
            result = draw(source, given, outputs, progress)
    written = tuple(name for each in outputs for name in each.written)
    result = replace(result, written=written, is_shown=bool(outputs or is_page))
    if path and is_page:
        result.save_html(path)
        return replace(result, written=(path,))
    return result


def _draw(
    source: Any,
    target_options: Mapping[str, Any],
    outputs: Sequence[Output],
    progress: Progress | None,
    *,
    names: str | Sequence[str],
    options: DrawOptions,
    max_batches: int | None,
    rules: Ignore,
    needs_pictures: bool,
) -> ViewResult:
    target_options = dict(target_options)
    tokens = TokenOptions.of(target_options.pop("tokenizer"))
    with ExitStack() as stack:
        opened = open_batches(source, target_options, names, stack)
        class_names = options.class_names or opened.class_names
        options = replace(options, class_names=class_names, dataset_sample_rate=opened.sample_rate)
        options = replace(options, kinds=(*opened.kinds, *options.kinds))
        size = opened.description.loader.get("batch_size") if opened.description else None
        tokens = tokens.for_loader(opened.loader, source, opened.tokenizers)
        texts = TextReader(tokens, size, needs_pictures)
        loop = DrawingLoop(opened, options, outputs, texts)
        try:
            loop.draw(max_batches, progress)
        except KeyboardInterrupt:
            if max_batches == 1 or not loop.count:
                raise
    counts = [Count("tile", sum(panel.tiles for panel in loop.panels)), Count("batch", loop.count)]
    if texts.rows:
        counts.append(Count("row", texts.rows))
    elif tokens.is_tokenizer_given and not needs_pictures:
        loop.skipped.append(NO_TOKENS)
    if left_out := list(loop.left_out.values()):
        loop.skipped.append(Skipped("pictures", left_out_text(left_out)))
    return ViewResult(
        **common_fields([*loop.findings, *texts.outcomes, *loop.skipped], rules, *counts),
        source=opened.name,
        description=opened.description,
        images=tuple(loop.panels),
        texts=tuple(texts.batches),
        tokenizer=texts.options.tokenizer,
        left_out=tuple(left_out),
        batches=loop.count,
        written=(),
        sheets=tuple(loop.sheets),
        is_shown=False,
    )


def _check_colour_options(options: DrawOptions) -> None:
    if (options.mean is None) != (options.std is None) or 0 in (options.std or ()):
        raise UsageError("--mean and --std go together", "Give both, and no std of 0.")
    if options.range and (len(options.range) != 2 or options.range[0] >= options.range[1]):
        raise UsageError("--range needs two numbers, the lower one first", "Write it as 0,4095.")
    if sum(map(bool, (options.raw, options.range, options.mean))) > 1:
        raise UsageError("--raw, --range and --mean exclude each other", "Give one.")


def _check_path(output: str | os.PathLike[str]) -> str:
    """Return the output path, checked now so that a mistake shows before any batch is loaded."""
    path = os.fspath(output)
    if not path.lower().endswith((".png", ".gif", *_HTML_SUFFIXES)):
        hint = "Name a .png, .gif or .html file."
        raise UsageError("view cannot write this type of file", hint, path)
    check_folder_exists(path)
    return path


def _parse_layout(text: str) -> str:
    layout = text.upper().translate(str.maketrans("NDFS", "BTTT"))
    if not ({*"HW"} <= {*layout} <= {*"BTCHW"}) or len({*layout}) < len(layout):
        hint = "Give a letter for each axis: B item, T frame, C channel, H and W, as in BTCHW."
        raise UsageError(f"{text!r} is not a valid layout", hint)
    return layout


def _parse_numbers(given: _Numbers, option: str) -> tuple[float, ...] | None:
    if given is None:
        return None
    parts = given.strip("()[] ").replace("..", ",").split(",") if isinstance(given, str) else given
    try:
        numbers = tuple(float(part) for part in np.ravel(parts))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not np.isfinite(numbers).all():
        example = "0,4095" if option == "range" else "0.5,0.5,0.5"
        raise UsageError(f"--{option} is {given!r}", f"Give numbers, as in {example}.")
    return numbers
