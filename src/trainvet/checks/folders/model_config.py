"""A config.json for weights that are tied, quantized or named in another way than these."""

import re
from collections.abc import Iterator

from trainvet.checkpoints.models.folder import SavedModel
from trainvet.checkpoints.models.quantization import stated_method
from trainvet.findings import Finding, FindingType, Severity, check

CONFIG_MISMATCH = FindingType(
    "config-mismatch",
    "error",
    cause="`config.json`, `generation_config.json`, `adapter_config.json` or the tokenizer "
    "disagrees with the weights or with another of them: in the vocabulary, layers, width, "
    "labels, tied head, quantization, EOS id, or an adapter's rank or targets.",
    cure="from_pretrained will fail, or leave layers at random values. Save the config from the "
    "model that has these weights, with save_pretrained.",
    warning="the model still loads, or its architecture is a rare one or has code of its own",
    note="it may never matter, as with a target that the base model may not have",
)
_WRAPPER_PREFIXES = {
    "_orig_mod.": "torch.compile",
    "module.": "DistributedDataParallel",
    "base_model.model.": "PEFT",
}


def certainty(model: SavedModel) -> Severity:
    return "error" if model.config.is_well_known else "warning"


@check
def config_fits_weights(model: SavedModel) -> Iterator[Finding]:
    if model.is_complete and (model.config.architecture or model.config.model_type):
        yield from _names(model)
        if model.config.is_of_transformers:
            yield from _tied_head(model)
            yield from _quantization(model)


def _tied_head(model: SavedModel) -> Iterator[Finding]:
    config, embeddings = model.config, model.shapes.embeddings
    if not (embeddings and config.has_language_head) or config.has_codebooks:
        return
    says = f"{model.file('config.json')} has tie_word_embeddings"
    name, embedding = max(embeddings.items(), key=lambda entry: entry[1].shape[0])
    if config.ties_head is False and not (_has_head(model) or _is_base_model(model, name)):
        yield CONFIG_MISMATCH(
            f"{says} false, but the weights have no head beside {name}",
            severity=certainty(model),
            hint="from_pretrained gives it a random head, and only logs that. If the head was "
            "tied in training, set this to true.",
        )
    if not (config.ties_head and model.summary_of):
        return
    for head_name, head in model.shapes.heads.items():
        if (head.shape, head.dtype) != (embedding.shape, embedding.dtype):
            continue
        of_head, of_embeddings = model.summary_of(head), map(model.summary_of, embeddings.values())
        ranges = [(s.min, s.max) for s in of_embeddings if s]
        if of_head and ranges and (of_head.min, of_head.max) not in ranges:
            yield CONFIG_MISMATCH(
                f"{says} true, but {head_name} and {name} have different values",
                severity="warning",
                hint="Programs that follow the config, such as transformers 4, use one of them for "
                "both. If they were trained apart, set this to false.",
            )


def _is_base_model(model: SavedModel, embedding: str) -> bool:
    """Embedding models are released without a head, under the config of a class that has one."""
    if embedding == "shared.weight":
        return not any(name.startswith("decoder.") for name in model.weights.tensors)
    return embedding.removeprefix("embeddings.").count(".") == 1


def _has_head(model: SavedModel) -> bool:
    """A head of any name, packed or not, has a tensor with an axis as long as the vocabulary."""
    embeddings = model.shapes.embeddings
    rows = {tensor.shape[0] for tensor in embeddings.values()}
    outside = model.weights.where(lambda name: not re.search(r"\.[0-9]+\.", name))
    others = (tensor for name, tensor in outside.items() if name not in embeddings)
    has_named = any(len(tensor.shape) > 1 for tensor in model.shapes.heads.values())
    return has_named or any(len(t.shape) > 1 and rows.intersection(t.shape) for t in others)


def _names(model: SavedModel) -> Iterator[Finding]:
    config, names = model.config, model.weights.patterns
    architecture = config.architecture or config.model_type
    for prefix, wrapper in _WRAPPER_PREFIXES.items():
        if all(name.startswith(prefix) for name in names.distinct):
            how = "merge_and_unload()" if wrapper == "PEFT" else "the model inside the wrapper"
            yield CONFIG_MISMATCH(
                f"every weight's name starts with {prefix!r}, from {wrapper}, which "
                f"{architecture} lacks",
                model.weights.path or None,
                severity=certainty(model),
                hint=f"from_pretrained loads none of them, and only logs that. Save {how}.",
            )
            return
    has_own_adapter = any("lora" in key or key == "auto_map" for key in config.values)
    adapted = next(iter(names.where(lambda name: ".base_layer." in name)), None)
    if adapted and not has_own_adapter:
        yield CONFIG_MISMATCH(
            f"the weights have an adapter that was not merged, and {architecture} has no {adapted}",
            severity=certainty(model),
            hint="from_pretrained gives the adapted layers random values, and only logs that. "
            "Save what merge_and_unload() returns.",
        )


def _quantization(model: SavedModel) -> Iterator[Finding]:
    """Merging a QLoRA easily leaves the config of the quantized model with plain weights."""
    method = stated_method(model.config.quantization)
    if method not in ("bitsandbytes", "GPTQ", "AWQ"):  # others may quantize while they load
        return
    elements = (tensor.element for tensor in model.weights.tensors.values())
    if all(element.kind == "float" and element.size > 1 for element in elements):
        yield CONFIG_MISMATCH(
            f"{model.file('config.json')} has a quantization_config for {method}, but no weight "
            "is quantized",
            severity="warning",
            hint="from_pretrained will look for packed weights. Delete quantization_config.",
        )
