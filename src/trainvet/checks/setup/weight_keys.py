"""What is wrong with a file's keys, in few words, and the Python that would mend it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainvet.checkpoints.renames import Rename, find_moved_layers
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, listing, percent
from trainvet.findings.finding import Finding
from trainvet.setups.weight_match import WeightMatch

_MOST_SHAPE_KINDS = 3


@dataclass(frozen=True, slots=True)
class SuggestedRename:
    prefix: Rename
    layers: dict[str, str]  # from the file's name, after the change of prefix, to the model's
    code: list[str]  # lines that change `state`, given `model`
    match: WeightMatch  # afterwards

    def to_dict(self) -> dict[str, Any]:
        code = "\n".join(self.code)
        own = {"layers": self.layers, "loaded_fraction": self.match.fraction, "code": code}
        return self.prefix.to_dict() | own

    @property
    def text(self) -> str:
        strip, add, inner = self.prefix.strip, self.prefix.add, self.prefix.inner
        steps = [f"stripping the prefix {strip!r}"] * bool(strip)
        steps += [f"adding the prefix {add!r}"] * bool(add)
        steps += [f"looking through {listing([repr(name) for name in inner])}"] * bool(inner)
        steps += [f"renaming {count(len(self.layers), 'layer')}"] * bool(self.layers)
        return f"{percent(*self.match.values)} loads after {' and '.join(steps)}"


def suggest_rename(match: WeightMatch) -> SuggestedRename | None:
    code: list[str] = []
    if prefix := match.prefix:
        code, match = _change_prefix(prefix, match)
    layers = {}
    if match.missing and match.unexpected:
        saved = {name: match.saved_shape(name) for name in match.saved}
        layers = find_moved_layers(saved, {name: entry.shape for name, entry in match.live.items()})
    if layers:
        parts = {name: name.rpartition(".") for name in match.saved}
        match = match.renamed(
            {n: f"{layers[a]}.{b}" for n, (a, _, b) in parts.items() if a in layers}
        )
        code += [
            f"moved = {layers!r}",
            "state = {moved.get(a, a) + dot + b: v for k, v in state.items() "
            "for a, dot, b in [k.rpartition('.')]}",
        ]
    return SuggestedRename(prefix or Rename(), layers, code, match) if code else None


def _change_prefix(prefix: Rename, match: WeightMatch) -> tuple[list[str], WeightMatch]:
    """The code, and what it would leave."""

    def common(taken_off: str) -> str:
        inner = "".join(f".replace({'.' + wrapper!r}, '.')" for wrapper in prefix.inner)
        return "k" + f".removeprefix({taken_off!r})" * bool(taken_off) + inner

    paired = match.names_under(prefix)
    every = {name: prefix.add + prefix.common_name(name, is_a=True) for name in match.saved}
    if paired.items() <= every.items():
        key = f"{prefix.add!r} + " * bool(prefix.add) + common(prefix.strip)
        return [f"state = {{{key}: v for k, v in state.items()}}"], match.renamed(every)
    return [  # only some of the model's names have the prefix or the wrapper
        f"own = {{{common(prefix.add)}: k for k in model.state_dict()}}",
        f"state = {{own.get({common(prefix.strip)}, k): v for k, v in state.items()}}",
    ], match.renamed(paired)


def check(match: WeightMatch, rename: SuggestedRename | None) -> Iterator[Finding]:
    if match.missing:
        yield _missing(match, rename)
    if match.unexpected:
        left = rename.match.unexpected if rename else match.unexpected
        yield Finding(
            "unexpected-keys",
            "warning",
            f"the model has no place for {count(len(match.unexpected), 'key')}: "
            f"{summarize_names(match.unexpected)}",
            "A strict load fails, and strict=False drops them. Check the model's version and size."
            if left
            else "The rename above places them all.",
            match.path,
        )
    yield from _mismatched(rename.match if rename else match, is_renamed=rename is not None)
    nodes = ((name, match.saved[name]) for name in match.matched)
    if empty := [n for n, node in nodes if isinstance(node, Tensor) and node.device == "meta"]:
        message = f"{count(len(empty), 'key')} saved from the meta device: {summarize_names(empty)}"
        hint = "They hold no values. Save the model after its weights are in place."
        yield Finding("no-data", "warning", message, hint, match.path)


def _missing(match: WeightMatch, rename: SuggestedRename | None) -> Finding:
    names = summarize_names(match.missing)
    message = f"{count(len(match.missing), 'key')} would stay as initialised: {names}"
    hint = "A strict load fails, and strict=False says nothing. Check the model's version and size."
    if rename:
        now = {id(node): name for name, node in rename.match.saved.items()}
        moves = {now.get(id(node)): name for name, node in match.saved.items()}
        if not match.prefix and (first := next((n for n in match.missing if n in moves), None)):
            message += f"; for {first} the file has a same-shaped {moves[first]}"
        if wrong := [name for name in match.matched if moves.get(name, name) != name]:
            message += f"; and {summarize_names(wrong)} would get another layer's weights"
        if left := rename.match.missing:
            message += f"; after the rename, still {summarize_names(left)}"
        hint = "\n".join([f"{rename.text}. With the file's state dict as `state`:", *rename.code])
    return Finding("missing-keys", "error", message, hint, match.path)


def _mismatched(match: WeightMatch, *, is_renamed: bool) -> Iterator[Finding]:
    kinds: dict[str, list[str]] = {}
    for name, (saved, live) in match.mismatched.items():
        sizes = {pair for pair in zip(saved, live, strict=False) if pair[0] != pair[1]}
        was, now = sizes.pop() if len(saved) == len(live) and len(sizes) == 1 else (saved, live)
        kinds.setdefault(f"saved {was} against live {now}", []).append(name)
    if not kinds:
        return
    parts = [f"{summarize_names(names)}: {kind}" for kind, names in kinds.items()]
    more = f"; and {len(parts) - _MOST_SHAPE_KINDS:,} more" * (len(parts) > _MOST_SHAPE_KINDS)
    layers = {name.rpartition(".")[0] for name in match.mismatched}
    layer = layers.pop() if len(layers) == 1 and match.matched and not match.missing else ""
    lead = (
        f"only {layer} differs"
        if layer
        else f"{count(len(match.mismatched), 'key')} of other shape"
    )
    yield Finding(
        "shape-mismatch",
        "error",
        f"{'after the rename, ' * is_renamed}{lead}; {'; '.join(parts[:_MOST_SHAPE_KINDS])}{more}",
        "torch refuses these even with strict=False. Build the model at the saved size or, to "
        "fine-tune, leave them out: trainvet.training.load_weights(model, path, strict=False).",
        match.path,
    )
