"""What has been released stays: later work may only add to it. Uses public names alone.

Each section observes the program, and yields (subject, fact). Every fact in the fixture must still
be observed. A bare `name` is also met by `name=anything`. `needs name` works the other way round:
a released subject may drop such a fact, and may not gain one.

At a release, run this file as a script. It adds the new facts, and refuses if any is broken.
"""

import contextlib
import gzip
import inspect
import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import click
import h5py
import pytest
import torch
from helpers import ROOT, SCHEMA, run, run_json

import trainvet
from trainvet import events, training
from trainvet.cli.main import program

FIXTURE = ROOT / "tests/fixtures/released_surface.json"
CHECKPOINT, RUN = ROOT / "examples/checkpoint.pt", ROOT / "examples/diverging_run"
CONSTRUCTED = ("TrainvetError", "Finding", "Collection", "EventDataset", "Preset")
METHODS = ("to_dict", "to_text", "to_html", "save_html", "numpy", "to", "pin_memory", "labels")
TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}
LIMITS = "DEPTH NODES OPCODES PATH_TEXT HEADER HELD EXPANSION STALL WORK"


def literal(value):
    if type(value) is float and value.is_integer():
        return repr(int(value))
    is_plain = value is None or isinstance(value, int | float | str | tuple)
    return repr(value) if is_plain else "DEFAULT_PRESET" if value is events.DEFAULT_PRESET else "?"


def parameters(subject, function):
    taken = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield subject, "callable"
    for place, p in enumerate(taken):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield subject, f"{place}: *" if p.kind is p.VAR_POSITIONAL else "**"
            continue
        if p.kind is not p.KEYWORD_ONLY:
            yield subject, f"{place}: {p.name}"
        name = p.name + "/" * (p.kind is p.POSITIONAL_ONLY)
        yield subject, name if p.default is p.empty else f"{name}={literal(p.default)}"
        if p.default is p.empty:
            yield subject, f"needs {p.name}"


def signatures():
    for module in (trainvet, training, events):
        for name in module.__all__:
            thing, subject = getattr(module, name), f"{module.__name__}.{name}"
            yield module.__name__, name
            if name in CONSTRUCTED or (callable(thing) and not inspect.isclass(thing)):
                yield from parameters(subject, thing)
            for method in METHODS if inspect.isclass(thing) else ():
                if callable(getattr(thing, method, None)):
                    yield from parameters(f"{subject}.{method}", getattr(thing, method))
            if hasattr(thing, "_fields"):  # whole, since one more field breaks unpacking
                yield subject, f"unpacks as {', '.join(thing._fields)}"


def command_line():
    context = click.Context(program, **program.context_settings)
    commands = {name: program.get_command(context, name) for name in program.list_commands(context)}
    for name, command in {"trainvet": program, **commands}.items():
        for place, p in enumerate(command.params):
            if isinstance(p, click.Argument):
                place = sum(isinstance(q, click.Argument) for q in command.params[:place])
                flags, shape = [f"argument {place}"], "many" if p.nargs < 0 else "one"
            else:
                flags, shape = p.opts + p.secondary_opts, "flag" if p.is_flag else f"{p.nargs}"
                shape += " value" * (not p.is_flag) + ", repeats" * p.multiple
            if (default := p.to_info_dict()["default"]) not in (None, "", ()):
                shape += f", default {literal(default)}" * (default is not False)
            for flag in flags:
                yield name, f"{flag}={shape}"
                yield from ((name, f"{flag} is {other}") for other in flags if other < flag)
                for text in (*getattr(p.type, "choices", ()), "-1", "0", "1", "0.5", "all"):
                    with contextlib.suppress(click.BadParameter):
                        if p.type.name not in ("text", "path", "boolean"):
                            p.type.convert(text, p, context)
                            yield name, f"{flag} takes {text}"
            if p.required:
                yield name, f"needs {flags[-1]}"
        own = click.Context(command, context, **command.context_settings)
        yield from ((name, flag) for flag in command.get_help_option_names(own))


def described(subject, node, within=()):
    """The schema by the places in a document, whatever its definitions are called."""
    for part in alternatives(node):
        if any(part is outer for outer in within):
            continue
        inside = (*within, part)
        yield from ((subject, f"{name} always") for name in part.get("required", ()))
        members = {"[]": part.get("items"), "*": part.get("additionalProperties")}
        for name, member in {**part.get("properties", {}), **members}.items():
            if isinstance(member, dict):
                forms = list(alternatives(member))
                kinds = [form.get("type", []) for form in forms]
                kinds = sorted(
                    {k for kind in kinds for k in ([kind] if kind == str(kind) else kind)}
                )
                yield subject, f"{name}={'|'.join(kinds)}".rstrip("=")
                for form in forms:
                    for value in form.get("enum", [form["const"]] if "const" in form else ()):
                        yield subject, f"{name} may be {value}"
                yield from described(f"{subject}.{name}".replace(".[]", "[]"), member, inside)


def alternatives(node):
    yield node
    parts = [*node.get("allOf", ()), *node.get("anyOf", ()), *node.get("oneOf", ())]
    if "$ref" in node:
        parts.append(SCHEMA.schema["$defs"][node["$ref"].split("/")[-1]])
    if "then" in node and "command" not in node["if"].get("properties", ()):
        parts.append(node["then"])
    for part in parts:
        yield from alternatives(part)


def schema():
    yield from described("all", SCHEMA.schema)
    for part in alternatives(SCHEMA.schema):
        if command := part.get("if", {}).get("properties", {}).get("command"):
            yield from described(command["const"], part["then"])


def fields(subject, value):
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{subject}[]", item)
    for name, item in value.items() if isinstance(value, dict) else ():
        yield subject, name if item is None else f"{name}={TYPES.get(type(item), 'number')}"
        again = subject.endswith(f".{name}[]")  # a tree's deeper levels count as its first
        if name != "options":  # an optimizer's, which are torch's to change
            yield from fields(subject[:-2] if again else f"{subject}.{name}", item)


def attributes(subject, thing, document):
    """The JSON's fields that are attributes too."""
    if isinstance(document, list) and isinstance(thing, list | tuple):
        for pair in zip(thing, document, strict=False):
            yield from attributes(f"{subject}[]", *pair)
    elif isinstance(document, dict) and isinstance(thing, dict):
        yield subject, "is a dict"
    for name in document if isinstance(document, dict) and not isinstance(thing, dict) else ():
        if name != "tree" and hasattr(thing, name):
            value = getattr(thing, name)
            yield subject, name + "=tuple" * (type(value) is tuple)
            yield from attributes(f"{subject}.{name}", value, document[name])


def loader(config=None, size=8):
    images = torch.arange(size * 192.0).reshape(size, 3, 8, 8) / (size * 192)
    images[1, 0, 0, 0] = torch.nan
    samples = [{"image": image, "label": n % 3} for n, image in enumerate(images)]
    return dict.fromkeys(("train", "val"), torch.utils.data.DataLoader(samples, 4))


def set_up(config=None, size=2):
    model = torch.nn.Sequential(torch.nn.Linear(2, size), torch.nn.LayerNorm(size))
    optimizer = training.make_optimizer(model, "adamw", 0.1, weight_decay=0.1)
    scheduler = training.make_schedule(optimizer, "flat+cos", epochs=2, steps_per_epoch=5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def results():
    saved, weights = set_up(), set_up()["model"].state_dict()
    training.save("run.pt", **saved, epoch=1, step=5, metrics={"loss": 1.5}, settings={"lr": 0.1})
    wrapped, ones = {f"module.{key}": value for key, value in weights.items()}, torch.ones(2)
    Path("cut.pt").write_bytes(CHECKPOINT.read_bytes()[:4000])
    options = {"config": {"a": 1}, "set": {"a": 2}, "config_base": {"a": 0}, "split": "train"}
    options |= {"args": {"size": 8}, "batch_size": 4, "workers": 0, "seed": 1, "debug": True}
    options |= {"python_path": ["."]}
    old = {"w": ones, "shape": ones, "gone": ones, "n": 1}
    odd = {"a": ones, "b": ones, "c": [0.5] * 99, "d": torch.eye(2).to_sparse(), "e": weights}
    odd |= {"f": torch.nn.Parameter(ones * 2), "g": torch.ones(2, device="meta"), "h": weights}
    for result in (
        *map(trainvet.show, (CHECKPOINT, "cut.pt", odd)),
        trainvet.scan(ROOT / "examples/batches", per_channel=True),
        trainvet.extract("cut.pt", "out.safetensors"),
        *map(trainvet.info, ("run.pt", RUN)),
        trainvet.compare(RUN, deep=True),
        trainvet.diff(old, {"w": ones * 2, "shape": torch.ones(3), "new": ones, "n": 2}),
        trainvet.diff(weights, wrapped),
        trainvet.diff("run.pt", weights),
        trainvet.trace(loader, then=[lambda batch: batch["image"] / 0], save="b.pt", **options),
        trainvet.audit(loader, classes=2, **options),
        trainvet.view(loader, output="sheet.png", **options),
        trainvet.plan(set_up, epochs=2, steps_per_epoch=5, **options),
        trainvet.dryload("run.pt", set_up, **options),
        trainvet.dryload("run.pt", set_up),
        trainvet.dryload(wrapped, set_up),
    ):
        document = json.loads(json.dumps(result.to_dict()))
        in_json = fields(f"JSON of {document['command']}", document)
        for subject, fact in (*in_json, *attributes(type(result).__name__, result, document)):
            # Pooled, since a command may come to find or to skip less.
            yield re.sub(r"\w+(?=\.(findings|skipped)\[)", "any", subject), fact
    yield from (("options of every function with a target", name) for name in options)
    yield from fields("JSON of a failure", run_json("show", "absent.pt")[1])

    rows = [[40, 0, 0, 0, 0, 22, 0]]
    events.write_events("events", [{"pfcands": rows, "matrix_element_gen_particles": rows}])
    batch, tree = events.collate([events.EventDataset("events")[0]]), trainvet.load(CHECKPOINT)
    finding, shown = trainvet.Finding("nan", "note", "", ""), trainvet.show(CHECKPOINT)
    for subject, thing, names in (
        ("Finding", finding, "code severity message hint path file index samples batch stage"),
        ("TrainvetError", trainvet.TrainvetError("io", ""), "code message hint file"),
        ("ShowResult.tensors[]", shown.tensors[0], "path dtype shape device stats unreadable"),
        ("load()", tree, "type_name keys values items get"),
        ("Tensor", tree["model"]["fc.bias"], "dtype shape device size"),
        ("Resumed", training.resume("run.pt", **set_up()), "epoch step metrics settings"),
        ("make_schedule()", saved["scheduler"], "unit"),
        ("EventBatch", batch, "keys __len__ __getitem__"),
        ("Event", batch[0], "keys __getitem__"),
        ("Collection", batch["pfcands"], "pt columns n_events offsets event eta_phi four_momenta"),
        ("Labels", batch.labels(), "nearest center labels center_eta_phi center_event"),
        ("Labels", batch.labels(), "center_four_momenta"),
        ("Loss", events.condensation_loss(torch.ones(1, 4), [0], [0]), "total parts"),
        ("Preset", events.DEFAULT_PRESET, "columns optional cuts points centers"),
    ):
        yield from ((subject, name) for name in names.split() if hasattr(thing, name))


def code_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except trainvet.TrainvetError as error:
        return error.code
    return None


def codes():
    for code in re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/findings.md").read_text(), re.M):
        if code_of(trainvet.show, {}, ignore=[code, f"{code}:a/*"]) is None:
            yield "findings", code
    Path("empty").mkdir()
    Path("noise.pt").write_bytes(b"\xfe\x01\x02\x03" * 99)
    Path("page.pt").write_text("<!DOCTYPE html><html></html>")
    Path("cut.pt").write_bytes(CHECKPOINT.read_bytes()[:100])
    Path("model.gguf").write_bytes(b"GGUF" + bytes(99))
    events.write_events("events", one_event := [{"a": [[1.0]]}])
    for case, code in {
        "an absent file": code_of(trainvet.show, "absent.pt"),
        "an empty folder": code_of(trainvet.show, "empty"),
        "noise": code_of(trainvet.show, "noise.pt"),
        "a web page": code_of(trainvet.show, "page.pt"),
        "a file cut in its index": code_of(trainvet.show, "cut.pt"),
        "GGUF": code_of(trainvet.show, "model.gguf"),
        "an unknown finding": code_of(trainvet.show, {}, ignore="absent"),
        "an idle glob": code_of(trainvet.show, CHECKPOINT, only="absent"),
        "an empty run": code_of(trainvet.compare, "empty"),
        "nothing to extract": code_of(trainvet.extract, {"a": 1}, "out.safetensors"),
        "no place to write": code_of(trainvet.extract, CHECKPOINT, "absent/out.safetensors"),
        "no picture": code_of(trainvet.view, {"a": 1}),
        "an absent name": code_of(trainvet.trace, "json:absent"),
        "a target that raises": code_of(trainvet.trace, lambda: 1 / 0),
        "no batch": code_of(trainvet.trace, torch.utils.data.DataLoader([])),
        "an absent field": code_of(trainvet.trace, loader, config={"a": 1}, set={"b": 1}),
        "other weights": code_of(training.load_weights, set_up()["model"], CHECKPOINT),
        "events written twice": code_of(events.write_events, "events", one_event),
    }.items():
        yield "errors", f"{case}={code}"


def environment():
    Path("a.pt.gz").write_bytes(gzip.compress(CHECKPOINT.read_bytes()))
    trainvet.extract(CHECKPOINT, "a.safetensors")
    with h5py.File("a.h5", "w") as file:
        file["a"] = [1.0]
    for name in ("TRAINVET_THREADS", *(f"TRAINVET_MAX_{limit}" for limit in LIMITS.split())):
        with mock.patch.dict(os.environ, {name: "many"}):
            if any(
                code_of(trainvet.show, f) == "usage" for f in ("a.pt.gz", "a.safetensors", "a.h5")
            ):
                yield "read", name
    with mock.patch.dict(os.environ, TRAINVET_MAX_OPCODES="1"):
        yield "errors", f"over a limit={code_of(trainvet.show, CHECKPOINT)}"
    torch.save(loader()["val"].dataset[0], "image.pt")
    plain = dict.fromkeys(("COLUMNS", "FORCE_COLOR", "COLORTERM", "NO_COLOR"), "")
    env, show, view = {**plain, "LC_ALL": "C.UTF-8"}, ("show", CHECKPOINT), ("view", "image.pt")
    for name, value, command in (
        ("COLUMNS", "60", show),
        ("FORCE_COLOR", "1", show),
        ("COLORTERM", "truecolor", view),
        ("NO_COLOR", "1", show),
        ("_TRAINVET_COMPLETE", "zsh_source", show),
    ):
        before, env = run(*command, env=env).stdout, {**env, name: value}
        if run(*command, env=env).stdout != before:
            yield "read", name


def exit_statuses():
    torch.save({"a": torch.ones(1)}, "sound.pt")
    torch.save({"a": torch.zeros(1)}, "other.pt")
    torch.save({"a": torch.tensor([torch.nan])}, "warning.pt")
    Path("error.pt").write_bytes(CHECKPOINT.read_bytes())
    Path("stop.py").write_text("def data():\n    raise KeyboardInterrupt\n")
    lines = ["show sound.pt --fail-on warning", "show warning.pt", "show error.pt"]
    lines += ["show warning.pt --fail-on warning", "show error.pt --fail-on never"]
    lines += ["show error.pt --ignore nan", "show absent.pt --fail-on never", "show --absent"]
    lines += ["diff sound.pt sound.pt", "diff sound.pt other.pt", "trace stop.py:data"]
    lines += ["diff sound.pt other.pt --fail-on never"]
    yield from (("trainvet", f"{line}={run(*line.split()).returncode}") for line in lines)


SECTIONS = (signatures, command_line, schema, results, codes, environment, exit_statuses)


def observe(section):
    seen = defaultdict(set)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for subject, fact in section():
            seen[subject].add(fact)
    return seen


def broken(released, seen):
    for subject, facts in released.items():
        now = seen.get(subject, set())
        met = now | {fact.partition("=")[0] for fact in now}
        yield from (f"{subject}: lost {f}" for f in facts if f not in met and f[:6] != "needs ")
        yield from (f"{subject}: now {f}" for f in now if f not in facts and f[:6] == "needs ")


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.__name__)
def test_nothing_released_is_lost(section):
    faults = list(broken(json.loads(FIXTURE.read_text())[section.__name__], observe(section)))
    assert not faults, "\n".join(faults)


def extend():
    released, blocks = json.loads(FIXTURE.read_text()), []
    seen = {section.__name__: observe(section) for section in SECTIONS}
    if faults := [f for name in released for f in broken(released[name], seen.get(name, {}))]:
        sys.exit("\n".join(["Nothing was written, since this breaks the release:", *faults]))
    for name, subjects in seen.items():
        rows = (f"  {json.dumps(s)}: {json.dumps(sorted(subjects[s]))}" for s in sorted(subjects))
        rows = re.sub(r'(?=.{101})(.{1,99}",) ', "\\1\n    ", ",\n".join(rows))
        blocks.append(f'"{name}": {{\n{rows}\n}}')
    FIXTURE.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    extend()
