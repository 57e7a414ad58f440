"""Decoding and checking the texts of the batches that `view` shows."""

from dataclasses import dataclass, field, replace

from trainvet.checks.data.tokens.language import check_batch
from trainvet.core.errors import NothingToDrawError
from trainvet.core.tree import Node
from trainvet.findings import Finding, Skipped
from trainvet.pictures.fields.texts import texts_in
from trainvet.pictures.sheets import DrawOptions, Sheet
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.passages import Passage, passages

_ROWS = 8  # of each field, unless more are asked for
MAX_ROWS = 2000  # of all batches


@dataclass
class TextReader:
    options: TokenOptions
    size: int | None  # of the loader's batches
    needs_pictures: bool  # the output has no place for text
    batches: list[tuple[Passage, ...]] = field(default_factory=list)
    outcomes: list[Finding | Skipped] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(map(len, self.batches))

    def read(self, root: Node, sheet: Sheet, options: DrawOptions, is_batch: bool) -> bool:
        """Return whether the batch has text. Its fields then no longer count as left out."""
        tokens, only = self.options, options.only
        texts = texts_in(root, tokens, options.kinds, is_batch=is_batch, size=self.size, only=only)
        limit = options.items or (MAX_ROWS if options.max_items > MAX_ROWS else _ROWS)
        is_kept = self.rows < MAX_ROWS and not self.needs_pictures
        rows = passages(texts, tokens, min(limit, MAX_ROWS) if is_kept else 1)
        if rows and self.needs_pictures and not sheet.panels:
            hint = "Leave out -o and --window to read it here, or write a .html file."
            raise NothingToDrawError("it holds text, and nothing to draw", hint)
        if not (rows and is_kept):
            return bool(rows)
        self.batches += [()] * (options.batch - len(self.batches))
        self.batches.append(tuple(rows))
        for outcome in check_batch(texts, tokens):
            if is_batch and isinstance(outcome, Finding):
                outcome = replace(outcome, batch=options.batch)
            self.outcomes.append(outcome)
        shown = {path for text in texts for path in (text.path, text.mask_path, text.labels_path)}
        sheet.left_out[:] = [entry for entry in sheet.left_out if entry.path not in shown]
        return True
