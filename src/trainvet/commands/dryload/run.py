"""`dryload`: whether a checkpoint would load into a set-up, and resume correctly."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

from trainvet.commands.dryload.result import DryloadResult, result_of
from trainvet.core import collector
from trainvet.core.validation import require_torch
from trainvet.findings import Ignore
from trainvet.launch.command_line import is_command_line
from trainvet.sources import open_source
from trainvet.user_code.target_options import TargetKeywords

__all__ = ["DryloadResult", "dryload"]


@collector.slowed()
def dryload(
    checkpoint: object,
    target: Any,
    *,
    meta: bool = False,
    ignore: str | Iterable[str] = (),
    **target_options: Unpack[TargetKeywords],
) -> DryloadResult:
    """Say what loading a checkpoint would do, without reading its weights or changing anything.

    >>> tried = dryload("examples/checkpoint.pt", "torch.nn:Identity")
    >>> "fc.weight" in tried.unexpected, tried.findings[0].code
    (True, 'unexpected-keys')

    Args:
        checkpoint: A file, folder or URL, or a live state dict.
        target: A model, a tuple or mapping with `model`, `optimizer` and `scheduler`, a function
            that returns one, "file.py:name", or a command line such as `["python", "train.py"]`.
        meta: Build the model on the meta device, which takes no memory.
        ignore: Findings to leave out, as "CODE" or "CODE:GLOB".
        **target_options: `config`, `set`, `config_base`, `args`, `split`, `batch_size`, `workers`,
            `seed`, `debug` and `python_path`, as on the command line.

    Returns:
        The keys that would not load, a suggested rename, the next learning rates, and the findings.
    """
    rules = Ignore(ignore)
    if is_command_line(target):
        from trainvet.commands.dryload.script import dryload_script

        return dryload_script(target, checkpoint, rules, target_options, meta)
    require_torch("dryload")
    document = open_source(checkpoint)  # first, since importing torch takes seconds
    from trainvet.setups.building import build_setup
    from trainvet.setups.setup import RunLength

    name, setup = build_setup(target, target_options, meta=meta, run=RunLength())
    return result_of(document, name, setup, rules)
