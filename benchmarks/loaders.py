"""trace and audit against the user's own code, and audit's memory."""

import sys
from pathlib import Path

from harness import header, main, once, row, side_by_side, trainvet

DATA = Path(__file__).with_name("loader_data.py")
PHOTOS = 6000


def bare(*arguments: object) -> list[str]:
    return [sys.executable, str(DATA), *map(str, arguments)]


def trace(folder: Path, runs: int) -> None:
    once(bare("make", folder, 64))
    ours = trainvet("trace", f"{DATA}:photos", "--arg", f"root={folder}", "--arg", "workers=0")
    traced, plain = side_by_side([ours, bare("first", folder, 0)], 3 * runs)
    header("", "`trace`", "import and one batch", "added")
    added = traced.seconds - plain.seconds
    row("32 images", f"{traced.seconds:.2f} s", f"{plain.seconds:.2f} s", f"{added:.2f} s")


def audit(folder: Path, runs: int) -> None:
    once(bare("make", folder, PHOTOS))
    header(f"{PHOTOS:,} JPEGs", "`audit --samples all`", "bare pass")
    for workers in (0, 2):
        arguments = ("--arg", f"root={folder}", "--arg", f"workers={workers}", "--samples", "all")
        commands = [trainvet("audit", f"{DATA}:photos", *arguments), bare("whole", folder, workers)]
        ours, plain = side_by_side(commands, runs)
        ratio = ours.seconds / plain.seconds
        row(f"{workers} workers", f"{ours.seconds:.1f} s ({ratio:.2f}×)", f"{plain.seconds:.1f} s")


def memory(folder: Path, runs: int) -> None:
    header("samples", "peak memory", "time")
    for size in (10_000, 1_000_000):
        arguments = ("--arg", f"size={size}", "--samples", "all", "--batch-size", "64")
        timing = once(trainvet("audit", f"{DATA}:Rows", *arguments, "--workers", "2"))
        row(f"{size:,}", f"{timing.megabytes:.0f} MB", f"{timing.seconds:.1f} s")


if __name__ == "__main__":
    main(__doc__, [trace, audit, memory])
