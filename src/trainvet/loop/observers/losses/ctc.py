"""Transcripts that were too long for the frames which a CTC loss was given."""

from typing import Any, NamedTuple

import torch

from trainvet.loop.events import Op
from trainvet.loop.frames import Site
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import is_plain_data


class LongTranscript(NamedTuple):
    tokens: int
    repeats: int
    frames: int
    sample: Any  # its dataset index, if that is known


class CtcLosses(Observer):
    codes = ("length-mismatch",)

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.too_long: list[LongTranscript] = []
        self.seen = 0  # transcripts
        self.first: tuple[int, Site] | None = None  # the step and the place of the first fault
        self.is_zeroed = False

    def before_op(self, op: Op) -> None:
        if op.name != "ctc_loss" or not is_plain_data(targets := op.argument(1, "targets")):
            return
        frames = torch.as_tensor(op.argument(2, "input_lengths")).flatten().tolist()
        lengths = torch.as_tensor(op.argument(3, "target_lengths")).flatten().tolist()
        targets = targets.cpu()
        if targets.ndim == 1 and min(lengths, default=-1) >= 0 and sum(lengths) <= len(targets):
            targets = targets[: sum(lengths)].split(lengths)
        elif targets.ndim != 2:
            return  # the loss raises
        batch = next(iter(self.recorder.batches), None)
        samples = batch.samples if batch and len(batch.samples or ()) == len(lengths) else None
        self.seen += len(lengths)
        # A collate function that sorts by length loses the order of the samples.
        if len(set(frames)) > 1 and frames in (sorted(frames), sorted(frames, reverse=True)):
            samples = None
        rows = zip(targets, lengths, frames, strict=False)
        for row, (target, length, available) in enumerate(rows):
            repeats = int((target[:length].diff() == 0).sum())
            if length + repeats > available:
                sample = samples[row] if samples else None
                self.too_long.append(LongTranscript(length, repeats, available, sample))
                self.first = self.first or (self.recorder.step, self.recorder.site())
                self.is_zeroed = bool(op.argument(6, "zero_infinity"))
