"""What the manual shows is what the product does."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, run

import trainvet
from trainvet.core import limits

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OUTPUT = re.compile(r"(<!-- output of: trainvet (.*) -->\n```text\n)((?s:.*?))(?=```)")
# What a run measures depends on the machine, and on the dropout masks of this build of torch.
MEASURED = re.compile(
    r"\d+% of the time|last\.pt, \S+ kB|(?<=learning rate\n)(?:.+\n){7}(?=\nfiles)"
    r"|Its loss is [\d.]+|(?<=before step 61\n)(?:.+\n){2}"
)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if OUTPUT.search(p.read_text())], ids=lambda p: p.name
)
def test_shown_output_is_real(page, request, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    def real(match):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        done = run(*shlex.split(match[2]), cwd=tmp_path, env={"COLUMNS": "100", "PATH": path})
        text = done.stderr if match[2].startswith("watch") else done.stdout
        is_as_shown = MEASURED.sub("", text) == MEASURED.sub("", match[3])
        return match[0] if is_as_shown else match[1] + text

    renewed = OUTPUT.sub(real, page.read_text())
    if request.config.getoption("--update-docs"):
        page.write_text(renewed)
    assert page.read_text() == renewed


def test_python_examples(monkeypatch):
    monkeypatch.chdir(ROOT)
    failed, attempted = doctest.testfile(str(ROOT / "docs/python.md"), module_relative=False)
    assert attempted and not failed
    for name in filter(str.islower, trainvet.__all__):
        function = getattr(trainvet, name)
        (test,) = doctest.DocTestFinder().find(function, globs={name: function, "os": os})
        failed, attempted = doctest.DocTestRunner().run(test)
        assert attempted and not failed, name


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text(errors="replace")
            headings = [
                title.lower().replace(" ", "-")
                for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
            ]
            assert not anchor or anchor in headings, (page.name, target, anchor)


def test_limits_are_as_stated():
    stated = dict(
        re.findall(r"`(TRAINVET_MAX_\w+)` \| ([\d,]+)", (ROOT / "docs/formats.md").read_text())
    )
    real = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert stated == {limit.variable: f"{limit.default:,}" for limit in real}


@pytest.mark.parametrize("command", sorted(set(filter(str.islower, trainvet.__all__)) - {"load"}))
def test_help_has_an_example(command):
    assert f"  trainvet {command} " in run(command, "--help").stdout


def test_help_and_the_readme_have_each_command_under_the_same_heading():
    in_help = re.findall(r"^(\w[\w ]+):\n((?:  \w.*\n)+)", run("--help").stdout, re.MULTILINE)
    in_readme = dict(re.findall(r"^## (.*)\n((?s:.*?))(?=^## )", PAGES[0].read_text(), re.M))
    listed = []
    for heading, rows in in_help:
        listed += (names := [row.split()[0] for row in rows.splitlines()])
        assert re.findall(r"^\| \[`trainvet (\w+)", in_readme[heading], re.MULTILINE) == names
    assert {*listed, "load"} == set(filter(str.islower, trainvet.__all__))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("trainvet sc", "plain,scan"),
        ("trainvet audit --against-", "plain,--against-split"),
        ("trainvet show --fail-on w", "plain,warning"),
        ("trainvet view ex", "file,ex"),
        ("trainvet trace --config c", "file,c"),
        ("trainvet dryload last.pt tr", "file,tr"),
    ],
)
def test_completion(typed, offered):
    words = {"COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert run(env={"_TRAINVET_COMPLETE": "bash_complete", **words}).stdout.split() == [offered]


@pytest.mark.parametrize(
    ("typed", "said"), [("sho", "Did you mean 'show'?"), ("README.md", "`show`")]
)
def test_a_slip_in_the_command(typed, said):
    done = run(typed, cwd=ROOT)
    assert done.returncode == 2 and said in done.stderr


def test_the_public_subpackages_need_no_import_of_their_own():
    code = "import trainvet; print(trainvet.training.__name__)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "trainvet.training\n"
