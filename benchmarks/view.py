"""view on the first tiles of a 5 GB tensor, and pages of many tensors in a browser."""

import statistics
import subprocess
import sys
from pathlib import Path

from harness import header, main, make, row, side_by_side, trainvet

SHAPES = ((8400, 3, 224, 224), (8, 1050, 3, 224, 224), (36_000, 36_000))
TIMED = """action => new Promise(done => {
    const start = performance.now();
    const filter = document.querySelector('[type=search]');
    if (action === 'filter') { filter.value = 'weight'; filter.dispatchEvent(new Event('input')); }
    else [...document.querySelectorAll('button')].find(b => b.textContent === action).click();
    requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
})"""


def saved(expression: str, path: Path) -> None:
    code = f"import sys, torch; torch.save({expression}, sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def tiles(folder: Path, runs: int) -> None:
    header("5 GB of float32", "to a PNG", "in the terminal")
    for shape in SHAPES:
        saved(f"torch.rand({shape})", file := folder / "large.pt")
        commands = [trainvet("view", file, "-o", folder / "out.png"), trainvet("view", file)]
        cells = (f"{t.seconds:.2f} s, {t.megabytes:.0f} MB" for t in side_by_side(commands, runs))
        row("×".join(map(str, shape)), *cells)


def page(folder: Path, runs: int) -> None:
    header("tensors", "`show --html`", "open", "unfold all", "filter", "sort")
    for count, kind in ((10_000, "healthy"), (30_000, "nan")):
        file, html = folder / "many.pt", folder / "many.html"
        make("many_tensors_scripts:make_small_tensors", file, str(count), kind)
        (made,) = side_by_side([trainvet("show", file, "--html", html, "--fail-on", "never")], runs)
        written = f"{made.seconds:.1f} s, for {html.stat().st_size / 1e6:.1f} MB"
        row(f"{count:,}, {kind}", written, *(f"{ms:.0f} ms" for ms in browser_times(html, runs)))


def browser_times(html: Path, runs: int) -> list[float]:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from browsing import chromium

    actions = ("Unfold all", "filter", "std")
    times = []
    with chromium() as browser:
        for _ in range(runs):
            tab = browser.new_page()
            tab.goto(html.as_uri())
            opened = tab.evaluate(
                "new Promise(r => requestAnimationFrame(() => r(performance.now())))"
            )
            times.append([opened, *(tab.evaluate(TIMED, action) for action in actions)])
    return [statistics.median(column) for column in zip(*times, strict=True)]


if __name__ == "__main__":
    main(__doc__, [tiles, page])
