"""The catalogue: its page, its rules, and that a new check takes one file."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT

import trainvet
from trainvet.checks import files
from trainvet.findings import CheckGroup, FindingType
from trainvet.findings.catalogue import finding_types, groups

# The example of the manual.
ALL_ZERO = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text())[1]


@pytest.fixture
def add_check(tmp_path, monkeypatch):
    """Puts a module among the checks of files, for one test."""

    def add(source):
        (tmp_path / "toy.py").write_text(source)
        monkeypatch.setattr(files, "__path__", [*files.__path__, str(tmp_path)])
        old = files.CHECKS
        new = CheckGroup(old.package, old.title, subjects=old.subjects, order=old.order)
        monkeypatch.setattr(files, "CHECKS", new)

    yield add
    sys.modules.pop("trainvet.checks.files.toy", None)


def test_the_page_is_the_catalogue(request):
    script = runpy.run_path(str(ROOT / "scripts/make_findings_page.py"))
    if request.config.getoption("--update-docs"):
        script["PAGE"].write_text(script["page"]())
    assert script["PAGE"].read_text() == script["page"]()


def test_each_code_is_declared_once():
    codes = [entry.code for entry in set(finding_types())]
    assert len(codes) == len(set(codes)) >= 40


def test_every_group_has_checks():
    assert all(group.checks for group in groups())


def test_the_catalogue_loads_without_torch_or_numpy():
    code = (
        "import sys; from trainvet.findings.catalogue import finding_types; list(finding_types());"
        "print({'torch', 'numpy'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr


def test_findings_are_made_through_the_catalogue():
    source = Path(trainvet.__file__).parent
    makers = {
        path.relative_to(source).as_posix()
        for path in source.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Finding"
    }
    # A scan rebuilds the findings that its journal stored.
    assert {name for name in makers if not name.startswith("commands/scan/")} == {
        "findings/catalogue.py"
    }


def test_a_severity_must_be_declared():
    entry = FindingType("toy", "warning", cause="", cure="Fix it.", note="it is small")
    assert (entry("x").severity, entry("x").hint) == ("warning", "Fix it.")
    assert entry("x", severity="note").severity == "note"
    with pytest.raises(ValueError, match="error"):
        entry("x", severity="error")


def test_a_new_check_is_one_file(add_check):
    batch = {"a": torch.zeros(3), "b": torch.ones(3), "c": torch.ones(3, device="meta")}
    assert not trainvet.show(batch).findings
    add_check(ALL_ZERO)
    result = trainvet.show(batch)
    assert [(f.code, f.path, f.hint) for f in result.findings] == [
        ("all-zero", ("a",), "Initialise it.")
    ]
    assert "all-zero" in [entry.check for entry in result.skipped]
    assert not trainvet.show(batch, ignore="all-zero").findings
    assert not trainvet.info(batch).findings  # which reads no values


def test_a_check_that_could_never_run_is_refused(add_check):
    add_check(ALL_ZERO.replace("contents: Contents", "contents: 'Run'"))
    with pytest.raises(TypeError, match="all_zero takes Run"):
        trainvet.show({})
