"""Which of a run's curves is its loss, its validation, its gradient norm and its learning rate."""

from collections.abc import Iterable
from typing import NamedTuple

from trainvet.conventions import metric_names
from trainvet.conventions.metric_names import (
    HELD_OUT_WORDS,
    TRAINING_WORDS,
    VALIDATION_WORDS,
    metric_words,
)
from trainvet.conventions.name_words import ordered_words, vocabulary, word_set

_OF_A_GAN = vocabulary("errd errg lossd lossg dloss")
_LOSS = vocabulary("loss losses") | _OF_A_GAN
# What may stand beside `loss` in the name of the whole loss, as against one of its terms.
_OF_TOTAL_LOSS = (_LOSS - _OF_A_GAN | HELD_OUT_WORDS | TRAINING_WORDS) | vocabulary(
    "total all overall step epoch batch iter iteration avg average mean running smoothed per",
    "metrics charts scalars lm logged vs",
)
_NOT_A_CURVE = vocabulary("best min max std var cumulative")
_OF_A_SUM = vocabulary("running total sum cum accum accumulated epoch")
_PLAYERS = vocabulary("d generator disc discriminator dis critic adv adversarial gan")
_REINFORCEMENT = vocabulary(
    "reward rewards rew return returns episode episodic rollout policy actor critic td q qf",
    "advantage advantages epsilon exploration replay",
)


class Roles(NamedTuple):
    """The names of the curves. The losses are all logs of the total loss, or else its terms."""

    losses: list[str]
    validation_losses: list[str]
    scores: list[str]  # other metrics with a known direction, not of the training set
    gradient_norms: list[str]
    rates: list[str]
    is_gan_or_rl: bool  # so its loss need not fall


def roles_of(names: Iterable[str]) -> Roles:
    words = {name: metric_words(name) for name in names}
    rates = [n for n, w in words.items() if _is_rate(w)]
    norms = [n for n, w in words.items() if _is_gradient_norm(w)]
    norms.sort(key=lambda name: ("total" not in words[name], len(words[name])))
    curves = [
        name
        for name, found in words.items()
        if not (found & _NOT_A_CURVE or metric_names.is_bookkeeping(name) or name in rates + norms)
    ]
    held_out = [name for name in curves if words[name] & HELD_OUT_WORDS]
    held_out.sort(key=lambda name: not words[name] & VALIDATION_WORDS)
    losses = _losses([name for name in curves if name not in held_out])
    validation = _losses(held_out)
    scores = [
        name
        for name in dict.fromkeys(held_out + curves)
        if metric_names.direction(name) and not words[name] & (_LOSS | TRAINING_WORDS)
        if name not in losses + validation
    ]
    return Roles(losses, validation, scores, norms, rates, _is_gan_or_rl(list(words.values())))


def may_be_a_sum(name: str) -> bool:
    """Whether a loss is named like one that a script adds up over its batches."""
    return bool(word_set(name) & _OF_A_SUM)


def _losses(names: list[str]) -> list[str]:
    named = [name for name in names if word_set(name) & _LOSS]
    # Without the word, as in `train_total` or `val_mse`.
    named = named or [name for name in names if _is_total_loss(name) and "total" in word_set(name)]
    named = named or [name for name in names if metric_names.direction(name) == "min"][:1]
    return [name for name in named if _is_total_loss(name)] or named


def _is_total_loss(name: str) -> bool:
    return set(ordered_words(name)) <= _OF_TOTAL_LOSS


def _is_rate(words: frozenset[str]) -> bool:
    is_named = bool(words & {"lr", "learningrate"}) or {"learning", "rate"} <= words
    # Lightning's LearningRateMonitor also logs `lr-Adam-momentum` and `lr-Adam-weight_decay`.
    return is_named and not words & {"momentum", "decay", "loss"}


def _is_gradient_norm(words: frozenset[str]) -> bool:
    is_named = bool(words & {"grad", "grads", "gradient", "gradients"}) and "norm" in words
    return (is_named or bool(words & {"gnorm", "gradnorm"})) and not words & {"clip", "max"}


def _is_gan_or_rl(names: list[frozenset[str]]) -> bool:
    # DPO logs `rewards/chosen`, and its loss falls like any other.
    is_preference = any("chosen" in words for words in names)
    return any(
        (words & _REINFORCEMENT and not is_preference)
        or (words & _PLAYERS and words & (_LOSS | {"err"}))
        or words == {"g", "loss"}
        or words & _OF_A_GAN
        for words in names
    )
