"""Load the config that the options name, check it against its base, and apply `--set`."""

import copy
import inspect
import os
import sys
from typing import Any

from trainvet.core.errors import ConfigError, TrainvetError, UsageError
from trainvet.core.text import count
from trainvet.user_code import config_files
from trainvet.user_code.config_fields import keys_of, missing_fields, override_field
from trainvet.user_code.importing import (
    attribute,
    calling_target,
    import_file_or_module,
    split_spec,
)
from trainvet.user_code.target_options import TargetOptions, assignments
from trainvet.user_code.tracebacks import user_errors

_DEFAULT_FUNCTION = "get_config"


def load_config(options: TargetOptions) -> Any:
    changes = assignments(options.set, "--set")
    if options.config is None:
        if changes or options.config_base is not None:
            option = "--set" if changes else "--config-base"
            raise UsageError(f"{option} needs a config", "Name one with --config.")
        return None
    config = _read(options.config, options)
    if changes:  # a module's or a caller's own object must not change
        with user_errors("copying the config"):
            config = copy.deepcopy(config)
    base = options.config_base
    if base is not None and (missing := missing_fields(config, _read(base, options))):
        message = f"the config lacks {count(len(missing), 'key')} of its base: {', '.join(missing)}"
        raise ConfigError(message, "Add them to it.", name_of(options.config))
    for name, value in changes.items():
        config = override_field(config, name, value)
    return config


def name_of(source: object) -> str | None:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else None


def _read(source: Any, options: TargetOptions) -> Any:
    spec = name_of(source)
    if spec is None:
        return source
    if config_files.is_data_file(spec):
        return config_files.read_file(spec)
    where, name = split_spec(spec)
    if config_files.is_data_file(where) or (os.path.isfile(where) and not where.endswith(".py")):
        hint = "A config is FILE.py[:FUNCTION], or a whole .yaml, .json or .toml file."
        raise ConfigError("this is not a kind of config that is read", hint, spec)
    searched = list(sys.path)
    config = _from_code(import_file_or_module(where, options), name, where)
    # The config's folder comes last from here on, or its datasets.py would hide the library.
    folder = os.path.dirname(os.path.abspath(where))
    if folder in sys.path and folder not in searched:
        sys.path.append(sys.path.pop(sys.path.index(folder)))
    if keys_of(config) is None:
        hint = "It must give a ConfigDict, dataclass, Namespace or dict."
        raise ConfigError(f"it gave {type(config).__name__}", hint, spec)
    return config


def _from_code(module: Any, name: str | None, where: str) -> Any:
    chooser = getattr(module, _DEFAULT_FUNCTION, None)
    # As in ml_collections' flags, config.py:small can also mean get_config("small").
    if name and not hasattr(module, name.partition(".")[0]) and _accepts(chooser, name):
        try:
            with calling_target(where, f"{where}:{_DEFAULT_FUNCTION}({name!r})"):
                return module.get_config(name)
        except TrainvetError as error:
            if not isinstance(error.__cause__, KeyError):
                raise
    found = attribute(module, name or _DEFAULT_FUNCTION, where)
    if not (inspect.isroutine(found) or inspect.isclass(found)):
        return found
    if not _accepts(found):
        message = f"{name or _DEFAULT_FUNCTION} needs arguments"
        raise ConfigError(message, f"Choose a config, as in {where}:NAME.", where)
    with calling_target(where, f"{where}:{name or _DEFAULT_FUNCTION}"):
        return found()


def _accepts(function: Any, *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True
