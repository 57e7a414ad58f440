"""The figures for `compare` and `diff` in docs/benchmarks.md. Needs Linux and 5 GB of disk."""

import subprocess
from pathlib import Path

from harness import against, header, main, make, row, script, side_by_side, trainvet


def compare(folder: Path, runs: int) -> None:
    make("make_run", folder, "50")
    ours, theirs = side_by_side([trainvet("compare", folder), script("load_each", folder)], runs)
    share = float(subprocess.check_output(script("bytes_that_compare_reads", folder)))
    megabytes = next(folder.iterdir()).stat().st_size / 1e6
    header("run", "`compare`", "`torch.load` on each", "bytes read")
    row(
        f"50 files of {megabytes:.0f} MB",
        f"{ours.seconds:.2f} s",
        against(ours, theirs),
        f"{share:.2%}",
    )


def diff(folder: Path, runs: int) -> None:
    header("two files of 1 GiB", "`diff`", "torch script", "peak memory of `diff`")
    for dtype in ("float32", "float16", "bfloat16"):
        files = [folder / "a.pt", folder / "b.pt"]
        for seed, file in enumerate(files):
            make("make_model", file, dtype, "1", str(seed))
        commands = [trainvet("diff", *files, "--fail-on", "never"), script("torch_diff", *files)]
        ours, theirs = side_by_side(commands, runs)
        row(dtype, f"{ours.seconds:.2f} s", against(ours, theirs), f"{ours.megabytes:.0f} MB")


if __name__ == "__main__":
    main(__doc__, [compare, diff])
