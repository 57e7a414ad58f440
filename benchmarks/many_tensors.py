"""The figures for many tensors in docs/benchmarks.md. Needs git, pip and 5 GB of disk."""

import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from harness import (
    Command,
    Timing,
    against,
    header,
    main,
    make,
    row,
    script,
    side_by_side,
    trainvet,
)

ROOT = Path(__file__).parent.parent
FIRST_RELEASE = "5418385"
LAYERS = "60"  # of 1,500 tensors each
NEVER_FAIL = ("--fail-on", "never")


def own_script(name: str, *arguments: str | Path) -> Command:
    return script(f"many_tensors_scripts:{name}", *arguments)


def make_own(name: str, *arguments: str | Path) -> None:
    make(f"many_tensors_scripts:{name}", *arguments)


def cell(timing: Timing) -> str:
    return f"{timing.seconds:.2f} s, {timing.megabytes:.0f} MB"


def multiple(ours: Timing, theirs: Timing) -> str:
    return f"{cell(theirs)} ({ours.seconds / theirs.seconds:.1f}×)"


def show(folder: Path, runs: int) -> None:
    header("tensors of 16×16", "`show`", "torch loop")
    for count, kind in ((60_000, "healthy"), (30_000, "nan"), (240_000, "healthy")):
        make_own("make_small_tensors", path := folder / "small.pt", str(count), kind)
        commands = [trainvet("show", path, *NEVER_FAIL), own_script("torch_loop", path)]
        ours, theirs = side_by_side(commands, runs)
        row(f"{count:,}, {kind}", cell(ours), against(ours, theirs))


def info(folder: Path, runs: int) -> None:
    make_own("make_experts", model := folder / "model", LAYERS)
    ours, theirs = side_by_side([trainvet("info", model), own_script("list_shards", model)], runs)
    header("tensors", "`info`", "`safe_open`")
    row("90,003 in 150 shards", cell(ours), multiple(ours, theirs))


def install_first_release(folder: Path) -> Command:
    """Return the command that starts it, in this environment."""
    url = f"git+{ROOT.resolve().as_uri()}@{FIRST_RELEASE}"
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, url]
    subprocess.run([sys.executable, *install], check=True)
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-m", "trainvet"]


def against_first_release(folder: Path, runs: int) -> None:
    first = install_first_release(folder / "first")
    models = [folder / "run" / f"checkpoint-{seed}" for seed in "12"]
    for seed, model in enumerate(models):
        make_own("make_experts", model, LAYERS, str(seed))
    make_own("make_distributed", folder / "distributed", "200000")
    target = f"{Path(__file__).with_name('many_tensors_scripts.py')}:get_model"
    output = folder / "out.safetensors"
    jobs: dict[str, Sequence[str | Path]] = {
        "`diff`": ("diff", *models, *NEVER_FAIL),
        "`extract`": ("extract", models[0], "-o", output),
        "`compare --deep`": ("compare", folder / "run", "--deep"),
        "`dryload --meta`": ("dryload", models[0], target, "--meta"),
        "`info`, 200,000 distributed chunks": ("info", folder / "distributed"),
    }
    header("job", "now", f"at {FIRST_RELEASE}", "times faster", "share of the memory")
    for name, job in jobs.items():
        remove_output = partial(output.unlink, missing_ok=True)
        ours, old = side_by_side([trainvet(*job), [*first, *job]], runs, remove_output)
        ratios = f"{old.seconds / ours.seconds:.1f}×", f"{ours.megabytes / old.megabytes:.0%}"
        row(name, cell(ours), cell(old), *ratios)
    (floor,) = side_by_side([own_script("build_model", LAYERS)], runs)
    print(f"\nOnly importing torch and building the model: {cell(floor)}")


def transposed(folder: Path, runs: int) -> None:
    header("one float32 tensor", "job", "transposed", "row-major")
    rows, copy, columns = (folder / f"{name}.pt" for name in ("rows", "copy", "columns"))
    output = folder / "out.safetensors"
    for side in (8192, 16384):
        for path, order in ((rows, "rows"), (copy, "rows"), (columns, "columns")):
            make_own("make_square", path, str(side), order)
        jobs = {
            "extract": [trainvet("extract", path, "-o", output) for path in (columns, copy)],
            "diff": [trainvet("diff", rows, path) for path in (columns, copy)],
        }
        for name, commands in jobs.items():
            ours, plain = side_by_side(commands, runs, partial(output.unlink, missing_ok=True))
            row(f"{side}×{side}", f"`{name}`", cell(ours), multiple(ours, plain))


def token_lists(folder: Path, runs: int) -> None:
    make_own("make_token_lists", path := folder / "tokens.pkl", "50000")
    ours, theirs = side_by_side([trainvet("show", path), own_script("load_pickle", path)], runs)
    header("pickle", "`show`", "`pickle.load`")
    row("50,000 lists of 512 token ids", cell(ours), multiple(ours, theirs))


if __name__ == "__main__":
    main(__doc__, [show, info, against_first_release, transposed, token_lists])
