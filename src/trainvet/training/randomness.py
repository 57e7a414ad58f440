"""The global random generators of Python, NumPy and torch."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def seeds_for(*facts: object) -> tuple[int, int, int]:
    """Three unrelated seeds. Saved runs rely on these numbers, so they must never change."""
    digest = hashlib.blake2b(repr(facts).encode(), digest_size=12).digest()
    first, second, third = (int.from_bytes(digest[n : n + 4], "little") for n in (0, 4, 8))
    return first, second, third


def seed_cpu(*facts: object) -> None:
    # The three are all Mersenne Twisters, so one seed would give them related streams.
    for_python, for_numpy, for_torch = seeds_for(*facts)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed would reach the GPUs too


def random_state() -> dict[str, Any]:
    """This process's, as values that torch.load accepts."""
    version, words, gauss = random.getstate()
    kind, key, *rest = np.random.get_state()
    state = {
        "python": (version, torch.tensor(words), gauss),
        "numpy": (kind, torch.from_numpy(np.asarray(key, np.int64)), *rest),
        "torch": torch.get_rng_state(),
    }
    for name in ("cuda", "xpu"):
        if getattr(torch, name).is_initialized():
            state[name] = getattr(torch, name).get_rng_state_all()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    kind, key, position, has_gauss, cached = state["numpy"]
    np.random.set_state((kind, key.numpy().astype(np.uint32), position, has_gauss, cached))
    torch.set_rng_state(state["torch"])
    for name in ("cuda", "xpu"):
        backend = getattr(torch, name)
        if name in state and backend.is_available():
            backend.set_rng_state_all(state[name][: backend.device_count()])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
