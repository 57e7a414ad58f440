"""Sizes in a config.json that are not those of the weights.

Each comparison yields None for a size that fits, so that it is known whether any was compared.
"""

import re
from collections.abc import Iterator

from trainvet.checkpoints.models.config import (
    DECODER_KEYS,
    ENCODER_KEYS,
    LAYER_KEYS,
    WIDTH_KEYS,
    Section,
    Stated,
)
from trainvet.checkpoints.models.folder import SavedModel
from trainvet.checkpoints.models.shapes import Stack
from trainvet.checks.folders.model_config import CONFIG_MISMATCH, certainty
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, shape_text
from trainvet.findings import Finding, Outcomes, check

Comparisons = Iterator[Finding | None]
# Layers that predict further tokens may follow the others, and transformers ignores them.
_EXTRA_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_SIZE_KEYS = ("vocab_size", "intermediate_size", *WIDTH_KEYS[:3], *LAYER_KEYS[:2])
# Where transformers' own models differ from what their configs seem to say.
_EXTRA_ROWS = {"mllama": 8, "mllama_text_model": 8, "moshi": 1, "musicgen_decoder": 1}
_OWN_LAYER_COUNTS = ("dory", "hrm_text", "mask2former", "oneformer")
_CLASSIFIERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
_POSITIONS = ("wpe.weight", "position_embeddings.weight")


@check
def sizes_fit_weights(model: SavedModel) -> Outcomes:
    if not (model.is_complete and (model.config.architecture or model.config.model_type)):
        return
    compared = list(_comparisons(model))
    yield from filter(None, compared)
    if not compared:
        file = model.file("config.json")
        yield CONFIG_MISMATCH.skipped(f"{file} has no size that trainvet can find in the weights")


def _mismatch(model: SavedModel, stated: Stated, found: str) -> Finding:
    message = f"{model.file('config.json')} has {stated.key} {stated.value:,}, but {found}"
    return CONFIG_MISMATCH(message, severity=certainty(model))


def _compare_axis(model: SavedModel, stated: Stated, name: str, axis: int = 0) -> Comparisons:
    if (tensor := model.weights.tensors.get(name)) and _is_unpacked(tensor):
        found = f"{name} is {shape_text(tensor.shape)}"
        yield None if tensor.shape[axis] == stated.value else _mismatch(model, stated, found)


def _is_unpacked(tensor: Tensor) -> bool:
    return tensor.element.kind == "float" and len(tensor.shape) > 1 and tensor.shape[1] > 1


def _comparisons(model: SavedModel) -> Comparisons:
    yield from _image_model(model)
    if not model.config.is_of_transformers:
        return
    yield from _sizes_that_are_no_integers(model)
    yield from vocabulary(model)
    yield from _labels(model)
    for section in model.config.sections:
        stacks = model.shapes.stacks(section.tower)
        if not section.prefix and model.shapes.has_one_tower and not model.config.sections[1:]:
            stacks = stacks or model.shapes.stacks("vision") or model.shapes.stacks("audio")
        is_language_model = section.tower == "text" and bool(model.shapes.embeddings)
        if not (is_language_model or any(stack.has_attention for stack in stacks)):
            continue
        if model.config.model_type not in _OWN_LAYER_COUNTS:
            yield from _layers(model, section, stacks)
        yield from _width(model, section, stacks)
        if is_language_model:
            yield from _feed_forward(model, section, stacks)
        if is_language_model and model.config.is_well_known:
            yield from _attention_heads(model, section, stacks)
            yield from _positions(model, section)


def vocabulary(model: SavedModel) -> Comparisons:
    # A model that reads speech has no embedding, and only its head shows the vocabulary.
    head = model.weights.tensors.get("lm_head.weight")
    heads = {"lm_head.weight": head} if head and _is_unpacked(head) else {}
    section, embeddings = model.config.text, model.shapes.embeddings or heads
    if not embeddings or model.config.has_codebooks:
        return
    for stated in section.stated("vocab_size"):
        sizes = {stated.value, section.number("padded_vocab_size")}
        sizes.add(stated.value + _EXTRA_ROWS.get(model.config.model_type or "", 0))
        if multiple := section.number("pad_vocab_size_multiple", "make_vocab_size_divisible_by"):
            sizes.add(stated.value + -stated.value % multiple)
        name, largest = max(embeddings.items(), key=lambda entry: entry[1].shape[0])
        fits = any(tensor.shape[0] in sizes for tensor in embeddings.values())
        yield None if fits else _mismatch(model, stated, f"{name} has {largest.shape[0]:,} rows")


def _layers(model: SavedModel, section: Section, stacks: list[Stack]) -> Comparisons:
    extra = section.number(*_EXTRA_LAYER_KEYS) or 0
    for keys, word in ((LAYER_KEYS, ""), (ENCODER_KEYS, "encoder"), (DECODER_KEYS, "decoder")):
        own = [stack for stack in stacks if word in stack.name]
        for stated in section.stated(*keys) if own else ():
            fits = any(len(stack.numbers) in (stated.value, stated.value + extra) for stack in own)
            found = f"the weights have {count(len(own[0].numbers), 'layer')} in {own[0].name}"
            yield None if fits else _mismatch(model, stated, found)
            break


def _width(model: SavedModel, section: Section, stacks: list[Stack]) -> Comparisons:
    """Norms tell the width, since quantization leaves them as they are."""
    widths = model.shapes.norm_widths(stacks)
    for stated in section.stated(*WIDTH_KEYS) if widths else ():
        width = max(model.shapes.norm_widths(stacks[:1]) or widths)
        found = f"the norms in {stacks[0].name} are {width:,} wide"
        tables = model.shapes.embeddings.values() if section.tower == "text" else ()
        sizes = {stated.value, section.number("embed_dim")}
        fits = sizes.intersection([*widths, *(table.shape[1] for table in tables)])
        yield None if fits else _mismatch(model, stated, found)
        break


def _matrices(model: SavedModel, stacks: list[Stack], *endings: str) -> dict[str, Tensor]:
    named = model.shapes.in_stacks(stacks, lambda name: name.endswith(endings))
    return {name: tensor for name, tensor in named.items() if _is_unpacked(tensor)}


def _feed_forward(model: SavedModel, section: Section, stacks: list[Stack]) -> Comparisons:
    matrices = _matrices(model, stacks, ".mlp.up_proj.weight", ".intermediate.dense.weight")
    # With experts, the layers may have any of several stated sizes.
    sizes = [size for key, size in section.values.items() if re.search("intermediate|ffn", key)]
    fits = any(tensor.shape[0] in sizes for tensor in matrices.values())
    for stated in section.stated("intermediate_size") if matrices else ():
        yield from [None] if fits else _compare_axis(model, stated, next(iter(matrices)))


def _attention_heads(model: SavedModel, section: Section, stacks: list[Stack]) -> Comparisons:
    """The weights show only how many query heads share each key head."""
    matrices = _matrices(model, stacks, ".self_attn.k_proj.weight")
    name, keys = next(iter(matrices.items()), ("", None))
    queries = model.weights.tensors.get(name.replace("k_proj", "q_proj"))
    heads = section.number("num_attention_heads")
    if keys and queries and heads and _is_unpacked(queries):
        of_keys, of_queries = keys.shape[0], queries.shape[0]
        found = f"{name} has {of_keys:,} rows, and q_proj has {of_queries:,} for {heads:,} heads"
        for stated in section.stated("num_key_value_heads"):
            fits = of_keys * heads == of_queries * stated.value
            yield None if fits else _mismatch(model, stated, found)


def _positions(model: SavedModel, section: Section) -> Comparisons:
    stated = next(section.stated("max_position_embeddings", "n_positions"), None)
    names = model.weights.patterns.where(lambda name: name.endswith(_POSITIONS))
    if stated and len(names) == 1:
        yield from _compare_axis(model, stated, names[0])


def _labels(model: SavedModel) -> Comparisons:
    config = model.config
    if not (config.architecture or "").endswith("Classification"):
        return
    stated = next(config.whole.stated("num_labels", "_num_labels"), None)
    if isinstance(labels := config.values.get("id2label"), dict):
        stated = Stated("an id2label of length", len(labels))
    elif config.is_well_known:  # transformers does not save its default
        stated = stated or Stated("no id2label, so its number of labels is", 2)
    for name in _CLASSIFIERS:
        yield from _compare_axis(model, stated, name) if stated else ()


def _image_model(model: SavedModel) -> Comparisons:
    """timm's config names its classifier. A UNet gets more channels for inpainting and editing."""
    config = model.config
    if isinstance(timm := config.values.get("pretrained_cfg"), dict):
        for stated in config.whole.stated("num_classes"):
            yield from _compare_axis(model, stated, f"{timm.get('classifier')}.weight")
    elif config.architecture in ("UNet2DModel", "UNet2DConditionModel"):
        for stated in config.whole.stated("in_channels"):
            yield from _compare_axis(model, stated, "conv_in.weight", axis=1)


def _sizes_that_are_no_integers(model: SavedModel) -> Iterator[Finding]:
    for section in model.config.sections:
        for key in _SIZE_KEYS:
            if isinstance(value := section.values.get(key), str | float):
                where = f"{model.file('config.json')} has {section.prefix}{key}"
                message = f"{where} {value!r:.60}, which is not an integer"
                hint = "Write it without quotes or a decimal point."
                yield CONFIG_MISMATCH(message, severity="warning", hint=hint)
