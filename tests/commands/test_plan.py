"""`plan`, on set-ups built with torch alone and with trainvet.training."""

import copy
import doctest
import math
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, alarms, document_of, found, run_json
from torch import nn
from torch.optim import lr_scheduler as schedulers

import trainvet
from trainvet import TrainvetError, plan, training

# torch 2.3 warns in every lazy module, and in its own SequentialLR.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:Lazy modules", "ignore:The epoch parameter"
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4).requires_grad_(False)
        self.blocks = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        self.norm = nn.LayerNorm(4)
        self.head = nn.Linear(4, 2)


def setup(schedule=None, model=None):
    model = model or Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule and schedule(optimizer)}


def cosine(length, **options):
    return lambda optimizer: schedulers.CosineAnnealingLR(optimizer, length, **options)


def one_cycle(length):
    return lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, length)


def function(of_step):
    return lambda optimizer: schedulers.LambdaLR(optimizer, of_step)


def warm_cosine(length):
    def build(optimizer):
        parts = [schedulers.LinearLR(optimizer, 0.01, 1, 10), cosine(length - 10)(optimizer)]
        return schedulers.SequentialLR(optimizer, parts, [10])

    return build


def ours(name, epochs):
    return lambda o: training.make_schedule(o, name, epochs=epochs, steps_per_epoch=1)


def test_a_model_alone():
    planned = plan(Net)
    assert (planned.parameters, planned.frozen) == (
        {"trainable": 98, "frozen": 20},
        ["embed.weight"],
    )
    assert (planned.groups, planned.rates, planned.findings) == ([], [], ())
    assert [entry.check for entry in planned.skipped] == ["groups and rates"]
    assert plan(Net, meta=True).parameters == planned.parameters
    assert "lazy ones" in plan(nn.LazyLinear(3), lr=0.1).to_text()


def test_the_rest_is_built_from_the_options():
    planned = plan(
        nn.DataParallel(Net()),
        optimizer="Ranger",
        lr=0.01,
        options=["weight_decay=0.05", "lr_mult=('head', 10)"],
        schedule="flat+linear",
        epochs=12,
        steps_per_epoch=2,
        warmup_steps=3,
    )
    document = document_of(planned)
    assert [(g["lr"], g["weight_decay"], g["size"]) for g in document["groups"]] == [
        (0.01, 0, 24),
        (0.01, 0.05, 64),
        (0.1, 0, 2),
        (0.1, 0.05, 8),
    ]
    assert document["groups"][3]["params"] == ["head.weight"]
    assert [len(rates) for rates in document["rates"]] == [24] * 4
    assert document["rates"][2][:4] == pytest.approx([0, 0.1 / 3, 0.2 / 3, 0.1])
    assert document["rates"][0][-1] == pytest.approx(0.001219512195)
    assert (document["findings"], document["skipped"]) == ([], [])
    text = planned.to_text()
    assert "blocks.{0..3}.bias, norm.weight, norm.bias" in text
    assert "starts at 0, peaks at 0.01 in step 3, ends at 0.00122" in text
    assert "blocks.2.bias" in planned.to_text(all=True)
    assert max(map(len, planned.to_text(width=40).splitlines())) <= 40


def test_options_go_to_the_optimizer_or_the_schedule():
    options = {"lr_mult": ("head", 2), "decay": "multiplied"}
    planned = plan(Net, options=options, schedule="flat+decay", epochs=4)
    assert (planned.optimizer, planned.unit) == ("AdamW", "epoch")
    assert [rates[-1] for rates in planned.rates] == pytest.approx([1e-3, 1e-3, 2e-5, 2e-5])
    assert planned.to_text().count("flat+decay, 4 epochs") == 2
    plateau = plan(Net, options=["eps=1e-3", "schedule.eps=0"], schedule="reduceplateau", epochs=3)
    assert (plateau.rates, plateau.skipped[0].check) == ([[0.001] * 3], "later rates")


def test_the_librarys_warnings_are_findings():
    planned = plan(Net, options="lr_mult=('hed', 2)", schedule="steps", epochs=5, warmup_steps=1)
    assert alarms(planned) == [("warning", "idle-option", None)] * 3


@pytest.mark.parametrize(
    "schedule", [None, cosine(50), one_cycle(50), warm_cosine(50), function(lambda s: 0.99**s)]
)
def test_the_rates_are_the_real_ones_and_nothing_is_touched(schedule):
    def state():
        parts = (part.state_dict() for part in live.values() if part)
        return repr(copy.deepcopy(list(parts))), torch.get_rng_state().tolist()

    live = setup(schedule)
    before = state()
    planned = plan(live, steps=50) if schedule else plan(live, schedule="one-cycle", steps=50)
    assert state() == before
    scheduler, rates = live["scheduler"] or one_cycle(50)(live["optimizer"]), []
    for _ in range(50):
        rates.append(live["optimizer"].param_groups[0]["lr"])
        live["optimizer"].step()
        scheduler.step()
    assert (planned.rates, planned.findings) == ([rates], ())


def test_a_head_replaced_after_the_optimizer_was_built():
    live = setup()
    assert plan(live).findings == ()
    live["model"].head = nn.Linear(4, 7)
    left_out, stale = plan(live).findings
    assert (left_out.code, left_out.severity) == ("not-optimized", "error")
    assert (stale.code, stale.severity) == ("stale-parameter", "error")
    assert "2 trainable tensors in no group" in left_out.message
    assert "head.weight, head.bias" in left_out.message
    assert "2 tensors in the optimizer but not in the model" in stale.message
    assert plan(live, ignore=["not-optimized", "stale-parameter"]).ignored == 2


def test_a_model_that_moves_to_its_device_stays_on_the_meta_device():
    built = []
    planned = plan(lambda: built.append(Net().to("cpu", torch.half).cuda()) or built[0], meta=True)
    assert planned.parameters == plan(Net).parameters
    assert (built[0].head.weight.is_meta, built[0].head.weight.dtype) == (True, torch.half)


def test_nothing_to_train():
    live = setup()
    live["model"].requires_grad_(False)
    assert found(plan(live["model"])) == [("warning", "untrained", None)]
    assert found(plan(live)) == [("error", "untrained", None)]
    prompt = torch.zeros(3, requires_grad=True)
    assert found(plan(live | {"optimizer": torch.optim.SGD([prompt]), "prompt": prompt})) == []


def test_the_parts_of_a_tuple_are_known_by_their_types():
    live = setup(cosine(10))
    loader = torch.utils.data.DataLoader(range(4))
    others = (nn.CrossEntropyLoss(), Net(), {"train": loader}, torch.amp.GradScaler("cpu"), 3)
    planned = plan((*others, [live["optimizer"]], live["scheduler"], live["model"]), steps=10)
    assert planned.to_dict() == plan(live, steps=10).to_dict()


def test_either_alone_may_be_meant():
    model, loss = Net(), nn.Linear(1, 1)
    partly = {"model": model, "optimizer": torch.optim.SGD(model.head.parameters())}
    assert found(plan(partly)) == [("warning", "not-optimized", None)]
    model.requires_grad_(False).head.requires_grad_()
    assert found(plan(partly)) == []
    partly["optimizer"].add_param_group({"params": list(loss.parameters())})
    assert found(plan(partly)) == [("warning", "stale-parameter", None)]
    whole = plan(partly | {"loss": loss})
    assert (found(whole), whole.groups[1]["params"]) == ([], ["loss.weight", "loss.bias"])


@pytest.mark.parametrize("norm", [nn.LayerNorm(4), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)])
def test_decay_on_norm(norm):
    model = Net()
    model.norm = norm
    (note,) = plan(model, optimizer="adamw").findings
    assert (note.code, note.severity) == ("decay-on-norm", "note")
    assert note.message.endswith("norm.weight, norm.bias")
    assert plan(model, optimizer="adamw", options="weight_decay=0.01").findings == ()


@pytest.mark.parametrize(
    ("schedule", "severity", "said"),
    [
        (cosine, "warning", "reaches 0 at step 100 of 2,500 and rises again"),
        (lambda n: cosine(n, eta_min=0.02), "warning", "reaches 0.02 at step 100 of 2,500 and"),
        (warm_cosine, "warning", "reaches 0 at step 100 of 2,500 and rises again"),
        (
            lambda n: function(lambda s: (1 + math.cos(math.pi * s / n)) / 2),
            "warning",
            "reaches 0 at step 100 of 2,500 and rises again",
        ),
        (lambda n: function(lambda s: max(0, 1 - s / n)), "warning", "0 at step 100 of 2,500, and"),
        (lambda n: lambda o: schedulers.PolynomialLR(o, n), "warning", "nothing learns"),
        (lambda n: function(lambda s: 1 - s / n), "error", "negative at step 101 of 2,500"),
        (one_cycle, "error", "crash at step 101 of 2,500, with ValueError: Tried to step"),
        (lambda n: ours("flat+cos", n), "warning", "ends at step 100 of 2,500"),
    ],
)
def test_a_schedule_shorter_than_the_run(schedule, severity, said):
    (finding,) = plan(setup(schedule(100)), steps=2500).findings
    assert (finding.code, finding.severity) == ("schedule-length", severity)
    assert said in finding.message
    assert plan(setup(schedule(2500)), steps=2500).findings == ()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: schedulers.CosineAnnealingWarmRestarts(o, 100),
        lambda o: schedulers.CyclicLR(o, 0, 0.1, 50),
        lambda o: schedulers.LinearLR(o, 0.01, 1, 20),
        lambda o: schedulers.StepLR(o, 300),
        function(lambda s: 1 - s % 100 / 100),
        function(lambda s: min(s / 50, (50 / max(s, 1)) ** 0.5)),
    ],
)
def test_restarts_and_warm_ups_are_quiet(schedule):
    assert plan(setup(schedule), steps=1000).findings == ()


def test_a_schedule_longer_than_the_run():
    (finding,) = plan(setup(one_cycle(5000)), steps=10).findings
    assert finding.severity == "warning"
    assert "ends after 10 steps of a schedule for 5,000" in finding.message


def test_the_length_of_the_run():
    unknown = plan(setup(cosine(30)))
    assert (len(unknown.rates[0]), unknown.skipped[0].check) == (30, "schedule-length")
    for length, unit in ((30, "epoch"), (600, "step")):
        planned = plan(setup(cosine(length)), epochs=30, steps_per_epoch=20)
        assert (planned.unit, len(planned.rates[0]), planned.findings) == (unit, length, ())
        assert f"once per {unit}" in planned.skipped[0].reason


def test_a_scheduler_of_another_optimizer():
    live = setup(cosine(10))
    planned = plan(live | {"optimizer": setup(model=live["model"])["optimizer"]}, steps=10)
    assert (found(planned), planned.rates) == ([("error", "lr-mismatch", None)], [[0.1] * 10])
    assert live["scheduler"].optimizer.param_groups[0]["lr"] == 0.1


def test_the_chart_shows_what_is_too_fast_for_it():
    assert "░" in plan(setup(cosine(10)), steps=2500).to_text()
    assert "░" not in plan(setup(cosine(2500)), steps=2500).to_text()


@pytest.mark.parametrize(
    ("target", "options", "said"),
    [
        (lambda: ("net", 3), {}, "gives nothing as the model"),
        (lambda: {"net": Net()}, {}, "gives nothing as the model"),
        (lambda: {"model": Net(), "optimizer": "adam"}, {}, "gives a str as the optimizer"),
        (lambda: 1 / 0, {}, "raised ZeroDivisionError"),
        (lambda: setup(), {"lr": 0.1}, "has its own optimizer"),
        (lambda: setup(cosine(3)), {"schedule": "steps"}, "has its own scheduler"),
        (Net, {"schedule": "flat+cos", "epochs": 3}, "--steps-per-epoch"),
        (Net, {"schedule": "steps", "options": "gama=1"}, "'gama'.*lr_mult.*gamma"),
        (Net, {"options": "gamma"}, "not NAME=VALUE"),
        (Net, {"warmup_steps": 5}, "belongs to a --schedule"),
        (Net, {"steps": 0}, "steps must be"),
    ],
)
def test_bad_input(target, options, said):
    with pytest.raises(TrainvetError, match=said):
        plan(target, **options)


def test_the_plan_command(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "def setup(length):\n"
        "    print('building')\n"
        "    model = torch.nn.Linear(2, 2)\n"
        "    optimizer = torch.optim.SGD(model.parameters())\n"
        "    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, length)\n"
        "    return {'model': model, 'optimizer': optimizer, 'scheduler': scheduler}\n"
    )
    status, document = run_json(
        "plan", "train.py:setup", "--arg=length=5", "--steps=9", cwd=tmp_path
    )
    assert (status, document["findings"][0]["code"]) == (1, "schedule-length")
    assert document["groups"][0]["params"] == ["weight", "bias"]


@pytest.mark.parametrize("arguments", [["plan", "a.py:b"], ["dryload", "a.pt", "a.py:b"]])
def test_without_torch(arguments):
    program = (
        "import sys; sys.modules['torch'] = None; from trainvet import PlanResult, DryloadResult;"
        "from trainvet.cli.main import run; run()"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "pip install torch" in done.stderr


@pytest.mark.parametrize("name", ["plan", "dryload"])
def test_docstring_examples(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    function = getattr(trainvet, name)
    (test,) = doctest.DocTestFinder().find(function, globs={name: function})
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.mark.parametrize(("floor", "length"), [(0.1, 100), (0, 100.5), (0.1, 100.3), (0, 4)])
def test_a_cosine_function_that_rises_again_from_a_floor(floor, length):
    wave = function(lambda s: floor + (1 - floor) * (1 + math.cos(math.pi * s / length)) / 2)
    (finding,) = plan(setup(wave), steps=300).findings
    assert "of 300 and rises again" in finding.message
    assert plan(setup(wave), steps=int(length)).findings == ()


def test_a_function_that_returns_the_rate_and_not_a_factor():
    (finding,) = plan(setup(function(lambda s: 1e-3 * 0.99**s)), steps=50).findings
    assert (finding.code, "peaks at 1e-4" in finding.message) == ("lr-mismatch", True)
    assert plan(setup(function(lambda s: min(s / 1e5, 1))), steps=50).findings == ()
    optimizer = torch.optim.SGD((model := Net()).parameters(), 1.0)
    assert plan((model, optimizer, function(lambda s: 1e-3)(optimizer)), steps=50).findings == ()


def test_triangles_are_meant():
    assert plan(setup(function(lambda s: abs(s % 20 - 10) / 10)), steps=100).findings == ()


def test_a_second_optimizer_in_the_mapping_counts():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    first, second = (torch.optim.SGD(layer.parameters(), 0.1) for layer in model)
    parts = {"model": model, "optimizer": first}
    assert [finding.code for finding in plan(parts).findings] == ["not-optimized"]
    assert plan(parts | {"head_optimizer": second}).findings == ()


def test_a_scheduler_that_drives_its_optimizer_and_draws_random_numbers():
    class Noam:
        def __init__(self, optimizer):
            self.inner, self.count = optimizer, 1

        def step(self):
            self.inner.zero_grad()
            self.count += 1
            self.inner.param_groups[0]["lr"] = 0.1 / self.count + 0 * torch.rand(()).item()
            self.inner.step()

    parts = setup(Noam)
    head = parts["model"].head.weight
    head.grad, before = torch.ones_like(head), (head.tolist(), torch.get_rng_state().tolist())
    planned = plan(parts, steps=3)
    assert (planned.rates, planned.findings) == ([[0.1, 0.05, 0.1 / 3]], ())
    assert head.grad is not None
    assert (head.tolist(), torch.get_rng_state().tolist()) == before


def test_the_chart_leads_the_page_and_ends_the_text():
    model = Net()
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.1)
    scheduler = schedulers.StepLR(optimizer, 2)
    result = plan({"model": model, "optimizer": optimizer, "scheduler": scheduler}, steps=10)
    page, text = result.to_html().partition("<body")[2], result.to_text()
    assert page.index("<svg") < page.index("embed.weight")
    assert text.index("embed.weight") < text.index("starts at")
