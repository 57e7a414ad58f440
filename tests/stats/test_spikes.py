"""Spikes and dead learning rates, on curves of real training and on made ones."""

import math
import pickle

import pytest
import torch
from curves import falling
from rehearsing import rehearse
from torch.optim import lr_scheduler

from trainvet.checks.loop import CHECKS
from trainvet.checks.loop.curve import SPIKE
from trainvet.commands.watch.repeats import fold_spikes
from trainvet.core.curves import Point
from trainvet.findings import Origin
from trainvet.findings.stories import stories
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.replaying.outcome import Diagnosis, Guilty, Replayed
from trainvet.stats.curves.curve_events import CurveEvents
from trainvet.stats.curves.dead_rates import DeadRates
from trainvet.stats.curves.spikes import Spike


def events_of(points):
    events = CurveEvents()
    for point in points:
        events.add(point)
    return events


def told(points):
    points, rates = list(points), DeadRates()
    for point in points:
        rates.add(point)
    findings = [f for subject in (events_of(points), *rates) for f in CHECKS.run(subject)]
    return [(f.code, f.severity, f.step) for f in findings]


def trained(steps, size=32, fault=None, at=None):
    torch.manual_seed(0)
    truth, weights, lr = torch.randn(8, 4), torch.zeros(8, 4, requires_grad=True), 0.5
    for step in range(steps):
        x = torch.randn(size, 8)
        y = (x @ truth).argmax(1)
        if step == at:
            x[0] *= -1000 if fault == "scale" else 1
            y = (y + 1) % 4 if fault == "labels" else y
            lr *= 1000 if fault == "lr" else 1
        loss = torch.nn.functional.cross_entropy(x @ weights, y)
        (gradient,) = torch.autograd.grad(loss, weights)
        weights.data -= lr * gradient / gradient.norm().clamp(min=1)
        yield Point(step, loss.item(), gradient.norm().item(), lr)


@pytest.mark.parametrize("size", [1, 32])
def test_healthy_training_is_quiet(size):
    assert told(trained(600, size)) == []


@pytest.mark.parametrize(
    ("fault", "at", "severity", "step"),
    [("scale", 21, "note", 21), ("labels", 250, "note", 250), ("lr", 100, "warning", 101)],
)
def test_a_fault_is_one_spike(fault, at, severity, step):
    (finding,) = CHECKS.run(events_of(trained(at + 60, fault=fault, at=at)))
    assert (finding.code, finding.severity, finding.step) == ("spike", severity, step)
    assert ("the learning rate rose 1000×" in finding.message) == (fault == "lr")


def test_the_first_descent_is_no_noise():
    loss = {step: 0.2 + 2 * 0.8**step + 0.1 * (step % 2) for step in range(80)}
    assert told(falling(80, loss=loss)) == []
    assert told(falling(80, loss=loss | {60: 6.0})) == [("spike", "note", 60)]


@pytest.mark.parametrize(("length", "severity"), [(25, "note"), (80, "warning")])
def test_a_spike_that_passes_soon_is_a_note(length, severity):
    loss = dict.fromkeys(range(100, 100 + length), 5.0)
    assert told(falling(300, loss=loss)) == [("spike", severity, 100)]


def test_a_long_spike_is_one_and_hides_no_later_one():
    high = {step: 40 - step / 4 for step in range(100, 115)} | {140: 30.0}
    spikes = events_of(falling(200, loss=high)).spikes
    assert [(s.step, s.peak, s.recovered_at) for s in spikes] == [(100, 15, 115), (140, 30, 141)]


@pytest.mark.parametrize("growth", [1.02, 1.2])
def test_an_explosion_blames_no_batch(growth):
    loss = {step: 0.25 * growth ** (step - 100) for step in range(100, 600)}
    (spike,) = events_of(falling(600, loss=loss)).spikes
    assert spike.is_gradual
    assert spike.recovered_at is None


@pytest.mark.parametrize(
    "excuse",
    [
        {"batch_size": {300: 1}},
        {"is_skipped": {300: True}},
        {"lr": {298: 1e-5}},
        {"optimizer": {300: 1}},
    ],
)
def test_a_leap_that_is_to_be_expected(excuse):
    assert told(falling(320, loss={300: 4.0})) == [("spike", "note", 300)]
    assert told(falling(320, loss={300: 4.0}, **excuse)) == []


def test_negative_losses_and_gradients_alone():
    negative = [point._replace(loss=point.loss - 1) for point in falling(200)]
    assert told(negative) == []
    assert told([*negative, Point(200, 30.0, 1.0, 0.01)]) == [("spike", "warning", 200)]
    norms = [point._replace(loss=None) for point in falling(90, gradient_norm={50: 500.0})]
    assert told(norms) == [("spike", "note", 50)]


def test_memory_is_bounded_and_many_spikes_are_folded():
    events = events_of(falling(8000, loss=dict.fromkeys(range(100, 8000, 20), 50.0)))
    assert len(pickle.dumps(events)) < 20_000
    *first, rest = CHECKS.run(events)
    assert [finding.step for finding in first] == [100, 120, 140]
    assert rest.message.startswith("392 more spikes")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 299), []),
        (lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 70), []),
        (lambda o: lr_scheduler.OneCycleLR(o, 1, total_steps=301), []),
        (lambda o: lr_scheduler.LambdaLR(o, lambda n: min(n // 50, 1)), []),
        (lambda o: lr_scheduler.PolynomialLR(o, 100), [("schedule-length", "warning", 100)]),
        (lambda o: lr_scheduler.StepLR(o, 1, 0.2), [("schedule-length", "warning", 9)]),
        (
            lambda o: lr_scheduler.LambdaLR(o, lambda n: 1 - n / 200),
            [("schedule-length", "error", 200)],
        ),
        (lambda o: lr_scheduler.LambdaLR(o, lambda n: math.nan), [("schedule-length", "error", 0)]),
        (lambda o: lr_scheduler.LambdaLR(o, lambda n: 0), [("no-update", "warning", 0)]),
    ],
)
def test_learning_rates(make, expected):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler, points = make(optimizer), []
    for step in range(300):
        points.append(Point(step, 1.0, 1.0, optimizer.param_groups[0]["lr"]))
        optimizer.step()
        scheduler.step()
    assert told(points) == expected


def test_a_frozen_optimizer_beside_one_that_learns():
    assert told(Point(n, 1.0, 1.0, 0.1 * (n % 2), optimizer=n % 2) for n in range(100)) == []


@pytest.mark.parametrize(
    ("replayed", "samples"),
    [
        (None, (4, 5, 6)),
        (Replayed(reproduced=True, blame="samples", guilty=(Guilty(1, 5),)), (5,)),
        (Replayed(reproduced=True, blame="weights"), None),
    ],
)
def test_the_samples_of_an_incident(replayed, samples):
    incident = Incident(
        kind="spike",
        action="continued",
        step=30,
        origin=Origin("backward", None, None, "train.py", 9),
        loss=90.0,
        gradient_norm=3.0,
        samples=(4, 5, 6),
        spike=Spike(30, "loss", 1.0, 90.0, 90.0),
    )
    (finding,) = CHECKS.run(Diagnosis(incident, replayed))
    assert (finding.code, finding.step, finding.samples) == ("spike", 30, samples)


@pytest.mark.parametrize(
    ("batches", "samples", "end"),
    [
        ([(1, 7), (7, 2), (3, 7)], (7,), "x. Each later spike's batch has sample 7 too"),
        ([(1, 7), (7, 2)], (1, 7), "x"),
        ([(1, 7), (1, 7)], (1, 7), "has samples 1, 7 too"),
    ],
)
def test_a_spike_that_comes_back_is_told_once(batches, samples, end):
    notes = [
        SPIKE("x", severity="note", step=30 + 10 * n, samples=b) for n, b in enumerate(batches)
    ]
    ((finding, folded),) = stories(fold_spikes(notes))
    assert folded == notes[1:]
    assert (finding.step, finding.samples) == (30, samples)
    assert finding.message.endswith(end)


def test_check_names_the_batch():
    result = rehearse(
        """
        x, y = torch.randn(120, 4), torch.randn(120, 1)
        x[101] *= 1000
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for inputs, targets in DataLoader(TensorDataset(x, y), batch_size=4):
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            optimizer.step()
        """,
        steps=30,
        full_epochs=True,
    )
    (finding,) = (finding for finding in result.findings if finding.code == "spike")
    assert (finding.step, finding.samples) == (25, (100, 101, 102, 103))
