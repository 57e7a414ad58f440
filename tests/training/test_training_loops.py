"""Loops as people write them: each resumes exactly from every save, or `save` says why not."""

import itertools
import random

import pytest
import torch
from fixtures.small_run import Augmented
from torch import nn

from trainvet import training

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EPOCHS = 3


class Script:
    """Accumulates over two batches, under a GradScaler, and validates between steps."""

    def __init__(self, folder, schedule="steps", start=None):
        random.seed(start and 1), torch.manual_seed(1 if start else 0)
        self.model = nn.Sequential(nn.Linear(3, 6), nn.Dropout(0.3), nn.Linear(6, 1))
        self.loaders = training.make_loaders(Augmented(), Augmented(), batch_size=3)
        self.optimizer = training.make_optimizer(self.model, "adamw", 0.05)
        options = {"milestones": [1, 2]} if schedule == "steps" else {}
        self.scheduler = training.make_schedule(
            self.optimizer, schedule, epochs=EPOCHS, steps_per_epoch=3, **options
        )
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, init_scale=4)
        self.ema = torch.optim.swa_utils.AveragedModel(self.model)
        self.parts = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler")}
        self.parts["loader"] = self.loaders.train
        self.parts["extra"] = {"scaler": self.scaler, "ema": self.ema, "unused": None}
        self.folder, self.saves, self.first, self.step = folder, [], 0, 0
        if start:
            resumed = training.resume(start, **self.parts)
            self.first, self.step = resumed.epoch, resumed.step

    def steps(self, batches):
        for number, (_, inputs) in enumerate(batches, 1):
            self.scaler.scale(self.model(inputs).square().mean()).backward()
            if number % 2 == 0:
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()
                self.ema.update_parameters(self.model)
                self.step += 1
                for _, held_out in self.loaders.val:
                    self.model(held_out)
                yield

    def save(self, epoch):
        self.saves.append(self.folder / f"{id(self)}_{len(self.saves)}.pt")
        training.save(self.saves[-1], **self.parts, epoch=epoch, step=self.step)

    def outcome(self):
        weights = [t.tolist() for m in (self.model, self.ema) for t in m.state_dict().values()]
        return weights, self.scaler.get_scale(), self.step


def saving_everywhere(script):
    for epoch in range(script.first, EPOCHS):
        for _ in script.steps(script.loaders.train):
            script.save(epoch)
        script.scheduler.step()
        script.save(epoch + 1)


def short_epochs(script, tells=True):
    for epoch in range(script.first, EPOCHS):
        if tells:
            script.loaders.train.sampler.set_epoch(epoch)
        list(script.steps(itertools.islice(script.loaders.train, 4)))
        script.scheduler.step()
        script.save(epoch + 1)


def stopping_by_length(script):
    loader = script.loaders.train
    for epoch in range(script.first, EPOCHS):
        loader.sampler.set_epoch(epoch)
        batches = iter(loader)
        list(script.steps(next(batches) for _ in range(len(loader))))
        script.scheduler.step()
        script.save(epoch + 1)


@pytest.mark.parametrize("loop", [saving_everywhere, short_epochs, stopping_by_length])
def test_every_save_resumes_exactly(loop, tmp_path):
    loop(unbroken := Script(tmp_path))
    assert len(unbroken.saves) >= EPOCHS
    for path in unbroken.saves:
        loop(resumed := Script(tmp_path, start=path))
        assert resumed.outcome() == unbroken.outcome()


def test_short_epochs_that_the_loader_is_not_told_of(tmp_path):
    with pytest.warns(UserWarning, match="left early.*set_epoch"):
        short_epochs(Script(tmp_path), tells=False)


def test_saving_before_the_scheduler_steps(tmp_path):
    by_epoch, by_step = Script(tmp_path), Script(tmp_path, "flat+cos")
    list(by_epoch.steps(by_epoch.loaders.train))
    with pytest.warns(UserWarning, match="one epoch behind"):
        by_epoch.save(1)
    steps = by_step.steps(by_step.loaders.train)
    next(steps)
    with pytest.warns(UserWarning, match="one step behind"):
        by_step.save(0)
    by_step.scheduler.step()
    by_step.save(0)


def test_epochs_counted_from_one_are_quiet(tmp_path):
    script = Script(tmp_path)
    for _ in script.steps(script.loaders.train):
        script.save(1)
    assert len(script.saves) == 3
