"""What `check` says of a script's data, with the model's own head and embedding."""

import time

import pytest
import torch
from rehearsing import line_of, rehearse

from trainvet.checks.data import sample_checks
from trainvet.commands.check import live_loaders
from trainvet.loaders.running_script import read_briefly

CLASSIFIER = """
x, y = torch.randn(60, 4), torch.randint(3, (60,))
val_x, val_y = torch.randn(26, 4), torch.randint(3, (26,))
{plant}
train_set = TensorDataset(x, y)
train_loader = DataLoader(train_set, 8)
val_loader = DataLoader(TensorDataset(val_x, val_y), 8)
{loaders}
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(2):
    {each_epoch}
    for x, y in train_loader:
        opt.zero_grad()
        F.cross_entropy(model({inputs}), {target}).backward()
        opt.step()
    model.eval()
    with torch.no_grad():
        for x, y in val_loader:
            F.cross_entropy(model(x), {target})
    model.train()
"""
LANGUAGE = """
class Tokenizer:
    def __len__(self): return {tokens}
    def convert_ids_to_tokens(self, n): return f"<extra{{n}}>"
tokenizer = Tokenizer()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe, self.head = nn.Embedding(50, 4), nn.Embedding(8, 4), nn.Linear(4, 50)
    def forward(self, ids):
        x = self.wte(ids)
        return self.head(x + self.wpe(torch.arange(ids.shape[1])))
ids = torch.randint(50, (40, {length}))
{plant}
def collate(rows):
    return {{"input_ids": torch.tensor([row["input_ids"] for row in rows]){mend}}}
loader = DataLoader([{{"input_ids": row}} for row in ids.tolist()], 4, collate_fn=collate)
model = Net()
opt = torch.optim.SGD(model.parameters(), 0.1)
for batch in loader:
    ids = batch["input_ids"].to("cpu")
    opt.zero_grad()
    F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].reshape(-1) % 50).backward()
    opt.step()
"""


@pytest.fixture(autouse=True)
def _time_to_read_all(monkeypatch):
    monkeypatch.setattr(live_loaders, "TRAINING_SECONDS", 60)
    monkeypatch.setattr(live_loaders, "EVALUATION_SECONDS", 60)


def classifier(**parts):
    usual = {"plant": "", "loaders": "", "each_epoch": "pass", "inputs": "x", "target": "y.long()"}
    return CLASSIFIER.format(**usual | parts)


def language(**parts):
    return LANGUAGE.format(**{"plant": "", "mend": "", "tokens": 50, "length": 9} | parts)


def alarms(source):
    findings = rehearse(source, steps=4, audits=True).findings
    return [f for f in findings if f.severity != "note" and f.code != "script-error"]


def test_a_healthy_script_is_read_in_full_and_hears_of_no_option_of_audit():
    result = rehearse(classifier(), steps=4, audits=True)
    assert not result.findings
    assert result.answer.samples_read == 86
    assert not [
        skip for skip in result.skipped if "--classes" in skip.reason or "of" in skip.check.split()
    ]


def test_labels_beyond_the_rehearsed_batches():
    in_train, in_val = alarms(classifier(plant="y[50] = 3; val_y[25] = -1; y[51] = -100"))
    assert (in_train.code, in_train.samples, in_val.samples) == ("label-range", (50,), (25,))
    expected = "in train_loader, sample 50 has label 3, and the loss gets 3 classes, 0 to 2"
    assert in_train.message == expected
    assert "ignore_index=-1" in in_val.hint


def test_a_label_in_a_rehearsed_batch_is_told_once_with_its_line():
    (found,) = alarms(source := classifier(plant="y[10] = 7"))
    assert (found.code, found.samples, found.step) == ("label-range", (10,), 1)
    assert found.origin.line == line_of(source, ").backward()")


def test_a_label_without_a_loader():
    source = """
    model = nn.Linear(4, 3)
    F.nll_loss(model(torch.ones(2, 4)).log_softmax(1), torch.tensor([0, 3])).backward()
    """
    (found,) = alarms(source)
    assert found.message.startswith("in step 0, the batch has label 3")


@pytest.mark.parametrize(
    ("plant", "target"),
    [
        ("y += 1; val_y += 1", "y - 1"),
        ("y[50] = 255", "y.masked_fill_(y == 255, -100)"),
        ("y[50] = 255", "y, ignore_index=255"),
    ],
)
def test_labels_that_the_loop_deals_with(plant, target):
    assert not alarms(classifier(plant=plant, target=target))


@pytest.mark.parametrize("sample", [5, 30], ids=["rehearsed", "later"])
def test_a_token_beyond_the_embedding(sample):
    (found,) = alarms(language(plant=f"ids[{sample}, 2] = 51", tokens=52))
    assert (found.code, found.samples) == ("token-range", (sample,))
    assert "has token 51 ('<extra51>'), and `wte` has 50 rows" in found.message
    assert "resize_token_embeddings" in found.hint


def test_a_token_that_the_collate_function_mends_and_a_larger_tokenizer():
    source = language(plant="ids[30, 2] = 51", mend=".clamp(max=49)", tokens=52)
    (found,) = (
        f for f in rehearse(source, steps=3, audits=True).findings if f.code == "token-range"
    )
    assert (found.severity, found.samples) == ("note", None)


def test_a_position_embedding_that_is_too_short():
    (found,) = alarms(source := language(length=12))
    assert "needs position 10, and `wpe` has only 0 to 7" in found.message
    assert found.origin.line == line_of(source, "self.wpe(torch")


def test_a_leak_names_both_loaders():
    (found,) = alarms(classifier(plant="val_x[20] = x[45]"))
    assert found.message.startswith("val_loader[20] equals train_loader[45]")
    assert "--" not in found.hint


@pytest.mark.parametrize(
    ("name", "codes"), [("val_loader", ["leak"]), ("train_eval_loader", []), ("eval_loader", [])]
)
def test_a_second_loader_over_the_training_set(name, codes):
    source = classifier(loaders="val_loader = DataLoader(train_set, 8)").replace("val_loader", name)
    assert [finding.code for finding in alarms(source)] == codes


@pytest.mark.parametrize(
    ("each_epoch", "severities"), [("pass", ["warning"]), ("sampler.set_epoch(epoch)", [])]
)
def test_the_run_shows_whether_set_epoch_is_called(each_epoch, severities):
    loaders = (
        "sampler = torch.utils.data.DistributedSampler(train_set, 2, 0)\n"
        "train_loader = DataLoader(train_set, 8, sampler=sampler, drop_last=True)"
    )
    findings = rehearse(
        classifier(loaders=loaders, each_epoch=each_epoch), steps=4, audits=True
    ).findings
    assert [(f.code, f.severity) for f in findings] == [("epoch-repeats", s) for s in severities]


def test_missing_values_that_the_loop_fills_in():
    source = classifier(plant="x[::5, 0] = torch.nan", inputs="x.nan_to_num()")
    assert not alarms(source)


@pytest.mark.parametrize("rows", ["ONCE", "((x[i], y[i]) for i in torch.randint(60, (400,)))"])
def test_a_stream_that_is_used_up_or_draws_at_random(rows, monkeypatch):
    monkeypatch.setattr("trainvet.loaders.running_script._MAX_SAMPLES", 64)
    loaders = (
        "ONCE = iter(list(zip(x, y))[:48])\n"
        "class Stream(torch.utils.data.IterableDataset):\n"
        f"    def __iter__(self, x=x, y=y): return {rows}\n"
        "train_loader = DataLoader(Stream(), 8)"
    )
    assert not alarms(classifier(loaders=loaders))


def test_reading_ends_within_a_batch_when_the_time_is_up():
    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.002)
            return torch.ones(2)

    loader = torch.utils.data.DataLoader(Slow(range(1000)), 500)
    read = read_briefly(loader, "loader", "train", sample_checks(), (), seconds=0.001)
    assert (read.checked, read.total, read.is_complete) == (4, 1000, False)


def test_a_large_dataset_is_read_in_part_but_its_stored_labels_in_full(monkeypatch):
    monkeypatch.setattr("trainvet.loaders.running_script._MAX_SAMPLES", 16)
    loaders = "train_loader = DataLoader(torch.utils.data.Subset(train_set, range(10, 60)), 8)"
    source = classifier(plant="y[57] = 3; y[3] = 9", loaders=loaders)
    result = rehearse(source, steps=4, audits=True)
    assert [(f.code, f.samples) for f in result.findings] == [("label-range", (47,))]
    (reason,) = (skip.reason for skip in result.skipped if "loader" in skip.check + skip.reason)
    assert reason.startswith("only 17 of 50 in train_loader and 16 of 26 in val_loader were read")


@pytest.mark.parametrize(("plant", "samples"), [("val_y[25] = 3", [(25,)]), ("val_y += 3", [])])
def test_validation_labels_that_reach_no_loss(plant, samples):
    source = classifier(plant=plant).replace(
        "F.cross_entropy(model(x), y.long())\n", "model(x).argmax(1) == y\n"
    )
    assert [finding.samples for finding in alarms(source)] == samples


def with_loss(loss, plant):
    return classifier(plant=plant).replace("F.cross_entropy(model(x), y.long())", loss)


BINARY = "F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float(){})"


@pytest.mark.parametrize(
    ("loss", "plant", "text"),
    [
        ("(F.one_hot(y, 3) * model(x)).sum()", "y[59] = 3", "label 3, and one_hot gets 3 classes"),
        ("model(x).gather(1, y[:, None]).sum()", "y[59] = -1", "label -1, and gather gets 3"),
        (BINARY.format(""), "y %= 2; val_y %= 2; y[59] = 255", "target 255, and a binary loss"),
    ],
)
def test_labels_of_other_losses(loss, plant, text):
    (found,) = alarms(with_loss(loss, plant))
    assert (found.code, found.samples) == ("label-range", (59,))
    assert text in found.message


@pytest.mark.parametrize(("mask", "codes"), [("", ["label-range"]), (", y >= 0", [])])
def test_targets_of_minus_one_in_a_binary_loss(mask, codes):
    source = with_loss(BINARY.format(mask), "y, val_y = y % 2 * 2 - 1, val_y % 2 * 2 - 1")
    assert [finding.code for finding in alarms(source)] == codes


def test_a_number_of_classes_that_changes_is_no_limit():
    source = with_loss("F.cross_entropy(model(x).repeat(1, int(y.max()) + 1), y)", "")
    assert not alarms(source.replace("\ntrain_set", "y[:] = 0; y[0] = 1; y[59] = 9\ntrain_set"))


def test_one_fault_of_many_samples_is_one_finding():
    source = language(plant="ids[30:33, 2] = 50").replace(" % 50", "")
    (found,) = alarms(source)
    assert (found.code, found.samples) == ("token-range", (30, 31, 32))
    assert found.message.endswith("; likewise samples 31, 32")


@pytest.mark.parametrize(
    "parts",
    [
        {"plant": "x, val_x = x.sign(), val_x.sign()"},
        {
            "loaders": "class Noise(list):\n"
            "    def __getitem__(self, index): return torch.randn(4), 0\n"
            "train_loader, val_loader = (DataLoader(Noise(range(n)), 8) for n in (40, 8))"
        },
    ],
    ids=["few distinct rows", "drawn on the fly"],
)
def test_made_up_data_has_no_copies(parts):
    assert not alarms(classifier(**parts))


def test_ids_that_the_model_changes_count_as_not_checked():
    result = rehearse(language().replace("wte(ids)", "wte(ids // 2)"), steps=2, audits=True)
    assert "token-range of loader" in [skip.check for skip in result.skipped]


@pytest.mark.parametrize(("user", "samples"), [(4, []), (5, [(38,)])])
def test_each_column_is_judged_by_its_own_embedding(user, samples):
    source = f"""
    pairs = torch.stack([torch.arange(40) % 5, torch.arange(40)], 1)
    pairs[38, 0] = {user}
    tables = nn.ModuleList([nn.Embedding(5, 2), nn.Embedding(40, 2)])
    opt = torch.optim.SGD(tables.parameters(), 0.1)
    for (x,) in DataLoader(TensorDataset(pairs), 4):
        opt.zero_grad(); (tables[0](x[:, 0]) * tables[1](x[:, 1])).sum().backward(); opt.step()
    """
    assert [finding.samples for finding in alarms(source)] == samples


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loaders_of_make_loaders_are_seen_as_the_script_sees_them(workers):
    loaders = f"""
from trainvet.training import make_loaders
class Noisy(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.randn(4) / 50, self.tensors[1][index]
made = make_loaders(train_set, Noisy(val_x, val_y), batch_size=8, workers={workers})
train_loader, val_loader = made.train, made.val
"""
    result = rehearse(classifier(loaders=loaders), steps=4, audits=True)
    described = [(row["split"], row["dataset_len"]) for row in result.to_dict()["loaders"]]
    assert described == [("train", 60), ("val", 26)]
    assert [(f.code, f.severity) for f in result.findings] == [("random-eval", "note")]
