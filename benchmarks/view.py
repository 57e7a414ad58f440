"""view on the first tiles of a 5 GB tensor, and a page of 10,000 tensors in a browser."""

import statistics
import subprocess
import sys
from pathlib import Path

from harness import header, main, row, side_by_side, trainvet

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
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from browsing import chromium

    state = "{f'blocks.{n // 10}.part{n % 10}.weight': torch.randn(64) for n in range(10_000)}"
    saved(state, file := folder / "many.pt")
    (made,) = side_by_side([trainvet("show", file, "--html", folder / "many.html")], runs)
    actions = ("Unfold all", "filter", "std")
    times = []
    with chromium() as browser:
        for _ in range(runs):
            tab = browser.new_page()
            tab.goto((folder / "many.html").as_uri())
            opened = tab.evaluate(
                "new Promise(r => requestAnimationFrame(() => r(performance.now())))"
            )
            times.append([opened, *(tab.evaluate(TIMED, action) for action in actions)])
    header("10,000 tensors", "`show --html`", "open", "unfold all", "filter", "sort")
    size = (folder / "many.html").stat().st_size / 1e6
    medians = (f"{statistics.median(column):.0f} ms" for column in zip(*times, strict=True))
    row(f"a page of {size:.1f} MB", f"{made.seconds:.1f} s", *medians)


if __name__ == "__main__":
    main(__doc__, [tiles, page])
