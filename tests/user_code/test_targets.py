"""Importing the user's code, reading configs, and calling with what is declared."""

import argparse
import codecs
import dataclasses
import enum
import signal
import sys
import textwrap
from importlib.machinery import PathFinder
from pathlib import Path

import ml_collections
import pytest
from helpers import linux_only, run_json
from omegaconf import OmegaConf

from trainvet import TrainvetError
from trainvet.user_code.calling import build_target
from trainvet.user_code.configs import load_config
from trainvet.user_code.importing import import_target, split_spec
from trainvet.user_code.target_options import TargetOptions

pytestmark = pytest.mark.usefixtures("project")


def failure(call, *arguments, **options):
    with pytest.raises(TrainvetError) as caught:
        call(*arguments, **options)
    return caught.value


def config(source, **options):
    return load_config(TargetOptions(config=source, **options))


@pytest.mark.parametrize(
    ("spec", "parts"),
    [
        (r"C:\cfg.py:f", (r"C:\cfg.py", "f")),
        (r"C:\cfg.py", (r"C:\cfg.py", None)),
        ("pkg.mod:Class.make", ("pkg.mod", "Class.make")),
        ("runs/12:30/cfg.py", ("runs/12:30/cfg.py", None)),
    ],
)
def test_specs(spec, parts):
    assert split_spec(spec) == parts


@pytest.mark.parametrize(
    "spec",
    [
        "scripts/job.py:x",
        "pkg/sub/mod.py:x",
        "pkg.sub.mod:x",
        "loose/mod.py:x",
        "a[1]/my-job.v2.py:x",
        "code.py:x",
    ],
)
def test_imports_of_siblings_and_the_project(project, spec):
    project(
        {
            "shared_lib.py": "ONE = 1",
            "scripts/beside.py": "TWO = 2",
            "scripts/job.py": "from beside import TWO; from shared_lib import ONE; x = ONE + TWO",
            "pkg/__init__.py": "TWO = 2",
            "pkg/sub/__init__.py": "",
            "pkg/sub/logging.py": "raise ImportError('must not hide the standard library')",
            "pkg/sub/mod.py": "import logging, shared_lib\nfrom .. import TWO\nx = TWO + 1",
            "loose/other.py": "x = 3",
            "loose/mod.py": "from .other import x",
            "a[1]/my-job.v2.py": "x = 3",
            "code.py": "x = 3",
        }
    )
    assert import_target(spec, TargetOptions()) == 3


def test_two_files_of_one_name(project):
    project(
        {
            "configs/run.py": "x = 'config'",
            "scripts/run.py": "x = 'script'",
            "../run.py": "x = 'far'",
        }
    )
    found = [
        import_target(f"{folder}/run.py:x", TargetOptions())
        for folder in ("configs", "scripts", "..", "configs")
    ]
    assert found == ["config", "script", "far", "config"]


def test_python_path(project):
    project({"src/lib_of_mine.py": "x = 1", "job.py": "from lib_of_mine import x"})
    assert "--python-path" in failure(import_target, "job.py:x", TargetOptions()).hint
    assert import_target("job.py:x", TargetOptions(python_path="src")) == 1


def test_a_script_does_not_get_our_arguments(project):
    project({"job.py": "import argparse; x = argparse.ArgumentParser().parse_args()"})
    assert import_target("job.py:x", TargetOptions()) == argparse.Namespace()


def test_a_function_does_not_get_our_arguments(project, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ours", "--json"])
    project({"job.py": "import sys\ndef get_config(): return {'argv': sys.argv}"})
    assert build_target("job.py:get_config", TargetOptions()).value == {"argv": ["job.py"]}
    assert config("job.py") == {"argv": ["job.py"]}
    assert build_target(lambda: sys.argv, TargetOptions()).value == ["ours", "--json"]


@linux_only
def test_under_the_command_a_target_sees_no_arguments_or_handlers(project):
    code = """
        import multiprocessing, signal, sys, numpy as np
        def check():
            assert sys.argv[1:] == []
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        check()
        def batches():
            check()
            child = multiprocessing.get_context("fork").Process(target=check)
            child.start()
            child.join()
            assert child.exitcode == 0
            yield np.arange(6.0).reshape(2, 3)
    """
    project({"job.py": code})
    status, document = run_json("audit", "job.py:batches")
    assert (status, document["findings"]) == (0, [])


def test_a_scripts_signal_handlers_do_not_stay(project):
    project({"job.py": "import signal\nx = [signal.signal(signal.SIGINT, print)]"})
    [before] = build_target("job.py:x", TargetOptions()).value
    assert signal.getsignal(signal.SIGINT) is before


def test_a_wrong_name_lists_what_there_is(project):
    project({"job.py": "from pathlib import Path\nN = 3\nclass Photos: ...\ndef get_loader(): ..."})
    assert failure(import_target, "job.py:get_loaders", TargetOptions()).hint == (
        "Did you mean get_loader? It offers Photos, get_loader."
    )
    assert "Photos" in failure(import_target, "job.py", TargetOptions()).hint
    assert failure(import_target, "jb.py:x", TargetOptions()).code == "not-found"


@pytest.mark.parametrize(
    ("code", "said", "line"),
    [
        ("def inner():\n    {}['k']\ndef make():\n    inner()", "KeyError: 'k'", "{}['k']"),
        ("def make(:", "SyntaxError", "def make(:"),
        ("import sys\nsys.exit(3)", "SystemExit: 3", "sys.exit(3)"),
    ],
)
def test_their_exception_has_their_frames_only(project, code, said, line):
    project({"job.py": code})
    error = failure(build_target, "job.py:make", TargetOptions())
    frames = [text for text in error.hint.split("\n") if text.startswith("File")]
    assert (error.code, said in error.message, line in error.hint) == ("user-code", True, True)
    assert frames and all("job.py" in frame for frame in frames)


def test_the_call_gets_what_it_declares():
    def everything(root, /, config, split, batch_size, debug, n, text, **more):
        return locals()

    args = ["root=@data.root", "n=1e-3", "text=a b", "extra=[1, None]", "flag=false"]
    options = TargetOptions(config={"data": {"root": "/d"}}, args=args, batch_size=2)
    assert build_target(everything, options).value == {
        "root": "/d",
        "config": {"data": {"root": "/d"}},
        "split": "train",
        "batch_size": 2,
        "debug": False,
        "n": 0.001,
        "text": "a b",
        "more": {"extra": [1, None], "flag": False},
    }
    assert build_target(
        lambda batch_size=7, **more: (batch_size, more), TargetOptions(debug=True)
    ).value == (
        7,
        {},
    )


def test_wrong_arguments():
    def make(root, config): ...

    assert failure(build_target, make, TargetOptions()).hint.startswith(
        "Pass --arg root=VALUE --config FILE."
    )
    assert failure(build_target, make, TargetOptions(args="rot=1")).hint.startswith(
        "Did you mean root?"
    )
    assert "--config" in failure(build_target, make, TargetOptions(args="root=@a")).hint
    assert "NAME=VALUE" in failure(build_target, make, TargetOptions(args="root")).message


TEXTS = {
    "c.yaml": "name: café\noptim:\n  lr: 1e-4\n  steps: [1, 2.5E3]\n  tag: '1e-4'\n",
    "c.json": '{"name": "café",\n"optim": {"lr": 1e-4, "steps": [1, 2.5E3], "tag": "1e-4"}}\n',
    "c.toml": 'name = "café"\n[optim]\nlr = 1e-4\nsteps = [1, 2.5E3]\ntag = "1e-4"\n',
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(name, encoding, newline):
    Path(name).write_bytes(TEXTS[name].replace("\n", newline).encode(encoding))
    read = config(name)
    assert read == {"name": "café", "optim": {"lr": 1e-4, "steps": [1, 2500.0], "tag": "1e-4"}}
    assert read.optim.lr == 1e-4


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("c.yaml", b"a: 1\n b: 2", "line 2"),
        ("c.yaml", b"a: !!python/object/apply:os.getcwd []", "line 1"),
        ("c.yaml", b"a: &x [*x]", "without end"),
        ("c.yaml", b"a: 1\nb: caf\xe9", "line 2 is not UTF-8"),
        ("c.yaml", codecs.BOM_UTF8, "holds nothing"),
        ("c.json", b'{"a": 1,\n"b"}', "line 2"),
        ("c.json", b"[1]", "holds a list"),
        ("c.json", b" \n", "holds nothing"),
        ("c.toml", b"a = 1\nb = \n", "line 2"),
        ("c.ini", b"", "not a kind of config"),
    ],
)
def test_bad_files(name, data, said):
    Path(name).write_bytes(data)
    error = failure(config, name)
    assert (error.code, error.file, said in error.message) == ("config", name, True)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(text, text) for text in ("12e4567", "1234e56", "123456e7", "1e999")],
        *[(text, float(text)) for text in ("1e5", "300e9", "12345e-6", "1.2345e6")],
    ],
)
def test_a_commit_hash_is_no_number(text, value):
    Path("c.yaml").write_text(f"read: {text}\nset: null")
    assert config("c.yaml", set=f"set={text}") == {"read": value, "set": value}


def test_python_configs(project):
    code = """
        from __future__ import annotations
        import dataclasses, defaults
        @dataclasses.dataclass
        class Config:
            size: int = defaults.SIZE
        def get_config(name="usual"):
            return Config({"usual": defaults.SIZE, "big": 9}[name])
        def tiny():
            return Config(1)
        ready = Config(2)
    """
    project({"cfg/c.py": textwrap.dedent(code), "cfg/defaults.py": "SIZE = 5"})
    assert [config(f"cfg/c.py{n}").size for n in ("", ":tiny", ":ready", ":big")] == [5, 1, 2, 9]
    assert "Did you mean tiny?" in failure(config, "cfg/c.py:tinny").hint


def test_a_configs_folder_hides_no_library(project):
    project({"cfg/c.py": "get_config = lambda: {}", "cfg/colorsys.py": "raise ImportError"})
    assert config("cfg/c.py") == {}
    assert "cfg" not in PathFinder.find_spec("colorsys").origin


class Mode(enum.Enum):
    FAST, SLOW = 1, 2


@dataclasses.dataclass(frozen=True)
class Frozen:
    lr: float
    name: str
    on: bool
    sizes: tuple


VALUES = {"lr": 0.1, "name": "a", "on": True, "sizes": (1, 2)}
KINDS = {
    "dict": lambda: {"run": dict(VALUES)},
    "ConfigDict": lambda: ml_collections.ConfigDict({"run": VALUES}),
    "Namespace": lambda: argparse.Namespace(run=argparse.Namespace(**VALUES)),
    "frozen dataclass": lambda: {"run": Frozen(**VALUES)},
    "OmegaConf": lambda: OmegaConf.create({"run": VALUES}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_set(kind):
    def read(whole):
        run = whole["run"] if isinstance(whole, dict) else whole.run
        lr, name, on, sizes = (run[k] if isinstance(run, dict) else getattr(run, k) for k in VALUES)
        return repr((lr, name, on, tuple(sizes)))

    original = KINDS[kind]()
    changed = config(original, set=["run.lr=1", "run.name=007", "run.on=false", "run.sizes=(1, 5)"])
    assert read(changed) == "(1.0, '007', False, (1, 5))"
    assert read(original) == "(0.1, 'a', True, (1, 2))"
    assert failure(config, original, set="run.lrr=1").hint.startswith("Did you mean lr? run has")
    assert "is no float" in failure(config, original, set="run.lr=fast").message


def test_set_on_rarer_values():
    assert config({"sizes": (1, [2, 3])}, set=["sizes.0=5", "sizes.1.1=6"]) == {
        "sizes": (5, [2, 6])
    }
    Path("c.yaml").write_text("a: &x {n: 1}\nb: *x\nloss.weight: 1\n")
    assert config("c.yaml", set=["a.n=2", "loss.weight=3"]) == {
        "a": {"n": 2},
        "b": {"n": 1},
        "loss.weight": 3,
    }
    changed = config({"mode": Mode.FAST, "root": Path("a")}, set=["mode=SLOW", "root=b"])
    assert changed == {"mode": Mode.SLOW, "root": Path("b")}
    assert "refuses" in failure(config, ml_collections.ConfigDict({"n": 1}), set="n=1.5").message


def test_base_lists_missing_keys():
    base = ml_collections.ConfigDict({"a": 1, "data": {"size": 1, "deep": {"x": 1}}, "opt": None})
    whole = {"a": 2, "data": {"size": 2, "deep": {"x": 2}}, "opt": {"lr": 1}, "more": 1}
    assert config(whole, config_base=base) == whole
    error = failure(config, {"data": {"size": 2, "deep": 0}, "opt": 1}, config_base=base)
    assert error.message == "the config lacks 2 keys of its base: a, data.deep.x"
