"""Short training loops of several styles, observed by the probes alone."""

import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from trainvet.loop.observers.probed_models import ProbedModels
from trainvet.loop.recording.recorder import Recorder


class Net(nn.Module):
    """A model whose forward is a function of the model and its inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class LazyNet(Net):
    """It builds a layer when it is first used, since copying unused ones is most of a test."""

    def __init__(self, function, builders):
        torch.manual_seed(0)
        super().__init__(function, gain=nn.Parameter(torch.zeros(8)))
        self.builders = builders

    def __getattr__(self, name):
        if name not in self._modules and name in vars(self).get("builders", ()):
            self._modules[name] = self.builders[name]()
        return super().__getattr__(name)


def needs_indexing():
    """torch 2.3 does not show `x[0]` or `x[indices]` to a torch function mode."""
    pytest.importorskip("torch", minversion="2.4")


def _raise(error):
    raise error


def observe(loop):
    """Return what was found in each module. The loop needs no backward pass, which saves time."""
    recorder = Recorder(os.getcwd(), _raise)
    recorder.install()
    with recorder.hooks.undo:
        models = recorder.add(ProbedModels(recorder))
        loop()
        with recorder.hooks.paused():
            models.on_end()
    return list(models.probed.values())


def with_loader(step, *tensors):
    def loop():
        for batch in DataLoader(TensorDataset(*tensors), batch_size=len(tensors[0])):
            step(*batch)

    return observe(loop)[-1]


def without_loader(step, *tensors):
    return observe(lambda: step(*tensors))[-1]


def next_token_loss(model, tokens):
    """The script shifts, and flattens."""
    logits = model(tokens[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def loss_of_cut_logits(model, tokens):
    """The model reads every token, and the classes are on the loss's second axis."""
    return nn.CrossEntropyLoss()(model(tokens)[:, :-1].transpose(1, 2), tokens[:, 1:])


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def random_tokens(*shape, vocabulary=11):
    return torch.randint(1, vocabulary, shape, generator=torch.Generator().manual_seed(0))


class Experts(nn.Module):
    """Top-1 routing, in which an expert drops the tokens beyond its capacity."""

    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, 3)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Dropout()) for _ in range(3)
        )

    def forward(self, x):
        flat = x.flatten(0, -2)
        weight, choice = self.gate(flat).softmax(-1).max(-1)
        out = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows = (choice == number).nonzero()[:, 0].flip(0)[: len(flat) // 4]
            out[rows] = expert(flat[rows]) * weight[rows, None]
        return x + out.view_as(x)
