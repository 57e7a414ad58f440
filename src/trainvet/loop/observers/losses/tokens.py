"""Which of its input's tokens a language model is asked for, and which tokenizer the script has."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainvet.conventions.field_facts import IGNORE_INDEX
from trainvet.loop.events import Forward, Op
from trainvet.loop.frames import Site
from trainvet.loop.observer import Observer
from trainvet.loop.observers.indexing_ops import limit_of
from trainvet.loop.observers.tokenizers import find_tokenizer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import is_plain_data
from trainvet.setups.wrappers import unwrap
from trainvet.tokens.options import TokenLoss, TokenOptions
from trainvet.tokens.rows import Rows
from trainvet.tokens.tokenizer import Tokenizer

_MAX_LOSSES = 8
_MAX_EMBEDDED = 4  # inputs of one call, such as tokens, positions and a decoder's tokens
_MAX_TOKENS = 1 << 20


class TargetShift(NamedTuple):
    offset: int
    site: Site
    step: int
    model: str | None  # its class, if it is known to shift the labels itself


class TokenLosses(Observer):
    codes = ("labels-shifted",)

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._embedded: list[Tensor] = []  # since the latest call of a model began
        self._uses: dict[int, TargetShift] = {}
        self._repeated: set[int] = set()
        self._ignore_index = IGNORE_INDEX
        self._losses = 0
        self._tokenizer: Tokenizer | None = None
        self._has_searched = False

    @property
    def use(self) -> TargetShift | None:
        """The shift of the head that predicts the next token, or else that of any other."""
        return self._uses.get(1) or self._uses.get(0) or next(iter(self._uses.values()), None)

    def options(self, loader: Any, tokenizer: Tokenizer | None = None) -> TokenOptions:
        """Return what the script has shown. A `tokenizer` takes the place of its own."""
        offset = self.use.offset if self.use else None
        loss = TokenLoss(offset, self._ignore_index, frozenset(self._repeated))
        options = TokenOptions(tokenizer, loss if self._losses else None).for_loader(loader)
        if options.tokenizer:
            return options
        found = self._tokenizer if self._has_searched else find_tokenizer(loader)
        return TokenOptions(found, options.loss, options.ignored)

    def before_forward(self, forward: Forward) -> None:
        ids: Any = forward.kwargs.get("input_ids", next(iter(forward.args), None))
        labels: Any = forward.kwargs.get("labels")
        is_given = all(map(is_plain_data, (ids, labels))) and "shift_labels" not in forward.kwargs
        # Its loss may be fused or computed in chunks, where no op would show the targets.
        if is_given and (name := _shifting_class(forward.module)) and ids.shape == labels.shape:
            self._see([ids], labels[..., 1:], name)

    def before_op(self, op: Op) -> None:
        if self._losses >= _MAX_LOSSES:
            self._embedded.clear()
        elif op.name == "embedding" and (found := limit_of(op)):
            self._embedded = [*self._embedded[1 - _MAX_EMBEDDED :], found[0].detach()]
            if not self._has_searched:  # now, while the function that holds it is running
                self._tokenizer, self._has_searched = find_tokenizer(None), True
        elif (
            op.name in ("cross_entropy", "nll_loss") and self._embedded and (found := limit_of(op))
        ):
            targets, limit = found
            self._ignore_index = IGNORE_INDEX if limit.ignored is None else limit.ignored
            self._see(self._embedded[::-1], targets, None, op.kwargs.get("reduction") != "none")

    def _see(
        self, inputs: list[Tensor], targets: Tensor, model: str | None, is_reduced: bool = True
    ) -> None:
        if self._losses >= _MAX_LOSSES or targets.numel() > _MAX_TOKENS:
            return
        self._losses += 1
        targets = targets.cpu().long()
        targets = targets.masked_fill(targets == self._ignore_index, IGNORE_INDEX)
        if is_reduced:  # or else the script may weight them itself
            flat = targets.flatten()
            self._repeated.update(flat[1:][flat[1:] == flat[:-1]].tolist())
        for ids in inputs:
            if (offset := _offset(ids.cpu().long(), targets)) is not None:
                use = TargetShift(offset, self.recorder.site(), self.recorder.step, model)
                self._uses.setdefault(offset, use)
                return


def _shifting_class(module: nn.Module) -> str | None:
    """Return its class if it is a causal model of transformers, also inside a PEFT model."""
    model = unwrap(module)
    if hasattr(type(model), "get_base_model"):
        model = model.get_base_model()  # type: ignore[operator]
    is_own = type(model).forward.__module__.startswith("transformers.")
    auto = sys.modules.get("transformers.models.auto.modeling_auto")
    causal = getattr(auto, "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", {})
    config = getattr(model, "config", None)
    is_causal = is_own and causal.get(getattr(config, "model_type", None)) == type(model).__name__
    # The decoders of models such as BART take labels that are shifted already.
    return type(model).__name__ if is_causal and not hasattr(config, "decoder_layers") else None


def _offset(ids: Tensor, targets: Tensor) -> int | None:
    """Return how many steps the targets are ahead. They may be flattened, and one step shorter."""
    from trainvet.tokens.marking import Marks

    if ids.ndim != 2 or not ids.numel() or targets.numel() % len(ids):
        return None
    rows, width = ids.shape
    if (spare := width - targets.numel() // rows) not in (0, 1):
        return None
    labels = torch.nn.functional.pad(targets.reshape(rows, -1), (0, spare), value=IGNORE_INDEX)
    text = Rows((), ids.flatten().numpy(), [width] * rows, labels=labels.flatten().numpy())
    return Marks(text, TokenOptions()).offset
