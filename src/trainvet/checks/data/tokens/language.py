"""Running the checks of language data."""

from collections.abc import Sequence

from trainvet.checks.data.tokens import ids, labels, masks
from trainvet.checks.data.tokens.text import Text, has_transformers_names, texts_of
from trainvet.findings import Finding, Outcomes, Skipped, check
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.tokens.options import TokenOptions
from trainvet.tokens.rows import Rows

_CHECKS = (
    ids.token_range,
    masks.attention_mask,
    labels.no_labels,
    labels.labels_shifted,
    labels.eos_not_trained,
    ids.double_bos,
    labels.prompt_trained,
)
NO_TOKENS = Skipped("tokens", "no field looks like token ids; name one with --kind FIELD=token-ids")


def check_text(text: Text) -> Outcomes:
    """Run the checks. Integers that may not be language get only warnings and errors."""
    field = text.field
    is_bare = field.is_guess and not (field.mask_path or field.counts["ignored"])
    for judge in _CHECKS:
        yield from (outcome for outcome in judge(text) if not is_bare or _is_alarm(outcome))


def _is_alarm(outcome: Finding | Skipped) -> bool:
    return isinstance(outcome, Finding) and outcome.severity != "note"


def check_batch(texts: Sequence[Rows], options: TokenOptions) -> Outcomes:
    """Judge the rows of one batch. Notes are left to `audit`, since a few rows say too little."""
    from trainvet.tokens.counting import count_tokens

    if not texts and options.is_tokenizer_given:
        yield NO_TOKENS
    is_named = has_transformers_names(path for r in texts for path in (r.path, r.labels_path))
    for rows in texts:
        for field in count_tokens(rows.by_position(), options, lambda row: (row,)):
            for outcome in check_text(Text(field, options, "row", is_for_transformers=is_named)):
                if not (isinstance(outcome, Finding) and outcome.severity == "note"):
                    yield outcome


@check
def language_data(sample_pass: SamplePass) -> Outcomes:
    if sample_pass.settings.options.tokens.is_tokenizer_given and not sample_pass.tokens.fields:
        yield NO_TOKENS
    for text in texts_of(sample_pass):
        for outcome in check_text(text):
            if not (sample_pass.source.is_evaluation and _is_about_training(outcome)):
                yield outcome


def _is_about_training(outcome: Finding | Skipped) -> bool:
    if isinstance(outcome, Skipped):
        return outcome.check in (labels.EOS_NOT_TRAINED.code, labels.PROMPT_TRAINED.code)
    return outcome.severity == "note" or outcome.code == labels.EOS_NOT_TRAINED.code
