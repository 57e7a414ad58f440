"""diffusers' `from_pretrained`, and the LoRA files of its pipelines."""

import re
from dataclasses import replace
from typing import Any

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.findings import Skipped
from trainvet.setups.frameworks import peft
from trainvet.setups.frameworks.framework import Framework, is_instance
from trainvet.setups.setup import Setup
from trainvet.setups.weight_loader import WeightLoader, config_beside
from trainvet.setups.weight_match import LiveEntry, WeightMatch
from trainvet.setups.wrappers import unwrap

_DENOISER = re.compile(r"^(unet|transformer)\.")
_TEXT_ENCODER = "text_encoder"


class FromPretrained(WeightLoader):
    name = "from_pretrained"
    follows_moved_layers = False
    accepts_tied = True
    missing_hint = "Check that the model has the config that was saved beside the weights."
    unexpected_hint = f"from_pretrained drops them. {missing_hint}"

    def load(self, match: WeightMatch) -> WeightMatch:
        model: Any = self.model
        saved = dict(match.saved)
        # It renames the keys of older attention blocks, and was itself renamed in diffusers 0.33.
        rename = getattr(model, "_fix_state_dict_keys_on_load", None)
        (rename or model._convert_deprecated_attention_blocks)(saved)
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        for name in saved.keys() - match.live.keys():
            if any(re.search(pattern, name) for pattern in ignored):
                del saved[name]
        return replace(match, saved=saved)


class LoadLoraWeights(WeightLoader):
    """A pipeline's file has the adapters of all its models, each under the model's role."""

    name = "load_lora_weights"
    suggests_renames = False
    is_for_adapter = True

    def __init__(self, adapter: WeightLoader) -> None:
        super().__init__(adapter.model)
        self.adapter, self.assumptions = adapter, adapter.assumptions
        self.missing_hint, self.unexpected_hint = adapter.missing_hint, adapter.unexpected_hint
        self.shape_hint = adapter.shape_hint

    def entries(self, unwrapped: dict[str, LiveEntry]) -> dict[str, LiveEntry]:
        return self.adapter.entries(unwrapped)

    def load(self, match: WeightMatch) -> WeightMatch:
        loaded = self.adapter.load(_as_peft_saves(match))
        if any(name.startswith(_TEXT_ENCODER) for name in match.saved):
            skipped = Skipped("the text encoder's adapter", "the target is another model")
            return replace(loaded, skipped=(*loaded.skipped, skipped))
        return loaded


def _as_peft_saves(match: WeightMatch) -> WeightMatch:
    saved = {
        _DENOISER.sub(peft.PREFIX, name)
        .replace(".lora.down.", ".lora_A.")
        .replace(".lora.up.", ".lora_B."): node
        for name, node in match.saved.items()
        if not name.startswith(_TEXT_ENCODER)
    }
    return replace(match, saved=saved)


def _loader(checkpoint: Checkpoint, found: WeightMatch, setup: Setup) -> WeightLoader | None:
    if not is_instance(unwrap(setup.model), "diffusers.models.modeling_utils", "ModelMixin"):
        return None
    is_lora = any(_DENOISER.match(name) and ".lora" in name for name in found.saved)
    if is_lora and (adapter := peft.adapter_loader(checkpoint, _as_peft_saves(found), setup)):
        return LoadLoraWeights(adapter)
    is_named = "diffusion_pytorch_model" in (checkpoint.document.file or "")
    config = config_beside(checkpoint, found.path, "config.json") or {}
    if is_named or (found.path and "_diffusers_version" in config):
        return FromPretrained(setup.model, unwraps=True)
    return None


FRAMEWORK = Framework(loader=_loader)
