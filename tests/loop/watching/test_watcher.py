"""The watcher notices the bad step, keeps the right batch, and leaves the weights clean."""

import os
import textwrap

import pytest
import torch
from rehearsing import line_of
from watching import run_script, watch

from trainvet.loop.incidents.loading import load_steps

LOOP = """
x, y = torch.randn(240, 6), torch.arange(240) % 3
{plant}
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = DataLoader(TensorDataset(x, y), 8)
{setup}
for number, (inputs, labels) in enumerate({batches}):
    {start}
    loss = {loss}
    {test}
    {backward}
    {step}
"""
NAN = "x[189, 2] = float('nan')"  # in batch 23
IGNORED = "y[184:192] = -100"
ROOT = "F.cross_entropy(model(inputs), labels) + (model[0].weight.sum() * inputs[:, 0]).abs().sqrt().mean()"  # noqa: E501
STEP = "optimizer.step(); optimizer.zero_grad()"
SCALED = {
    "setup": "scaler = torch.amp.GradScaler('cpu')",
    "backward": "scaler.scale(loss).backward()",
    "step": "scaler.step(optimizer); scaler.update(); optimizer.zero_grad()",
}
BY_HAND = "[p.data.sub_(0.01 * p.grad) for p in model.parameters()]; model.zero_grad()"
STYLES = {
    "plain": {},
    "clipped": {"step": "nn.utils.clip_grad_norm_(model.parameters(), 1); " + STEP},
    "scaled": SCALED,
    "by hand": {"step": BY_HAND},
    "closure": {
        "loss": "lambda: F.cross_entropy(model(inputs), labels)",
        "backward": "optimizer.zero_grad()",
        "step": "optimizer.step(lambda: loss().backward())",
    },
    "no loader": {"batches": "zip(x.split(8), y.split(8))"},
}


def loop(**changes):
    parts = dict.fromkeys(("plant", "setup", "start", "test"), "pass")
    parts |= {"batches": "loader", "loss": "F.cross_entropy(model(inputs), labels)"}
    return LOOP.format_map(parts | {"backward": "loss.backward()", "step": STEP} | changes)


def state_of(variables):
    return variables["model"].state_dict()


def assert_equal_states(first, second):
    torch.testing.assert_close(state_of(first), state_of(second), rtol=0, atol=0)


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_a_healthy_run_ends_bit_equal(style):
    watched = watch(loop(**style))
    assert (watched.summary.updates, watched.summary.incidents) == (30, [])
    assert_equal_states(watched.variables, run_script(loop(**style))[0])


@pytest.mark.parametrize("plant", [NAN, IGNORED])
@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_it_stops_with_the_state_of_the_step_before(style, plant):
    watched = watch(loop(plant=plant, **style))
    assert (watched.incident.kind, watched.incident.step) == ("loss", 23)
    assert watched.incident.action == "stopped"
    earlier = run_script(loop(**style | {"start": "if number == 23: break"}))[0]
    assert_equal_states(watched.variables, earlier)


@pytest.mark.parametrize("plant", [NAN, IGNORED])
@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_skip_is_as_if_the_batch_had_not_come(style, plant):
    style = style | {"start": "torch.manual_seed(number)"}
    watched = watch(loop(plant=plant, **style), on_nan="skip")
    assert (watched.incident.action, watched.summary.updates) == ("skipped", 30)
    style["start"] += "\n    if number == 23: continue"
    assert_equal_states(watched.variables, run_script(loop(**style))[0])


def test_skipping_ends_after_so_many_in_a_row():
    watched = watch(loop(plant="x[184:] = float('nan')"), on_nan="skip", max_skips=3)
    steps = [(incident.step, incident.action) for incident in watched.summary.incidents]
    assert steps == [(23, "skipped"), (26, "stopped")]


def test_continue_only_reports():
    watched = watch(loop(plant=NAN), on_nan="continue")
    assert (watched.incident.action, watched.summary.bad_steps) == ("continued", 7)
    assert state_of(watched.variables)["0.weight"].isnan().all()


@pytest.mark.parametrize("clip", ["pass", "nn.utils.clip_grad_value_(model.parameters(), 1)"])
def test_a_gradient_that_is_bad_alone(clip):
    source = loop(plant="x[189, 0] = 0", loss=ROOT, step=f"{clip}; {STEP}")
    incident = watch(source).incident
    assert (incident.kind, incident.step, incident.names) == ("gradient", 23, ("0.weight",))
    assert incident.origin.line == line_of(source, "loss.backward()")


def test_a_scalers_overflows_are_routine_but_not_a_nan_that_it_hides():
    scaler = "scaler = torch.amp.GradScaler('cpu', init_scale=2.**20, growth_interval=4)"
    half = "F.cross_entropy(model(inputs).half().float(), labels)"
    assert not watch(loop(**SCALED | {"setup": scaler}, loss=half)).summary.incidents
    incident = watch(loop(**SCALED, plant="x[189, 0] = 0", loss=ROOT)).incident
    assert (incident.kind, incident.step, incident.action) == ("overflow", 23, "skipped")


def test_an_outliers_overflow_is_routine_although_clipping_makes_it_nan():
    clip = "scaler.unscale_(optimizer); nn.utils.clip_grad_norm_(model.parameters(), 1); "
    # One value overflows at step 20. At step 23 all do, and their sums are NaN from the start.
    test = "loss += (number == 20) * 50 * out[0, 0] + (number == 23) * 1000 * loss"
    loss = "F.cross_entropy(out := model(inputs).half().float(), labels)"
    watched = watch(loop(**SCALED | {"step": clip + SCALED["step"]}, loss=loss, test=test))
    assert watched.variables["scaler"].get_scale() == 2**14
    assert not watched.summary.incidents


def test_a_spoilt_buffer_under_a_finite_loss():
    incident = watch(loop(plant="x[189, 2] = 1e22")).incident
    assert (incident.kind, incident.step, incident.names) == ("buffer", 23, ("1.running_var",))


@pytest.mark.parametrize("after", ["pass", "torch.save(model.state_dict(), 'last.pt')"])
def test_an_update_that_spoils_the_weights(after):
    rate = "optimizer.param_groups[0]['lr'] = float('nan') if number == 21 else 0.01"
    source = loop(start=rate, step=f"{STEP}; {after}")
    incident = watch(source).incident
    assert (incident.kind, incident.step) == ("update", 21)
    assert incident.origin.line == line_of(source, "optimizer.step()")
    assert incident.samples == tuple(range(168, 176))
    if after != "pass":
        assert torch.load("last.pt")["0.weight"].isfinite().all()


@pytest.mark.parametrize("batches", ["loader", STYLES["no loader"]["batches"]])
@pytest.mark.parametrize("action", ["raise SystemExit(3)", "break", "continue", "assert False"])
def test_a_script_that_tests_for_nan_itself(action, batches):
    source = loop(plant=NAN, batches=batches, test=f"if loss.isnan(): {action}")
    source = source.replace("model", "network")
    incident = watch(source, may_fail=True).incident
    assert (incident.kind, incident.step) == ("loss", 23)
    assert [part.name for part in incident.parts] == ["network", "optimizer"]
    bad, _ = load_steps(incident.folder)[0]
    assert (bad.batches[0].value if bad.batches else bad.call.args)[0][5, 2].isnan()


def test_the_batch_is_kept_as_it_came():
    incident = watch(loop(plant=NAN, start="inputs.mul_(2)")).incident
    x = run_script(loop(plant=NAN, start="break"))[0]["x"]
    bad, good = load_steps(incident.folder)[0]
    assert (bad.samples, good.samples) == (tuple(range(184, 192)), tuple(range(176, 184)))
    torch.testing.assert_close(bad.batches[0].value[0], x[184:192], equal_nan=True)


@pytest.mark.parametrize("moved", ["batch", "[t.clone() for t in batch]"])
def test_the_batch_behind_a_prefetcher(moved):
    ahead = f"""
def ahead(loader):
    batches = ({moved} for batch in loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current
"""
    for row in (3, 189, 239):
        source = loop(plant=f"x[{row}] = float('nan')", setup=ahead, batches="ahead(loader)")
        assert row in watch(source).incident.samples


def test_a_loader_of_make_loaders_gives_dataset_indices():
    setup = "from trainvet.training import make_loaders"
    batches = "make_loaders(loader.dataset, batch_size=8).train"
    samples = watch(loop(plant=NAN, setup=setup, batches=batches)).incident.samples
    assert len(samples) == 8 and 189 in samples


def test_without_a_loader_the_labels_are_kept_too():
    incident = watch(loop(plant=IGNORED, **STYLES["no loader"])).incident
    bad, _ = load_steps(incident.folder)[0]
    assert set(bad.call.variables) == {"inputs", "labels"}
    assert (bad.call.variables["labels"] == -100).all()


ASSIGNED = {
    "backward": "for p, g in zip(weights, torch.autograd.grad(loss, weights)): p.grad = g",
    "setup": "weights = list(model.parameters())",
}


def test_gradients_that_come_from_no_backward_pass():
    healthy = watch(loop(**ASSIGNED))
    assert (healthy.summary.updates, healthy.summary.incidents) == (30, [])
    watched = watch(loop(**ASSIGNED, plant=NAN))
    assert (watched.incident.step, 189 in watched.incident.samples) == (23, True)
    earlier = run_script(loop(**ASSIGNED, start="if number == 23: break"))[0]
    assert_equal_states(watched.variables, earlier)
    skipped = watch(loop(**ASSIGNED, plant=NAN), on_nan="skip")
    assert (skipped.summary.updates, skipped.summary.bad_steps) == (30, 1)
    assert all(tensor.isfinite().all() for tensor in state_of(skipped.variables).values())


def test_a_call_that_only_draws_pictures_does_not_keep_its_batch():
    step = f"{STEP}; pictures = generator(torch.ones(2))"
    source = loop(plant=NAN, setup="generator = nn.Linear(2, 2)", step=step)
    assert watch(source).incident.samples == tuple(range(184, 192))


def test_a_function_that_has_given_up_still_has_its_weights():
    source = """
    def main():
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for inputs in DataLoader(torch.tensor([[1.0], [2.0], [float("nan")]])):
            loss = model(inputs).sum()
            if loss.isnan(): return
            loss.backward(); optimizer.step(); optimizer.zero_grad()
    main()
    """
    incident = watch(source).incident
    assert (incident.step, incident.lacks_weights) == (2, None)


OWNER = """
class Task(nn.Module):
    def __init__(self): super().__init__(); self.net = model
    def training_step(self, inputs): return self.net(inputs)
task = Task()
with torch.no_grad(): model.eval()(x); model.train()
critic = nn.Linear(3, 3)
critic_optimizer = torch.optim.Adam(critic.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
"""


def test_the_hint_resumes_every_part_under_the_scripts_name():
    style = {
        "setup": OWNER,
        "loss": "F.cross_entropy(critic(task.training_step(inputs)), labels)",
        "step": f"{STEP}; critic_optimizer.step(); critic_optimizer.zero_grad(); schedule.step()",
    }
    incident = watch(loop(plant=NAN, **style)).incident
    assert incident.resume_arguments == (
        "model=task, optimizer=optimizer, scheduler=schedule, "
        "extra={'critic': critic, 'critic_optimizer': critic_optimizer}"
    )
    resume = (
        f"import trainvet.training as t; t.resume({incident.folder!r}, {incident.resume_arguments})"
    )
    rest = {"start": "torch.manual_seed(number)\n    if number < 23: continue"}
    resumed, error = run_script(loop(**style | rest | {"setup": OWNER + resume}))
    assert error is None
    straight = run_script(loop(**style, start="number < 23 or torch.manual_seed(number)"))[0]
    assert_equal_states(resumed, straight)


def test_an_optimizer_that_steps_within_the_backward_pass():
    setup = """pass
optimizers = {p: torch.optim.SGD([p], 0.01) for p in model.parameters()}
def step(p): optimizers[p].step(); optimizers[p].zero_grad()
for p in optimizers: p.register_post_accumulate_grad_hook(step)
"""
    assert watch(loop(setup=setup, step="pass")).summary.updates == 30
    watched = watch(loop(plant=NAN, setup=setup, step="pass"))
    assert (watched.incident.kind, watched.incident.step) == ("loss", 23)
    earlier = run_script(loop(setup=setup, step="pass", start="if number == 23: break"))[0]
    assert_equal_states(watched.variables, earlier)


def test_anomaly_mode_raises_within_the_backward_pass():
    backward = "with torch.autograd.set_detect_anomaly(True): loss.backward()"
    source = loop(plant="x[189, 0] = 0", loss=ROOT, backward=backward)
    incident = watch(source, may_fail=True).incident
    assert (incident.kind, incident.step, incident.action) == ("gradient", 23, "ended")
    assert 189 in incident.samples


BUFFER = "model.register_buffer('extra', torch.zeros(4))"
MEANT = {
    "a mask that grows in a step": {
        "setup": BUFFER,
        "test": "if number == 20: model.extra = torch.full((8,), -torch.inf)",
    },
    "an observer that is reset": {
        "setup": BUFFER,
        "start": "if number == 20: model.extra.fill_(torch.inf)",
    },
    "an observer that takes its shape in a step": {
        "setup": "model.register_buffer('extra', torch.empty(0))",
        "test": "model.extra.resize_(8).fill_(torch.inf)",
    },
    "a history that is cleared": {
        "setup": BUFFER,
        "start": "if number == 20: model.extra.fill_(torch.nan)",
    },
    "a class that is masked": {
        "plant": "y %= 2",
        "start": "if number == 20: model[3].bias.data[2] = -torch.inf",
    },
    "a class that is masked before a save": {
        "plant": "y %= 2",
        "step": f"{STEP}\nmodel[3].bias.data[2] = -torch.inf; torch.save(model, 'last.pt')",
    },
}


@pytest.mark.parametrize("style", MEANT.values(), ids=MEANT)
def test_a_value_that_the_script_sets_on_purpose_is_no_fault(style):
    summary = watch(loop(**style)).summary
    assert (summary.updates, summary.incidents) == (30, [])


@pytest.mark.parametrize(
    "style",
    [
        {"setup": BUFFER, "test": "model.extra += 1 / torch.tensor(23 - number)"},
        {"start": "if number == 23: model[1].running_var.fill_(torch.inf)"},
    ],
)
def test_a_buffer_that_is_not_meant_to_be_infinite(style):
    incident = watch(loop(**style)).incident
    assert (incident.kind, incident.step) == ("buffer", 23)


@pytest.mark.parametrize("style", [{"step": STEP}, SCALED], ids=["plain", "scaled"])
@pytest.mark.parametrize("reset", ["", "set_to_none=False"])
def test_skip_drops_no_second_update_if_the_script_skips_too(style, reset):
    step = f"if loss.isfinite(): {style['step']}\n    optimizer.zero_grad({reset})"
    style = style | {"start": "torch.manual_seed(number)", "step": step}
    watched = watch(loop(plant=NAN, **style), on_nan="skip")
    assert (watched.summary.bad_steps, watched.summary.updates) == (1, 30)
    style["start"] += "\n    if number == 23: continue"
    assert_equal_states(watched.variables, run_script(loop(**style))[0])


def test_skip_restores_the_buffers_of_a_layer_that_came_later():
    setup = "with torch.no_grad(): model(x[:8])\nmodel.append(nn.BatchNorm1d(3))"
    watched = watch(loop(plant=NAN, setup=setup), on_nan="skip")
    assert state_of(watched.variables)["4.running_mean"].isfinite().all()


def test_spoilt_weights_are_kept_from_safetensors():
    from safetensors.torch import load_file

    rate = "optimizer.param_groups[0]['lr'] = float('nan') if number == 21 else 0.01"
    setup = "from safetensors.torch import save_file"
    source = loop(setup=setup, start=rate, step=f"{STEP}; save_file(model.state_dict(), 'last')")
    assert watch(source).incident.step == 21
    assert load_file("last")["0.weight"].isfinite().all()


def test_it_says_when_an_earlier_update_may_have_spoilt_a_rare_row():
    source = """
    model = nn.Embedding(50, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(30):
        model(torch.arange(8)).square().mean().backward()
        if number == 10: model.weight.grad[40] = torch.nan
        optimizer.step(); optimizer.zero_grad()
    """
    watched = watch(source, may_fail=True)
    assert (watched.incident.kind, watched.incident.step) == ("update", 24)
    (unchecked,) = watched.summary.outcomes
    assert "the weights after steps 3 to 23" in repr(unchecked)


MISSING = {
    "plant": "targets = x[:8, :3].clone(); targets[0] = torch.nan",
    "start": "errors = model(inputs) - targets",
    "loss": "errors[1:].square().mean()",
}


@pytest.mark.parametrize(
    "style",
    [
        {"test": "loss += model(inputs).square().mean()"},
        {"test": "if number == 20: continue"},
        {"step": f"{STEP}\nerrors = model(x[:8]) - targets"},
        {"test": "unused = errors.mean()", "step": f"{STEP}\nmodel(x)"},
    ],
    ids=["a second call", "a batch left out", "a last call", "an old scalar"],
)
def test_nan_for_missing_targets_is_no_fault(style):
    assert not watch(loop(**MISSING | style)).summary.incidents


def test_a_script_that_tests_the_models_output_itself():
    start = "if (out := model(inputs)).isnan().any(): continue"
    incident = watch(loop(plant=NAN, start=start, loss="F.cross_entropy(out, labels)")).incident
    assert (incident.kind, incident.step) == ("loss", 23)


@pytest.mark.parametrize(("name", "is_stopped"), [("lr_find", False), ("train", True)])
def test_a_search_for_the_learning_rate_may_diverge(name, is_stopped):
    source = f"""
    def {name}(model):
        optimizer = torch.optim.SGD(model.parameters())
        for power in range(20):
            optimizer.param_groups[0]['lr'] = 10.0**power
            model(torch.ones(2, 4)).square().mean().backward()
            optimizer.step(); optimizer.zero_grad()
    {name}(nn.Linear(4, 1))
    """
    summary = watch(source).summary
    assert summary.has_stopped == bool(summary.incidents) == is_stopped


@pytest.mark.parametrize("are_clean", [False, True])
def test_a_stopped_script_saves_its_weights_only_if_they_are_clean(are_clean):
    rate = "optimizer.param_groups[0]['lr'] = float('nan') if number == 21 else 0.01"
    body = textwrap.indent(loop(plant=NAN) if are_clean else loop(start=rate), "    ")
    watch(f"try:{body}finally:\n    torch.save([model.state_dict()], 'last.pt')")
    assert os.path.exists("last.pt") == are_clean
