"""Adapters: LoRA's pairs of matrices with their scaling, and the tensors of PEFT's other methods.

A pair changes the weight of its target by `scaling * B @ A`, which is transposed for an
embedding and under `fan_in_fan_out`.
PEFT, diffusers, kohya's scripts, loralib, torchtune and MLX each spell the pair differently.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from trainvet.checkpoints.models.patterns import ByLayer, LayerNames
from trainvet.conventions.checkpoint_structure import Weights
from trainvet.core.tensor import Tensor
from trainvet.stats.small_values import number

PEFT_PREFIX = "base_model.model."
# What follows a layer's name.
_PART = re.compile(
    r"""(?x) [._]
    (?: lora_(?P<embedding>embedding_)?(?P<letter>[ABEab])
      | lora(?:_linear_layer)?[._](?P<way>down|up)
      | (?P<magnitude>lora_magnitude_vector|dora_scale) )
    (?: \.(?!weight\Z|bias\Z)(?P<adapter>[^.]+) )? (?P<weight>\.weight)? \Z"""
)
_WAYS = {"down": "A", "up": "B", None: "M"}
# For each of the other methods: the tensor that makes a new adapter change nothing, and its value.
_NEUTRAL = {
    "ia3_l": ("IA3", 1),
    "hada_w2_b": ("LOHA", 0),
    "lokr_w1": ("LOKR", 0),
    "lokr_w1_a": ("LOKR", 0),
    "vera_lambda_b": ("VERA", 0),
    "oft_R": ("OFT", 0),
    "oft_blocks": ("OFT", 0),
    "boft_R": ("BOFT", 0),
    "miss_block": ("MISS", 0),
    "bone_block": ("BONE", 0),
}
_OTHER_PART = re.compile(rf"\.(?P<part>{'|'.join(_NEUTRAL)})")
_OTHER = re.compile(rf"(?P<layer>.+?){_OTHER_PART.pattern}(\..*)?")
# Up to the last name that is no number, or in kohya's spelling up to the last block's number.
_BEFORE_KIND = r"^.*\.(?![0-9]+\Z)|^[^.]*_[0-9]+_(?=[^.]*\Z)"


class _Part(NamedTuple):
    """What the end of a name says about a tensor of a LoRA."""

    length: int
    letter: str  # A, B, E, or M for the magnitude
    adapter: str | None
    is_transposed: bool
    is_embedding: bool


def _part_of(name: str) -> _Part | None:
    if len(name) > 500 or not (match := _PART.search(name, 1)):
        return None
    letter = match["letter"] or _WAYS[match["way"]]
    is_transposed = letter.islower() and not match["weight"]
    return _Part(
        len(match[0]), letter.upper(), match["adapter"], is_transposed, bool(match["embedding"])
    )


@dataclass(slots=True)
class LoraPair:
    """One adapted layer."""

    target: str  # the layer's name in the base model. kohya's scripts write `_` for each `.`
    adapter_name: str | None  # which PEFT leaves in a state dict, and not in an adapter's file
    a: Tensor  # rank × inputs, with the kernel's axes for a convolution
    b: Tensor  # outputs × rank
    are_transposed: bool  # A and B themselves, as MLX stores them
    is_embedding: bool
    fan_in_fan_out: bool  # the target's weight is inputs × outputs, as in GPT-2
    stated_rank: int | None  # by the config, with its rank_pattern
    stated_alpha: float | None  # by the config, with its alpha_pattern
    stored_alpha: Tensor | None  # kohya's scripts save it with each layer
    is_rslora: bool
    magnitude: Tensor | None  # DoRA's: the norm that each output of the adapted weight is given
    singular_values: Tensor | None  # AdaLoRA's, which multiply the rows of A

    @property
    def rank(self) -> int:
        return self.a.shape[1 if self.are_transposed else 0]

    def alpha(self) -> float | None:
        """Return None if nothing states it. This may read one value from the file."""
        return self.stated_alpha if self.stored_alpha is None else number(self.stored_alpha)

    def scaling(self) -> float | None:
        alpha = self.alpha()
        # AdaLoRA divides by the rank that it began with, whatever it has pruned since.
        rank = self.rank if self.singular_values is None else self.stated_rank
        if alpha is None or not rank:
            return None
        return alpha / (math.sqrt(rank) if self.is_rslora else rank)


class _Settings:
    """What a config says about each pair."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.rank = ByLayer(config.get("r"), config.get("rank_pattern"))
        self.alpha = ByLayer(config.get("lora_alpha"), config.get("alpha_pattern"))
        self.first_rank = config.get("init_r")  # AdaLoRA's, whose rank_pattern holds masks
        self.fan_in_fan_out = bool(config.get("fan_in_fan_out"))
        self.is_rslora = bool(config.get("use_rslora"))


_NO_SETTINGS = _Settings({})


class Adapter:
    """An adapter's tensors, with its adapter_config.json, or what the file's metadata has of it."""

    def __init__(
        self, weights: Weights, config: dict[str, Any], metadata: Mapping[str, str]
    ) -> None:
        self.weights, self.config, self._metadata = weights, config, metadata

    @cached_property
    def pairs(self) -> list[LoraPair]:
        layers: dict[tuple[str, str | None], dict[str, Tensor]] = {}
        spellings: dict[str, _Part] = {}
        names = self.weights.patterns
        found = names.map(_part_of) if any(map(_part_of, names.distinct)) else []
        for (name, tensor), part in zip(self.weights.tensors.items(), found, strict=False):
            if part and part.adapter and "0" in part.adapter:  # a number that the pattern hides
                part = _part_of(name)
            if part:
                layer = name[: -part.length]
                layers.setdefault((layer, part.adapter), {})[part.letter] = tensor
                if part.letter != "M":
                    spellings[layer] = part
        return [
            self._pair(layer, adapter, parts, spellings[layer])
            for (layer, adapter), parts in layers.items()
            if "A" in parts and "B" in parts and len(parts["A"].shape) > 1 < len(parts["B"].shape)
        ]

    def _pair(
        self, layer: str, adapter: str | None, parts: dict[str, Tensor], spelling: _Part
    ) -> LoraPair:
        target = layer.removeprefix(PEFT_PREFIX)
        settings, name = self._settings_for(target)
        rank = settings.first_rank if "E" in parts else settings.rank.of(name)
        return LoraPair(
            target,
            adapter,
            parts["A"],
            parts["B"],
            are_transposed=spelling.is_transposed,
            is_embedding=spelling.is_embedding,
            fan_in_fan_out=settings.fan_in_fan_out,
            stated_rank=rank if type(rank) is int else None,
            stated_alpha=number(settings.alpha.of(name)),
            stored_alpha=self.weights.tensors.get(f"{layer}.alpha"),
            is_rslora=settings.is_rslora,
            magnitude=parts.get("M"),
            singular_values=parts.get("E"),
        )

    def _settings_for(self, target: str) -> tuple[_Settings, str]:
        """Return the config that applies to a layer, and the layer's name for its patterns."""
        if self.config:
            return self._settings, target
        component, _, name = target.partition(".")
        return self._by_component.get(component, _NO_SETTINGS), name

    @cached_property
    def _settings(self) -> _Settings:
        return _Settings(self.config)

    @cached_property
    def _by_component(self) -> dict[str, _Settings]:
        """diffusers saves each model's config in the metadata, as in {"unet.r": 4}."""
        try:
            saved = json.loads(self._metadata.get("lora_adapter_metadata", "{}"))
        except (ValueError, RecursionError):
            return {}
        configs: dict[str, dict[str, Any]] = {}
        for key, value in saved.items() if isinstance(saved, dict) else ():
            component, _, option = key.partition(".")
            configs.setdefault(component, {})[option] = value
        return {component: _Settings(config) for component, config in configs.items()}

    @cached_property
    def _others(self) -> list[tuple[re.Match[str], Tensor]]:
        names = self.weights.where(lambda name: _OTHER_PART.search(name[:500]))
        matches = ((_OTHER.fullmatch(name[:500]), tensor) for name, tensor in names.items())
        return [(match, tensor) for match, tensor in matches if match]

    @property
    def method(self) -> str | None:
        """PEFT's name for it, such as LORA or IA3."""
        if isinstance(stated := self.config.get("peft_type"), str) and stated:
            return stated
        if self.pairs:
            return "LORA" if self.pairs[0].singular_values is None else "ADALORA"
        return next((_NEUTRAL[match["part"]][0] for match, _ in self._others), None)

    @cached_property
    def layers(self) -> list[str]:
        """The adapted layers, where the method is one whose tensors are known."""
        others = (match["layer"].removeprefix(PEFT_PREFIX) for match, _ in self._others)
        return list(dict.fromkeys([*(pair.target for pair in self.pairs), *others]))

    @property
    def targets(self) -> list[str]:
        """The kinds of adapted layer, such as q_proj: by the tensors, or else by the config."""
        stated = self.config.get("target_modules") or []
        # Only the end of a name tells its kind, and few ends differ.
        ends = dict.fromkeys(".".join(layer.rsplit(".", 3)[-3:]) for layer in self.layers)
        names = [re.sub(_BEFORE_KIND, "", end) for end in ends]
        return list(
            dict.fromkeys(names or map(str, stated if isinstance(stated, list) else [stated]))
        )

    @property
    def base_model(self) -> str | None:
        in_metadata = map(self._metadata.get, ("ss_sd_model_name", "ss_base_model_version"))
        names = (self.config.get("base_model_name_or_path"), *in_metadata)
        return next((name for name in names if name and isinstance(name, str)), None)

    @property
    def alphas(self) -> list[float]:
        """The distinct values, as far as they are known without reading a tensor."""
        found = [pair.stated_alpha for pair in self.pairs]
        found = found or [number(self.config.get(key)) for key in ("lora_alpha", "alpha")]
        if re.fullmatch(
            r"[0-9]{1,9}(\.[0-9]+)?", text := self._metadata.get("ss_network_alpha", "")
        ):
            found.append(float(text))
        return sorted({alpha for alpha in found if alpha is not None})

    @property
    def ranks(self) -> list[int]:
        stated = self.config.get("r")
        return sorted({pair.rank for pair in self.pairs}) or (
            [stated] if type(stated) is int and stated else []
        )

    def neutral_tensors(self) -> Iterator[tuple[str, Tensor, int]]:
        """Yield each tensor that is constant in a new adapter, with its name and that value."""
        for pair in self.pairs:
            if pair.singular_values:
                yield "lora_E", pair.singular_values, 0
            else:
                yield ("lora_A", pair.a, 0) if pair.is_embedding else ("lora_B", pair.b, 0)
        yield from ((m["part"], tensor, _NEUTRAL[m["part"]][1]) for m, tensor in self._others)

    def targeted(self) -> dict[str, bool | None]:
        """Return, for each layer, whether PEFT would adapt it, or None if that cannot be told."""
        config = self.config
        stated = config.get("target_modules")
        if config.get("target_parameters") or not stated or stated == "all-linear":
            return dict.fromkeys(self.layers)
        targets, excluded = LayerNames(stated), LayerNames(config.get("exclude_modules") or None)
        numbers = config.get("layers_to_transform")
        numbers = [numbers] if type(numbers) is int else numbers

        def is_targeted(layer: str) -> bool | None:
            is_named = not excluded.has(layer) and targets.has(layer)
            if is_named and targets.endings and isinstance(numbers, list) and numbers:
                return layer in targets.endings.names or any(f".{n}." in layer for n in numbers)
            return is_named

        return {layer: is_targeted(layer) for layer in self.layers}


def find_adapter(
    weights: Weights, config: dict[str, Any], metadata: Mapping[str, str]
) -> Adapter | None:
    adapter = Adapter(weights, config, metadata)
    return adapter if adapter.method else None
