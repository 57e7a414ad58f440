"""The lines of the script that fill one of its variables, or limit its size."""

import re

from trainvet.loop.frames import Site
from trainvet.loop.source.syntax import lines_of, loops_around

_ADDS = r"append|appendleft|extend|insert|add|update|put|push"
_WORD = re.compile(r"(?<!['\w])[^\W\d]\w*")  # of a name such as `self.logs['loss']`, but no key


def line_that_fills(name: str, near: Site, files: list[str]) -> Site | None:
    """Return the nearest line such as `total += loss` or `meter.update(loss)`."""
    words = [word for word in _WORD.findall(name) if word != "self"]
    for word in words:
        # `mean = 0.9 * mean + ...` fills `model.mean`, and `model = wrap(model)` does not.
        rebinds = rf"|=[^=].*\b{word}\b" if word == words[-1] else ""
        grows = re.compile(
            rf"\b{word}(\[.*\])?\s*(\+=|\.({_ADDS})\({rebinds})|\b{word}\[.*\]\s*=[^=]"
        )
        if sites := [site for site, line in lines_of(files) if grows.search(line)]:
            return min(sites, key=lambda site: distance(site, near))
    return None


def distance(site: Site | None, near: Site) -> tuple[int, int]:
    return (2, 0) if site is None else (site.file != near.file, abs(site.line - near.line))


def may_be_bounded(name: str, files: list[str]) -> bool:
    """Whether the source has a line that may limit its size.

    Such a line empties it, builds it anew, compares its length with a limit, or sets an item, as a
    cache and a ring buffer do.
    """
    word = _WORD.findall(name)[-1]
    it = rf"\b{word}\b(\[[^\]]*\])?"
    shortens = re.compile(
        rf"{it}\.(clear|pop\w*)\(|\bdel .*{it}|len\([\w.]*{it}\)\s*(<|>=?|==)\s*[^0\s]"
        rf"|\b{word}\[.*\]\s*=[^=]"
    )
    assigns = re.compile(rf"[\w\s.,]*\b{word}\b[\w\s.,]*(:[^=]*)?=[^=]")
    lines = {site: line for site, line in lines_of(files) if word in line}
    assigned = [site for site, line in lines.items() if assigns.match(line)]
    is_renewed = len(assigned) > 1 or any(map(loops_around, assigned))
    return is_renewed or any(map(shortens.search, lines.values()))
