"""Times whole processes side by side: in turns, on a warm cache, by the median."""

import argparse
import compileall
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

GIB = 1 << 30
Command = Sequence[str | Path]


class Timing(NamedTuple):
    seconds: float
    megabytes: float


def trainvet(*arguments: str | Path) -> Command:
    return [Path(sys.executable).with_name("trainvet"), *arguments]


def script(name: str, *arguments: str | Path) -> Command:
    """A function of scripts.py, or with `module:name` of another file of rivals and makers."""
    module, _, name = name.rpartition(":")
    return [sys.executable, Path(__file__).with_name(f"{module or 'scripts'}.py"), name, *arguments]


def make(name: str, *arguments: str | Path) -> None:
    """In another process: a child's peak memory starts from its parent's, which must stay small."""
    subprocess.run(script(name, *arguments), check=True)
    os.sync()  # or writing back would compete with the timed runs


def once(command: Command, before: Callable[[], None] | None = None) -> Timing:
    if before:
        before()
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}")
    return Timing(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def side_by_side(
    commands: Sequence[Command], runs: int, before: Callable[[], None] | None = None
) -> list[Timing]:
    once(commands[0])  # warms the cache
    rounds = [[once(command, before) for command in commands] for _ in range(runs)]
    return [
        Timing(statistics.median(t.seconds for t in timings), max(t.megabytes for t in timings))
        for timings in zip(*rounds, strict=True)
    ]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def against(ours: Timing, theirs: Timing) -> str:
    return f"{theirs.seconds:.2f} s ({theirs.seconds / ours.seconds:.1f}×)"


@contextmanager
def scratch(parent: str | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


def main(description: str | None, parts: Sequence[Callable[[Path, int], None]]) -> None:
    names = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--folder", help="where to put the files while they are in use")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part called {unknown.pop()}")
    os.environ.pop("PYTHONUNBUFFERED", None)  # which slows down the rivals that print
    # pip compiles what it installs, but not an editable checkout.
    compileall.compile_dir(Path(__file__).parent.parent / "src", quiet=1)
    subprocess.run(trainvet("--version"), check=True)
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {options.runs} runs")
    for name in options.parts or names:
        with scratch(options.folder) as folder:
            names[name](folder, options.runs)
