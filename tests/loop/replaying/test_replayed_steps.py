"""A fault is planted in one sample, the run is watched, and the replay must find it."""

import os
import textwrap
import time

import pytest
from planted import LOADER, LOOP, PLANTED, at_log, script, told
from rehearsing import line_of
from replaying import replay, watch_and_replay
from watching import watch

from trainvet.core.errors import MismatchError, UserCodeError


def test_it_names_the_line_and_the_sample_and_shows_a_fix():
    source = script()
    folder = watch(source).incident.folder
    result = replay(folder, source)
    assert (result.reproduced, result.step, told(result)) == (True, 3, at_log(source))
    assert result.trials <= 8
    text = result.to_text(width=100)
    assert "size = torch.log(x[:, :1] * self.gain)" in text and "29, row 5 of the batch" in text

    fixed = replay(folder, source.replace("x[:, :1] * self.gain", "x[:, :1].abs() * self.gain"))
    assert (fixed.reproduced, fixed.findings) == (False, ())
    assert "and was nan in the run" in fixed.to_text(width=200)


@pytest.mark.parametrize(
    "samples", [(24,), (31,), (25, 30), (24, 25, 26, 27, 28, 29, 30, 31), (2,)]
)
def test_it_finds_all_guilty_samples(samples):
    source = script(f"X[{list(samples)}, 0] = -1\n")
    assert told(watch_and_replay(source)) == at_log(source, samples)


def test_a_nan_in_the_batch_needs_one_trial():
    result = watch_and_replay(script("X[[26, 29], 2] = torch.nan\n"))
    assert (told(result)[0], told(result)[3], result.trials) == ("input", (26, 29), 1)


def test_the_same_random_numbers_give_the_same_loss():
    source = script("X[29, 0] = 0\n").replace("torch.log", "torch.sqrt")
    result = watch_and_replay(source.replace("model(x)", "model(x * (1 + torch.rand_like(x)))"))
    assert told(result) == ("backward", "sqrt", line_of(source, "torch.sqrt"), (29,))
    assert result.loss == result.incident_loss


@pytest.mark.parametrize(
    ("plant", "term", "blame", "samples"),
    [
        ("Y[24:32] = -100", "0", "all", tuple(range(24, 32))),
        ("Y[:] = -100; Y[2::8] = 1; Y[26] = -100", "0", "all", tuple(range(24, 32))),
        ("X[30] = X[25]", "(1 / torch.pdist(x)).mean()", "together", (25, 30)),
        ("X, Y = X[:25], Y[:25]; model.norm = nn.Identity()", "x[:, 0].std()", "size", None),
        ("", "torch.log(model.gain - 0.9975)", "weights", None),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_no_sample_alone_is_to_blame(plant, term, blame, samples):
    loop = LOOP.replace("(x), y)", f"(x), y) + {term}")
    result = watch_and_replay(script(plant + "\n", loop=loop))
    assert (result.diagnosis.replayed.blame, told(result)[3]) == (blame, samples)


LOOPS = {
    "accumulation, clipping and a scaler": """
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        for epoch in range(3):
            for step, (x, y) in enumerate(loader):
                scaler.scale(F.cross_entropy(model(x), y) / 2).backward()
                if step % 2:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
    """,
    "read-ahead": """
        def prefetched():
            last = None
            for x, y in loader:
                batch = x.clone(), y.clone()
                if last:
                    yield last
                last = batch
            yield last
    """
    + textwrap.indent(LOOP.replace("(loader)", "(prefetched())"), " " * 8),
    "a validation that leaves eval mode on": LOOP
    + """
    model.eval()
    with torch.no_grad():
        for x, y in DataLoader(TensorDataset(X[:16], Y[:16]), batch_size=2):
            model(x)
    """,
    "zipped loaders": LOOP.replace(
        "(x, y) in enumerate(loader)",
        "((u,), (x, y)) in enumerate(zip(DataLoader(TensorDataset(X.abs()), 8), loader))",
    ).replace("y)\n", "y) + model(u).mean()\n"),
    "a second pass on each batch": """
        critic = nn.Linear(4, 1)
        other = torch.optim.SGD(critic.parameters(), lr=0.1)
        for epoch in range(3):
            for x, y in loader:
                other.zero_grad()
                critic(x + torch.randn_like(x)).mean().backward()
                other.step()
                optimizer.zero_grad()
                (F.cross_entropy(model(x), y) + critic(x).mean()).backward()
                optimizer.step()
    """,
    "an update by hand": LOOP.replace(
        "optimizer.step()", "for p in model.parameters(): p.data -= 0.01 * p.grad"
    ),
    "indices": """
        for step in range(30):
            idx = torch.arange(8 * step, 8 * step + 8) % 96
            loss = F.cross_entropy(model(X[idx]), Y[idx])
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """,
    "views": """
        for epoch in range(3):
            for start in range(0, 96, 8):
                x, y = X[start : start + 8], Y[start : start + 8]
                loss = F.cross_entropy(model(x), y)
                optimizer.zero_grad(); loss.backward(); optimizer.step()
                assert (X[:, 0] < 0).nonzero().tolist() == [[29]]
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_loops(loop):
    source, starts = script(loop=LOOPS[loop]), []
    assert told(watch_and_replay(source, starts)) == at_log(source)
    assert len(starts) == 1


@pytest.mark.parametrize(
    ("before", "test", "starts"),
    [
        ("optimizer.zero_grad()", "assert loss.isfinite()", 2),
        ("optimizer.zero_grad()", "if loss.item() != loss.item(): raise SystemExit(0)", 2),
        ("optimizer.zero_grad()", "if loss.isnan(): continue", 1),
        (
            "optimizer.zero_grad()",
            "out = model(x); torch.distributions.Categorical(None, out, True)",
            2,
        ),
        ("optimizer.step()", "assert loss.isfinite()", 2),
    ],
)
def test_a_script_that_tests_for_nan_itself(before, test, starts):
    source, started = script(loop=LOOP.replace(before, f"{test}\n        {before}")), []
    assert told(watch_and_replay(source, started)) == at_log(source)
    assert len(started) == starts


@pytest.mark.parametrize(
    "term",
    [
        "(memory * out).mean(); memory = out.detach()",
        "mean * out.mean(); mean = 0.9 * mean + 0.1 * out.mean().item()",
    ],
)
def test_a_nan_that_the_script_carries_on_does_not_spoil_the_later_trials(term):
    loop = LOOP.replace("loss = F.cross_entropy(model(x), y)", f"out = model(x); loss = {term}")
    source = script(PLANTED + "memory, mean = torch.ones(8, 3), 1.0\n", loop=loop)
    assert told(watch_and_replay(source)) == at_log(source)


def test_an_operation_that_raises_after_it_has_computed_nan():
    term = "out = model(x); loss = torch.linalg.cholesky(out @ out.T + torch.eye(8)).sum()"
    source = script(loop=LOOP.replace("loss = F.cross_entropy(model(x), y)", term))
    assert told(watch_and_replay(source)) == at_log(source)


def test_a_sample_that_fails_elsewhere_is_not_named():
    source = script(
        PLANTED + "X[26, 1] = 3\n", loop=LOOP.replace("(x), y)", "(x), y) + (x / 2).acos().mean()")
    )
    assert told(watch_and_replay(source)) == at_log(source)


def test_a_nan_from_a_backward_hook_is_on_the_hooks_line():
    hook = "def unit(gradient):\n    return gradient / gradient.norm(dim=1, keepdim=True)\n"
    loop = LOOP.replace("loss = F", "out = model(x); out.register_hook(unit); loss = F")
    source = script("Y[29] = -100\n" + hook, loop=loop.replace("(model(x), y)", "(out, y)"))
    result = watch_and_replay(source)
    assert told(result) == ("backward", "div", line_of(source, "return gradient"), (29,))
    assert "in a backward hook, div divides 0 by 0" in result.findings[0].message


def test_an_overflow_names_the_value_that_stands_out():
    loop = LOOP.replace("(x), y)", "(x), y) + x.square().square().mean()")
    (finding,) = watch_and_replay(script("X[29, 1] = 1e12\n", loop=loop)).findings
    assert "square gets 1e24 and gives 1e48" in finding.message
    assert "holds 1e12 in field `0`, while the others stay within 1.4" in finding.message


def test_a_summed_loss_that_is_divided_by_a_count_of_no_labels():
    loop = LOOP.replace("(x), y)", "(x), y, reduction='sum') / (y >= 0).sum()")
    (finding,) = watch_and_replay(script("Y[24:32] = -100\n", loop=loop)).findings
    assert "div divides 0 by 0, since every label is ignored" in finding.message


@pytest.mark.parametrize(("seed", "rate"), [(0, 0.9), (1, 0.9), (1, 1.0)])
def test_the_first_rows_to_overflow_in_a_diverged_run_are_innocent(seed, rate):
    source = f"""
        torch.manual_seed({seed})
        X, model = torch.rand(96, 4) + 0.5, nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), {rate} / 4)
        for epoch in range(9):
            for x in DataLoader(X, 8):
                loss = model(x).half().square().float().mean()
                optimizer.zero_grad(); loss.backward(); optimizer.step()
    """
    incident = watch(source).summary.incidents[-1]
    (finding,) = replay(incident.folder, source).findings
    assert finding.samples is None and "No sample is to blame" in finding.message
    assert finding.hint.startswith("Lower the learning rate")


def test_a_constant_sample_under_a_log_is_no_mask():
    source = script("X[29, 0] = 0; model.norm = nn.Identity()\n", LOADER.replace("=8", "=1"))
    assert told(watch_and_replay(source)) == at_log(source)


def test_gradients_that_the_script_assigns():
    assigned = "for p, g in zip(weights, torch.autograd.grad(loss, weights)): p.grad = g"
    source = script(
        PLANTED + "weights = [*model.parameters()]\n",
        loop=LOOP.replace("loss.backward()", assigned),
    )
    folder = watch(source).incident.folder
    assert told(replay(folder, source)) == at_log(source)
    assert replay(folder, source.replace("x[:, :1] *", "x[:, :1].abs() *")).reproduced is False


@pytest.mark.parametrize(
    ("loaded", "is_edited", "reproduced"),
    [
        ("X[i].nan_to_num(1)", True, False),
        ("X[i]", True, True),
        ("X[i].nan_to_num(1)", False, True),  # The run may have changed its data in place.
        ("X[i].nan_to_num(1) if torch.rand(()) > 1e-4 else X[i]", True, True),
    ],
)
def test_a_repaired_sample_is_a_fix(loaded, is_edited, reproduced):
    loader = """
        class Samples(torch.utils.data.Dataset):
            def __len__(self): return 96
            def __getitem__(self, i): return (X[i]), Y[i]
        loader = DataLoader(Samples(), batch_size=8)
    """
    source = script("X[29, 2] = torch.nan\n", loader=loader.rstrip(" "))
    folder = watch(source).incident.folder
    written = time.time() + (-5 if is_edited else 3600)
    os.utime(folder, (written, written))
    assert replay(folder, source.replace("(X[i])", f"({loaded})")).reproduced is reproduced


@pytest.mark.parametrize(
    "indices", ["torch.arange(8 * step, 8 * step + 8) % 96", "torch.randperm(96)[:8]"]
)
def test_without_a_loader_a_nan_from_before_the_models_call(indices):
    loop = f"""
        for step in range(60):
            indices = {indices}
            x, y = X[indices], Y[indices]
            x = x.sqrt()
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """
    source = script("X[29, 1] = -1\n", loop=loop)
    folder = watch(source).incident.folder
    assert told(replay(folder, source)) == ("forward", "sqrt", line_of(source, "x.sqrt"), (29,))
    assert replay(folder, source.replace("x.sqrt()", "x.abs().sqrt()")).reproduced is False


def test_full_batch_training_has_its_rows_tried_against_each_other():
    loop = """
        for step in range(30):
            loss = model(X).mean() + (X[:, 1] - step / 99).log().mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """
    result = watch_and_replay(script("X, X[9, 1] = X[:12], 0.025\n", "", loop))
    assert "at step 3, for row 9 of the batch, log gets" in result.findings[0].message


def test_a_script_that_runs_out_of_steps_is_started_again():
    source, starts = (
        script("X, Y = X[:32], Y[:32]\n" + PLANTED, loop=LOOP.replace("range(3)", "[0]")),
        [],
    )
    assert told(watch_and_replay(source, starts)) == at_log(source)
    assert len(starts) > 1


BATCHES = {
    "dict": ("dict(x=torch.stack(xs), y=torch.stack(ys), names=['a'] * len(xs))", "b['x'], b['y']"),
    "object": ("types.SimpleNamespace(x=torch.stack(xs), y=torch.stack(ys))", "b.x, b.y"),
    "sequence-first": ("torch.stack(xs, 1), torch.stack(ys)", "b[0].T, b[1]"),
    "square and sequence-first": (
        "torch.stack(xs, 1).repeat(2, 1), torch.stack(ys)",
        "b[0][:4].T, b[1]",
    ),
    "lists": (
        "[x.repeat(1 + int(y)) for x, y in items], [{'y': y} for y in ys]",
        "torch.stack([x[:4] for x in b[0]]), torch.stack([t['y'] for t in b[1]])",
    ),
    "padded": ("F.pad(torch.stack(xs), (0, int(sum(ys)))), torch.stack(ys)", "b[0][:, :4], b[1]"),
    "concatenated": ("torch.cat(xs), torch.stack(ys)", "b[0].view(-1, 4), b[1]"),
    "sorted": ("default_collate(sorted(items, key=lambda item: item[0][1]))", "b"),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_batches(kind):
    collated, unpacked = BATCHES[kind]
    loader = f"""
        import types
        from torch.utils.data import default_collate
        def collate(items):
            xs, ys = zip(*items)
            return {collated}
        loader = DataLoader(TensorDataset(X, Y), batch_size=8, collate_fn=collate)
    """
    loop = LOOP.replace(
        "(x, y) in enumerate(loader):", f"b in enumerate(loader):\n        x, y = {unpacked}"
    )
    source = script(loader=loader.rstrip(" "), loop=loop)
    assert told(watch_and_replay(source)) == at_log(source)


def test_a_stream_has_only_rows():
    loader = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return zip(X, Y)
        loader = DataLoader(Stream(), batch_size=8)
    """
    result = watch_and_replay(script(loader=loader))
    assert told(result)[3] is None and "row 5 of the batch" in result.findings[0].message


def test_the_page_draws_the_sample_with_its_file():
    loader = """
        import numpy as np
        class Images(torch.utils.data.Dataset):
            def __len__(self): return 32
            def __getitem__(self, index): return np.load(f"{index}.npy"), Y[index]
        for index in range(32):
            np.save(f"{index}.npy", X[index].repeat(3, 16, 4).numpy())
        loader = DataLoader(torch.utils.data.Subset(Images(), range(8, 32)), batch_size=8)
    """
    result = watch_and_replay(script(loader=loader, loop=LOOP.replace("(x)", "(x[:, 0, 0, :4])")))
    assert "sample 21 (index 29 of the full dataset, 29.npy)" in result.findings[0].message
    page = result.to_html()
    assert "Sample 21, field 0" in page and "data:image/" in page


def test_a_fault_that_hangs_on_the_loops_counter():
    source = script(loop=LOOP.replace("model(x)", "model(x if epoch else x.abs())"))
    result = watch_and_replay(source)
    assert (result.step, told(result)) == (15, at_log(source))
    assert result.diagnosis.replayed.needs_its_step


def test_a_fault_of_one_step_blames_no_sample():
    source = script(
        "", loop=LOOP.replace("model(x)", "model(-x if (epoch, step) == (0, 5) else x)")
    )
    result = watch_and_replay(source)
    assert told(result) == at_log(source, None) and result.skipped


def test_a_bad_update_and_its_fix():
    source = """
        model = nn.Embedding(8, 2).half()
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-8)
        for epoch in range(3):
            for (x,) in DataLoader(TensorDataset(torch.arange(8)), batch_size=2):
                optimizer.zero_grad()
                model(x).float().square().mean().backward()
                optimizer.step()
    """
    folder = watch(source).incident.folder
    assert told(replay(folder, source)) == ("update", "step", line_of(source, ".step()"), None)
    assert replay(folder, source.replace("1e-8", "1e-3")).reproduced is False


def test_the_samples_that_carry_a_spike():
    source = """
        X = torch.randn(512, 4); Y = X.sum(1, keepdim=True) + torch.randn(512, 1); Y[485] = 1e3
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for x, y in DataLoader(TensorDataset(X, Y), batch_size=8):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    result = watch_and_replay(source)
    assert result.reproduced and result.diagnosis.replayed.samples == (485,)


@pytest.mark.parametrize(
    ("old", "new", "error", "text"),
    [
        ("model = Net()", "model = nn.Linear(4, 3)", MismatchError, "another model"),
        ("TensorDataset(X, Y)", "list(zip(X, Y))", MismatchError, "TensorDataset of 96 samples"),
        ("model = Net()", "model = Net(1)", UserCodeError, "failed before"),
        ("model(x)", "model(x.T)", UserCodeError, "failed before"),
    ],
)
def test_another_script_is_an_error(old, new, error, text):
    folder = watch(script()).incident.folder
    with pytest.raises(error, match=text):
        replay(folder, script().replace(old, new))
