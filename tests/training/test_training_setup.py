"""Groups, optimizers and schedules, against reference numbers."""

import copy
import doctest
import logging
import warnings

import pytest
import torch
from torch import nn

from trainvet import TrainvetError, training
from trainvet.training import count_parameters, make_optimizer, make_schedule, param_groups

pytestmark = pytest.mark.filterwarnings("error", "ignore:Lazy modules")  # as in torch 2.3

# fmt: off
# 12 epochs of 2 steps, from a rate of 0.01, with 3 warm-up steps.
RATES = {
    "steps": [
        0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.002, 0.002,
    ],
    "flat+decay": [
        0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.00215443469, 0.0004641588834,
        0.0001,
    ],
    "flat+linear": [
        0.0, 0.003333333333, 0.006666666667, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01,
        0.01, 0.01, 0.01, 0.01, 0.009756097561, 0.008536585366, 0.007317073171, 0.006097560976,
        0.00487804878, 0.003658536585, 0.00243902439, 0.001219512195,
    ],
    "flat+cos": [
        0.0, 0.003333333333, 0.006666666667, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01,
        0.01, 0.01, 0.01, 0.01, 0.009985329006, 0.009480827785, 0.008326628501, 0.006690084392,
        0.004808486332, 0.002954656814, 0.001397392032, 0.0003624877445,
    ],
    "one-cycle": [
        0.0004, 0.001003136243, 0.00266097275, 0.00495688399, 0.007313891927, 0.009139664518,
        0.009975372752, 0.009944154355, 0.009719417774, 0.009330129698, 0.008789863456,
        0.00811745654, 0.007336353796, 0.006473789977, 0.005559840141, 0.004626371027,
        0.003705929951, 0.002830609982, 0.002030930949, 0.001334775302, 0.0007664159383,
        0.0003456698743, 8.720728516e-05, 4e-08,
    ],
    "reduceplateau": [
        0.01, 0.01, 0.01, 0.01, 0.01, 0.001, 0.001, 0.001, 0.001, 0.0001, 0.0001, 0.0001,
    ],
}
# w starts at [1, -2], and the loss is sum(w^2), with lr 0.05 and weight_decay 0.1.
WEIGHTS = {
    "ranger": [
        [0.8949999809, -1.789999962], [0.7959095836, -1.591819167], [0.7025817633, -1.405163527],
        [0.6148663163, -1.229732633], [0.5326102376, -1.065220475], [0.7643533945, -1.529326916],
        [0.7589489222, -1.520097494], [0.7532728314, -1.510615468], [0.7473573089, -1.500912905],
        [0.7412270308, -1.491014242], [0.7349018455, -1.48093915], [0.7463757992, -1.500015497],
        [0.7396157384, -1.489485621],
    ],
    "adam": [
        [0.9499999881, -1.950000048], [0.9000832438, -1.90003705], [0.8503116965, -1.850136995],
        [0.800752461, -1.800326705], [0.7514778972, -1.750633836], [0.7025658488, -1.701086998],
        [0.6540997028, -1.651715398], [0.6061684489, -1.602549195], [0.5588664412, -1.553618908],
        [0.5122933984, -1.504955888], [0.4665540457, -1.456591964], [0.4217576385, -1.408559322],
        [0.3780172467, -1.360890746],
    ],
    "adamw": [
        [0.9449999928, -1.940000057], [0.8903687, -1.880345583], [0.8361740112, -1.821066737],
        [0.7824893594, -1.762194753], [0.7293938398, -1.703761578], [0.6769723892, -1.645800233],
        [0.6253154874, -1.588344455], [0.5745195746, -1.531428695], [0.5246863961, -1.475087881],
        [0.4759228826, -1.419357657], [0.4283406138, -1.364274025], [0.3820549846, -1.309873223],
        [0.33718431, -1.256191969],
    ],
    "radam": [
        [0.8949999809, -1.789999962], [0.7958025932, -1.591605186], [0.7023757696, -1.404751539],
        [0.6146707535, -1.229341507], [0.5326223969, -1.065244794], [0.5314062238, -1.064028621],
        [0.5298855305, -1.062507749], [0.5281038284, -1.06072557], [0.5260898471, -1.058710575],
        [0.5238643289, -1.05648315], [0.5214433074, -1.054059029], [0.5188395977, -1.051450729],
        [0.516063869, -1.048668504],
    ],
}
# fmt: on
METRICS = [1.0, 0.9, 0.895, 0.894, 0.893, 0.5, 0.499, 0.6, 0.7, 0.8, 0.8]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, 4))
        self.temp = nn.Parameter(torch.ones(()))
        self.embed = nn.Embedding(5, 4).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        self.head = nn.Linear(4, 2)
        self.aux_head = nn.Linear(4, 1, bias=False)

    def no_weight_decay(self):
        return ["cls_token"]


def groups_of(model, optimizer):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [
        (" ".join(names[p] for p in group["params"]), group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
    ]


def curve(optimizer, scheduler, steps):
    rates = []
    for step in range(steps):
        rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        is_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        scheduler.step(*[METRICS[min(step, len(METRICS) - 1)]] * is_plateau)
    return [list(rates) for rates in zip(*rates, strict=True)]


EVERYTHING = (
    "cls_token temp embed.weight body.0.weight body.0.bias body.1.weight body.1.bias head.weight "
    "head.bias aux_head.weight"
)
UNDECAYED = "cls_token body.0.bias body.1.weight body.1.bias"
MULTIPLIED = [
    (UNDECAYED, 0.01, 0.0),
    ("temp body.0.weight aux_head.weight", 0.01, 0.05),
    ("head.bias", 0.1, 0.0),
    ("head.weight", 0.1, 0.05),
]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("adam", {}, [(EVERYTHING, 0.01, 0.0)]),
        ("AdamW", {}, [(EVERYTHING, 0.01, 0.01)]),
        (
            "adamw",
            {"weight_decay": 0.05},
            [
                (f"{UNDECAYED} head.bias", 0.01, 0.0),
                ("temp body.0.weight head.weight aux_head.weight", 0.01, 0.05),
                ("", 0.01, 0.0),
                ("", 0.01, 0.05),
            ],
        ),
        ("adamw", {"weight_decay": 0.05, "lr_mult": ["head", 10]}, MULTIPLIED),
        ("adamw", {"lr_mult": ("head", 10)}, [(n, lr, d and 0.01) for n, lr, d in MULTIPLIED]),
    ],
)
def test_groups(name, options, expected):
    model = Net()
    assert groups_of(model, make_optimizer(model, name, 0.01, **options)) == expected
    assert count_parameters(model) == 47


def test_wrappers_are_looked_through():
    model = Net()
    plain = {parameter: name for name, parameter in model.named_parameters()}
    model.head = nn.DataParallel(model.head)
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    groups = param_groups(wrapped, 0.01, 0.05, (r"head\.(weight|bias)", 10))
    assert [" ".join(plain[p] for p in g["params"]) for g in groups] == [g[0] for g in MULTIPLIED]
    assert count_parameters(wrapped) == 47


def test_groups_are_logged_and_an_idle_pattern_warns(caplog):
    with caplog.at_level(logging.INFO, "trainvet.training"):
        param_groups(Net(), 0.01, lr_mult=("head", 10))
    assert "cls_token, body.0.bias" in caplog.text
    assert "× 10 on: head.weight, head.bias" in caplog.text
    with pytest.warns(UserWarning, match="'weight' matches nothing") as caught:
        param_groups(Net(), 0.01, lr_mult=("weight", 10))
    assert caught[0].filename == __file__


def quadratic():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, -2.0]])
    return model


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("by_closure", [False, True])
def test_optimizer_steps(name, by_closure):
    model = nn.Linear(2, 1, bias=False)
    optimizer = make_optimizer(model, name, 0.05, weight_decay=0.1)
    model.load_state_dict(quadratic().state_dict())  # Ranger's slow weights start from these

    def loss():
        optimizer.zero_grad()
        (value := model.weight.square().sum()).backward()
        return value

    for expected in WEIGHTS[name]:
        assert optimizer.step(loss) > 0 if by_closure else (loss(), optimizer.step())
        assert model.weight[0].tolist() == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_sgd_is_torchs():
    optimizer = make_optimizer(Net(), "SGD", 0.1, momentum=0.9, Nesterov=True)
    assert type(optimizer) is torch.optim.SGD
    assert (optimizer.defaults["momentum"], optimizer.defaults["nesterov"]) == (0.9, True)


def test_ranger_is_an_ordinary_optimizer():
    model, calls = quadratic(), []
    torch.optim.RAdam(model.parameters())  # from now on RAdam's own step runs hooks too
    optimizer = make_optimizer(model, "ranger", 0.05, k=1, alpha=0.25)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.add_param_group({"params": [late := nn.Parameter(torch.ones(1))]})
    (model.weight.square().sum() + late.sum()).backward()
    optimizer.step()
    assert calls == [1]
    assert model.weight[0].tolist() == pytest.approx([1 - 0.25 * 0.1, -2 + 0.25 * 0.2])
    assert late.item() == pytest.approx(1 - 0.25 * 0.05)
    assert copy.deepcopy(optimizer).param_groups[1]["lookahead_step"] == 1


@pytest.mark.parametrize("name", RATES)
def test_schedule_rates_and_the_end_of_the_run(name):
    optimizer = make_optimizer(Net(), "adamw", 0.01)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler = make_schedule(
            optimizer, name.upper(), epochs=12, steps_per_epoch=2, warmup_steps=3
        )
    has_warmup = name in ("flat+linear", "flat+cos")
    assert ["ignores warmup_steps" in str(w.message) for w in caught] == [True] * (not has_warmup)
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    assert scheduler.unit == {12: "epoch", 24: "step"}[len(RATES[name])]
    (rates,) = curve(optimizer, scheduler, len(RATES[name]))
    assert rates == pytest.approx(RATES[name], rel=1e-8, abs=0)
    with pytest.warns(UserWarning, match="holds its last learning rate") as caught:
        assert curve(optimizer, scheduler, 30) == [[rates[-1]] * 30]
    assert len(caught) == 1
    assert scheduler.get_last_lr() == [rates[-1]]


@pytest.mark.parametrize("name", RATES)
def test_each_group_follows_its_own_rate(name):
    optimizer = make_optimizer(Net(), "adamw", 0.01, lr_mult=("head", 10))
    scheduler = make_schedule(optimizer, name, epochs=12, steps_per_epoch=2)
    rates = curve(optimizer, scheduler, len(RATES[name]))
    assert rates[3] == pytest.approx([10 * rate for rate in rates[0]], rel=1e-12)


def test_decay_of_the_multiplied_groups_alone():
    optimizer = make_optimizer(Net(), "adamw", 0.01, lr_mult=("head", 10))
    scheduler = make_schedule(optimizer, "flat+decay", epochs=12, decay="multiplied")
    rates = curve(optimizer, scheduler, 12)
    assert rates[0] == rates[1] == [0.01] * 12
    assert rates[2] == rates[3] == pytest.approx([10 * r for r in RATES["flat+decay"]], rel=1e-8)


@pytest.mark.parametrize("name", ["flat+decay", "flat+linear", "flat+cos", "one-cycle"])
def test_a_run_of_one_step(name):
    optimizer = make_optimizer(Net(), "sgd", 0.1)
    scheduler = make_schedule(optimizer, name, epochs=1, steps_per_epoch=1)
    assert 0 < curve(optimizer, scheduler, 1)[0][0] <= 0.1


def test_a_long_run_ends_at_a_thousandth():
    optimizer = make_optimizer(quadratic(), "sgd", 1.0)
    scheduler = make_schedule(optimizer, "flat+cos", epochs=1, steps_per_epoch=500)
    assert curve(optimizer, scheduler, 500)[0][-1] == 0.001


def schedule(name, **options):
    options = {"epochs": 9, "steps_per_epoch": 10, **options}
    return make_schedule(make_optimizer(Net(), "sgd", 0.1), name, **options)


def test_schedules_that_warn_or_are_none():
    assert schedule("none") is None
    assert schedule("flat+cos", warmup_steps=62).get_last_lr() == [0]
    with pytest.warns(UserWarning, match=r"No milestone of \[10\] falls inside a run of 9"):
        schedule("steps")
    used = schedule("steps", milestones=[3, 50], gamma=0.5)
    used.optimizer.state[used.optimizer.param_groups[0]["params"][0]] = {"momentum_buffer": None}
    with pytest.warns(UserWarning, match="build the schedule first"):
        make_schedule(used.optimizer, "flat+decay", epochs=9)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: make_optimizer(Net(), "lion", 0.1), "adam, adamw, radam, ranger, sgd"),
        (lambda: make_optimizer(Net(), "adam", 0.1, momentum=0.9), "'momentum'.*lr_mult, betas"),
        (lambda: make_optimizer(Net(), "adam", 0.1, betas=(2.0, 0.9)), "adam refuses"),
        (lambda: make_optimizer(Net(), "ranger", 0.1, k=0), "k must be"),
        (lambda: make_optimizer(Net(), "ranger", 0.1, alpha=2), "alpha must be"),
        (lambda: make_optimizer(Net(), "adam", "1e-3"), "YAML"),
        (lambda: make_optimizer(Net(), "adam", float("nan")), "lr must be"),
        (lambda: make_optimizer(Net(), "adam", 0.1, weight_decay=-1), "weight_decay must be"),
        (lambda: make_optimizer(Net(), "adam", 0.1, lr_mult=("(", 2)), "not .regex, factor."),
        (lambda: make_optimizer(Net(), "adam", 0.1, lr_mult=10), "not .regex, factor."),
        (lambda: make_optimizer(Net().parameters(), "adam", 0.1), "must be a torch.nn.Module"),
        (lambda: make_optimizer(nn.ReLU(), "adam", 0.1), "no parameters"),
        (lambda: count_parameters(nn.LazyLinear(2)), "lazy parameters"),
        (lambda: schedule("cosine"), "none, steps, flat.decay"),
        (lambda: schedule("steps", step_size=3), "milestones, gamma"),
        (lambda: schedule("flat+cos", gamma=3), "takes none"),
        (lambda: schedule("flat+cos", warmup_steps=63), "at most 62"),
        (lambda: schedule("flat+cos", steps_per_epoch=None), "needs steps_per_epoch"),
        (lambda: schedule("flat+decay", decay="head"), "all, multiplied"),
        (lambda: schedule("flat+decay", decay="multiplied"), "no group is multiplied"),
        (lambda: schedule("one-cycle", epochs=1, pct_start=0.1), "divides by zero"),
        (lambda: schedule("reduceplateau", mode="up"), "reduceplateau refuses"),
        (lambda: schedule("steps", epochs=0), "epochs must be"),
    ],
)
def test_bad_arguments(call, said):
    with pytest.raises(TrainvetError, match=said):
        call()


@pytest.mark.parametrize(
    "name", ["count_parameters", "param_groups", "make_optimizer", "make_schedule", "make_loaders"]
)
def test_docstring_examples(name):
    function = getattr(training, name)
    (test,) = doctest.DocTestFinder().find(function, globs={name: function, "torch": torch})
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


def test_a_group_added_later_gets_the_weight_decay():
    optimizer = make_optimizer(nn.Linear(2, 2), "adamw", 0.1, weight_decay=0.3)
    optimizer.add_param_group({"params": nn.Linear(2, 2).parameters()})
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0, 0.3, 0, 0.3, 0.3]


@pytest.mark.parametrize(("text", "blames_yaml"), [("3e-4", True), ("abc", False)])
def test_a_rate_that_is_text(text, blames_yaml):
    with pytest.raises(TrainvetError, match="lr must be a finite number") as caught:
        make_optimizer(nn.Linear(2, 2), "adam", text)
    assert ("YAML" in str(caught.value)) == blames_yaml
