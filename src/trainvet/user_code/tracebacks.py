"""Report an exception in the user's code with their frames, and none of ours."""

import linecache
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

from trainvet.core.errors import TrainvetError, UserCodeError
from trainvet.core.text import shell_quote
from trainvet.core.validation import INSTALL_TORCH
from trainvet.user_code.usual_causes import Cause, usual_cause

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_INTERNAL_FILE = re.compile(
    f"^{re.escape(PACKAGE_FOLDER)}"
    r"|<frozen |[/\\](importlib[/\\]\w+|contextlib)\.py$"
    r"|torch[/\\](_utils|overrides|utils[/\\]data[/\\](dataloader|_utils[/\\]\w+))\.py$"
)
# torch raises a worker's exception again in the main process, with its traceback as the message.
_FROM_A_WORKER = re.compile(r"Caught \w+ in .*?\nOriginal (Traceback .*)", re.DOTALL)
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(?:    .*\n)*', re.M)
_LIBRARIES = (os.path.dirname(os.__file__), f"-packages{os.sep}")
_MAX_FRAMES = 12
_MAX_TEXT_LENGTH = 600
_MIN_LINE_LENGTH = 150
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# torch.load buries what it has refused in a page of general advice.
_REFUSED_LOAD = re.compile(
    r"(.*?Weights only load failed)\..*WeightsUnpickler error:\s*(.*?)(?:\. |\.?\n|$)", re.DOTALL
)


class Failure(NamedTuple):
    """An exception as text, which can be sent between processes."""

    text: str  # such as "KeyError: 'image'"
    frames: tuple[str, ...]  # lines, as Python prints them
    places: tuple[tuple[str, int], ...] = ()  # the file and line of each frame, the innermost first
    cause: Cause | None = None  # where the facts settle it

    @classmethod
    def of(cls, error: BaseException) -> Self:
        stack = traceback.extract_tb(error.__traceback__)
        frames = [(frame.filename, str(frame.lineno or 0), frame.name) for frame in stack]
        # Not str(error), which is the user's code too, and can fail.
        text = traceback.format_exception_only(error)[0].strip()
        if isinstance(error, SyntaxError) and error.filename:
            frames.append((error.filename, str(error.lineno or 0), "<module>"))
            text = f"{type(error).__name__}: {error.msg}"
        elif remote := _FROM_A_WORKER.search(text):
            last = remote[1].rpartition("Traceback (most")[2]
            for frame in _FRAME.finditer(last):
                frames.append((frame[1], frame[2], frame[3]))
                text = last[frame.end() :]
        return cls.at(text, frames)._replace(cause=usual_cause(error))

    @classmethod
    def at(cls, text: str, frames: Iterable[Sequence[str]]) -> Self:
        """Build one from frames of file, line number and function, the outermost first."""
        shown = [frame for frame in frames if not _INTERNAL_FILE.search(frame[0])]
        if len(shown) > _MAX_FRAMES:
            shown = shown[: _MAX_FRAMES // 2] + shown[-_MAX_FRAMES // 2 :]
        lines = []
        for file, number, name in shown:
            lines.append(f'File "{file}", line {number}, in {name}')
            if source := linecache.getline(file, int(number)).strip():
                lines.append(f"  {source}")
        places = tuple((file, int(number)) for file, number, _ in reversed(shown))
        return cls(_one_line(text), tuple(lines), places)

    def hint(self, advice: str) -> str:
        """Return the advice, or better that of a known cause, and then the frames, line by line."""
        return "\n".join([self.cause.advice if self.cause else advice, *self.frames])


def _one_line(text: str) -> str:
    """Return a message as one line. Of a long one, keep the start of each of the first lines."""
    text = _COLOUR.sub("", text)
    if refused := _REFUSED_LOAD.match(text):
        text = ": ".join(refused.groups())
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    if sum(map(len, lines)) > _MAX_TEXT_LENGTH:
        share = max(_MAX_TEXT_LENGTH // len(lines), _MIN_LINE_LENGTH)
        lines = [_clipped(line, share) for line in lines]
    return _clipped(" ".join(lines).rstrip("."), _MAX_TEXT_LENGTH)


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def command_for(where: str) -> str:
    """Return the command line that runs this file or module."""
    return f"python {shell_quote(where)}" if where.endswith(".py") else f"python -m {where}"


def main_guard_advice(where: str = "train.py") -> str:
    """Return the advice for a file or module whose import runs a script."""
    return (
        f"Give its command line as the target, as in `-- {command_for(where)}`, or put what runs "
        'the script under `if __name__ == "__main__":`.'
    )


def is_library_file(file: str) -> bool:
    """Return whether it is part of Python or of an installed package."""
    return any(part in file for part in _LIBRARIES)


@contextmanager
def user_errors(what: str) -> Iterator[None]:
    """Turn an exception into a UserCodeError. `what` is a phrase such as "importing train.py"."""
    try:
        yield
    except TrainvetError:
        raise
    except (Exception, SystemExit) as error:
        failure = Failure.of(error)
        hint = failure.hint(_advice(error, failure))
        raise UserCodeError(f"{what} raised {failure.text}", hint) from error


def _advice(error: BaseException, failure: Failure) -> str:
    if isinstance(error, ModuleNotFoundError):
        if error.name == "torch":
            return INSTALL_TORCH
        return "Install it beside trainvet or, if it is yours, name its folder with --python-path."
    if isinstance(error, SystemExit):
        return main_guard_advice()
    if not all(is_library_file(file) for file, _ in failure.places):
        return "It came from your code, here:"
    return "It came from here:" if failure.frames else ""
