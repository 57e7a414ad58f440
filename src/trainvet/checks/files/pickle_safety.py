"""Pickles that would run code, or that torch.load refuses by default."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainvet.contents.index import FileIndex
from trainvet.core.paths import path_text
from trainvet.core.text import listing
from trainvet.core.tree import PickleFacts, Reference
from trainvet.findings import Finding, FindingType, check

if TYPE_CHECKING:
    from trainvet.contents.measured import Contents

RUNS_CODE = FindingType(
    "runs-code",
    "warning",
    cause="Its pickle names something like `os.system` or `eval`.",
    cure="trainvet ran nothing. Do not open it with pickle.load, or with "
    "torch.load(weights_only=False), unless you know why it does this.",
)
NEEDS_UNSAFE_LOAD = FindingType(
    "needs-unsafe-load",
    "note",
    cause="`torch.load` refuses it by default, for a class such as `Namespace` or a NumPy scalar.",
    cure="Use the allow-list in the hint, or save plain values.",
)
# The Trainer and accelerate write these, and allow what is in them when they resume.
_OWN_STATE = r"(training_args|rng_state|random_states)(_[0-9]+)?\.\w+"


@check
def runs_code(index: FileIndex) -> Iterator[Finding]:
    if (facts := index.document.pickle) and facts.dangerous:
        names = _with_paths(facts.dangerous, index)
        yield RUNS_CODE(f"loading this file with pickle would run {names}")


@check
def needs_unsafe_load(contents: Contents) -> Iterator[Finding]:
    facts = contents.document.pickle
    files = list(dict.fromkeys(r.file or "" for r in facts.refused)) if facts else []
    if facts and files and not facts.dangerous and all(re.fullmatch(_OWN_STATE, f) for f in files):
        message = f"torch.load needs weights_only=False for {listing(files, 2)}"
        yield NEEDS_UNSAFE_LOAD(message, hint="That is usual, and no obstacle to resuming.")
    else:
        yield from refused_by_torch(contents)


def refused_by_torch(index: FileIndex) -> Iterator[Finding]:
    if (facts := index.document.pickle) and (facts.refused or facts.refusal):
        names = _with_paths(facts.refused, index)
        reason = f"it needs {names}" if facts.refused else facts.refusal
        message = f"torch.load refuses this file by default: {reason}"
        yield NEEDS_UNSAFE_LOAD(message, hint=_how_to_load(facts))


def _with_paths(references: list[Reference], index: FileIndex) -> str:
    paths = {id(visit.node): visit.path for visit in reversed(index.groups)}
    texts = {}
    for reference in references:
        texts[reference.name] = reference.name
        if reference.place and id(container := reference.place[0]) in paths:
            path = (*paths[id(container)], container.key_at(reference.place[1]))
            texts[reference.name] += f" (at {path_text(path)})"
    return listing(list(texts.values()), 6)


def _how_to_load(facts: PickleFacts) -> str:
    names = list(dict.fromkeys(reference.name for reference in facts.refused))
    # The user will paste this, so it may hold no text from the file except dotted names.
    is_plain = all(part.isidentifier() and part.isascii() for n in names for part in n.split("."))
    if facts.dangerous or not is_plain:
        return "Do not allow these. trainvet.load reads the tensors without running anything."
    refusal = facts.refusal
    if "builtins.getattr" in names:
        refusal = refusal or "allowing getattr would allow everything"
    if refusal:
        return (
            f"No allow-list makes torch.load accept it: {refusal}. trainvet.load reads the "
            "tensors safely; pass weights_only=False only if you trust the file."
        )
    modules = {"torch", *(_in_numpy2(reference.module) for reference in facts.refused)}
    allowed = [n if _in_numpy2(n) == n else f'({_in_numpy2(n)}, "{n}")' for n in names]
    return (
        "If you trust these, allow them before torch.load:\n"
        f"    import {', '.join(sorted(modules))}\n"
        "    torch.serialization.add_safe_globals([\n"
        + "".join(f"        {entry},\n" for entry in allowed)
        + "    ])"
    )


def _in_numpy2(name: str) -> str:
    return re.sub(r"^numpy\.core(?=\.|$)", "numpy._core", name)
