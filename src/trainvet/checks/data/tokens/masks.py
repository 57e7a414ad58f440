"""Attention masks that disagree with the ids or the labels."""

from trainvet.checks.data.tokens.text import Text
from trainvet.core.text import count
from trainvet.findings import FindingType, Outcomes
from trainvet.tokens.totals import MIN_PADDED_SHARE, Example, Sign

ATTENTION_MASK = FindingType(
    "attention-mask",
    "warning",
    cause="An attention mask is all 0, inverted, 0 over text or 1 over padding, or padding is "
    "trained on.",
    cure="Make the mask 1 on the text and 0 on the padding, and set the labels to -100 where it "
    "is 0.",
    note="padding has labels, and the loss may be told to ignore them",
)


def attention_mask(text: Text) -> Outcomes:
    field, flag = text.field, text.flag
    path = field.mask_path
    hint = "Nothing is attended to, so its output is meaningless or NaN. " + ATTENTION_MASK.cure

    def padding(example: Example) -> str:
        return f"{count(example.number, 'padding token')} ({text.token(example.tokens[0])})"

    yield from flag(ATTENTION_MASK, "mask all 0", path, lambda _: "has a mask of only 0", hint=hint)
    if path and not field.has_labels:  # or else it is reported as no-labels
        hint = "It is probably an empty text. Filter those out before tokenizing."
        yield from flag(ATTENTION_MASK, "no text", path, lambda _: "is all padding", hint=hint)
    yield from flag(
        ATTENTION_MASK,
        "mask inverted",
        path,
        lambda _: "has an inverted mask, with 0 on its text and 1 on its padding",
        hint="The model attends only to padding. In transformers, 1 marks a real token, while "
        "torch's `key_padding_mask` is the other way round.",
    )
    yield from flag(
        ATTENTION_MASK,
        "text hidden",
        path,
        lambda example: f"has mask 0 on {count(example.number, 'token')} that are not all padding",
        hint="Pad and cut the mask on the same side as the ids, and by as much.",
    )
    if _is_padding(text, "padding shown"):
        yield from flag(
            ATTENTION_MASK,
            "padding shown",
            path,
            lambda example: f"has mask 1 on {padding(example)}",
            hint="The model attends to them as if they were text. Pad the mask with 0.",
        )
    if field.task in ("causal", "target") and _is_padding(text, "padding trained"):
        is_certain = _loss_counts(text, field.flagged["padding trained"].example.tokens[0])
        verb = "is trained" if is_certain else "has labels"
        hint = "A loss that counts them falls by predicting padding. Set those labels to -100."
        if loss := text.options.loss:
            hint += f" The loss has `ignore_index={loss.ignore_index}`." if is_certain else ""
        elif text.has_options and text.noun == "sample":
            hint += " If your loss ignores that token, pass it as --ignore-index."
        yield from flag(
            ATTENTION_MASK,
            "padding trained",
            field.labels_path,
            lambda example: f"{verb} on {padding(example)}",
            severity="warning" if is_certain else "note",
            hint=hint,
        )


def _is_padding(text: Text, sign: Sign) -> bool:
    """Whether the run is padding: it is masked, the tokenizer's pad token, or in many rows."""
    if (flagged := text.field.flagged.get(sign)) is None:
        return False
    is_hidden = sign == "padding trained" and text.field.mask_path is not None
    is_own = text.tokenizer is not None and flagged.example.tokens[0] == text.tokenizer.own_pad
    return is_hidden or is_own or flagged.rows >= max(text.field.rows * MIN_PADDED_SHARE, 2)


def _loss_counts(text: Text, token: int) -> bool:
    """Whether the loss is known to count this token, or likely to since the labels use -100."""
    if loss := text.options.loss:
        return token in loss.repeated
    return bool(text.field.counts["ignored"]) or text.is_for_transformers
