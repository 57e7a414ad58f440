"""Options that several commands have. Each is named as the Python argument that it sets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

_TARGET_OPTIONS = (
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
    click.option("--split", metavar="NAME", help="The split to use.  [default: train]"),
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

only_option = click.option(
    "--only",
    multiple=True,
    metavar="GLOB",
    help="Read only these paths, such as 'model/*.bias'. Repeatable.",
)
cluster_option = click.option(
    "--cluster", metavar="ADDRESS", help="Read on the workers of this dask.distributed scheduler."
)
metric_option = click.option(
    "--metric", metavar="NAME", help="Choose the best checkpoint by this metric."
)
mode_option = click.option(
    "--mode", type=click.Choice(["min", "max"]), help="Whether a lower or higher metric is better."
)
meta_option = click.option(
    "--meta", is_flag=True, help="Build the model on the meta device, which takes no memory."
)
names_option = click.option(
    "--names", default="", metavar="A,B", help="Name the fields of a batch that is a tuple."
)


def target_options(command: _Command) -> _Command:
    """Add the options that say how to build a target in the user's code."""
    for option in reversed(_TARGET_OPTIONS):
        command = option(command)
    return command


class CountOrAll(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "N|all"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = str(value).replace(",", "").replace("_", "")
        if text != "all" and not (text.isdecimal() and int(text) > 0):
            self.fail(f"{value!r} is neither a positive number nor 'all'.", param, ctx)
        return text if text == "all" else int(text)
