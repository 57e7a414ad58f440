"""A field of tokens as its checks see it, and the wording that they share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from trainvet.conventions.field_roles import name_of
from trainvet.core.text import count, listing
from trainvet.core.tree import Path
from trainvet.findings import Finding, FindingType, Skipped
from trainvet.loaders.sample_pass.observations import sorted_unique
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.tokenizer import Tokenizer
from trainvet.tokens.totals import Example, Sign, TokenField


@dataclass(frozen=True, slots=True)
class Text:
    field: TokenField
    options: TokenOptions
    noun: str = "sample"  # what the numbers of flagged rows stand for
    has_embedding: bool = False  # whose size is known, and counts for more than the tokenizer's
    is_for_transformers: bool = False  # the fields have the names that its models take
    has_options: bool = True  # the command has --tokenizer

    @property
    def has_foreign_tokenizer(self) -> bool:
        """Whether the tokenizer was found, and not given, and lacks the ids of most rows."""
        was_found = self.options.tokenizer is not None and not self.options.is_tokenizer_given
        return was_found and self.rows_with("beyond vocabulary") > self.field.rows / 2

    @property
    def tokenizer(self) -> Tokenizer | None:
        return None if self.has_foreign_tokenizer else self.options.tokenizer

    def rows_with(self, sign: Sign) -> int:
        return self.field.flagged[sign].rows if sign in self.field.flagged else 0

    def token(self, id: int) -> str:
        return repr(self.tokenizer.token(id)) if self.tokenizer else f"token {id}"

    def needs_tokenizer(self, kind: FindingType) -> Skipped:
        if self.has_foreign_tokenizer:
            reason = "the tokenizer that was found does not fit the ids"
        else:
            reason = "no tokenizer was found, or several"
        return kind.skipped(reason + ("; pass --tokenizer" if self.has_options else ""))

    def flag(
        self,
        kind: FindingType,
        sign: Sign,
        path: Path | None,
        describe: Callable[[Example], str],
        **more: Any,
    ) -> Iterator[Finding]:
        """Yield one finding for all rows with this sign. `describe` completes "sample 3 ..."."""
        if (flagged := self.field.flagged.get(sign)) is None:
            return
        example, samples = flagged.example, sorted_unique(flagged.samples)
        names = listing(list(map(str, example.samples)), 8)
        culprit = f"a row from samples {names}" if example.samples[1:] else f"{self.noun} {names}"
        message = f"{culprit} {describe(example)}"
        if flagged.rows > 1:
            message = (
                f"in {flagged.rows:,} of {count(self.field.rows, 'row')}. For example, {message}"
            )
        others = [str(sample) for sample in samples if sample not in example.samples]
        if others and flagged.rows < self.field.rows:
            message += f"; likewise {listing(others)}"
        finding = kind(message, path, **more)
        yield replace(finding, samples=samples) if samples and self.noun == "sample" else finding


def has_transformers_names(paths: Iterable[Path | None]) -> bool:
    names = {name_of(path) for path in paths if path}
    inputs = {"input_ids", "input_features", "input_values", "pixel_values"}
    return "labels" in names and bool(names & inputs)


def texts_of(sample_pass: SamplePass) -> Iterator[Text]:
    settings, options = sample_pass.settings, sample_pass.settings.options
    embedded = {limit.path for limit in options.limits if limit.kind == "token"}
    is_named = has_transformers_names(sample_pass.batch_fields or sample_pass.fields)
    for field in sample_pass.tokens.fields:
        has_embedding = field.path in embedded
        yield Text(field, options.tokens, "sample", has_embedding, is_named, settings.has_options)
