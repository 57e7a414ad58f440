"""`plan` and `dryload` beside timm's own schedulers."""

import pytest
import torch
from timm import scheduler as schedulers

from trainvet import dryload, plan


def build(kind=schedulers.CosineLRScheduler, **options):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, optimizer, kind(optimizer, **options)


def rates_of(optimizer, scheduler, positions):
    rates = []
    for position in positions:
        scheduler.step(position)
        scheduler.step_update(position)
        rates.append(optimizer.param_groups[0]["lr"])
    return rates


@pytest.mark.parametrize(
    ("options", "unit"),
    [
        ({"t_initial": 40, "warmup_t": 4, "warmup_lr_init": 1e-4}, "epoch"),
        ({"t_initial": 10, "cycle_limit": 4, "t_in_epochs": False}, "step"),
        ({"kind": schedulers.StepLRScheduler, "decay_t": 10, "decay_rate": 0.5}, "epoch"),
    ],
)
def test_the_curve(options, unit):
    live = build(**options)
    planned = plan(live, steps=40)
    assert (planned.unit, planned.findings) == (unit, ())
    assert planned.rates == [rates_of(*live[1:], range(40))]


def test_a_wrong_length_and_a_plateau():
    assert [f.code for f in plan(build(t_initial=10), epochs=40).findings] == ["schedule-length"]
    assert plan(build(schedulers.PlateauLRScheduler), epochs=4).skipped[0].check == "later rates"


def test_resuming_goes_on_after_the_saved_epoch(save):
    model, optimizer, scheduler = build(t_initial=40)
    scheduler.step(10)
    state = {"state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
    result = dryload(save(state | {"epoch": 9}), build(t_initial=40))
    assert result.findings == ()
    assert result.next_rates == [rates_of(optimizer, scheduler, range(10, 15))]
    assert dryload(save(state), build(t_initial=40)).next_rates == []


def test_layer_decay_scales_a_groups_learning_rate():
    _, optimizer, scheduler = live = build(t_initial=4)
    optimizer.param_groups[0]["lr_scale"] = 0.25
    assert [plan(live).groups[0]["lr"]] == rates_of(optimizer, scheduler, [0]) == [0.025]
