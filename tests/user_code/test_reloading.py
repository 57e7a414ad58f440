"""A target is read again once it, or a module that it imports, is edited."""

import importlib
import os
import pickle
import sys
from pathlib import Path

import pytest

from trainvet import TrainvetError
from trainvet.user_code.calling import build_target
from trainvet.user_code.target_options import TargetOptions


@pytest.fixture(autouse=True)
def with_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


def value(spec):
    return build_target(spec, TargetOptions()).value


def edit(name, old, new):
    """Keep the file's time, as an edit within the same second does for Python's bytecode."""
    before = os.stat(name)
    Path(name).write_text(Path(name).read_text().replace(old, new))
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("spec", "files"),
    [
        ("job.py:x", {"job.py": "x = 1"}),
        ("job:x", {"job.py": "x = 1"}),
        ("my-job.v2.py:x", {"my-job.v2.py": "x = 1"}),
        ("job.py:x", {"b.py": "x = 1", "a.py": "from b import x", "job.py": "from a import x"}),
        ("job.py:x", {"a.py": "n = 1", "job.py": "def x():\n from a import n\n return n"}),
        ("job.py:x", {"loose/a.py": "x = 1", "job.py": "from loose import a; x = a.x"}),
        ("run/job.py:x", {"a.py": "x = 1", "run/job.py": "from a import x"}),
        ("p/job.py:x", {"p/__init__.py": "x = 1", "p/job.py": "from . import x"}),
        (
            "job.py:x",
            {"lib/a.py": "x = 1", "job.py": "import sys; sys.path += ['lib']; from a import x"},
        ),
        (
            "job.py:x",
            {
                "job.py": "from registry import names; names += ['net']; x = 1 * len(names)",
                "registry.py": "names = []",
            },
        ),
    ],
)
def test_an_edit_is_seen(project, spec, files):
    project(files)
    assert value(spec) == 1
    edit(next(iter(files)), "1", "2")
    assert value(spec) == 2


def test_without_an_edit_classes_stay_the_same(project):
    project({"job.py": "class Photos: ...", "other.py": "x = 1"})
    first = value("job.py:Photos")
    value("other.py:x")
    assert type(value("job.py:Photos")) is type(first) is type(pickle.loads(pickle.dumps(first)))


def test_a_fixed_error_is_seen(project):
    project({"job.py": "x = 4 / 0"})
    with pytest.raises(TrainvetError, match="ZeroDivisionError"):
        value("job.py:x")
    edit("job.py", "0", "2")
    assert value("job.py:x") == 2


def test_a_module_that_the_caller_imported_and_then_edited(project, monkeypatch):
    project({"job.py": "x = 1"})
    monkeypatch.syspath_prepend(os.getcwd())
    bytecode = importlib.import_module("job").__spec__.cached
    os.utime(bytecode, (0, 0))
    project({"job.py": "x = 2"})
    assert value("job.py:x") == 2


def test_two_projects_with_modules_of_one_name(project):
    for folder in ("one", "two"):
        project({f"{folder}/job.py": "from a import x", f"{folder}/a.py": f"x = {folder!r}"})
    for folder in ("one", "../two", "../one"):
        os.chdir(folder)
        assert value("job.py:x") == folder[-3:]
