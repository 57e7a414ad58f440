"""The options of commands that run the user's code. Their names are those of a Recipe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

_FOR_ANY_TARGET = (
    click.option(
        "--config",
        metavar="FILE[:FUNCTION]",
        help="A Python, YAML, JSON or TOML config, passed to a target that takes `config`.",
    ),
    click.option(
        "--set", multiple=True, metavar="A.B=VALUE", help="Override a config field. Repeatable."
    ),
    click.option("--config-base", metavar="FILE", help="Require every key of this config."),
    click.option(
        "--arg",
        "args",
        multiple=True,
        metavar="NAME=VALUE",
        help="Pass an argument: a Python literal, text, or @a.b for a config field. Repeatable.",
    ),
    click.option("--split", metavar="NAME", help="The split to take.  [default: train]"),
    click.option(
        "--batch-size", type=click.IntRange(1), metavar="N", help="Change the batch size."
    ),
    click.option("--workers", type=click.IntRange(0), metavar="N", help="Change the worker count."),
    click.option(
        "--seed", type=click.IntRange(0), metavar="N", help="Seed Python, NumPy and torch first."
    ),
    click.option(
        "--debug", is_flag=True, help="No shuffling or workers; passed to a target that takes it."
    ),
    click.option(
        "--python-path", multiple=True, metavar="DIR", help="Import from here too. Repeatable."
    ),
)

meta_option = click.option(
    "--meta", is_flag=True, help="Build the model on the meta device, which takes no memory."
)
names_option = click.option(
    "--names", default="", metavar="A,B", help="Name the slots of a batch that is a tuple."
)


def target_options(command: _Command) -> _Command:
    """The command takes them as `**options`, and passes them on as they are."""
    for option in reversed(_FOR_ANY_TARGET):
        command = option(command)
    return command


class CountOrAll(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "N|all"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = str(value).replace(",", "").replace("_", "")
        if text != "all" and not (text.isdecimal() and int(text) > 0):
            self.fail(f"{value!r} is neither a positive number nor 'all'.", param, ctx)
        return text if text == "all" else int(text)
