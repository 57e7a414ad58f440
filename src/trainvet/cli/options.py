"""Options that several commands have. Each is named as the Python argument that it sets."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])


def repeatable_option(*names: str, help: str, **more: Any) -> Callable[[_Command], _Command]:
    return click.option(*names, multiple=True, help=f"{help} Repeatable.", **more)


def count_option(name: str, help: str, min: int = 1, **more: Any) -> Callable[[_Command], _Command]:
    return click.option(name, type=click.IntRange(min), help=help, **{"metavar": "N", **more})


_TARGET_OPTIONS = (
    click.option(
        "--config",
        metavar="FILE[:FUNCTION]",
        help="A Python, YAML, JSON or TOML config, passed to a target that takes `config`.",
    ),
    repeatable_option("--set", metavar="A.B=VALUE", help="Override a config field."),
    click.option("--config-base", metavar="FILE", help="Require every key of this config."),
    repeatable_option(
        "--arg",
        "args",
        metavar="NAME=VALUE",
        help="Pass an argument: a Python literal, text, or @a.b for a config field.",
    ),
    click.option("--split", metavar="NAME", help="The split to use.  [default: train]"),
    count_option("--batch-size", "Change the batch size."),
    count_option("--workers", "Change the worker count.", min=0),
    count_option("--seed", "Seed Python, NumPy and torch first.", min=0),
    click.option(
        "--debug", is_flag=True, help="No shuffling or workers; passed to a target that takes it."
    ),
    repeatable_option("--python-path", metavar="DIR", help="Import from here too."),
)

only_option = repeatable_option(
    "--only", metavar="GLOB", help="Read only these paths, such as 'model/*.bias'."
)
cluster_option = click.option(
    "--cluster", metavar="ADDRESS", help="Read on the workers of this dask.distributed scheduler."
)
metric_option = click.option(
    "--metric", metavar="NAME", help="Choose the best checkpoint by this metric."
)
log_option = click.option(
    "--log", metavar="FILE", multiple=True, help="The run's log or its folder. Repeatable."
)
mode_option = click.option(
    "--mode", type=click.Choice(["min", "max"]), help="Whether a lower or higher metric is better."
)
meta_option = click.option(
    "--meta", is_flag=True, help="Build the model on the meta device, which takes no memory."
)
kind_option = click.option(
    "--kind",
    "kinds",
    multiple=True,
    metavar="PATH=KIND",
    help="What a field is, such as seg=class-mask, bbox=boxes:xywh or x=none.",
)
tokenizer_option = click.option(
    "--tokenizer", metavar="FOLDER", help="Read tokens with this saved tokenizer."
)
names_option = click.option(
    "--names", default="", metavar="A,B", help="Name the fields of a batch that is a tuple."
)


def target_options(command: _Command) -> _Command:
    """Add the options that say how to build a target in the user's code."""
    for option in reversed(_TARGET_OPTIONS):
        command = option(command)
    return command


def count_or_all_option(name: str, help: str, **more: Any) -> Callable[[_Command], _Command]:
    return click.option(name, type=_count_or_all, metavar="N|all", help=help, **more)


def _count_or_all(value: str | int) -> str | int:
    text = str(value).replace(",", "").replace("_", "")
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise click.BadParameter(f"{value!r} is neither a positive number nor 'all'.")
    return text if text == "all" else int(text)
