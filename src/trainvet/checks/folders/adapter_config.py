"""An adapter_config.json that does not describe the adapter beside it."""

import re
from collections.abc import Iterator

from trainvet.checkpoints.models.adapters import PEFT_PREFIX, Adapter
from trainvet.checkpoints.models.folder import SavedModel
from trainvet.checkpoints.models.patterns import Endings
from trainvet.checks.folders.model_config import CONFIG_MISMATCH
from trainvet.conventions.layer_names import fold_names
from trainvet.core.text import count, listing
from trainvet.findings import Finding, Outcomes, check

_SAVE_AGAIN = "Save the adapter with save_pretrained, which writes the config that it has."
_REFUSED = f"PEFT refuses to load it. {_SAVE_AGAIN}"


@check
def adapter_config_fits_weights(model: SavedModel) -> Outcomes:
    adapter = model.adapter
    if not (adapter and adapter.config and model.is_complete):
        return
    file = model.file("adapter_config.json")
    if malformed := list(_malformed_values(adapter, file)):
        yield from malformed
    elif not adapter.layers:
        if adapter.method == "LORA" and not any("lora" in name for name in model.weights.tensors):
            names = listing(list(model.weights.tensors), 2)
            message = f"{file} is that of a LoRA, but the weights have no LoRA layer, only {names}"
            yield CONFIG_MISMATCH(message, hint=_SAVE_AGAIN)
        else:
            yield CONFIG_MISMATCH.skipped(f"the tensors of {adapter.method} are not known")
    elif unloadable := _unloadable_names(adapter):
        yield unloadable
    else:
        yield from _ranks(adapter, file)
        yield from _targets(adapter, file)
        yield from _dora(adapter, file)
        yield from _whole_modules(adapter, file)


def _malformed_values(adapter: Adapter, file: str) -> Iterator[Finding]:
    kind = adapter.config.get("peft_type")
    if not (isinstance(kind, str) and re.fullmatch("[A-Z0-9_]+", kind)):
        message = f"{file} has peft_type {kind!r:.60}, and not a method's name such as 'LORA'"
        yield CONFIG_MISMATCH(message, hint=_REFUSED)
    for key in ("r", "lora_alpha"):
        if isinstance(value := adapter.config.get(key), str):
            yield CONFIG_MISMATCH(f"{file} has {key} {value!r:.60}, which is text", hint=_REFUSED)


def _unloadable_names(adapter: Adapter) -> Finding | None:
    """These come from a compiled or wrapped model, or from saving a filtered state dict."""
    if all("_orig_mod." in layer for layer in adapter.layers):
        problem = "have '_orig_mod.' in them, from torch.compile"
    elif not any(name.startswith(PEFT_PREFIX) for name in adapter.weights.tensors):
        problem = f"do not start with {PEFT_PREFIX!r}"
    else:
        return None
    example = next(name for name in adapter.weights.tensors if adapter.layers[0] in name)
    return CONFIG_MISMATCH(
        f"the adapter's names {problem}, as in {example}",
        severity="warning",
        hint="PeftModel.from_pretrained loads none of them, and only warns. Rename them, or call "
        "save_pretrained on the PEFT model without its wrappers.",
    )


def _ranks(adapter: Adapter, file: str) -> Iterator[Finding]:
    pairs = adapter.pairs if adapter.method == "LORA" else []
    # For a parameter that holds all experts, PEFT stacks a pair for each of them.
    is_stacked = bool(adapter.config.get("target_parameters"))
    wrong = [
        pair
        for pair in pairs
        if pair.stated_rank not in (None, pair.rank)
        and not (is_stacked and pair.stated_rank and pair.rank % pair.stated_rank == 0)
    ]
    if wrong:
        first = wrong[0]
        where = first.target if len(wrong) == 1 else f"{len(wrong):,} of {len(pairs):,} layers"
        message = (
            f"{file} gives rank {first.stated_rank}, but the weights have {first.rank} in {where}"
        )
        yield CONFIG_MISMATCH(message, hint=_REFUSED)


def _targets(adapter: Adapter, file: str) -> Outcomes:
    targets = adapter.config.get("target_modules")
    verdicts = adapter.targeted()
    stated = listing(list(map(str, targets))) if isinstance(targets, list) else repr(targets)
    if dropped := [layer for layer, is_targeted in verdicts.items() if is_targeted is False]:
        names = listing(fold_names(dropped, brief=True), 3)
        yield CONFIG_MISMATCH(
            f"{file} targets {stated}, which leaves out {len(dropped):,} of "
            f"{count(len(verdicts), 'adapted layer')}: {names}",
            hint=f"PEFT drops their weights, with a warning at most. {_SAVE_AGAIN}",
        )
    elif None in verdicts.values():
        yield CONFIG_MISMATCH.skipped(f"the targets in {file} were not evaluated")
    elif isinstance(targets, list):
        endings = Endings(targets)
        whole = adapter.weights.patterns.where(lambda name: "lora_" not in name)  # modules_to_save
        layers = {*verdicts, *(name.rpartition(".")[0] for name in whole)}
        used = {ending for layer in layers for ending in endings.of(layer)}
        if unused := [target for target in map(str, targets) if target not in used]:
            yield CONFIG_MISMATCH(
                f"{file} targets {listing(unused)}, for which there are no weights",
                severity="note",
                hint="If the base model has no such layers, that does no harm. If it has, what "
                "they learnt was not saved.",
            )


def _whole_modules(adapter: Adapter, file: str) -> Iterator[Finding]:
    """One is enough, since PEFT lists both `classifier` and `score` for any classifier."""
    stated = adapter.config.get("modules_to_save")
    modules = list(map(str, stated)) if isinstance(stated, list) else []
    if modules and not any(f"{m}." in name for m in modules for name in adapter.weights.tensors):
        yield CONFIG_MISMATCH(
            f"{file} has modules_to_save {listing(modules)}, but the weights have none of them",
            severity="warning",
            hint=f"What they learnt is lost, and PEFT raises a KeyError. {_SAVE_AGAIN}",
        )


def _dora(adapter: Adapter, file: str) -> Iterator[Finding]:
    is_stated = bool(adapter.config.get("use_dora"))
    if adapter.pairs and is_stated != any(pair.magnitude for pair in adapter.pairs):
        have = "have no" if is_stated else "have"
        message = f"{file} has use_dora {str(is_stated).lower()}, but the weights {have} magnitudes"
        yield CONFIG_MISMATCH(message, hint=f"It loads, and gives other outputs. {_SAVE_AGAIN}")
