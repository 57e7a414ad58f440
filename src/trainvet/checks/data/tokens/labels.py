"""What the labels of a text leave out, or take in."""

from trainvet.checks.data.labels import NO_LABELS
from trainvet.checks.data.tokens.text import Text
from trainvet.conventions.field_roles import words_of
from trainvet.core.text import count, percent
from trainvet.findings import FindingType, Outcomes
from trainvet.tokens.totals import Example, Sign

_MAX_SPARED = 64
_DECODER = {"decoder", "dec", "tgt", "trg"}  # whose labels are always shifted beforehand
EOS_NOT_TRAINED = FindingType(
    "eos-not-trained",
    "warning",
    cause="The token that ends a text is never a label, so the model never learns to stop.",
    cure="End each text with that token, and keep its label. Mask padding by position, and not "
    "by its id.",
    note="the texts have no such token, which is right if the model is not to generate",
)
LABELS_SHIFTED = FindingType(
    "labels-shifted",
    "warning",
    cause="The labels are shifted in the data and again by the model, or by neither, or are padded "
    "on the other side than the ids.",
    cure="Shift once. A causal model of transformers does it itself, so give it labels that equal "
    "the input ids.",
    note="they are shifted in the data, and the model is not known",
)
PROMPT_TRAINED = FindingType(
    "prompt-trained",
    "note",
    cause="The user's turns of a chat have labels.",
    cure="That is right for training on whole chats. To train on the answers alone, set the other "
    "labels to -100, as TRL's `assistant_only_loss=True` does.",
)


def no_labels(text: Text) -> Outcomes:
    field = text.field
    may_mask = text.tokenizer.mask is not None if text.tokenizer else field.task is None
    is_chance = may_mask and field.tokens < _MAX_SPARED and field.task != "target"
    # Masking at random may spare a short row, or a whole small batch.
    if field.task == "masked" or is_chance or not field.has_labels:
        return
    longest = max(field.lengths)

    def describe(example: Example) -> str:
        if not example.number:
            return "has no label that counts"
        limit = ", the most of any row" if example.number == longest > min(field.lengths) else ""
        return f"has no label that counts among its {count(example.number, 'token')}{limit}"

    hint = (
        "Such a row adds nothing to the loss, and a batch of them gives NaN or 0. If a long prompt "
        "fills the length limit, raise the limit or drop the sample."
    )
    if not field.counts["trained"]:
        hint = "Nothing is trained on, and the loss is NaN or 0. Check what masks the prompts."
    yield from text.flag(NO_LABELS, "no labels", field.labels_path, describe, hint=hint)


def eos_not_trained(text: Text) -> Outcomes:
    field, tokenizer = text.field, text.tokenizer
    if field.task not in ("causal", "target"):
        return
    if tokenizer is None:
        yield text.needs_tokenizer(EOS_NOT_TRAINED)
        return
    if not tokenizer.stops:
        yield EOS_NOT_TRAINED.skipped("the tokenizer has no such token")
        return
    trained = field.counts["rows with a trained end"]
    is_pad = tokenizer.pad in tokenizer.stops
    # Where only answers are trained on, the model is certainly meant to write them.
    has_prompts = field.counts["rows with a masked start"] > field.rows / 2
    is_meant = has_prompts or field.counts["samples with an end"] > field.rows / 2
    signs: tuple[Sign, ...] = ("end masked", "end padded") if is_meant else ("end masked",)
    sign = max(signs, key=text.rows_with)
    hint = f"The model never learns to stop. {EOS_NOT_TRAINED.cure}"
    if is_pad:
        hint += " Or give the tokenizer a pad token of its own."
    if text.rows_with(sign) > trained:
        also = ", which is also the pad token" if is_pad else ""
        yield from text.flag(
            EOS_NOT_TRAINED,
            sign,
            field.labels_path,
            lambda example: f"has no label for its closing {text.token(example.tokens[0])}{also}",
            hint=hint,
        )
    elif not trained and not text.rows_with("padded apart") and _has_ends(text):
        is_masked = field.task == "target" and tokenizer.appends_eos and is_pad
        message = (
            f"none of {count(field.rows, 'row')} is trained on {text.token(tokenizer.stops[-1])}"
        )
        severity = "warning" if is_masked else "note"
        yield EOS_NOT_TRAINED(message, field.labels_path, severity=severity, hint=hint)  # type: ignore[arg-type]


def _has_ends(text: Text) -> bool:
    """Whether its rows should end in a stop token, unlike blocks of text or CTC transcripts."""
    field = text.field
    if field.task == "target":
        return bool(text.tokenizer and text.tokenizer.appends_eos)
    return field.lengths.most_common(1)[0][1] < 0.9 * field.rows


def wrong_target(offset: int) -> str:
    """Say what a loss asks for, given the offset of its targets."""
    ahead = f"{count(abs(offset), 'place')} {'ahead' if offset > 0 else 'back'}"
    return f"each position is trained to predict the token {ahead}, and not the next one"


def labels_shifted(text: Text) -> Outcomes:
    field, loss = text.field, text.options.loss
    yield from text.flag(
        LABELS_SHIFTED,
        "padded apart",
        field.labels_path,
        lambda example: f"has its labels {count(example.number, 'place')} from their tokens",
        hint="The ids are padded on one side, and the labels on the other. Pad both on the "
        "tokenizer's `padding_side`.",
    )
    # Some decoders shift the labels themselves, as those of transformers' causal models do.
    if text.rows_with("labels fed") > field.rows / 2 and not (loss and loss.offset == 1):
        yield LABELS_SHIFTED(
            "the same as `decoder_input_ids`, so each position is given the token that it is to "
            "predict",
            field.labels_path,
            hint="The loss falls to 0, and the model learns only to copy. Leave "
            "`decoder_input_ids` out, so that the model makes them from the labels, or shift them "
            "right by one.",
        )
    if not field.offset:
        return
    place = f"t {'+' if field.offset > 0 else '-'} {abs(field.offset)}"
    message = f"already shifted by {field.offset}, so that `labels[t]` is `ids[{place}]`"
    if loss and loss.offset is not None:
        if loss.offset not in (0, 1, field.offset):
            message += f". The model shifts them again: {wrong_target(loss.offset)}"
            yield LABELS_SHIFTED(message, field.labels_path)
    elif not words_of(field.path) & _DECODER:
        hint = (
            "A shift by 1 is right for a model that takes the labels as they are, as nanoGPT does. "
            "A causal model of transformers shifts them itself, and would learn to skip a token."
        )
        yield LABELS_SHIFTED(message, field.labels_path, severity="note", hint=hint)


def prompt_trained(text: Text) -> Outcomes:
    field, tokenizer = text.field, text.tokenizer
    if field.task != "causal":
        return
    if tokenizer is None:
        yield text.needs_tokenizer(PROMPT_TRAINED)
    elif tokenizer.turns is None:
        yield PROMPT_TRAINED.skipped("the tokenizer has no chat template that marks the turns")
    elif rows := field.counts["rows with a trained prompt"]:
        share = percent(field.counts["trained in prompts"], field.counts["trained"])
        message = f"the user's turns have labels in {rows:,} of {count(field.rows, 'row')}"
        yield PROMPT_TRAINED(f"{message}, and are {share} of the trained tokens", field.labels_path)
