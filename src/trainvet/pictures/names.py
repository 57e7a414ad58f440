"""What a field's name says about how to draw it. Each is a set of words."""

from __future__ import annotations

from trainvet.conventions.checkpoint_keys import ANY_ITEM, words
from trainvet.core.tree import Path


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIDEO = _set("video videos frames clip clips sequence seq movie")
IMAGE = _set("image images img imgs pixel pixels frames video photo rgb")
INPUT = _set("x input inputs data sample")
MASK = _set("mask masks seg segmentation semantic instance annotation label labels")
TARGET = _set("target targets gt y")  # masks in one task, and images in another
LABEL = _set("label labels target targets class y category")
MAP = _set("depth disparity heatmap heat flow map latent latents logits")
FRAME_STACK = _set("obs observation observations state stack")  # four channels are four moments
TOKENS = _set("ids idx idxs indices tokens")
TEXT_MASK = _set("attention attn padding pad")
ROWS = _set("box boxes bbox bboxes keypoints points coords embeds embedding embeddings")
DESCRIPTION = LABEL | _set("prompt prompts caption captions text name")
FRAME_NUMBER = _set("frame frames idx idxs index indices t time timestamps")


def name_of(path: Path) -> str:
    return next((key for key in path[::-1] if isinstance(key, str) and key != ANY_ITEM), "")


def words_of(path: Path) -> frozenset[str]:
    return frozenset(words(name_of(path)))
