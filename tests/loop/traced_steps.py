"""Traces one step of a model that also has a causal mask, dropout and BatchNorm."""

import contextlib
import math
import os

import torch
from torch import nn

from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import norms
from trainvet.loop.tracing.tracer import Tracer


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.embed, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(3), nn.Dropout(0.1)
        self.part = part if isinstance(part, nn.Module) else Apply(part)
        self.head = nn.Linear(4, 5)
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))

    def forward(self, x):
        h = self.embed(x)
        h = self.norm(h)
        h = h + self.drop((h @ h.mT + self.mask).softmax(-1)) @ h
        return self.head(h + self.part(h)).mean(1)


def fail(error):
    raise error


@contextlib.contextmanager
def tracing(mode=Tracer, *arguments):
    recorder = Recorder(os.path.dirname(__file__), fail)
    recorder.install()
    with recorder.hooks.undo:
        tracer = mode(recorder, *arguments)
        tracer.start()
        try:
            yield tracer
        finally:
            tracer.stop()


def batch():
    torch.manual_seed(0)
    return torch.randn(6, 3, 4), torch.arange(6) % 5


def trace(part=torch.tanh, x=None, y=None, model=None, autocast=False, scale=None, **adam):
    """Return the cause of the first that is bad of the loss, gradients, weights and buffers."""
    usual_x, usual_y = batch()
    x, y = usual_x if x is None else x, usual_y if y is None else y
    model = model or Net(part)
    optimizer = torch.optim.Adam(model.parameters(), **adam)
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale))
    with tracing() as tracer:
        tracer.mark_inputs({"x": x, "y": y})
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            loss = nn.functional.cross_entropy(model(x).float(), y)
        scaler.scale(loss).backward()
        for tensors in ([loss], [p.grad for p in model.parameters() if p.grad is not None]):
            if not all(map(math.isfinite, norms(tensors))):
                return tracer.cause_of(tensors) or fail(AssertionError("no cause was found"))
        scaler.step(optimizer)
        return tracer.cause_of([*model.parameters(), model.norm.running_var])
