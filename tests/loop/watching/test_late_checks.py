"""The checks that stay on under `watch`: faults that appear late, and their healthy twins."""

import pytest
from rehearsing import line_of
from watching import run_script, watch

import trainvet
from trainvet.commands.watch.result import Watched, result_of
from trainvet.core.curves import Point
from trainvet.findings import Ignore
from trainvet.findings.stories import stories
from trainvet.loop.watching.late import listener
from trainvet.stats.curves.dead_rates import DeadRates
from trainvet.stats.curves.spikes import SpikeDetector

PARTS = """
import collections, itertools
from torch.optim import lr_scheduler
def build():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))
    return model, torch.optim.SGD(model.parameters(), 0.05)
model, opt = build()
X = torch.randn(80, 6); Y = X[:, :3].argmax(1)
loader, val_loader = (DataLoader(TensorDataset(X[:n], Y[:n]), 8) for n in (80, 24))
def batches(n): return enumerate(itertools.islice(itertools.chain(*[loader] * n), n))
def step(x, y):
    loss = F.cross_entropy(model(x), y)
    opt.zero_grad(); loss.backward(); opt.step()
    return loss
def train(n):
    for _, (x, y) in batches(n): step(x, y)
@torch.no_grad()
def evaluate(): return sum(F.cross_entropy(model(v), y) for v, y in val_loader)
def scaled_step(scaler, loss):
    opt.zero_grad(); scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
def half_loss(x, y):
    with torch.autocast("cpu", torch.float16): return F.cross_entropy(model(x), y)
"""
VALIDATED = "train(20); model.eval(); evaluate()\n"


def findings_of(script):
    summary = watch(PARTS + script).summary
    result = result_of(Watched(command=None, summaries=[summary]), Ignore(()))
    return [story.finding for story in stories(result.findings)]


def told(script):
    return [(found.code, found.severity, found.step) for found in findings_of(script)]


def test_eval_mode_is_left_over_from_a_validation():
    (found,) = findings_of(VALIDATED + "train(10); model.train(); train(5)")
    assert (found.code, found.severity) == ("wrong-mode", "warning")
    assert found.message.startswith("from step 20 until step 30, the model trains in eval mode")
    assert found.origin.line == line_of(PARTS, "loss = F.cross_entropy")


def test_a_later_fold_validates_in_train_mode():
    (found,) = findings_of(VALIDATED + "model, opt = build(); train(10); evaluate()")
    assert (found.code, found.severity, found.step) == ("wrong-mode", "warning", 30)
    assert found.origin.line == line_of(PARTS, "def evaluate")


@pytest.mark.parametrize(
    ("script", "step"),
    [
        ("model.eval(); evaluate(); train(5)", 0),  # as after from_pretrained
        (VALIDATED + "model[0].requires_grad_(False); train(5)", 20),
        (VALIDATED + "model.eval(); train(5)", 20),  # BatchNorm is frozen for the last epochs.
        ("train(5); model.train(); evaluate(); evaluate()", 5),  # MC dropout
    ],
)
def test_a_mode_that_may_be_meant_is_a_note(script, step):
    assert told(script) == [("wrong-mode", "note", step)]


@pytest.mark.parametrize("clear", ["opt.zero_grad()", "opt.zero_grad(set_to_none=False)"])
def test_gradients_are_not_cleared_at_one_step(clear):
    script = f"""
for i, (x, y) in batches(30):
    if i != 25: {clear}
    F.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1); opt.step()"""
    assert told(script) == [("stale-gradients", "error", 25)]


def test_the_optimizer_is_never_stepped():
    script = "for _, (x, y) in batches(10): opt.zero_grad(); model(x).sum().backward()"
    assert told(script) == [("no-update", "warning", None)]


@pytest.mark.parametrize(("end", "severity"), [(45, "error"), (35, "warning")])
def test_the_scaler_skips_step_after_step(end, severity):
    (found,) = findings_of(f"""
scaler = torch.amp.GradScaler("cpu", 1024)
for i, (x, y) in batches(45):
    root = (model[0].weight * 0).sqrt().sum() if 20 <= i < {end} else 0
    scaled_step(scaler, half_loss(x, y) + root)""")
    assert (found.code, found.severity) == ("skipped-steps", severity)
    assert f"skips {end - 20} steps in a row from step 20" in found.message


@pytest.mark.parametrize(
    ("start", "line"), [("kept = 0", "kept += loss"), ("kept = []", "kept.append(loss)")]
)
def test_graphs_pile_up(start, line):
    script = f"{start}\nfor i, (x, y) in batches(70):\n loss = step(x, y)\n if i > 30: {line}"
    (found,) = findings_of(script)
    assert (found.code, found.severity) == ("memory-growth", "warning")
    assert found.message.startswith("`kept` keeps the graphs")
    assert found.origin.line == line_of(PARTS + script, line)


@pytest.mark.parametrize(
    ("start", "line", "is_leak"),
    [
        ("kept = []", "kept.append(output)", True),
        ("kept = []", "kept.append(output)\n if i == 999: kept.clear()", False),
        ("kept = []", "if i < 999: kept.append(output)\n else: kept[i % 999] = output", False),
        ("kept = {}", "kept[i] = output", False),  # a cache
        ("replay_buffer = []", "replay_buffer.append(output)", False),
    ],
)
def test_tensors_pile_up(start, line, is_leak, monkeypatch):
    """What the process's memory really does depends on the allocator, and on earlier tests."""
    readings = iter(range(0, 10**12, 20_000_000))  # One is taken every five steps.
    monkeypatch.setattr(listener, "resident_bytes", readings.__next__)
    loop = "for i, (x, y) in batches(50):\n step(x, y); output = torch.empty(1_000_000)"
    # The check reads this file's lines too, so the script needs a name that they do not use.
    script = f"{start}\n{loop}\n {line}".replace("kept", "results")
    messages = [found.message for found in findings_of(script)]
    leak = "`results` is never emptied, so the process's memory grows by 4 MB with each step"
    assert [message.partition(", as seen")[0] for message in messages] == [leak] * is_leak


def run_in_a_block(script, capsys):
    with trainvet.watch(out="watched") as watching:
        assert run_script(PARTS + script)[1] is None
    return capsys.readouterr().err.splitlines(), watching.result.findings


def test_each_fault_is_said_once_when_it_happens(capsys):
    script = """
import sys
train(10); opt.param_groups[0]["lr"] = 0; train(30)
print("later", file=sys.stderr)
for epoch in range(2): model.train(); train(5); model.eval(); evaluate(); train(5)"""
    (rate, later, mode), findings = run_in_a_block(script, capsys)
    assert "schedule-length: the learning rate has fallen from 0.05 to 0" in rate
    assert later == "later"
    assert "from step 45 on, the model trains in eval mode" in mode
    assert {found.code: found.step for found in findings} == {
        "schedule-length": 10,
        "wrong-mode": 45,
    }


def test_a_warm_up_at_zero_is_not_said_with_other_news(capsys):
    script = """
opt.param_groups[0]["lr"] = 0; train(30); evaluate(); train(1)
opt.param_groups[0]["lr"] = 0.05; train(1)"""
    (said,), (found,) = run_in_a_block(script, capsys)
    assert found.code == "wrong-mode"
    assert "wrong-mode" in said


def test_an_optimizer_for_each_sample_costs_no_memory():
    rates, spikes = DeadRates(), SpikeDetector()
    for number in range(1000):
        for follower in (rates, spikes):
            follower.add(Point(number, 1.0, 1.0, 0.1, optimizer=number))
    assert len(rates._rates) == len(spikes._optimizers) == 64


HEALTHY = {
    "train() after each validation": VALIDATED + "model.train(); train(5)",
    "frozen BatchNorm": VALIDATED + "model.train(); model[1].eval(); train(5)",
    "MC dropout": """
train(5)
with torch.no_grad():
    for x, _ in val_loader: torch.stack([model(x) for _ in range(3)])""",
    "pseudo-labels": """
@torch.no_grad()
def evaluate_batch(x): return model(x).argmax(1)
for _, (x, y) in batches(10): step(x, evaluate_batch(x))""",
    "a teacher that was trained before": VALIDATED
    + """
teacher, (model, opt) = model, build()
for _, (x, y) in batches(10): step(x, teacher(x).softmax(1))""",
    "adversarial training": """
for _, (x, y) in batches(10):
    model.eval(); F.cross_entropy(model(x.requires_grad_()), y).backward(); model.train()
    step(x.detach() + 0.01 * x.grad.sign(), y)""",
    "an attack with an optimizer": VALIDATED
    + """
noise = torch.zeros(80, 6, requires_grad=True); attack = torch.optim.SGD([noise], 0.1)
for _ in range(5): attack.zero_grad(); model(X + noise).sum().backward(); attack.step()""",
    "a GAN that switches modes": """
G = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)); opt_g = torch.optim.SGD(G.parameters(), 0.1)
for _, (x, y) in batches(10):
    G.eval(); model.train(); step(G(x), y)
    G.train(); model.eval(); opt_g.zero_grad(); model(G(x)).mean().backward(); opt_g.step()""",
    "saliency maps": """
model.eval()
for _, (x, y) in batches(10): model(x.requires_grad_()).sum().backward()""",
    "gradients without an optimizer": """
del opt
for _, (x, y) in batches(10): model.zero_grad(); model(x).sum().backward()""",
    "accumulation": """
for i, (x, y) in batches(20):
    F.cross_entropy(model(x), y).backward()
    if i % 4 == 3: opt.step(); opt.zero_grad(set_to_none=False)""",
    "gradients that are cleared by `data`": """
for _, (x, y) in batches(10):
    F.cross_entropy(model(x), y).backward(); opt.step()
    for p in model.parameters(): p.grad.data.zero_()""",
    "truncated backpropagation through time": """
rnn, state = nn.GRU(6, 4), None; opt = torch.optim.SGD(rnn.parameters(), 0.1)
for _, (x, y) in batches(40):
    out, state = rnn(x, state); opt.zero_grad(); out.square().mean().backward(); opt.step()
    state = state.detach()""",
    "the last losses": """
last = collections.deque(maxlen=20)
for _, (x, y) in batches(50): last.append(step(x, y))""",
    "losses that are listed for a short epoch": """
for epoch in range(5): losses = [step(x, y) for x, y in loader]""",
    "a cosine that ends at 0": """
scheduler = lr_scheduler.CosineAnnealingLR(opt, 60)
for _, (x, y) in batches(60): step(x, y); scheduler.step()""",
    "a scaler that finds its level in each fold": """
for fold in range(2):
    model, opt = build(); scaler = torch.amp.GradScaler("cpu", 2.0**32)
    for _, (x, y) in batches(25): scaled_step(scaler, half_loss(x, y))""",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_recipe_is_quiet(name):
    assert told(HEALTHY[name]) == []


@pytest.mark.parametrize(("end", "expected"), [("", [20]), ("self.train()", [])])
def test_a_lightning_hook_leaves_eval_mode_on(end, expected):
    script = f"""
import lightning.pytorch as L
class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__(); self.net = model
    def training_step(self, batch): return F.cross_entropy(self.net(batch[0]), batch[1])
    def validation_step(self, batch): self.net(batch[0])
    def configure_optimizers(self): return opt
    def on_train_epoch_end(self):
        if self.current_epoch == 1: self.eval(); evaluate(); {end}
trainer = L.Trainer(accelerator="cpu", barebones=True, max_epochs=3)
trainer.fit(Classifier(), loader, val_loader)"""
    assert told(script) == [("wrong-mode", "warning", step) for step in expected]
