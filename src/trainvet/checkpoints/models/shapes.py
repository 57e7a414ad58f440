"""The sizes of a transformer, as the names and shapes of its tensors show them."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

from trainvet.conventions.checkpoint_structure import Weights
from trainvet.core.tensor import Tensor, total_size

Tower = Literal["text", "vision", "audio"]

_MAX_NAME = 500
_EMBEDDING = re.compile(
    r"(?:^|\.)(embed_tokens|word_embeddings?|wte|tok_embeddings|embed_in|shared|token_embedding"
    r"|tokens_embed|(?<=backbone\.)embeddings?)\.weight\Z"
)
_HEAD = re.compile(r"(?:^|\.)(lm_head|embed_out|proj_out|(?<=predictions\.)decoder)\.")
_IN_STACK = re.compile(r"((?:[^.]+\.)*?(?:layers?|h|blocks?))\.([0-9]{1,5})\.")
_NORM = re.compile(r"(?i)(norm|\bln)[^.]*\.(weight|gamma)\Z")


def tower_of(name: str) -> Tower:
    if re.search("vision|visual|image", name):
        return "vision"
    return "audio" if re.search("audio|speech", name) else "text"


class Stack(NamedTuple):
    """Layers that are numbered, such as model.layers.0 to model.layers.31."""

    name: str
    numbers: set[int]
    names: list[str]  # of its tensors

    @property
    def has_attention(self) -> bool:
        return any("attn" in name or "attention" in name.lower() for name in self.names)


class Shapes:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def _where(self, test: Callable[[str], object]) -> dict[str, Tensor]:
        return self._weights.where(lambda name: len(name) < _MAX_NAME and test(name))

    @cached_property
    def embeddings(self) -> dict[str, Tensor]:
        """The tables of token embeddings. Packing changes their width, and not their rows."""
        return {name: t for name, t in self._where(_EMBEDDING.search).items() if len(t.shape) == 2}

    @cached_property
    def heads(self) -> dict[str, Tensor]:
        """The tensors of the layer that scores each token of the vocabulary."""
        return self._where(_HEAD.search)

    @cached_property
    def _stacks(self) -> list[Stack]:
        stacks: dict[str, Stack] = {}
        layer = ""  # the start of the last name in a stack, which its neighbours share
        for name in self._weights.tensors:
            if not (layer and name.startswith(layer)):
                # The layers of a network with stages have several depths and widths.
                if not (match := _IN_STACK.match(name[:_MAX_NAME])) or "stages." in match[1]:
                    continue
                layer, stack = match[0], stacks.setdefault(match[1], Stack(match[1], set(), []))
                stack.numbers.add(int(match[2]))
            stack.names.append(name)
        return list(stacks.values())

    def in_stacks(self, stacks: list[Stack], test: Callable[[str], object]) -> dict[str, Tensor]:
        """Return the tensors of these stacks, in their order, whose name passes the test."""
        found: dict[str, dict[str, Tensor]] = {stack.name: {} for stack in stacks}
        for name, tensor in self._where(test).items():
            if (match := _IN_STACK.match(name)) and match[1] in found:
                found[match[1]][name] = tensor
        return {name: tensor for own in found.values() for name, tensor in own.items()}

    def norm_widths(self, stacks: list[Stack]) -> list[int]:
        norms = self.in_stacks(stacks, _NORM.search).values()
        return list(dict.fromkeys(t.shape[0] for t in norms if len(t.shape) == 1))

    def stacks(self, tower: Tower) -> list[Stack]:
        """Return the tower's stacks, the largest first."""
        found = [stack for stack in self._stacks if tower_of(stack.name) == tower]
        if len(found) > 1:
            tensors = self._weights.tensors
            found.sort(key=lambda stack: -total_size(map(tensors.__getitem__, stack.names)))
        return found

    @property
    def has_one_tower(self) -> bool:
        return len({tower_of(stack.name) for stack in self._stacks}) == 1
