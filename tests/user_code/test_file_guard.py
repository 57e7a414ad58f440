"""An import changes no file that was there before, and healthy imports go on."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch

from trainvet import TrainvetError
from trainvet.user_code.calling import build_target
from trainvet.user_code.guards.file_guard import protect_files
from trainvet.user_code.target_options import TargetOptions

PRECIOUS = "a week of training"
IMPORTS = "import logging, os, pathlib, shutil, tempfile, threading, numpy as np, torch\n"


def build(project, code):
    project({"job.py": f"{IMPORTS}x = 1\n{code}\n"})
    return build_target("job.py:x", TargetOptions()).value


def refusal(project, code):
    with pytest.raises(TrainvetError) as caught:
        build(project, code)
    return caught.value


@pytest.mark.parametrize(
    ("code", "action"),
    [
        ("torch.save({}, F)", "overwrite"),
        ("torch.save({}, pathlib.Path(F), _use_new_zipfile_serialization=False)", "overwrite"),
        ("torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(F)", "overwrite"),
        ("torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), F)", "overwrite"),
        ("from safetensors.torch import save_file; save_file({}, filename=F)", "overwrite"),
        ("import safetensors.numpy; safetensors.numpy.save_file({}, F)", "overwrite"),
        ("import h5py; h5py.File(F, 'w')", "overwrite"),
        ("import h5py; h5py.File(F, mode='a')", "change"),
        ("import pyarrow.parquet as p, pyarrow; p.write_table(pyarrow.table({}), F)", "overwrite"),
        ("np.save(F, 1)", "overwrite"),
        ("np.ones(3).tofile(F)", "overwrite"),
        ("np.memmap(F, mode='w+', shape=3)", "overwrite"),
        ("open(F.encode(), 'w')", "overwrite"),
        ("open(F, 'a')", "append to"),
        ("open(F, 'r+')", "change"),
        ("os.open(F, os.O_WRONLY)", "change"),
        ("os.truncate(F, 0)", "overwrite"),
        ("os.symlink(F, 'link'); open('link', 'w')", "overwrite"),
        ("os.chdir('out'); pathlib.Path('../out/model.npy').write_text('')", "overwrite"),
        ("torch.save({}, 'new'); os.replace('new', F)", "replace"),
        ("shutil.copy(__file__, F)", "overwrite"),
        ("shutil.move(F, 'old')", "move"),
        ("os.rename('out', 'old')", "move"),
        ("pathlib.Path(F).unlink()", "delete"),
        ("shutil.rmtree('out/', ignore_errors=True)", "delete"),
        ("os.makedirs('out', exist_ok=True); torch.save({}, F)", "overwrite"),
        ("try: torch.save({}, F)\nexcept Exception: pathlib.Path('went on').touch()", "overwrite"),
        ("try: torch.save({}, F)\nexcept: pass", "overwrite"),
        ("try: torch.save({}, F)\nexcept: raise SystemExit", "overwrite"),
        ("try: 1 / 0\nfinally: torch.save({}, F)", "overwrite"),
        (
            "from concurrent.futures import ThreadPoolExecutor\n"
            "with ThreadPoolExecutor() as pool: pool.submit(torch.save, {}, F)",
            "overwrite",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_an_existing_file_is_kept(project, code, action):
    project({"out/model.npy": PRECIOUS})
    file = Path("out/model.npy").absolute()
    error = refusal(project, f"F = 'out/model.npy'\n{code}")
    assert error.message.startswith(f"importing job.py was stopped before it could {action} ")
    assert error.message.endswith("model.npy")
    assert (file.read_text(), os.path.exists("went on")) == (PRECIOUS, False)
    assert "job" not in sys.modules


def test_the_error_shows_the_line_and_the_guard_ends(project):
    project({"model.pt": PRECIOUS})
    writer = vars(torch._C.PyTorchFileWriter)["__init__"]
    advice, *frames = refusal(project, "torch.save({}, 'model.pt')").hint.split("\n")
    assert "__main__" in advice
    assert frames[0].endswith('job.py", line 3, in <module>')
    assert frames[1] == "  torch.save({}, 'model.pt')"
    assert vars(torch._C.PyTorchFileWriter)["__init__"] is writer
    torch.save({"step": 1}, "model.pt")
    assert torch.load("model.pt") == {"step": 1}


def test_a_library_that_the_script_is_the_first_to_import(project):
    code = "import h5py; h5py.File('data.h5', 'w')"
    project({"data.h5": PRECIOUS, "job.py": code})
    call = "from trainvet.user_code import importing, target_options as t\n"
    call += "importing.import_target('job.py:x', t.TargetOptions())"
    done = subprocess.run([sys.executable, "-c", call], capture_output=True, text=True)
    assert "stopped before it could overwrite data.h5" in done.stderr
    assert Path("data.h5").read_text() == PRECIOUS


def test_a_function_may_write_but_not_a_script_that_it_imports(project):
    project({"split.txt": "old", "model.pt": PRECIOUS, "script.py": "open('model.pt', 'w')"})
    code = "def x():\n pathlib.Path('split.txt').write_text('new')\n import script"
    assert refusal(project, code).message == (
        "an import in job.py:x was stopped before it could overwrite model.pt"
    )
    assert (Path("split.txt").read_text(), Path("model.pt").read_text()) == ("new", PRECIOUS)


@pytest.mark.parametrize(
    "code",
    [
        "for _ in range(2): torch.save({}, 'new.pt')\nos.rename('new.pt', 'b'); os.remove('b')",
        "os.mkdir('new'); os.system('echo 1 > new/made'); shutil.rmtree('new')",
        "with tempfile.TemporaryDirectory() as folder: np.save(f'{folder}/a', 1)",
        "with tempfile.NamedTemporaryFile() as file: torch.save({}, file.name)",
        "pathlib.Path(os.devnull).write_text('1')",
        "pathlib.Path('empty').write_text('1')",
        "pathlib.Path('data.lock').write_text('1'); os.remove('data.lock')",
        "open('train.log', 'a').close(); open('logs/run.txt', 'a').close()",
        "pathlib.Path('data.bin').touch(); assert np.memmap('data.bin')[0] == ord('a')",
        "os.symlink('logs', 'new'); os.replace('new', 'latest-run')",
        "pathlib.Path('~/.cache/fonts.json').expanduser().write_text('1')",
        "pathlib.Path('~/.config/tool/settings.json').expanduser().write_text('1')",
        "os.remove(os.environ['HF_HOME'] + '/refs/main')",
        "os.remove('__pycache__/old.pyc')",
    ],
)
def test_a_healthy_import_goes_on(project, monkeypatch, code):
    names = ["data.lock", "data.bin", "train.log", "logs/run.txt", "__pycache__/old.pyc"]
    names += ["../home/.cache/fonts.json", "../home/.config/tool/settings.json", "hub/refs/main"]
    project({"empty": ""} | dict.fromkeys(names, PRECIOUS))
    os.symlink("hub", "latest-run")
    monkeypatch.setenv("HOME", os.path.abspath("../home"))
    monkeypatch.setenv("HF_HOME", "hub")
    assert build(project, code) == 1


@pytest.mark.parametrize(
    "code", ["torch.save({}, '.cache/model.pt')", "open('a.json', 'w')", "open('train.log', 'w')"]
)
def test_what_only_looks_disposable_is_kept(project, monkeypatch, code):
    project(dict.fromkeys([".cache/model.pt", "a.json", "train.log"], PRECIOUS))
    monkeypatch.setenv("HF_HOME", os.path.abspath(".."))
    assert "overwrite" in refusal(project, code).message


def test_a_log_that_would_start_afresh_is_appended_to(project):
    project({"history.txt": "old\n"})
    handler = build(project, "x = logging.FileHandler('history.txt', 'w')")
    handler.emit(logging.makeLogRecord({"msg": "new"}))
    handler.close()
    assert Path("history.txt").read_text() == "old\nnew\n"


def test_the_callers_own_threads_and_temporary_folders_are_left_alone(tmp_path):
    (file := tmp_path / "state").write_text("old")
    folder = tempfile.TemporaryDirectory(dir=tmp_path)
    Path(folder.name, "made").write_text("1")
    has_begun = threading.Event()
    thread = threading.Thread(target=lambda: has_begun.wait() and file.write_text("new"))
    thread.start()
    with protect_files("importing"):
        has_begun.set()
        thread.join()
        folder.cleanup()
    assert (file.read_text(), os.listdir(tmp_path)) == ("new", ["state"])


def test_a_stopped_import_leaves_the_working_directory(project):
    project({"out/model.pt": PRECIOUS})
    before = os.getcwd()
    refusal(project, "os.chdir('out'); torch.save({}, 'model.pt')")
    assert os.getcwd() == before


def test_a_forked_child_is_stopped_with_one_line(project, capfd):
    project({"model.pt": PRECIOUS})
    child = "multiprocessing.get_context('fork').Process(target=lambda: open('model.pt', 'w'))"
    build(project, f"import multiprocessing; child = {child}; child.start(); child.join()")
    said = "trainvet: importing job.py was stopped before it could overwrite model.pt\n"
    assert (capfd.readouterr().err, Path("model.pt").read_text()) == (said, PRECIOUS)
